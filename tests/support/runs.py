"""Runs caught at a chosen moment."""

from tests.support.mock_model import Gate, Say


def held_run(node, model):
    """A session whose run is in the middle of its reply on `node`."""
    model.script(Say("held back reply", gate=(gate := Gate())))
    session = node.session()
    node.say(session, "hello")
    assert gate.reached.wait(30)
    return session, gate
