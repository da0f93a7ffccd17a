"""What a PostgreSQL server holds, read with psql and with nothing of keeld."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

from tests.support.postgres import sql

_ROWS = (
    "SELECT s.id, seq, kind, payload, e.run_id, extract(epoch FROM at)"
    " FROM keeld.events e JOIN keeld.sessions s USING (sid) WHERE {} ORDER BY sid, seq"
)


class Row(NamedTuple):
    seq: int
    kind: str
    payload: dict[str, Any]
    run: str
    at: float


def read_logs(database: str, condition: str = "true") -> dict[str, list[Row]]:
    logs = defaultdict[str, list[Row]](list)
    for id, seq, kind, payload, run, at in sql(database, _ROWS.format(condition)):
        logs[id].append(Row(int(seq), kind, json.loads(payload), run, float(at)))
    return dict(logs)


def read_heads(database: str) -> dict[str, Row | None]:
    """Each session with its last event, except the empty transient ones. A standard protocol's
    session is transient until its input is committed, and expires if a standby lacks that."""
    kept = "last_seq > 0 OR sid NOT IN (SELECT sid FROM keeld.transient_sessions)"
    last = read_logs(database, "seq = s.last_seq")
    return {
        id: last[id][0] if id in last else None
        for [id] in sql(database, f"SELECT id FROM keeld.sessions WHERE {kept}")
    }


@dataclass
class Loss:
    """What a primary had committed, and its asynchronous standby lacked."""

    sessions: set[str] = field(default_factory=set)
    events: list[tuple[str, Row]] = field(default_factory=list)
    cancelling: set[str] = field(default_factory=set)  # sessions; a cancel is not yet an event
    firings: set[str] = field(default_factory=set)

    @classmethod
    def read(cls, primary: str, heads: dict[str, Row | None], firings: set[str]) -> Self:
        """`heads` and `firings` are the standby's."""
        sessions = sql(primary, "SELECT id, last_seq, doomed FROM keeld.sessions")
        kept = {id: head.seq for id, head in heads.items() if head}
        ahead = ",".join(id for id, seq, _ in sessions if int(seq) > kept.get(id, 0))
        logs = read_logs(primary, f"s.id = ANY('{{{ahead}}}')")
        return cls(
            {id for id, _, _ in sessions} - heads.keys(),
            [(id, row) for id, log in logs.items() for row in log[kept.get(id, 0) :]],
            {id for id, _, doomed in sessions if int(doomed)},
            cls.read_firings(primary) - firings,
        )

    @staticmethod
    def read_firings(database: str) -> set[str]:
        return {key for [key] in sql(database, "SELECT key FROM keeld.firings")}

    def add(self, other: "Loss") -> None:
        self.sessions |= other.sessions
        self.events += other.events
        self.cancelling |= other.cancelling
        self.firings |= other.firings


@dataclass
class Promotion:
    heads: dict[str, Row | None]  # of the standby, just before
    loss: Loss  # empty for a synchronous standby, which may lose nothing that was acknowledged
    resumed_after: float  # seconds until every node answered, and every unfinished run went on
    went_back: bool  # a node wrote to the former primary afterwards


def lost_ends(promotions: list[Promotion]) -> dict[str, set[str]]:
    """By session, the runs whose `run.finished` a standby lacked."""
    runs = defaultdict[str, set[str]](set)
    for promotion in promotions:
        for id, row in promotion.loss.events:
            if row.kind == "run.finished":
                runs[id].add(row.run)
    return dict(runs)
