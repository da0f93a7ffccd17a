-- name: hold_schedules
-- A node imposes a schedule once, when that is new to it ($3), and starts it from now unless it is
-- the one already in force. After that it only takes over from nodes that have fallen silent.
INSERT INTO keeld.triggers AS t (uid, schedule, through, held_at)
SELECT uid, schedule, statement_timestamp(), statement_timestamp()
FROM unnest($1::uuid[], $2::text[]) AS mine (uid, schedule) ORDER BY uid
ON CONFLICT (uid) DO UPDATE SET
    schedule = excluded.schedule, held_at = excluded.held_at, dropped = false,
    through = CASE
        WHEN t.schedule = excluded.schedule AND NOT (t.dropped AND t.uid = ANY($3)) THEN t.through
        WHEN t.uid = ANY($3) THEN greatest(t.through, excluded.through)
        ELSE greatest(t.through, t.held_at)
    END
WHERE t.schedule = excluded.schedule OR t.uid = ANY($3) OR t.held_at < excluded.held_at - $4::interval;

-- name: drop_other_schedules
UPDATE keeld.triggers SET dropped = true WHERE uid IN (
    SELECT uid FROM keeld.triggers WHERE uid <> ALL($1::uuid[]) AND NOT dropped
    ORDER BY uid FOR UPDATE
);

-- name: read_triggers
SELECT uid, statement_timestamp(), schedule, through, coalesce(fires, 0), coalesce(failures, 0)
FROM unnest($1::uuid[]) AS wanted (uid) LEFT JOIN keeld.triggers USING (uid);

-- name: read_audit
SELECT uid, f.* FROM unnest($1::uuid[]) AS wanted (uid), LATERAL (
    SELECT at, source, status, key, session, seq, reason, error
    FROM keeld.firings WHERE trigger = uid ORDER BY serial DESC LIMIT $2
) f;

-- name: read_firing
SELECT * FROM keeld.firings WHERE trigger = $1 AND key = $2;

-- name: delay_firing
UPDATE keeld.firings SET delayed = true WHERE trigger = $1 AND key = $2 AND NOT delayed;

-- name: take_firings
-- The first pending firing of each session, unless some node has it in hand.
UPDATE keeld.firings SET retry_at = clock_timestamp() + interval '2 seconds'
WHERE (trigger, key) IN (
    SELECT trigger, key FROM keeld.firings f
    WHERE status = 'pending' AND retry_at <= clock_timestamp() AND NOT EXISTS (
        SELECT FROM keeld.firings
        WHERE tenant = f.tenant AND session = f.session AND status = 'pending' AND serial < f.serial
    )
    ORDER BY retry_at LIMIT $1 FOR UPDATE SKIP LOCKED
)
RETURNING *;
