"""`keeld verify`, on a database that is whole and on one that is damaged in each known way."""

import subprocess

import pytest

from tests.support.acting import Acting, parked
from tests.support.mock_model import Call, MockModel, Say
from tests.support.node import KEELD, ok
from tests.support.postgres import sql

EVENTS = "UPDATE keeld.events SET {} WHERE sid = $SID AND seq = {}"
COPY = """UPDATE keeld.events e SET kind = o.kind, payload = o.payload, run_id = o.run_id
    FROM keeld.events o WHERE (e.sid, e.seq) = ($SID, {1}) AND (o.sid, o.seq) = ($SID, {0})"""
SESSION = "UPDATE keeld.sessions SET {} WHERE sid = $SID"

# The log: 1 input, 2 call, 3 started, 4 result, 5 reply, 6 end; 7 input, 8 call, 9 approval.
DAMAGE = {
    "seq 4: the log has a gap": "DELETE FROM keeld.events WHERE sid = $SID AND seq = 3",
    "seq 8: the log should end at seq 9": "DELETE FROM keeld.events WHERE sid = $SID AND seq = 9",
    "seq 9: the log should end at seq 8": SESSION.format("last_seq = 8"),
    "seq 5: this assistant.message cannot be read": EVENTS.format("payload = '{}'", 5),
    "seq 4: a tool call started twice": COPY.format(3, 4),
    "seq 5: a tool call has two results": COPY.format(4, 5),
    "seq 4: the model spoke again": COPY.format(5, 4),
    "seq 5: a reply answers an input that": COPY.format(2, 5),
    "seq 6: a reply follows another": COPY.format(5, 6),
    "seq 8: this assistant.message comes after the end": COPY.format(5, 8),
    "seq 4: a run ended with a tool call": COPY.format(6, 4),
    "seq 2: a run is done, with an input unanswered": COPY.format(6, 2),
    "seq 8: two runs were at work": EVENTS.format("kind = 'unknown'", 6),
    "seq 9: a run has not finished": SESSION.format("status = 'done'"),
    "seq 9: a run has finished": SESSION.format(
        "queue = ARRAY(SELECT run_id FROM keeld.events WHERE sid = $SID AND seq = 1)"
    ),
    "seq 9: its run is parked": "DELETE FROM keeld.decisions WHERE sid = $SID",
    "seq 9: its lease ended": SESSION.format(
        "status = 'running', lease_until = now() - interval '2 minutes'"
    ),
}


def verify(node):
    done = subprocess.run([KEELD, "verify", "-c", node.file], capture_output=True, text=True)
    return done.returncode, done.stdout + done.stderr


def respond(request):
    role, text = request.messages[-1]
    return Say("a\0b") if role == "tool" else Say(calls=[Call(text, {"name": "x"})])


def test_each_kind_of_damage_is_named_with_its_place(make_node, database, tmp_path):
    acting = Acting(tmp_path)
    with MockModel() as model:
        model.respond = respond
        node = make_node(providers={"mock": model.provider()}, **acting.config).start()
        sessions = {words: node.session() for words in [*DAMAGE, "whole"]}
        for session in sessions.values():
            node.ask(session, "act")
            node.say(session, "risk")
            parked(node, session)
        node.ask(deleted := node.session(), "act")
        ok(node.http.delete(f"/v1/sessions/{deleted}"), 204)
    assert verify(node) == (0, "sessions: 18, events: 162, with a problem: 0\n")

    node.kill()
    sql(database, "UPDATE keeld.nodes SET since = '2000-01-01', seen_at = now() + interval '1h'")
    for words, statement in DAMAGE.items():
        sid = f"(SELECT sid FROM keeld.sessions WHERE id = '{sessions[words]}')"
        sql(database, statement.replace("$SID", sid))
    code, output = verify(node)
    assert code == 3 and output.endswith("with a problem: 17\n")
    for words in DAMAGE:
        assert f"session {sessions[words]} {words}" in output


def test_a_private_database_is_read_while_its_node_runs(make_node):
    node = make_node(database=None)
    assert "no private database" in verify(node)[1]
    node.start().ask(node.session(), "hello")
    assert verify(node) == (0, "sessions: 1, events: 3, with a problem: 0\n")
    node.stop()
    code, output = verify(node)
    assert code == 1 and "is its node running?" in output


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda url: url, "start keeld once"),
        (lambda url: url + "x", "does not exist"),
        (lambda url: "postgresql://me:top/secret@127.0.0.1/x", "percent-encode"),
    ],
)
def test_a_database_that_cannot_be_read_is_explained(make_node, database, change, words):
    code, output = verify(make_node(database=change(database)))
    assert code == 1 and words in output and "top" not in output
