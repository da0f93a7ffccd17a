-- Waits. A wait has a key, a deadline, and in the end a result. A run with nothing left to
-- do but wait is parked: its status is `waiting`, and it has no owner. The commit that ends a wait
-- also wakes the run.
--
-- A tool that waits reads the result when it is called again. The table `waits` holds any tool's
-- wait. A feature with rows of its own, whose keys share the same space, defines what it needs of:
--
--     code.open_waits_of_NAME    a view of (sid, run_id, key, deadline)
--     code.open_wait_KIND        (s, wait): stores a `Wait` of that `kind`, with the fields of waits.py
--     code.end_wait_NAME         (s, key, status): ends that wait as `timed_out` or `cancelled`
--     code.cancel_waits_NAME     (cancelling): ends the waits of a run, or of a session
--     code.on_erase_NAME         (sids): deletes the rows of sessions that are erased
--
-- A query for a single wait compares `status || ''`. With a plain `status`, a plan that was cached
-- while few waits were open could read all of the session's open waits through a partial index.

CREATE FUNCTION code.park(INOUT s keeld.sessions) LANGUAGE plpgsql AS $$
BEGIN
    IF s.nudged THEN  -- a wait has ended since the attempt last looked
        s.nudged := false;
        RETURN;
    END IF;
    s.status := 'waiting';
    s.owner := NULL;
    s.lease_until := NULL;
    s.deaths := 0;
    s.stalls := 0;
    PERFORM code.notify(concat('p', s.sid));
END $$;

-- With a `placement`, a parked run goes where an input's would: to the caller, or to a named node.
CREATE FUNCTION code.wake_run(
    INOUT s keeld.sessions, me code.caller DEFAULT NULL, placement jsonb DEFAULT NULL
) LANGUAGE plpgsql AS $$
BEGIN
    IF s.status <> 'waiting' THEN
        s.nudged := true;
        PERFORM code.notify(concat('n', s.sid));
        RETURN;
    END IF;
    s.queued_at := clock_timestamp();
    s := CASE WHEN (placement->'claim')::boolean AND code.may_claim_at_once(me, t)
              THEN code.grant(s, me) ELSE code.release(s, placement->>'target') END
         FROM keeld.tenants t WHERE id = s.tenant;
END $$;

CREATE FUNCTION code.open_waits(INOUT s keeld.sessions, waits jsonb) LANGUAGE plpgsql AS $$
DECLARE
    wait jsonb;
BEGIN
    FOR wait IN SELECT jsonb_array_elements(waits) LOOP
        EXECUTE format('SELECT * FROM code.%I($1, $2)', 'open_wait_' || (wait->>'kind'))
        INTO s USING s, wait;
    END LOOP;
END $$;

CREATE FUNCTION code.end_wait(INOUT s keeld.sessions, key text, status text) LANGUAGE plpgsql AS $$
BEGIN
    s := code.end_wait_*(s, key, status);
END $$;

CREATE FUNCTION code.cancel_waits(s keeld.sessions, run uuid, OUT waits code.cancelling)
LANGUAGE plpgsql AS $$
BEGIN
    waits := (s, run, NULL, false);
    waits := code.cancel_waits_*(waits);
END $$;

CREATE FUNCTION code.op_time_out(me code.caller, before keeld.sessions, op jsonb)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    s keeld.sessions := code.end_wait(before, op->>'key', 'timed_out');
BEGIN
    IF s.run_id = (op->>'run_id')::uuid THEN
        s := code.wake_run(s);
    END IF;
    RETURN code.outcome('timed_out', before, s);
END $$;

CREATE VIEW code.open_waits_of_tools AS
SELECT sid, run_id, key, deadline FROM keeld.waits WHERE status = 'open';

CREATE FUNCTION code.open_wait_tool(INOUT s keeld.sessions, wait jsonb) LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO keeld.waits (sid, key, run_id, deadline, tool_call)
    VALUES (s.sid, wait->>'key', s.run_id,
            clock_timestamp() + (wait->'timeout_ms')::bigint * interval '1 ms',
            (wait->'details'->>'tool_call')::json)
    ON CONFLICT DO NOTHING;
    IF NOT FOUND THEN  -- its result came first
        s.nudged := true;
    END IF;
END $$;

CREATE FUNCTION code.end_wait_tool(INOUT s keeld.sessions, wanted text, ending text)
LANGUAGE plpgsql AS $$
BEGIN
    UPDATE keeld.waits SET status = ending
    WHERE sid = s.sid AND key = wanted AND status || '' = 'open';
END $$;

CREATE FUNCTION code.cancel_waits_tools(INOUT waits code.cancelling) LANGUAGE plpgsql AS $$
BEGIN
    UPDATE keeld.waits w
    SET status = CASE status WHEN 'open' THEN 'cancelled' ELSE status END, result = NULL
    WHERE sid = (waits.s).sid AND (status = 'open' OR result IS NOT NULL)
      AND (waits.run IS NULL OR run_id = waits.run) AND waits.unfinished IS DISTINCT FROM 'busy';
END $$;

-- name: read_wait
SELECT n, found.* FROM unnest($1::bigint[], $2::text[]) WITH ORDINALITY AS wanted (sid, key, n), LATERAL (
    SELECT run_id, status, result, tool_call IS NOT NULL OR digest IS NOT NULL AS is_for_client
    FROM keeld.waits WHERE sid = wanted.sid AND key = wanted.key LIMIT 1
) found;

-- name: session_of_call
SELECT s.sid, tenant, id, agent, user_name, metadata, parent
FROM keeld.waits w JOIN keeld.sessions s USING (sid)
WHERE key = $2 AND tool_call IS NOT NULL AND tenant = $1
  AND $3 = EXISTS (SELECT FROM keeld.transient_sessions WHERE sid = s.sid)
LIMIT 1;

-- name: pending_tool_calls
-- `tool_call` and `worker` stay out of WHERE, where they would admit indexes of all sessions' waits.
SELECT n, coalesce(calls, '{}') AS calls, worker
FROM unnest($1::bigint[]) WITH ORDINALITY AS wanted (sid, n), LATERAL (
    SELECT array_agg(tool_call::text ORDER BY deadline, key) FILTER (WHERE tool_call IS NOT NULL) AS calls,
           min(worker) AS worker
    FROM keeld.waits WHERE sid = wanted.sid AND status = 'open'
) found;

-- name: overdue_waits
SELECT sid, run_id, key FROM (
    SELECT 0::bigint, NULL::uuid, '', NULL::timestamptz
    UNION ALL TABLE code.open_waits_of_*
) AS waits (sid, run_id, key, deadline)
WHERE deadline <= now() LIMIT $1;
