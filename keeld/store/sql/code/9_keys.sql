-- Tenants' bearer keys.

CREATE FUNCTION code.op_revoke_key(me code.caller, before keeld.sessions, op jsonb)
RETURNS jsonb LANGUAGE plpgsql AS $$
BEGIN
    UPDATE keeld.keys SET revoked_at = coalesce(revoked_at, now())
    WHERE id = (op->>'id')::uuid AND tenant = (op->>'tenant')::uuid;
    IF NOT FOUND THEN
        RETURN '{"status": "missing"}';
    END IF;
    PERFORM code.announce(concat('k', op->>'id'));
    RETURN '{"status": "revoked"}';
END $$;
