"""`keelctl triggers`."""

from typing import Any

import click

from keeld.cli.ctl.command import Outcome, checked_name, checked_text, command, listing
from keeld.cli.ctl.exits import Failure
from keeld.cli.layout import instant, table
from keeld.client import Client
from keeld.wire.triggers import TriggerView

triggers = listing("triggers", "List, audit and fire triggers.")

_id = click.argument("id", type=checked_name)
_TITLES = ("TRIGGER", "KIND", "SCHEDULE", "NEXT", "FIRES", "FAILURES")


@command(triggers, "list")
def list_triggers(client: Client) -> Outcome:
    """List the triggers."""
    reply = client.triggers()
    return Outcome(reply, table([_TITLES, *map(_row, reply.triggers)]))


@command(triggers, "show")
@_id
def show(client: Client, id: str) -> Outcome:
    """Show a trigger, its prompt and its latest firings."""
    known = {trigger.id: trigger for trigger in client.triggers().triggers}
    if not (trigger := known.get(id)):
        raise Failure(f"no trigger {id!r}; there are: {', '.join(known) or 'none'}")
    audit = [
        (
            *(instant(each.at), each.source, each.status, each.session_id, each.idempotency_key),
            "; ".join(filter(None, [each.reason, each.error])),
        )
        for each in trigger.audit
    ]
    lines = [
        *table([_TITLES, _row(trigger)]),
        "",
        *(f"| {line}" for line in trigger.prompt.splitlines()),
        "",
        *table([("TIME", "SOURCE", "STATUS", "SESSION", "KEY", "NOTE"), *audit]),
    ]
    return Outcome(trigger, lines)


@command(triggers, "fire")
@_id
@click.option(
    "--key", "idempotency_key", type=checked_name, metavar="KEY", help="A repeat fires nothing."
)
@click.option("--reason", type=checked_text, metavar="TEXT", help="For the audit.")
def fire(client: Client, id: str, **how: Any) -> Outcome:
    """Fire a trigger now."""
    receipt = client.fire(id, **how)
    result = receipt.result
    state = f"Already {result.status}" if result.deduped else result.status.capitalize()
    return Outcome(receipt, [f"{state}, in session {result.session_id}."])


def _row(trigger: TriggerView) -> tuple[object, ...]:
    schedule = " ".join(filter(None, [trigger.schedule, trigger.timezone]))
    due = instant(trigger.next_fire_at) if trigger.enabled else "disabled"
    return trigger.id, trigger.kind, schedule, due, trigger.fires, trigger.failures
