-- Erasing a session. One commit deletes its row and those of its descendants, which hides them
-- from readers and fences their owners. `purge` then deletes the bulk.

-- Locks a session and all its descendants. NULL if one is busy.
CREATE FUNCTION code.lock_subtree(root bigint, OUT held bigint[])
LANGUAGE plpgsql SET lock_timeout = '25ms' AS $$
DECLARE
    level bigint[] := ARRAY[root];
BEGIN
    held := '{}';
    WHILE level <> '{}' LOOP  -- from the top, since a session that is locked cannot spawn
        PERFORM FROM keeld.sessions WHERE sid = ANY(level) ORDER BY sid FOR UPDATE;
        held := held || level;
        level := ARRAY(SELECT sid FROM keeld.subagents WHERE parent = ANY(level));
    END LOOP;
EXCEPTION WHEN lock_not_available THEN
    held := NULL;
END $$;

CREATE FUNCTION code.root_of(INOUT member bigint) LANGUAGE plpgsql STABLE AS $$
DECLARE
    elder bigint;
BEGIN
    LOOP
        SELECT parent INTO elder FROM keeld.sessions WHERE sid = member;
        EXIT WHEN elder IS NULL;
        member := elder;
    END LOOP;
END $$;

CREATE FUNCTION code.is_in_use(sids bigint[], since timestamptz) RETURNS boolean LANGUAGE sql
RETURN EXISTS (
        SELECT FROM keeld.sessions
        WHERE sid = ANY(sids) AND (code.is_active(status) OR updated_at >= since)
    )
    OR EXISTS (SELECT FROM keeld.decisions WHERE sid = ANY(sids) AND status = 'open')
    OR EXISTS (SELECT FROM keeld.outbox WHERE sid = ANY(sids));

-- With `unused_ms`, only if nothing that would be erased has been in use for so long.
CREATE FUNCTION code.op_erase(me code.caller, before keeld.sessions, op jsonb)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    since  timestamptz := now() - (op->>'unused_ms')::bigint * interval '1 ms';
    family bigint[] := code.lock_subtree(before.sid);
    elder  keeld.sessions := code.await_row(before.parent);
    waiter uuid;
    news   text;
BEGIN
    IF family IS NULL OR elder.sid IS DISTINCT FROM before.parent THEN
        RETURN '{"status": "busy"}';
    ELSIF since IS NOT NULL AND (code.is_active(elder.status) OR code.is_in_use(family, since)) THEN
        RETURN '{"status": "kept"}';
    END IF;

    WITH gone AS (
        DELETE FROM keeld.sessions WHERE sid = ANY(family) RETURNING sid, status, epoch
    ), noted AS (
        INSERT INTO keeld.erasures SELECT sid FROM gone
    )
    SELECT string_agg(
        concat('x', sid, CASE WHEN status = 'running' THEN concat(' c', sid, ':', epoch) END), ' '
    ) INTO news FROM gone;
    PERFORM code.announce(news);
    DELETE FROM keeld.decisions WHERE sid = ANY(family) AND status = 'open';
    DELETE FROM keeld.subagents WHERE parent = ANY(family);

    -- The parent keeps the key, and only that, so that it does not spawn this child again.
    UPDATE keeld.subagents SET status = 'erased', task = 'null', result = NULL
    WHERE sid = before.sid RETURNING parent_run INTO waiter;
    IF waiter = elder.run_id THEN
        PERFORM code.save(code.nudge(elder));
    END IF;
    RETURN '{"status": "erased"}';
END $$;

-- Deletes about `most` of the rows that erased sessions have left, and says how many it was.
CREATE FUNCTION code.purge(most integer, most_bytes bigint, OUT purged integer)
LANGUAGE plpgsql SET enable_seqscan = off SET jit = off SET lock_timeout = '2s' AS $$
DECLARE
    gone  bigint;
    n     integer;
    bytes bigint;
BEGIN
    purged := 0;
    FOR gone IN SELECT sid FROM keeld.erasures ORDER BY sid LIMIT 100 FOR UPDATE SKIP LOCKED LOOP
        DELETE FROM keeld.outbox WHERE id = ANY(ARRAY(
            SELECT id FROM keeld.outbox WHERE sid = gone LIMIT most - purged
        ));
        GET DIAGNOSTICS n = ROW_COUNT;
        purged := purged + n;

        DELETE FROM keeld.decisions WHERE id = ANY(ARRAY(
            SELECT id FROM keeld.decisions WHERE sid = gone LIMIT most - purged
        ));
        GET DIAGNOSTICS n = ROW_COUNT;
        purged := purged + n;

        WITH deleted AS (
            DELETE FROM keeld.events WHERE sid = gone AND seq <= (
                SELECT max(seq) FROM (
                    SELECT seq, sum(size) OVER (ORDER BY seq) - size AS earlier
                    FROM keeld.events WHERE sid = gone ORDER BY seq LIMIT most - purged
                ) page WHERE earlier < most_bytes
            )
            RETURNING size
        )
        SELECT count(*), coalesce(sum(size), 0) INTO n, bytes FROM deleted;
        purged := purged + n;
        most_bytes := most_bytes - bytes;
        EXIT WHEN purged >= most OR most_bytes <= 0;

        DELETE FROM keeld.erasures WHERE sid = gone;
        purged := purged + 1;
    END LOOP;
END $$;
