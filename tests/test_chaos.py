"""A short run of scripts/chaos, and proof that its checker sees each kind of damage."""

import copy
import uuid
from dataclasses import replace

import pytest

from keeld.tenants.store import DEFAULT_TENANT
from keeld.wire.sessions import NewSession
from scripts.faults import trial
from scripts.faults.checker import STILL_SEEN, Evidence, _forks, check
from scripts.faults.clients import Told
from scripts.faults.faults import UNPRIVILEGED
from scripts.faults.stored import Loss, Row, read_heads
from tests.support.kernel import new_session, open_kernels

pytestmark = pytest.mark.timeout(300)


@pytest.fixture(scope="module")
def verdict(tmp_path_factory):
    return trial.run(tmp_path_factory.mktemp("chaos"), seed=1, count=len(UNPRIVILEGED))


def test_no_fault_breaks_a_guarantee(verdict):
    assert verdict.faults.keys() == set(UNPRIVILEGED)
    # How long a promotion takes depends on the machine's load, so only scripts/chaos holds to it.
    assert [each for each in verdict.problems if not each.startswith("slow to resume")] == []
    evidence = verdict.evidence  # and there was something to check
    assert evidence.effects and evidence.parents and evidence.told.answers and evidence.told.firings
    assert any(evidence.of_kind("step.finished")) and evidence.told.front_turns
    assert evidence.told.forks and any(evidence.of_kind("history.replaced"))
    assert len(evidence.promotions) == 2 and evidence.lost.events


async def test_a_standby_need_not_keep_a_session_that_is_still_transient(database):
    async with open_kernels(database) as [kernel]:
        lasting, new = await new_session(kernel), NewSession(uuid.uuid4(), "default")
        await kernel.store.create(DEFAULT_TENANT, new, is_transient=True)
    assert read_heads(database) == {str(lasting.id): None}


def last(evidence, kind):
    """A client's log, and its last event of that kind."""
    found = [(id, row) for id, row in evidence.of_kind(kind) if id in evidence.told.sessions]
    return evidence.logs[found[-1][0]], found[-1][1]


def drop_an_event(evidence):
    log, row = last(evidence, "assistant.message")
    log.remove(row)


def drop_an_input(evidence):
    lost = {row.run for _, row in evidence.lost.events}
    session, _, receipt = next(it for it in evidence.told.inputs if it[2]["runId"] not in lost)
    del evidence.logs[session][receipt["seq"] - 1]


def garble_a_front(evidence):
    evidence.told.front_turns.append(replace(evidence.told.front_turns[0], shown="so much"))


def repeat_a_frame(evidence):
    frames = max(evidence.told.frames.values(), key=len)
    frames.insert(1, frames[0])


def reply_twice(evidence):
    log, row = last(evidence, "assistant.message")
    log.insert(log.index(row), row)


def leave_a_run_open(evidence):
    log, row = last(evidence, "run.finished")
    log.remove(row)


def write_late(evidence):
    log, row = last(evidence, "assistant.message")
    log.append(row._replace(seq=len(log) + 1))


def act_twice(evidence):
    evidence.effects += [("act", "again")] * 2


def act_unasked(evidence):
    evidence.effects.append(("risk", "unasked"))


def ignore_a_cancel(evidence):
    evidence.told.cancels.append(("a session", "a run that went on"))


def forget_a_firing(evidence):
    evidence.told.firings.append({"sessionId": "any", "idempotencyKey": "forgotten"})


def lose_what_the_standby_had(evidence):
    session, head = next(it for it in evidence.promotions[0].heads.items() if it[1])
    del evidence.logs[session][head.seq - 1 :]


def end_unanswered(evidence):
    for _, row in evidence.of_kind("assistant.message"):
        row.payload["inputSeqs"] = []


def stream_on_without_a_rewind(evidence):
    session, frames = max(evidence.told.frames.items(), key=lambda it: len(it[1]))
    lost = evidence.logs[session][0]._replace(payload={"text": "lost"})
    evidence.lost.events.append((session, lost))
    frames[0], evidence.told.connected_at[session] = lost[:3], {0}


def results_in_runs_that_ended_well(evidence, tool):
    ends = evidence.of_kind("run.finished")
    done = {row.run for _, row in ends if row.payload["status"] == "done"}
    results = (row for _, row in evidence.of_kind("tool.result") if row.run in done)
    return [row for row in results if row.payload["toolName"] == tool]


def mix_up_client_results(evidence):
    results_in_runs_that_ended_well(evidence, "fetch")[0].payload["content"][0]["text"] += "1"


def wake_early(evidence):
    assert results_in_runs_that_ended_well(evidence, "sleep")
    for log in evidence.logs.values():
        log[:] = [row._replace(at=0) for row in log]


def show_a_replaced_input(evidence):
    last(evidence, "assistant.message")[1].payload["content"] = [
        {"type": "text", "text": STILL_SEEN}
    ]


def change_a_fork(evidence):
    for fork in evidence.told.forks.keys() & evidence.logs.keys():
        for row in evidence.logs[fork][:1]:
            row.payload["text"] = "changed"


def resume_late(evidence):
    evidence.promotions[0].resumed_after = 10.1


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (drop_an_event, "gap"),
        (drop_an_input, "lost or doubled input"),
        (repeat_a_frame, "wrong stream"),
        (garble_a_front, "wrong reply"),
        (reply_twice, "doubled reply"),
        (leave_a_run_open, "stuck run"),
        (write_late, "write after the end"),
        (act_twice, "repeated tool"),
        (act_unasked, "unapproved tool"),
        (ignore_a_cancel, "lost cancel"),
        (forget_a_firing, "lost firing"),
        (lose_what_the_standby_had, "lost though the standby had it"),
        (end_unanswered, "unanswered input"),
        (stream_on_without_a_rewind, "wrong stream"),
        (mix_up_client_results, "wrong client result"),
        (wake_early, "wrong sleep"),
        (show_a_replaced_input, "ignored edit"),
        (change_a_fork, "wrong fork"),
        (resume_late, "slow to resume"),
    ],
)
def test_the_checker_sees_damage(verdict, damage, problem):
    damage(evidence := copy.deepcopy(verdict.evidence))
    assert problem in {each.partition(":")[0] for each in check(evidence)}


@pytest.mark.parametrize(
    ("asked", "source_end", "closing", "is_right"),
    [
        ({}, "done", ("run.finished", "forked"), True),
        ({}, "cancelled", ("run.finished", "cancelled"), True),
        ({}, "done", ("run.finished", "cancelled"), False),
        ({"replaceSeq": 1}, "done", ("history.replaced", None), True),
        ({}, "done", ("history.replaced", None), False),
    ],
)
def test_a_fork_may_cancel_or_edit_only_as_its_source_did(asked, source_end, closing, is_right):
    kind, reason = closing
    first = Row(1, "user.message", asked, "run", 1.0)
    logs = {
        "source": [first, Row(2, "run.finished", {"status": source_end}, "run", 2.0)],
        "fork": [first, Row(2, kind, {"stopReason": reason}, "run", 3.0)],
    }
    evidence = Evidence(Told(forks={"fork": ("source", 1)}), logs, {}, [], [], Loss())
    assert list(_forks(evidence)) == ([] if is_right else ["wrong fork: fork of source at 2"])
