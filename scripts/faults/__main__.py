"""Runs one trial, and prints what it did and what it found."""

import json
import secrets
import shutil
import sys
import tempfile
from collections import Counter
from pathlib import Path
from statistics import median

import click

from scripts.faults import trial
from scripts.faults.faults import DROPPING, HIGH_AVAILABILITY, KINDS, UNPRIVILEGED

SHOWN = 30


@click.command()
@click.option("--faults", "count", type=click.IntRange(1), default=1000, show_default=True)
@click.option("--seed", type=int, help="Chooses the faults and the load.  [default: random]")
@click.option("--without-fencing", is_flag=True, help="Let stale owners write, to see it caught.")
@click.option(
    "--drop-packets",
    is_flag=True,
    help="Add partitions in the kernel, in a network namespace. Needs root, and nftables.",
)
@click.option(
    "--only",
    type=click.Choice([*KINDS, "ha"]),
    multiple=True,
    help="Use this kind of fault; may be repeated. `ha`: promotions, silence and read-only.",
)
def main(
    count: int, seed: int | None, without_fencing: bool, drop_packets: bool, only: tuple[str, ...]
) -> None:
    """Break a cluster under load. Exits with 1, and keeps the logs, if a guarantee is broken."""
    possible = KINDS if drop_packets else UNPRIVILEGED
    chosen = {*only, *HIGH_AVAILABILITY} if "ha" in only else set(only or possible)
    if chosen & set(DROPPING) and not drop_packets:
        raise click.UsageError(f"{', '.join(DROPPING)} need --drop-packets")
    seed = secrets.randbits(20) if seed is None else seed
    folder = Path(tempfile.mkdtemp(prefix="keeld-chaos-"))
    click.echo(f"seed {seed}; the logs are in {folder}")

    def report(number: int) -> None:
        if number % 50 == 0:
            click.echo(f"{number} of {count} faults")

    verdict = trial.run(folder, seed, count, not without_fencing, report, chosen)
    evidence, told = verdict.evidence, verdict.evidence.told
    endings = Counter(row.payload["status"] for _, row in evidence.of_kind("run.finished"))
    results = [str(row.payload["content"]) for _, row in evidence.of_kind("tool.result")]
    seen = {
        "acknowledged inputs": len(told.inputs),
        "turns through the standard protocols": len(told.front_turns),
        "streamed events": sum(map(len, told.frames.values())),
        "tool calls": len(results),
        "of unknown outcome": sum("outcome unknown" in text for text in results),
        "approvals": len(told.answers),
        "sub-agents": len(evidence.parents),
        "cancels": len(told.cancels),
        "firings": sum("trigger" in row.payload for _, row in evidence.of_kind("user.message")),
    }
    kinds = Counter(problem.partition(":")[0] for problem in verdict.problems)
    for title, counts in (("faults", verdict.faults), ("load", seen), ("runs", endings)):
        click.echo(f"{title}: " + ", ".join(f"{n:,} {name}" for name, n in counts.items()))
    if times := [promotion.resumed_after for promotion in evidence.promotions]:
        click.echo(
            f"promotions: turns resumed after {median(times):.1f} s in the median, "
            f"and {max(times):.1f} s at the slowest"
        )
        click.echo(
            f"not on an asynchronous standby: {len(evidence.lost.events):,} events, "
            f"{len(evidence.lost.sessions):,} sessions; "
            f"streams were rewound {told.rewinds:,} times; "
            f"{len(told.returned_to):,} sessions needed a client that had left"
        )
    for problem in verdict.problems[:SHOWN]:
        click.echo(f"  {problem}")
    click.echo("problems: " + (", ".join(f"{n} {name}" for name, n in kinds.items()) or "none"))
    if kinds:
        stored = {"problems": verdict.problems, "logs": evidence.logs, "lost": evidence.lost.events}
        (folder / "evidence.json").write_text(json.dumps(stored))
        sys.exit(1)
    shutil.rmtree(folder)


main(prog_name="scripts/chaos")
