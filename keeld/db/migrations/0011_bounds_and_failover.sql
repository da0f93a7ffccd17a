-- Running totals of usage, the servers that have held this database, and what bounds a run.
--
-- compatible with: 9

-- The sums of `usage` for each hour, so that a total does not read every model call. Each
-- connection adds to rows of its own (`writer`), so that no commit waits for another.
CREATE TABLE keeld.usage_hours (
    tenant      uuid NOT NULL,
    hour        timestamptz NOT NULL,
    writer      integer NOT NULL,
    input       bigint NOT NULL,
    output      bigint NOT NULL,
    cache_read  bigint NOT NULL,
    cache_write bigint NOT NULL,
    reasoning   bigint NOT NULL,
    PRIMARY KEY (tenant, hour, writer)
) WITH (fillfactor = 50);

-- If the locks that come later cannot be had, find out before the long sum and not after it.
SAVEPOINT probe;
LOCK TABLE keeld.sessions, keeld.nodes, keeld.tenants, keeld.events, keeld.decisions, keeld.subagents,
           keeld.usage, keeld.daily_tokens, keeld.blobs;
ROLLBACK TO probe;

-- The old calls are summed before any table is locked, since that can take long. No call is
-- recorded with so early a time any more.
INSERT INTO keeld.usage_hours
SELECT tenant, date_trunc('hour', at, 'UTC'), 0,
       sum(input), sum(output), sum(cache_read), sum(cache_write), sum(reasoning)
FROM keeld.usage WHERE at < now() - interval '5 minutes'
GROUP BY 1, 2;

-- Every table of release 0.1.0 that this migration or a later one changes. They are locked together,
-- since a running node's statement soon waits for one of them while it holds another.
LOCK TABLE keeld.sessions, keeld.nodes, keeld.tenants, keeld.events, keeld.decisions, keeld.subagents,
           keeld.usage, keeld.daily_tokens, keeld.blobs;

-- A trigger, so that the calls that nodes of an earlier release record are counted too.
CREATE FUNCTION keeld.add_to_usage_hours() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO keeld.usage_hours AS h
    SELECT tenant, date_trunc('hour', at, 'UTC'), pg_backend_pid(),
           sum(input), sum(output), sum(cache_read), sum(cache_write), sum(reasoning)
    FROM added GROUP BY 1, 2
    ON CONFLICT (tenant, hour, writer) DO UPDATE SET
        input = h.input + excluded.input, output = h.output + excluded.output,
        cache_read = h.cache_read + excluded.cache_read,
        cache_write = h.cache_write + excluded.cache_write,
        reasoning = h.reasoning + excluded.reasoning;
    RETURN NULL;
END $$;

CREATE TRIGGER add_to_usage_hours AFTER INSERT ON keeld.usage REFERENCING NEW TABLE AS added
FOR EACH STATEMENT EXECUTE FUNCTION keeld.add_to_usage_hours();

INSERT INTO keeld.usage_hours
SELECT t.id, date_trunc('hour', at, 'UTC'), -1,
       sum(input), sum(output), sum(cache_read), sum(cache_write), sum(reasoning)
FROM keeld.tenants t, LATERAL (
    SELECT * FROM keeld.usage WHERE tenant = t.id AND at >= now() - interval '5 minutes' OFFSET 0
) recent
GROUP BY 1, 2;

-- One row for each start of a PostgreSQL server on this database, be it a restart, a promoted
-- standby or a restored backup. See db/failover.sql.
CREATE TABLE keeld.servers (
    id         text PRIMARY KEY,
    history    text,  -- the same for servers that have all of each other's commits; null if unknown
    first_seen timestamptz NOT NULL DEFAULT clock_timestamp()
);

-- The newest form of the session log that the node can read. Nodes that do not say have form 1.
ALTER TABLE keeld.nodes ADD COLUMN log_format integer NOT NULL DEFAULT 1;

ALTER TABLE keeld.sessions
    ADD COLUMN guides        integer NOT NULL DEFAULT 0,  -- inputs that joined the run, and wait
    ADD COLUMN stalls        integer NOT NULL DEFAULT 0,  -- leases that living owners let expire
                                                          -- since the last progress
    ADD COLUMN unreadable_by integer NOT NULL DEFAULT 0,  -- nodes up to this `log_format` skip it
    ADD COLUMN retrying      json;                        -- the model call that is being retried

CREATE INDEX sessions_with_backlog ON keeld.sessions (tenant) WHERE queue <> '{}' OR guides > 0;
CREATE INDEX decisions_open ON keeld.decisions (sid, run_id) WHERE status = 'open';
