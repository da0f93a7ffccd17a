-- name: find_session
SELECT n, s.* FROM unnest($1::uuid[], $2::uuid[]) WITH ORDINALITY AS wanted (tenant, id, n)
CROSS JOIN LATERAL (
    SELECT sid, tenant, id, agent, user_name, metadata, parent FROM keeld.sessions
    WHERE tenant = wanted.tenant AND id = wanted.id LIMIT 1
) s;

-- name: session_by_sid
SELECT n, s.* FROM unnest($1::bigint[]) WITH ORDINALITY AS wanted (sid, n)
CROSS JOIN LATERAL (
    SELECT sid, tenant, id, agent, user_name, metadata, parent FROM keeld.sessions
    WHERE sid = wanted.sid LIMIT 1
) s;

-- name: read_session
SELECT n, s.* FROM unnest($1::uuid[], $2::uuid[]) WITH ORDINALITY AS wanted (tenant, id, n)
CROSS JOIN LATERAL (
    SELECT * FROM keeld.sessions WHERE tenant = wanted.tenant AND id = wanted.id LIMIT 1
) s;

-- name: list_sessions
SELECT * FROM keeld.sessions
WHERE tenant = $1 AND (updated_at, sid) < ($2, $3) {filters}
ORDER BY updated_at DESC, sid DESC
LIMIT $4;

-- name: read_logs
-- A page of each log: at most `most` events, and no more once it has passed $4 bytes.
SELECT wanted.n, s.last_seq, e.seq, e.kind, e.payload, e.at, e.run_id
FROM unnest($1::bigint[], $2::bigint[], $3::integer[]) WITH ORDINALITY AS wanted (sid, after, most, n)
CROSS JOIN LATERAL (SELECT last_seq FROM keeld.sessions WHERE sid = wanted.sid LIMIT 1) s
LEFT JOIN LATERAL (
    SELECT *, sum(size) OVER (ORDER BY seq) - size AS before FROM keeld.events
    WHERE sid = wanted.sid AND seq > wanted.after AND seq <= wanted.after + wanted.most
) e ON e.before < $4
ORDER BY wanted.n, e.seq;

-- name: advanced_logs
-- The logs that have grown past a known seq. One that is gone has a null seq.
SELECT known.sid, s.last_seq
FROM unnest($1::bigint[], $2::bigint[]) AS known (sid, seq)
LEFT JOIN LATERAL (SELECT last_seq FROM keeld.sessions WHERE sid = known.sid LIMIT 1) s ON true
WHERE s.last_seq IS NULL OR s.last_seq > known.seq;
