-- The outbox of the webhooks. The setting `keeld.webhooks` lists those of the node that sent the
-- batch, so there is no copy of the configuration to keep up to date.

-- Posts the session's last event to each webhook that wants it.
CREATE FUNCTION code.post(s keeld.sessions, kind text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO keeld.outbox (webhook, sid, seq, due_at, expires_at)
    SELECT name, s.sid, s.last_seq, s.updated_at, s.updated_at + life_ms * interval '1 ms'
    FROM jsonb_to_recordset(current_setting('keeld.webhooks')::jsonb)
        AS (name text, events text[], tenants uuid[], life_ms bigint)
    WHERE kind = ANY(events) AND (tenants IS NULL OR s.tenant = ANY(tenants));
    IF FOUND THEN
        PERFORM code.announce('h');
    END IF;
END $$;

-- Ends a try, for good unless there is a `retry_ms`. A row that is locked is another's by now.
CREATE FUNCTION code.op_end_try(me code.caller, before keeld.sessions, op jsonb)
RETURNS jsonb LANGUAGE plpgsql AS $$
DECLARE
    delivery uuid := op->>'id';
BEGIN
    PERFORM FROM keeld.outbox WHERE id = delivery FOR UPDATE SKIP LOCKED;
    IF NOT FOUND THEN
        RETURN '{"status": "taken"}';
    ELSIF op->>'retry_ms' IS NULL THEN
        DELETE FROM keeld.outbox WHERE id = delivery;
    ELSE
        UPDATE keeld.outbox SET due_at = now() + (op->'retry_ms')::bigint * interval '1 ms'
        WHERE id = delivery AND tries = (op->'tries')::integer;
    END IF;
    RETURN '{"status": "ended"}';
END $$;
