-- name: read_decision
SELECT code.decision_text(d) FROM keeld.decisions d WHERE sid = $1 AND id = $2;

-- name: decision_by_request
SELECT code.decision_text(d) FROM keeld.decisions d WHERE sid = $1 AND request_id = $2;

-- name: list_decisions
SELECT serial, code.decision_text(d) FROM keeld.decisions d
WHERE tenant = $1 AND serial > $2 {filters}
  AND (SELECT true FROM keeld.sessions WHERE sid = d.sid)  -- not erased
ORDER BY serial
LIMIT $3;

-- name: overdue
-- Decisions that have timed out, and parked sub-agents whose time is up.
(SELECT sid, id FROM keeld.decisions WHERE status = 'open' AND deadline <= now() LIMIT $1)
UNION ALL
(SELECT sid, NULL FROM keeld.subagents a
 WHERE status = 'running' AND deadline <= now()
   AND (SELECT status FROM keeld.sessions WHERE sid = a.sid) = 'waiting'
 LIMIT $1);

-- name: list_subagents
SELECT a.sid, s.id, s.agent, p.id AS parent_id, a.task, a.status, a.started_at, a.ended_at, a.result
FROM keeld.subagents a
JOIN keeld.sessions s ON s.sid = a.sid
JOIN keeld.sessions p ON p.sid = a.parent
WHERE a.tenant = $1 AND a.sid < $2 {filters}
ORDER BY a.sid DESC
LIMIT $3;
