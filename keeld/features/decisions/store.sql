-- Decisions, a kind of wait whose key is the request id. Each change is an event in the log.

CREATE VIEW code.open_waits_of_decisions AS
SELECT sid, run_id, request_id, deadline FROM keeld.decisions WHERE status = 'open';

-- Put together as text, since the operators for json stumble over \u0000.
CREATE FUNCTION code.decision_text(d keeld.decisions) RETURNS text LANGUAGE sql STABLE
RETURN concat(left(d.question::text, -1), ',"status":"', d.status, '"',
              ',"answer":' || d.answer::text, '}');

CREATE FUNCTION code.record_decision(INOUT s keeld.sessions, d keeld.decisions)
LANGUAGE plpgsql AS $$
BEGIN
    s := code.append(s, d.run_id, jsonb_build_array(jsonb_build_array(
        CASE d.status WHEN 'open' THEN 'decision.opened' WHEN 'answered' THEN 'decision.answered'
                      ELSE 'decision.closed' END,
        code.decision_text(d)
    )));
    IF s.agent LIKE 'external:%' THEN  -- its host has no run that could be woken
        PERFORM code.notify(concat('a', s.sid));
    END IF;
END $$;

CREATE FUNCTION code.open_wait_decision(INOUT s keeld.sessions, wait jsonb) LANGUAGE plpgsql AS $$
DECLARE
    d keeld.decisions;
BEGIN
    INSERT INTO keeld.decisions (id, tenant, sid, run_id, request_id, deadline, question)
    VALUES ((wait->'details'->>'id')::uuid, s.tenant, s.sid,
            CASE WHEN (wait->'holds_run')::boolean THEN s.run_id END, wait->>'key',
            clock_timestamp() + (wait->'timeout_ms')::bigint * interval '1 ms',
            (wait->'details'->>'question')::json)
    ON CONFLICT (sid, request_id) DO NOTHING
    RETURNING * INTO d;
    IF FOUND THEN
        s := code.record_decision(s, d);
    END IF;
END $$;

CREATE FUNCTION code.end_wait_decision(INOUT s keeld.sessions, key text, ending text)
LANGUAGE plpgsql AS $$
DECLARE
    d keeld.decisions;
BEGIN
    UPDATE keeld.decisions SET status = ending
    WHERE sid = s.sid AND request_id = key AND status || '' = 'open'
    RETURNING * INTO d;
    IF FOUND THEN
        s := code.record_decision(s, d);
    END IF;
END $$;

-- Closes 100 decisions at most, since more would hold up the other changes of the batch.
CREATE FUNCTION code.cancel_waits_decisions(INOUT waits code.cancelling)
LANGUAGE plpgsql SET enable_bitmapscan = off AS $$
DECLARE
    key  text;
    keys text[] := ARRAY(
        SELECT request_id FROM keeld.decisions
        WHERE sid = (waits.s).sid AND status = 'open' AND (waits.run IS NULL OR run_id = waits.run)
        ORDER BY run_id LIMIT 101
    );
BEGIN
    FOREACH key IN ARRAY keys[:100] LOOP
        waits.s := code.end_wait_decision(waits.s, key, 'cancelled');
        waits.found := true;
    END LOOP;
    IF cardinality(keys) > 100 THEN
        waits.unfinished := 'again';
    END IF;
END $$;

-- A client's decision. Unlike a run's own, it is new work, and so counts towards the quotas.
CREATE FUNCTION code.op_open_decision(me code.caller, before keeld.sessions, op jsonb)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    t       keeld.tenants;
    refusal jsonb;
BEGIN
    IF EXISTS (SELECT FROM keeld.decisions WHERE sid = before.sid AND request_id = op->'wait'->>'key') THEN
        RETURN '{"status": "repeat"}';
    END IF;
    SELECT * INTO t FROM keeld.tenants WHERE id = before.tenant;
    refusal := code.over_quota(t);
    IF refusal IS NOT NULL THEN
        RETURN refusal;
    END IF;
    PERFORM code.count_input(t);
    RETURN code.outcome('opened', before, code.open_wait_decision(before, op->'wait'));
END $$;

-- An answer that comes after the deadline times the decision out.
CREATE FUNCTION code.op_answer(me code.caller, before keeld.sessions, op jsonb)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    s keeld.sessions;
    d keeld.decisions;
BEGIN
    UPDATE keeld.decisions SET
        status = CASE WHEN deadline > now() THEN 'answered' ELSE 'timed_out' END,
        answer = CASE WHEN deadline > now() THEN (op->>'answer')::json END
    WHERE id = (op->>'id')::uuid AND sid = before.sid AND status || '' = 'open'
    RETURNING * INTO d;
    IF NOT FOUND THEN
        RETURN '{"status": "repeat"}';
    END IF;
    s := code.record_decision(before, d);
    IF d.run_id = s.run_id THEN
        s := code.wake_run(s, me, op->'placement');
    END IF;
    RETURN code.outcome(d.status, before, s);
END $$;

-- The decisions with those ids, in that order, until they pass `most_bytes`. If ids are then left,
-- a last row of nulls says so.
CREATE FUNCTION code.decisions_within(ids uuid[], most_bytes integer)
RETURNS TABLE (serial bigint, decision text) LANGUAGE plpgsql STABLE AS $$
DECLARE
    wanted uuid;
BEGIN
    FOREACH wanted IN ARRAY ids LOOP
        SELECT d.serial, code.decision_text(d) INTO serial, decision
        FROM keeld.decisions d WHERE id = wanted AND most_bytes > 0;
        RETURN NEXT;
        EXIT WHEN serial IS NULL;
        most_bytes := most_bytes - octet_length(decision);
    END LOOP;
END $$;

CREATE FUNCTION code.purge_session_decisions(gone bigint, most integer) RETURNS bigint LANGUAGE sql AS $$
    WITH deleted AS (
        DELETE FROM keeld.decisions
        WHERE id = ANY(ARRAY(SELECT id FROM keeld.decisions WHERE sid = gone LIMIT most)) RETURNING 1
    )
    SELECT count(*) FROM deleted
$$;

-- name: read_decision
SELECT code.decision_text(d) FROM keeld.decisions d WHERE sid = $1 AND id = $2;

-- name: decision_by_request
SELECT code.decision_text(d) FROM keeld.decisions d WHERE sid = $1 AND request_id = $2;

-- name: list_decisions
SELECT * FROM code.decisions_within(ARRAY(
    SELECT id FROM keeld.decisions d
    WHERE tenant = $1 AND serial > $2 {filters}
      AND (SELECT true FROM keeld.sessions WHERE sid = d.sid)  -- not erased
    ORDER BY serial
    LIMIT $3
), $4);

-- name: list_users_decisions
SELECT * FROM code.decisions_within(ARRAY(
    SELECT id FROM keeld.decisions
    WHERE sid = ANY(ARRAY(SELECT sid FROM keeld.sessions WHERE tenant = $1 AND user_name = $5))
      AND serial > $2 {filters}
    ORDER BY serial + 0  -- and not by the index of all the tenant's decisions
    LIMIT $3
), $4);
