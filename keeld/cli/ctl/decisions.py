"""`keelctl decisions`."""

from typing import Any, get_args
from uuid import UUID

import click

from keeld.cli.ctl import describe
from keeld.cli.ctl.command import Outcome, checked_text, command, listing, local_user
from keeld.cli.ctl.connection import F
from keeld.cli.ctl.exits import Failure
from keeld.cli.ctl.paging import page_lines, page_options, pages
from keeld.cli.ctl.text import short
from keeld.cli.layout import instant, table
from keeld.client import Client
from keeld.events import Decision, DecisionStatus
from keeld.wire.harness import OneDecision

decisions = listing("decisions", "List and answer what waits for a person.")

_id = click.argument("id", type=click.UUID)


def _answering(act: F) -> F:
    who = "For the record; by default the local user."
    by = click.option("--by", type=checked_text, default=local_user, metavar="NAME", help=who)
    return _id(by(act))


@command(decisions, "list")
@click.option("--session", type=click.UUID, metavar="ID", help="Only this session's.")
@click.option(
    "--status",
    type=click.Choice([*get_args(DecisionStatus), "all"]),
    default="open",
    show_default=True,
)
@page_options
def list_decisions(client: Client, session: UUID | None, status: Any, **where: Any) -> Outcome:
    """List decisions, oldest first."""
    page = client.decisions(session, status=None if status == "all" else status, **where)
    rows = [
        (
            *(each.decision_id, instant(each.created_at), each.status, short(each.kind, 20)),
            describe.call(each.tool_call) if each.tool_call else short(each.prompt),
        )
        for each in page.decisions
    ]
    return Outcome(page, page_lines(page, "DECISION OPENED STATUS KIND ABOUT", rows))


@command(decisions, "show")
@_id
def show(client: Client, id: UUID) -> Outcome:
    """Show a decision, with all the arguments of its call."""
    decision = _find(client, id)
    facts = [
        ("decision", decision.decision_id),
        ("session", decision.session_id),
        ("opened", instant(decision.created_at)),
        ("deadline", instant(decision.deadline)),
        ("status", describe.state(decision)),
    ]
    lines = [*table(facts), "", *describe.question(decision)]
    if decision.status == "open":
        lines += ["", *describe.how_to_answer(decision)]
    return Outcome(OneDecision(decision), lines)


@command(decisions, "approve")
@_answering
def approve(client: Client, id: UUID, by: str) -> Outcome:
    """Let a call run."""
    return _answer(client, id, "approve", None, by)


@command(decisions, "deny")
@_answering
@click.option("--reason", type=checked_text, metavar="TEXT", help="The agent gets to read it.")
def deny(client: Client, id: UUID, by: str, reason: str | None) -> Outcome:
    """Refuse a call."""
    return _answer(client, id, "deny", reason, by)


@command(decisions, "answer")
@_answering
@click.argument("text", type=checked_text, required=False)
@click.option("--option", type=checked_text, metavar="OPTION", help="One of those offered.")
def answer(client: Client, id: UUID, by: str, text: str | None, option: str | None) -> Outcome:
    """Answer with TEXT, an option, or both."""
    if not (text or option):
        raise click.UsageError("give TEXT or --option")
    return _answer(client, id, option, text, by)


def _answer(client: Client, id: UUID, option: str | None, text: str | None, by: str) -> Outcome:
    receipt = client.answer(_find(client, id).session_id, id, option, text=text, answered_by=by)
    state = f"{'Already' if receipt.duplicate else 'Now'} {describe.state(receipt.decision)}"
    return Outcome(receipt, [*describe.question(receipt.decision), state])


def _find(client: Client, id: UUID) -> Decision:
    """A decision's route needs its session. The inbox is the short list, so it comes first."""
    for status in ("open", None):
        for page in pages(client.decisions, status=status):
            for decision in page.decisions:
                if decision.decision_id == id:
                    return decision
    raise Failure(f"no decision {id}; `keelctl decisions` lists the open ones")
