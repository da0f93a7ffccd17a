-- name: create_tenant
INSERT INTO keeld.tenants AS t (id, name) VALUES ($1, $2)
ON CONFLICT (id) DO UPDATE SET name = t.name
RETURNING name;

-- name: read_tenant
SELECT n, revision, document
FROM unnest($1::uuid[]) WITH ORDINALITY AS wanted (id, n) JOIN keeld.tenants USING (id);

-- name: usage_rows
SELECT session, provider, model,
       sum(input)::bigint, sum(output)::bigint, sum(cache_read)::bigint,
       sum(cache_write)::bigint, sum(reasoning)::bigint
FROM keeld.usage
WHERE tenant = $1 AND at >= $2 AND at < $3
  AND session >= $4 AND (session, provider, model) > ($4, $5, $6)
GROUP BY session, provider, model
ORDER BY session, provider, model
LIMIT $7;

-- name: usage_totals
SELECT sum(input)::bigint, sum(output)::bigint, sum(cache_read)::bigint,
       sum(cache_write)::bigint, sum(reasoning)::bigint
FROM keeld.usage WHERE tenant = $1 AND at >= $2 AND at < $3;

-- name: shared_secret
-- The first node to ask decides the value.
INSERT INTO keeld.secrets AS s (name, value) VALUES ($1, $2)
ON CONFLICT (name) DO UPDATE SET value = s.value
RETURNING value;
