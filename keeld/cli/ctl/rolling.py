"""Changes every node of a ring, one after another. Nothing here prints."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from msgspec import Struct

from keeld.cli.ctl import procedures, report
from keeld.cli.ctl.exits import Exit, Failure
from keeld.cli.ctl.members import Node
from keeld.cli.ctl.refusals import explained, verdict
from keeld.client import KeelError
from keeld.client._director import DirectorClient
from keeld.wire.control import ChangeRequest, RestartRequest, Snapshot

_POLL = 0.1


class Step(Struct):
    node: str
    state: Literal["done", "failed", "untouched"] = "untouched"
    detail: str = ""
    code: Exit = Exit.OK


@dataclass(frozen=True)
class Rollout:
    nodes: list[Node]
    requested_by: str
    reason: str | None
    timeout: float  # for each node

    def restart(self) -> Iterator[Step]:
        return self._roll(_check_restart, self._restart)

    def reload(self) -> Iterator[Step]:
        return self._roll(_check_reload, self._reload)

    def _roll(
        self,
        check: Callable[[DirectorClient, Snapshot], None],
        change: Callable[[DirectorClient, Snapshot], str],
    ) -> Iterator[Step]:
        """One step for each node, as soon as it is known."""
        steps = [_vet(node, check) for node in self.nodes]
        for node, step in zip(self.nodes, steps, strict=True):
            if not any(each.code for each in steps):
                assert node.control
                assert node.snapshot
                deadline = time.monotonic() + self.timeout
                try:
                    with explained(node.control):
                        step.detail = change(node.control, node.snapshot)
                    self._wait_until_healthy(node.control, deadline)
                    step.state = "done"
                except Failure as failure:
                    step.detail = "\n".join(filter(None, [step.detail, failure.message]))
                    step.state, step.code = "failed", Exit(failure.exit_code)
            yield step

    def _restart(self, control: DirectorClient, before: Snapshot) -> str:
        request = RestartRequest(self.requested_by, self.reason)
        accepted, after = procedures.restart_and_wait(control, request, self.timeout)
        warning = f"\nWarning: {accepted.warning}" if accepted.warning else ""
        return f"restarted as keeld {after.version}, generation {after.generation}{warning}"

    def _reload(self, control: DirectorClient, before: Snapshot) -> str:
        request = ChangeRequest(None, before.generation, self.requested_by, self.reason)
        return f"reloaded as generation {control.reload(request).generation}"

    def _wait_until_healthy(self, control: DirectorClient, deadline: float) -> None:
        while ailment := self._ailment(control):
            if time.monotonic() >= deadline:
                raise Failure(f"after {self.timeout:g} s, {ailment}", Exit.TIMED_OUT)
            time.sleep(_POLL)

    def _ailment(self, control: DirectorClient) -> str | None:
        try:
            readiness, topology = control.snapshot().readiness, control.topology()
        except KeelError as error:
            return str(error)
        if readiness != "ready":
            return f"it is {readiness.replace('_', ' ')}"
        # By name, since a restart may move a ring port. A node alone is a healthy ring too.
        seen = {replica.status.node for replica in topology.replicas if replica.status}
        if missing := [node.name for node in self.nodes if node.member.node not in seen]:
            return f"it is not in a ring with {', '.join(missing)}"
        if not topology.healthy:
            errors = (issue.detail for issue in topology.issues if issue.severity == "error")
            return f"the ring is unhealthy: {'; '.join(errors)}"
        return None


def _vet(node: Node, check: Callable[[DirectorClient, Snapshot], None]) -> Step:
    try:
        if node.problem:
            raise node.problem
        assert node.control
        assert node.snapshot
        if (readiness := node.snapshot.readiness) != "ready":
            remedy = "resume it" if readiness == "draining" else "see to its database"
            raise Failure(f"it is {readiness.replace('_', ' ')}; {remedy} first", Exit.CONFLICT)
        with explained(node.control):
            check(node.control, node.snapshot)
    except Failure as failure:
        return Step(node.name, detail=failure.message, code=Exit(failure.exit_code))
    return Step(node.name)


def _check_reload(control: DirectorClient, node: Snapshot) -> None:
    _validate(control, None, Exit.OK)


def _check_restart(control: DirectorClient, node: Snapshot) -> None:
    _validate(control, node.startup_file, Exit.OK, Exit.NEEDS_RESTART)


def _validate(control: DirectorClient, file: str | None, *acceptable: Exit) -> None:
    plan = control.validate(ChangeRequest(file))
    if (code := verdict(plan)) not in acceptable:
        raise Failure("\n".join(report.rejections(plan.rejected_changes)), code)
