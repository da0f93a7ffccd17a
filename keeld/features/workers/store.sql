-- A run whose worker has no connection to its node parks. A node that has one takes the run.

CREATE FUNCTION code.open_wait_worker(INOUT s keeld.sessions, wait jsonb) LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO keeld.waits (sid, key, run_id, deadline, worker, offer)
    VALUES (s.sid, wait->>'key', s.run_id,
            clock_timestamp() + (wait->'timeout_ms')::bigint * interval '1 ms',
            wait->'details'->>'worker', wait->'details'->>'offer')
    ON CONFLICT (sid, key) DO UPDATE SET status = 'open', deadline = excluded.deadline;
    PERFORM code.notify(concat('j', wait->'details'->>'worker'));
END $$;

CREATE FUNCTION code.op_take_for_worker(me code.caller, before keeld.sessions, op jsonb)
RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    UPDATE keeld.waits SET status = 'answered'
    WHERE sid = before.sid AND key = op->>'key' AND status || '' = 'open' AND before.status = 'waiting';
    IF NOT FOUND THEN
        RETURN '{"status": "taken"}';
    END IF;
    RETURN code.outcome(
        'woken', before, code.wake_run(before, me, jsonb_build_object('claim', true, 'target', me.key))
    );
END $$;

CREATE FUNCTION code.op_register_worker(me code.caller, before keeld.sessions, op jsonb)
RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM keeld.workers WHERE name = op->>'name' AND seen_at < now() - interval '1 hour';
    INSERT INTO keeld.workers AS w VALUES (op->>'name', me.key, (op->>'manifest')::json, 1, now(), now())
    ON CONFLICT (name, node) DO UPDATE
    SET manifest = excluded.manifest, connections = w.connections + 1, connected_at = now(), seen_at = now();
    PERFORM code.notify('o');
    RETURN '{"status": "registered"}';
END $$;

-- name: count_connections
UPDATE keeld.workers w SET connections = counted.n, seen_at = now()
FROM unnest($2::text[], $3::integer[]) AS counted (name, n)
WHERE w.name = counted.name AND node = $1;

-- name: worker_manifests
SELECT DISTINCT ON (name) name, manifest FROM keeld.workers ORDER BY name, connected_at DESC;

-- name: worker_states
SELECT name, max(seen_at),
       coalesce(sum(connections) FILTER (WHERE seen_at > now() - interval '10 seconds'), 0)::integer
FROM keeld.workers GROUP BY name;

-- name: runs_waiting_by_worker
SELECT worker, count(DISTINCT sid) FROM keeld.waits w
WHERE status = 'open' AND worker IS NOT NULL AND (SELECT tenant FROM keeld.sessions WHERE sid = w.sid) = $1
GROUP BY worker;

-- name: runs_for_worker
-- For each offer, those that have waited longest. A plain join would admit the index `waits_in_use`.
SELECT waiting.* FROM unnest($2::text[]) AS offered (name), LATERAL (
    SELECT key, s.sid, tenant, id, agent, user_name, metadata, parent
    FROM keeld.waits w, LATERAL (SELECT * FROM keeld.sessions WHERE sid = w.sid LIMIT 1) s
    WHERE w.status = 'open' AND worker = $1 AND offer = offered.name AND s.status = 'waiting'
    ORDER BY deadline LIMIT $3
) waiting LIMIT $3;
