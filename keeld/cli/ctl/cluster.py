"""`keelctl cluster`."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import click
import msgspec

from keeld.cli.ctl.command import echo_json
from keeld.cli.ctl.connection import F, control_options
from keeld.cli.ctl.exits import Exit, Failure
from keeld.cli.ctl.members import Node, Survey, survey
from keeld.cli.ctl.rolling import Rollout, Step
from keeld.cli.ctl.runtime import attribution, timeout_option
from keeld.cli.ctl.text import one_line
from keeld.cli.layout import table

_as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


class Row(msgspec.Struct):
    node: str
    addr: str
    control_url: str | None
    readiness: str
    in_flight_runs: int | None
    generation: int | None
    version: str
    config_hash: str | None
    problem: str | None
    drift: list[str] = []


@click.group()
@control_options
def cluster() -> None:
    """Inspect, reload and restart every node of a ring.

    Name any one node's control listener. The exit codes are those of `keelctl runtime`.
    """


@cluster.command()
@_as_json
@control_options
def status(as_json: bool) -> None:
    """Show every node, and where they differ. Exits with 1 if the ring is unhealthy."""
    with _surveyed(as_json) as found:
        rows = [_row(node, found) for node in found.nodes]
    _mark_drift(rows)
    ailing = [row.node for row in rows if row.readiness in ("not_ready", "unreachable")]
    ailing += found.absent
    healthy = found.topology.healthy and not ailing
    if as_json:
        issues, departed = found.topology.issues, found.ring.tombstones
        echo_json(
            {
                "healthy": healthy,
                "nodes": rows,
                "issues": issues,
                "departed": departed,
                "absent": found.absent,
            }
        )
    else:
        for line in _status_lines(rows, found):
            click.echo(one_line(line))
        if ailing:
            click.echo(one_line(f"Not serving, or not answering: {', '.join(ailing)}."))
    click.get_current_context().exit(Exit.OK if healthy else Exit.REJECTED)


def _rolling(act: F) -> F:
    timeout = timeout_option("How long each node may take to be healthy again.")
    return timeout(attribution(_as_json(control_options(act))))


@cluster.command()
@_rolling
def restart(**options: Any) -> None:
    """Validate every start-up file, then restart node by node."""
    _roll(Rollout.restart, **options)


@cluster.command()
@_rolling
def reload(**options: Any) -> None:
    """Validate every active file, then reload node by node."""
    _roll(Rollout.reload, **options)


def _roll(change: Callable[[Rollout], Iterator[Step]], as_json: bool, **options: Any) -> None:
    steps = []
    with _surveyed(as_json) as found:
        if found.absent:
            raise Failure(
                f"nothing was changed, since it would miss {', '.join(found.absent)}; "
                "start what is stopped, or strike it off with `keelctl director backends remove`",
                Exit.UNREACHABLE,
            )
        for step in change(Rollout(found.nodes, **options)):
            steps.append(step)
            if step.detail and not as_json:
                for line in _about(step.node, step.detail):
                    click.echo(one_line(line))
    code = next((step.code for step in steps if step.code), Exit.OK)
    if as_json:
        echo_json({"ok": not code, "nodes": steps})
    elif all(step.state == "untouched" for step in steps):
        click.echo("Nothing was changed.")
    else:
        for state, title in (("done", "Done"), ("failed", "Stopped at"), ("untouched", "Not done")):
            if names := [step.node for step in steps if step.state == state]:
                click.echo(one_line(f"{title}: {', '.join(names)}."))
    click.get_current_context().exit(code)


@contextmanager
def _surveyed(as_json: bool) -> Iterator[Survey]:
    try:
        with survey() as found:
            yield found
    except (Failure, click.UsageError) as failure:
        if as_json:
            echo_json({"error": failure.message})
        raise


def _row(node: Node, found: Survey) -> Row:
    """The ring knows a little even of a node whose control listener is out of reach."""
    member, snapshot = node.member, node.snapshot
    views = {replica.addr: replica.status for replica in found.topology.replicas}
    source = snapshot or views.get(member.addr)
    return Row(
        node=node.name,
        addr=member.addr,
        control_url=member.control_url,
        readiness=snapshot.readiness if snapshot else "unreachable" if node.control else "unknown",
        in_flight_runs=snapshot.runtime.in_flight_runs if snapshot else None,
        generation=source.generation if source else None,
        version=(source or member).version,
        config_hash=source.config_hash if source else None,
        problem=node.problem.message if node.problem else None,
    )


def _mark_drift(rows: list[Row]) -> None:
    """A node drifts from what most have."""
    for what, values in (
        ("version", [row.version for row in rows]),
        ("configuration", [row.config_hash for row in rows]),
    ):
        for usual, _ in Counter(filter(None, values)).most_common(1):
            for row, value in zip(rows, values, strict=True):
                if value and value != usual:
                    row.drift.append(what)


def _status_lines(rows: list[Row], found: Survey) -> Iterator[str]:
    titles = ("NODE", "RING", "STATE", "RUNS", "GENERATION", "VERSION", "CONFIGURATION", "DRIFT")
    cells = [
        (
            *(row.node, row.addr, row.readiness.replace("_", " "), row.in_flight_runs),
            *(row.generation, row.version, row.config_hash, ", ".join(row.drift)),
        )
        for row in rows
    ]
    yield from table([titles, *cells])
    yield ""
    for row in rows:
        if row.problem:
            yield from _about(row.node, row.problem)
    for tombstone in found.ring.tombstones:
        yield f"{tombstone.addr} left the ring {tombstone.age} ago."
    for issue in found.topology.issues:
        yield f"{issue.severity}: {issue.type}: {issue.detail}"
    yield f"The ring of {len(rows)} is {'healthy' if found.topology.healthy else 'unhealthy'}."


def _about(node: str, message: str) -> Iterator[str]:
    first, *rest = message.split("\n")
    yield f"{node}: {first}"
    yield from (f"  {line}" for line in rest)
