"""`keelctl cluster`."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import click
import msgspec

from keeld.cli.ctl.command import echo_json
from keeld.cli.ctl.connection import F, control_options
from keeld.cli.ctl.errors import CommandError, ExitCode
from keeld.cli.ctl.rollout import RingInspection, RingNode, Rollout, inspect_ring
from keeld.cli.ctl.runtime import audit_options, timeout_option
from keeld.cli.options import authority_directory
from keeld.cli.terminal import echo_lines, one_line, table
from keeld.wire.control import OwnCertificate

_as_json = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")


class StatusRow(msgspec.Struct):
    node: str
    addr: str
    control_url: str | None
    readiness: str
    in_flight_runs: int | None
    generation: int | None
    version: str
    config_hash: str | None
    problem: str | None
    certificate: OwnCertificate | None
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
    with _inspected_ring(as_json) as found:
        rows = [_row(node, found) for node in found.nodes]
    _mark_drift(rows)
    not_serving = [row.node for row in rows if row.readiness in ("not_ready", "unreachable")]
    not_serving += found.absent
    healthy = found.topology.healthy and not not_serving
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
        echo_lines(_status_lines(rows, found))
        if not_serving:
            click.echo(one_line(f"Not serving, or not answering: {', '.join(not_serving)}."))
    click.get_current_context().exit(ExitCode.OK if healthy else ExitCode.REJECTED)


def _rollout_options(function: F) -> F:
    timeout = timeout_option("How long each node may take to be healthy again.")
    return timeout(audit_options(_as_json(control_options(function))))


@cluster.command()
@_rollout_options
def restart(**options: Any) -> None:
    """Validate every start-up file, then restart node by node."""
    _roll("restart", **options)


@cluster.command()
@_rollout_options
def reload(**options: Any) -> None:
    """Validate every active file, then reload node by node."""
    _roll("reload", **options)


@cluster.command("renew-certs")
@authority_directory
@click.option("--days", type=click.IntRange(1, 36500), help="How long they last.  [default: 365]")
@_as_json
@control_options
def renew_certs(directory: Path, days: int | None, as_json: bool) -> None:
    """Give every node a new certificate and the revocation list. Run it where the authority is."""
    from keeld.cli.ctl.renewal import renew  # slow to import, and no other command needs it
    from keeld.cli.pki import file_errors
    from keeld.pki import DAYS, Authority

    steps = []
    with _inspected_ring(as_json) as found, file_errors():
        for step in renew(Authority(directory), found, days or DAYS):
            steps.append(step)
            if not as_json:
                echo_lines(_node_lines(step.node, step.detail))
    code = next((step.code for step in steps if step.code), ExitCode.OK)
    if as_json:
        echo_json({"ok": not code, "nodes": steps})
    elif code:
        missed = ", ".join(step.node for step in steps if step.code)
        click.echo(one_line(f"Missed: {missed}. Run this again once that is mended."))
    click.get_current_context().exit(code)


def _roll(action: Literal["restart", "reload"], as_json: bool, **options: Any) -> None:
    steps = []
    with _inspected_ring(as_json) as found:
        if found.absent:
            raise CommandError(
                f"nothing was changed, since it would miss {', '.join(found.absent)}; "
                "start what is stopped, or strike it off with `keelctl director backends remove`",
                ExitCode.UNREACHABLE,
            )
        for step in Rollout(action, found.nodes, **options).run():
            steps.append(step)
            if step.detail and not as_json:
                echo_lines(_node_lines(step.node, step.detail))
    code = next((step.code for step in steps if step.code), ExitCode.OK)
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
def _inspected_ring(as_json: bool) -> Iterator[RingInspection]:
    try:
        with inspect_ring() as found:
            yield found
    except (CommandError, click.UsageError) as failure:
        if as_json:
            echo_json({"error": failure.message})
        raise


def _row(node: RingNode, found: RingInspection) -> StatusRow:
    """If a node's control listener is unreachable, the ring still knows some of its fields."""
    member, snapshot = node.member, node.snapshot
    views = {replica.addr: replica.status for replica in found.topology.replicas}
    source = snapshot or views.get(member.addr)
    return StatusRow(
        node=node.name,
        addr=member.addr,
        control_url=member.control_url,
        readiness=snapshot.readiness if snapshot else "unreachable" if node.control else "unknown",
        in_flight_runs=snapshot.runtime.in_flight_runs if snapshot else None,
        generation=source.generation if source else None,
        version=(source or member).version,
        config_hash=source.config_hash if source else None,
        problem=node.problem.message if node.problem else None,
        certificate=snapshot.certificate if snapshot else None,
    )


def _mark_drift(rows: list[StatusRow]) -> None:
    """Mark each node whose version or configuration differs from the most common, or whose
    revocation list is not the newest."""
    for what, values in (
        ("version", [row.version for row in rows]),
        ("configuration", [row.config_hash for row in rows]),
    ):
        for usual, _ in Counter(filter(None, values)).most_common(1):
            for row, value in zip(rows, values, strict=True):
                if value and value != usual:
                    row.drift.append(what)
    numbers = [(row, row.certificate.crl_number) for row in rows if row.certificate]
    newest = max(filter(None, (number for _, number in numbers)), default=0)
    for row, number in numbers:
        if number and number < newest:
            row.drift.append("certificates")


def _status_lines(rows: list[StatusRow], found: RingInspection) -> Iterator[str]:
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
            yield from _node_lines(row.node, row.problem)
        if "certificates" in row.drift:
            yield f"{row.node} missed a renewal or revocation; run keelctl cluster renew-certs."
    for tombstone in found.ring.tombstones:
        yield f"{tombstone.addr} left the ring {tombstone.age} ago."
    for issue in found.topology.issues:
        yield f"{issue.severity}: {issue.type}: {issue.detail}"
    yield f"The ring of {len(rows)} is {'healthy' if found.topology.healthy else 'unhealthy'}."


def _node_lines(node: str, message: str) -> Iterator[str]:
    first, *rest = message.split("\n")
    yield f"{node}: {first}"
    yield from (f"  {line}" for line in rest)
