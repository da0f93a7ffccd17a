"""Compares what clients were told, and what tools did, with the rows in PostgreSQL.

It imports nothing of keeld, and reads the tables with psql. What an asynchronous standby lacked
when it was promoted is known exactly, and only that may be missing.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import takewhile
from typing import Self

from scripts.faults.clients import Told
from scripts.faults.stored import Loss, Promotion, Row, read_logs
from tests.support.postgres import sql

# The one failure that faults may cause; see "When things fail" in docs/concepts.md.
TOO_MANY_DEATHS = "nodes in a row died"
RESUME_WITHIN = 10.0
NAP_SECONDS = 1
STILL_SEEN = "I see an input that was replaced."


@dataclass
class Evidence:
    told: Told
    logs: dict[str, list[Row]]
    parents: dict[str, str]
    effects: list[tuple[str, str]]  # tool and name, once for each time that it ran
    promotions: list[Promotion]
    lost: Loss  # in all of them

    @classmethod
    def gather(cls, told: Told, database: str, effects: str, promotions: list[Promotion]) -> Self:
        sessions = sql(
            database,
            "SELECT id, (SELECT id FROM keeld.sessions WHERE sid = s.parent) FROM keeld.sessions s",
        )
        logs: dict[str, list[Row]] = {id: [] for id, _ in sessions}
        logs |= read_logs(database)
        lost = Loss()
        for promotion in promotions:
            lost.add(promotion.loss)
        ran = [(tool, name) for tool, name in map(str.split, effects.splitlines())]
        return cls(
            told, logs, {id: parent for id, parent in sessions if parent}, ran, promotions, lost
        )

    def of_kind(self, kind: str) -> Iterator[tuple[str, Row]]:
        return ((id, row) for id, log in self.logs.items() for row in log if row.kind == kind)

    def lost_of_kind(self, kind: str) -> Iterator[tuple[str, Row]]:
        return ((id, row) for id, row in self.lost.events if row.kind == kind)

    def ever_of_kind(self, kind: str) -> list[tuple[str, Row]]:
        return [*self.of_kind(kind), *self.lost_of_kind(kind)]


def check(evidence: Evidence) -> list[str]:
    checks = (
        _gaps,
        _inputs,
        _streams,
        _fronts,
        _replies,
        _endings,
        _tools,
        _steps,
        _approvals,
        _once_only,
        _waits,
        _edits,
        _forks,
        _promotions,
    )
    return [*evidence.told.surprises, *(problem for each in checks for problem in each(evidence))]


def _gaps(it: Evidence) -> Iterator[str]:
    for id, log in it.logs.items():
        if [row.seq for row in log] != list(range(1, len(log) + 1)):
            yield f"gap: the log of {id}"


def _promotions(it: Evidence) -> Iterator[str]:
    for number, promotion in enumerate(it.promotions, 1):
        for id, head in promotion.heads.items():
            if id not in it.logs or (head and it.logs[id][head.seq - 1 : head.seq] != [head]):
                yield f"lost though the standby had it: {id}, in promotion {number}"
        if promotion.resumed_after > RESUME_WITHIN:
            yield f"slow to resume: {promotion.resumed_after:.1f} s after promotion {number}"
        if promotion.went_back:
            yield f"wrote to a former primary: after promotion {number}"


def _inputs(it: Evidence) -> Iterator[str]:
    absent = {id for id in it.told.sessions if id not in it.logs} | it.told.missing
    yield from (f"lost session: {id}" for id in absent - it.lost.sessions)
    lost = {(id, row.seq, row.run) for id, row in it.lost_of_kind("user.message")}
    lost_replies = {(row.run, _text(row)) for _, row in it.lost_of_kind("assistant.message")}
    lost_ends = {row.run for _, row in it.lost_of_kind("run.finished")}
    for id, text, receipt in it.told.inputs:
        log, run = it.logs.get(id, []), receipt["runId"]
        stored = [(row.seq, row.run) for row in log if row.payload.get("text") == text]
        if not stored and (id, receipt["seq"], run) in lost:
            continue
        if stored != [(receipt["seq"], run)]:
            yield f"lost or doubled input: {id} was told {receipt}, and has {stored}"
        elif receipt.get("runStatus") == "done":
            said = [_text(row) for row in log if (row.kind, row.run) == ("assistant.message", run)]
            was_true = run in lost_ends and (run, receipt["reply"]) in lost_replies
            if said[-1:] != [receipt["reply"]] and not was_true:
                yield f"wrong reply: {id} was told {receipt['reply']!r}, and has {said}"


def _streams(it: Evidence) -> Iterator[str]:
    """A connection that has delivered a lost event must rewind before it delivers a new one."""
    lost = defaultdict[str, list[object]](list)
    for id, row in it.lost.events:
        lost[id].append(row[:3])
    for id, frames in it.told.frames.items():
        log, is_stale = [row[:3] for row in it.logs.get(id, [])], False
        for index, frame in enumerate(frames):
            is_stale &= index not in it.told.connected_at.get(id, ())
            is_stale |= log[index : index + 1] != [frame]
            if frame[0] != index + 1 or (is_stale and frame not in lost[id]):
                yield f"wrong stream: {id} at {index + 1} of {[frame[:2] for frame in frames]}"
                break


def _fronts(it: Evidence) -> Iterator[str]:
    """However often it was sent, a turn is one input, and its client was shown its reply. Text that
    a protocol has marked as void may come before that."""
    stored, runs = Counter[str](), {}
    for _, row in it.of_kind("user.message"):
        stored[row.payload["text"]] += 1
        runs[row.payload["text"]] = row.run
    lost = {row.payload["text"] for _, row in it.lost_of_kind("user.message")}
    failed = {row.run for _, row in it.of_kind("run.finished") if not _is_done(row)}
    for turn in it.told.front_turns:
        if stored[turn.text] != 1 and (stored[turn.text] or turn.text not in lost):
            yield f"lost or doubled input: {turn} is stored {stored[turn.text]} times"
        elif turn.shown is None and runs.get(turn.text) not in failed:
            yield f"unanswered client: {turn}"
        elif turn.shown is not None and not turn.shown.endswith(f"so much for {turn.text[4:]}"):
            yield f"wrong reply: {turn}"


def _replies(it: Evidence) -> Iterator[str]:
    """Each model call answers inputs that none has answered, or else the results just before it."""
    for id, log in it.logs.items():
        answered, owed = Counter[int](), False
        for row in log:
            if row.kind == "assistant.message":
                answered.update(inputs := row.payload["inputSeqs"])
                if any(answered[seq] > 1 for seq in inputs) or not (inputs or owed):
                    yield f"doubled reply: {id} at {row.seq}"
                owed = False
            owed |= row.kind == "tool.result"
        done = {row.run for row in log if row.payload.get("status") == "done"}
        for row in log:
            if row.kind == "user.message" and row.run in done and not answered[row.seq]:
                yield f"unanswered input: {id} at {row.seq}"


def _endings(it: Evidence) -> Iterator[str]:
    ended = {}
    for id, log in it.logs.items():
        runs = defaultdict[str, list[Row]](list)
        for row in log:
            runs[row.run].append(row)
        for run, rows in runs.items():
            ends = [row for row in rows if row.kind == "run.finished"]
            if not ends:
                yield f"stuck run: {id} at {rows[-1].seq}"
            elif ends != rows[-1:] or ends[0].payload["runId"] != run:
                yield f"write after the end: {id} at {rows[-1].seq}"
            else:
                ended[id, run] = ends[0].payload
    failed = {id for (id, _), end in ended.items() if end["status"] == "failed"}
    for (id, run), end in ended.items():
        source, _ = it.told.forks.get(id, (id, 0))
        parent = it.parents.get(id)
        may_cancel = bool({source, parent} & it.told.cancels_sent) or parent in failed
        may_cancel |= id != source and end["stopReason"] == "forked"
        if (end["status"] == "failed" and TOO_MANY_DEATHS not in end["error"]) or (
            end["status"] == "cancelled" and not may_cancel
        ):
            yield f"needless end: run {run} of {id}: {end}"
    cut_short = {row.run for _, row in it.lost.events}
    for id, run in it.told.cancels:
        may_be_lost = run in cut_short or id in it.lost.cancelling
        if ended.get((id, run), {}).get("status") != "cancelled" and not may_be_lost:
            yield f"lost cancel: run {run} of {id}"


def _tools(it: Evidence) -> Iterator[str]:
    times = Counter(effect for effect in it.effects if effect[0] != "step")
    calls = _calls(it.of_kind("assistant.message"))
    every_call = _calls(it.ever_of_kind("assistant.message"))
    started = {every_call.get(_call_of(id, row)) for id, row in it.ever_of_kind("tool.started")}
    lost = Counter(every_call.get(_call_of(id, row)) for id, row in it.lost_of_kind("tool.started"))
    for effect, count in times.items():
        if effect[0] != "look" and count > 1 + lost[effect]:
            yield f"repeated tool: {effect} ran {count} times"
        if effect[0] != "look" and effect not in started:
            yield f"unrecorded tool: {effect} ran with no tool.started"
    results = Counter[tuple[str, str]]()
    for id, row in it.of_kind("tool.result"):
        results[call := _call_of(id, row)] += 1
        if _text(row).startswith("did ") and not times[calls.get(call, ("", ""))]:
            yield f"invented result: {id} at {row.seq}"
    for call in calls.keys() | results.keys():
        if results[call] != 1 or call not in calls:
            yield f"not one result: {call} has {results[call]}"


def _steps(it: Evidence) -> Iterator[str]:
    """A worker's step has the name of its effect."""
    started = {row.payload["name"] for _, row in it.ever_of_kind("step.started")}
    lost = Counter(row.payload["name"] for _, row in it.lost_of_kind("step.started"))
    for name, count in Counter(name for tool, name in it.effects if tool == "step").items():
        if count > 1 + lost[name]:
            yield f"repeated step: {name} ran {count} times"
        if name not in started:
            yield f"unrecorded step: {name} ran with no step.started"


def _approvals(it: Evidence) -> Iterator[str]:
    answered = [(id, row.payload) for id, row in it.of_kind("decision.answered")]
    stored = Counter((id, it["decisionId"], it["answer"]["optionId"]) for id, it in answered)
    lost = [(id, row.payload) for id, row in it.lost_of_kind("decision.answered")]
    lost_answers = {(id, each["decisionId"], each["answer"]["optionId"]) for id, each in lost}
    for answer in it.told.answers:
        if stored[answer] > 1 or not (stored[answer] or answer in lost_answers):
            yield f"lost answer: {answer}"
    lost_decisions = {row.payload.get("decisionId") for _, row in it.lost.events}
    yield from (f"lost decision: {id}" for id in it.told.missing_decisions - lost_decisions)
    approved = {
        each["toolCall"]["arguments"].get("name")
        for _, each in answered + lost
        if each["answer"]["optionId"] == "approve"
    }
    for tool, name in it.effects:
        if tool == "risk" and name not in approved:
            yield f"unapproved tool: {name}"


def _once_only(it: Evidence) -> Iterator[str]:
    """A firing is one input, and a sub-agent's task is given once."""
    inputs = [(id, row.payload) for id, row in it.of_kind("user.message")]
    keys = [(id, each["trigger"]["idempotencyKey"]) for id, each in inputs if "trigger" in each]
    for firing in it.told.firings:
        key = firing["idempotencyKey"]
        if (firing["sessionId"], key) not in keys and key not in it.lost.firings:
            yield f"lost firing: {firing}"
    tasks = [each["text"] for _, each in inputs if "subagent" in each]
    for what, names in (("firing", [key for _, key in keys]), ("sub-agent", tasks)):
        yield from (f"doubled {what}: {name}" for name, n in Counter(names).items() if n > 1)


def _waits(it: Evidence) -> Iterator[str]:
    """In a run that ended well, each sleep took its time and each fetch has its own result."""
    done = {(id, row.run) for id, row in it.of_kind("run.finished") if _is_done(row)}
    calls = _calls(it.of_kind("assistant.message"))
    for id, log in it.logs.items():
        called_at = 0.0
        for row in log:
            if row.kind == "assistant.message":
                called_at = row.at
            elif row.kind == "tool.result" and (id, row.run) in done:
                tool, name = calls.get(_call_of(id, row), ("", ""))
                if tool == "fetch" and _text(row) != f"fetched {name}":
                    yield f"wrong client result: {id} at {row.seq}"
                if tool == "sleep" and (row.payload["isError"] or row.at < called_at + NAP_SECONDS):
                    yield f"wrong sleep: {id} at {row.seq}"


def _edits(it: Evidence) -> Iterator[str]:
    cut_short = {id for id, _ in it.lost.events}
    yield from (f"refused edit: {id}" for id in it.told.refused_edits - cut_short)
    for id, row in it.of_kind("assistant.message"):
        if _text(row) == STILL_SEEN:
            yield f"ignored edit: {id} at {row.seq}"


def _forks(it: Evidence) -> Iterator[str]:
    """A fork is its source's log but for the decisions, and then only the ends of what was open."""
    cut_short = {id for id, _ in it.lost.events}
    for id, (source, least) in it.told.forks.items():
        if id in it.logs:
            original, log = it.logs.get(source, []), it.logs[id]
            copied = len(list(takewhile(_is_copy, zip(original, log, strict=False))))
            runs = {row.run for row in original}
            rest = [row for row in log[copied:] if row.run in runs]
            is_short = copied < least and source not in cut_short
            if is_short or not all(_is_closing(row, original) for row in rest):
                yield f"wrong fork: {id} of {source} at {copied + 1}"


def _is_copy(rows: tuple[Row, Row]) -> bool:
    original, copy = rows
    return copy.kind == "omitted" if original.kind.startswith("decision.") else original == copy


def _is_closing(row: Row, original: list[Row]) -> bool:
    """An edit or a cancel that the source had accepted takes effect in the fork too."""
    in_source = [each.payload for each in original if each.run == row.run]
    if row.kind == "history.replaced":
        return any("replaceSeq" in payload for payload in in_source)
    if row.kind == "run.finished" and row.payload["stopReason"] == "cancelled":
        return in_source[-1].get("status") == "cancelled"
    return bool(row.payload.get("isError")) or row.payload.get("stopReason") == "forked"


def _is_done(end: Row) -> bool:
    return bool(end.payload["status"] == "done")


def _calls(replies: Iterable[tuple[str, Row]]) -> dict[tuple[str, str], tuple[str, str]]:
    return {
        (id, block["id"]): (block["name"], block["arguments"].get("name", ""))
        for id, row in replies
        for block in row.payload["content"]
        if block["type"] == "toolCall"
    }


def _call_of(session: str, row: Row) -> tuple[str, str]:
    return session, row.payload["toolCallId"]


def _text(row: Row) -> str:
    return "".join(block.get("text", "") for block in row.payload["content"])
