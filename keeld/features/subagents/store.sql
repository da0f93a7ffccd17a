-- Sub-agents, a kind of wait. These functions touch several sessions, in no fixed order. So each
-- takes all its locks before it changes anything, waits only briefly, and otherwise says `busy`.

-- A parent waits for its child's result. A child that is parked also waits for its own deadline.
CREATE VIEW code.open_waits_of_subagents AS
SELECT parent, parent_run, key, NULL::timestamptz FROM keeld.subagents WHERE status = 'running'
UNION ALL
SELECT sid, s.run_id, 'keeld:deadline', deadline FROM keeld.subagents a, LATERAL (
    SELECT run_id FROM keeld.sessions WHERE sid = a.sid AND status = 'waiting' LIMIT 1
) s WHERE status = 'running';

CREATE FUNCTION code.op_spawn(me code.caller, before keeld.sessions, op jsonb)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    child keeld.sessions;
    known bigint;
    t     keeld.tenants;
    refusal jsonb;
BEGIN
    IF code.check_lease(me, before, op) IS NOT NULL THEN
        RETURN code.check_lease(me, before, op);
    END IF;
    SELECT sid INTO known FROM keeld.subagents WHERE parent = before.sid AND key = op->>'key';
    IF FOUND AND NOT EXISTS (SELECT FROM keeld.sessions WHERE sid = known) THEN
        RETURN '{"status": "child_erased"}';
    ELSIF FOUND THEN
        RETURN '{"status": "repeat"}';
    ELSIF before.doomed > 0 THEN
        RETURN '{"status": "run_cancelled"}';
    ELSIF before.depth >= (op->'max_depth')::integer THEN
        RETURN '{"status": "too_deep"}';
    ELSIF (SELECT count(*) FROM keeld.subagents WHERE parent = before.sid AND status = 'running')
            >= (op->'max_children')::integer THEN
        RETURN '{"status": "too_many"}';
    END IF;
    SELECT * INTO t FROM keeld.tenants WHERE id = before.tenant;
    refusal := code.over_quota(t);
    IF refusal IS NOT NULL THEN
        RETURN refusal;
    ELSIF NOT code.has_room(me, t) THEN
        RETURN '{"status": "full"}';
    END IF;

    PERFORM code.count_input(t);
    INSERT INTO keeld.sessions (
        tenant, id, agent, user_name, metadata, title, parent, depth, agent_version, is_pinned
    ) VALUES (
        before.tenant, gen_random_uuid(), op->>'agent', before.user_name, before.metadata,
        op->>'title', before.sid, before.depth + 1,
        CASE WHEN op->>'agent' = before.agent THEN before.agent_version ELSE (op->>'agent_version')::integer END,
        op->>'agent' = before.agent AND before.agent_version IS NOT NULL
    )
    RETURNING * INTO child;
    INSERT INTO keeld.subagents (sid, tenant, parent, parent_run, key, task, deadline, tool_call_id)
    VALUES (child.sid, child.tenant, before.sid,
            CASE WHEN op->'epoch' <> 'null' THEN before.run_id END, op->>'key',
            (op->>'task')::json, (op->>'deadline')::timestamptz, op->>'tool_call_id');
    child := code.release(code.begin_run(child, gen_random_uuid()));
    PERFORM code.save(code.append(child, child.run_id, op->'events', op->>'key'));
    RETURN '{"status": "queued"}';
END $$;

-- Locks the active descendants: all of them, or those that one run waits for. NULL if one is busy.
CREATE FUNCTION code.lock_descendants(root bigint, run uuid, OUT held bigint[])
LANGUAGE plpgsql SET lock_timeout = '25ms' AS $$
DECLARE
    active bigint[];
BEGIN
    held := '{}';
    LOOP  -- one of them may have been spawning another
        active := ARRAY(
            WITH RECURSIVE family (sid) AS (
                SELECT sid FROM keeld.subagents
                WHERE parent = root AND (run IS NULL OR parent_run = run AND status = 'running')
                UNION ALL
                SELECT a.sid FROM family JOIN keeld.subagents a ON a.parent = family.sid
            )
            SELECT sid FROM family
            WHERE code.is_active((SELECT status FROM keeld.sessions WHERE sid = family.sid))
        );
        EXIT WHEN active <@ held;
        PERFORM FROM keeld.sessions WHERE sid = ANY(active) ORDER BY sid FOR NO KEY UPDATE;
        held := active;
    END LOOP;
    held := active;
EXCEPTION WHEN lock_not_available THEN
    held := NULL;
END $$;

-- Cancels the runs of the descendants, and wakes those that are parked. Executors will end those
-- runs, and their waits. It is one statement, since a family can be large.
CREATE FUNCTION code.cancel_waits_subagents(INOUT waits code.cancelling) LANGUAGE plpgsql AS $$
DECLARE
    descendants bigint[] := code.lock_descendants((waits.s).sid, waits.run);
    items       text;
BEGIN
    IF descendants IS NULL THEN
        waits.unfinished := coalesce(waits.unfinished, 'busy');
    ELSIF descendants <> '{}' THEN
        WITH cancelled AS (
            UPDATE keeld.sessions SET
                doomed = 1 + cardinality(queue), nudged = true,
                status = CASE status WHEN 'waiting' THEN 'pending' ELSE status END,
                offered_at = CASE status WHEN 'waiting' THEN clock_timestamp() ELSE offered_at END
            WHERE sid = ANY(descendants)
            RETURNING sid, status, epoch
        )
        SELECT string_agg(
            CASE status WHEN 'running' THEN concat('c', sid, ':', epoch) ELSE concat('w', sid, ':') END, ' '
        ) INTO items FROM cancelled;
        PERFORM code.notify(items);
        waits.found := true;
    END IF;
END $$;

-- Gives the parent its child's result. False, with nothing changed, if the parent's row is busy.
CREATE FUNCTION code.on_run_end_subagents(s keeld.sessions, finish jsonb) RETURNS boolean
LANGUAGE plpgsql AS $$
DECLARE
    parent_row keeld.sessions;
    waiter     uuid;
BEGIN
    IF finish->>'result' IS NULL THEN
        RETURN true;
    END IF;
    parent_row := code.lock_session(s.parent);
    IF parent_row.sid IS NULL AND EXISTS (SELECT FROM keeld.sessions WHERE sid = s.parent) THEN
        RETURN false;
    END IF;
    UPDATE keeld.subagents
    SET status = finish->>'verdict', ended_at = now(), result = (finish->>'result')::json
    WHERE sid = s.sid AND status = 'running'
    RETURNING parent_run INTO waiter;
    IF waiter = parent_row.run_id THEN
        PERFORM code.save(code.wake_run(parent_row));
    END IF;
    RETURN true;
END $$;

CREATE VIEW code.subagent_views AS
SELECT a.sid, s.id, s.agent, p.id AS parent_id, a.task, a.status, a.started_at, a.ended_at, a.result,
       s.tenant, a.parent, a.key, a.tool_call_id, s.status AS run_status,
       EXISTS (SELECT FROM keeld.subagents WHERE parent = a.sid) AS has_subagents
FROM keeld.subagents a
JOIN keeld.sessions s ON s.sid = a.sid
JOIN keeld.sessions p ON p.sid = a.parent;

-- The sub-agents with those sids, in that order, until they pass `most_bytes`. If sids are then
-- left, a last row of nulls says so.
CREATE FUNCTION code.subagents_within(sids bigint[], most_bytes integer)
RETURNS SETOF code.subagent_views LANGUAGE plpgsql STABLE AS $$
DECLARE
    wanted bigint;
    child  code.subagent_views;
BEGIN
    FOREACH wanted IN ARRAY sids LOOP
        SELECT * INTO child FROM code.subagent_views WHERE sid = wanted AND most_bytes > 0;
        RETURN NEXT child;
        EXIT WHEN child.sid IS NULL;
        most_bytes := most_bytes - octet_length(concat(child.task, child.result));
    END LOOP;
END $$;

-- name: list_subagents
SELECT * FROM code.subagents_within(ARRAY(
    SELECT sid FROM keeld.subagents a
    WHERE tenant = $1 AND sid < $2 {filters}
      AND (SELECT true FROM keeld.sessions WHERE sid = a.sid)  -- not erased
    ORDER BY sid DESC
    LIMIT $3
), $4);

-- name: subagent_by_id
SELECT n, found.* FROM unnest($1::uuid[], $2::uuid[]) WITH ORDINALITY AS wanted (tenant, id, n), LATERAL (
    SELECT * FROM code.subagent_views WHERE tenant = wanted.tenant AND id = wanted.id LIMIT 1
) found;

-- name: subagent_by_key
SELECT n, found.* FROM unnest($1::bigint[], $2::text[]) WITH ORDINALITY AS wanted (parent, key, n), LATERAL (
    SELECT * FROM code.subagent_views WHERE parent = wanted.parent AND key = wanted.key LIMIT 1
) found;
