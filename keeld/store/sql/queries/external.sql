-- name: list_external
SELECT x.*, s.id, s.created_at,
       (SELECT count(*) FROM keeld.external_turns WHERE sid = x.sid) AS pending
FROM keeld.external_sessions x JOIN keeld.sessions s USING (sid)
WHERE x.tenant = $1 AND s.tenant = $1 AND x.sid < $2 {filters}
ORDER BY x.sid DESC
LIMIT $3;

-- name: count_external
SELECT backend, count(*) FROM keeld.external_sessions
WHERE tenant = $1 AND status IN ('opening', 'active')
GROUP BY backend;

-- name: external_inbox
-- The host's first turn, and those of the decisions $3 that are no longer open.
SELECT x.reference, x.agent_session, t.id AS turn, t.seq, t.cancelled, ARRAY(
    SELECT code.decision_text(d) FROM keeld.decisions d WHERE id = ANY($3) AND status <> 'open'
) AS decided
FROM keeld.external_sessions x
LEFT JOIN LATERAL (SELECT * FROM keeld.external_turns WHERE sid = x.sid ORDER BY seq LIMIT 1) t ON true
WHERE x.sid = $1 AND x.hold = $2;

-- name: neglected_external
-- Sessions whose host is gone (true), and those with no host where a message waits.
(SELECT sid, true FROM keeld.external_sessions
 WHERE status IN ('opening', 'active') AND lease_until <= now() LIMIT $1)
UNION ALL
(SELECT DISTINCT sid, false FROM keeld.external_turns JOIN keeld.external_sessions USING (sid)
 WHERE hold IS NULL AND backend = ANY($2) LIMIT $1);
