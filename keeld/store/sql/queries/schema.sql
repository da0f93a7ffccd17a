-- name: lock_schema
SELECT pg_advisory_xact_lock(1801807212, 1);

-- name: has_ledger
SELECT to_regclass('keeld.migrations') IS NOT NULL;

-- name: create_ledger
-- A keeld whose newest migration is `compatible_with` or later still works after this one.
CREATE SCHEMA IF NOT EXISTS keeld;
CREATE TABLE keeld.migrations (
    version         integer PRIMARY KEY,
    name            text NOT NULL,
    compatible_with integer NOT NULL,
    applied_at      timestamptz NOT NULL DEFAULT now()
);

-- name: read_ledger
SELECT coalesce(max(version), 0), coalesce(max(compatible_with), 0) FROM keeld.migrations;

-- name: record_migration
INSERT INTO keeld.migrations (version, name, compatible_with) VALUES ($1, $2, $3);

-- name: has_code
SELECT to_regnamespace($1) IS NOT NULL;

-- name: server_settings
SELECT current_setting('server_version_num')::integer, current_setting('server_encoding'),
       current_setting('fsync') = 'on' AND current_setting('synchronous_commit') <> 'off';

-- name: check_schema
SELECT max(compatible_with), (SELECT epoch FROM keeld.sessions LIMIT 0),
       (SELECT seq FROM keeld.events LIMIT 0), (SELECT key FROM code.connected LIMIT 0)
FROM keeld.migrations;
