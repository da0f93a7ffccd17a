-- The indexes of open waits. A plan that is cached while few waits are open finds them all equally
-- cheap, and may later read every open wait through the wrong index. So each index's condition names
-- its first column, and only a query that compares that column can use the index.
--
-- compatible with: 9

DROP INDEX keeld.decisions_due, keeld.decisions_open, keeld.subagents_due, keeld.waits_due, keeld.waits_in_use;

CREATE INDEX decisions_due ON keeld.decisions (deadline) WHERE status = 'open' AND deadline IS NOT NULL;
CREATE INDEX decisions_open ON keeld.decisions (sid, run_id) WHERE status = 'open' AND sid IS NOT NULL;
CREATE INDEX subagents_due ON keeld.subagents (deadline) WHERE status = 'running' AND deadline IS NOT NULL;
CREATE INDEX waits_due ON keeld.waits (deadline) WHERE status = 'open' AND deadline IS NOT NULL;
CREATE INDEX waits_in_use ON keeld.waits (sid) WHERE (status = 'open' OR result IS NOT NULL) AND sid IS NOT NULL;
