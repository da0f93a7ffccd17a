-- name: purge
SELECT code.purge($1, $2);

-- name: unused_sessions
-- A page of the sessions not updated for $1 ms, from each tenant's part of `sessions_recent`.
WITH page AS (
    SELECT s.*, code.root_of(s.sid) AS root FROM (
        SELECT s.* FROM keeld.tenants t, LATERAL (
            SELECT sid, tenant, id, agent, user_name, metadata, parent, updated_at
            FROM keeld.sessions
            WHERE tenant = t.id AND updated_at < now() - $1::bigint * interval '1 ms'
              AND (updated_at, sid) > (CASE WHEN t.id = $2 THEN $3::timestamptz ELSE '-infinity' END, $4)
            ORDER BY updated_at, sid LIMIT $5
        ) s
        WHERE t.id >= $2
        ORDER BY t.id, s.updated_at, s.sid LIMIT $5
    ) s
)
SELECT *,
    code.is_active((SELECT status FROM keeld.sessions WHERE sid = page.root)) OR root IN (
        SELECT code.root_of(sid) FROM keeld.sessions
        WHERE tenant = ANY(ARRAY(SELECT DISTINCT tenant FROM page))
          AND status IN ('pending', 'running', 'waiting') AND parent IS NOT NULL
    ) AS family_is_active
FROM page ORDER BY tenant, updated_at, sid;
