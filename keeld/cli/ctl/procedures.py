"""What takes more than one call to a node. Nothing here prints."""

import time
from collections.abc import Iterator

from keeld.cli.ctl.exits import Exit, Failure
from keeld.client import ApiError, Unreachable
from keeld.client._control import ControlClient
from keeld.wire.control import History, RestartAccepted, RestartRequest, Snapshot
from keeld.wire.runtime import RuntimeStatus

_POLL = 0.1
_LOOK_TIMEOUT = 5.0


def previous_generation(history: History) -> int:
    targets = [each for each in history.retained_generations if each.rollback_candidate]
    for target in targets:
        if target.status == "previous":
            return target.generation
    numbers = ", ".join(str(target.generation) for target in targets)
    remedy = f"; name one of {numbers}" if numbers else ""
    raise Failure(f"there is no previous generation to roll back to{remedy}")


def restart_and_wait(
    control: ControlClient, request: RestartRequest, timeout: float
) -> tuple[RestartAccepted, Snapshot]:
    """Return once a new process is ready. It may have the old one's pid, but not its start."""
    started_at_ms = control.snapshot().started_at_ms
    accepted = control.restart(request)
    for seen in _watch(control, timeout):
        if not isinstance(seen, Snapshot):
            state = str(seen)
        elif seen.started_at_ms == started_at_ms:
            state = f"the old process still has {seen.runtime.in_flight_runs} runs in flight"
        elif seen.readiness != "ready":
            state = f"the new process is {seen.readiness.replace('_', ' ')}"
        else:
            return accepted, seen
    warning = f"\nWarning: {accepted.warning}" if accepted.warning else ""
    raise Failure(
        f"the restart was accepted, but after {timeout:g} s: {state}{warning}", Exit.TIMED_OUT
    )


def wait_until_drained(
    control: ControlClient, began: RuntimeStatus, timeout: float
) -> RuntimeStatus | None:
    """Return once no run is in flight: the status, or None if the process has shut down."""
    final = began.drain_mode == "shutdown"
    for seen in _watch(control, timeout):
        if not isinstance(seen, Snapshot):
            if final and "Connection refused" in str(seen):
                return None
            state = str(seen)
        elif not seen.runtime.draining:
            if final:  # which nobody can undo, so this is its successor
                return None
            raise Failure("the node was resumed before it had drained", Exit.CONFLICT)
        elif seen.runtime.in_flight_runs:
            state = f"{seen.runtime.in_flight_runs} runs are in flight"
        else:
            return seen.runtime
    raise Failure(f"the drain has begun, but after {timeout:g} s: {state}", Exit.TIMED_OUT)


def _watch(control: ControlClient, timeout: float) -> Iterator[Snapshot | Unreachable | ApiError]:
    """Look at least once. A node that is between two processes gives an error, not an end."""
    deadline = time.monotonic() + timeout
    while True:
        try:
            yield control.snapshot(_LOOK_TIMEOUT)
        except Unreachable as error:
            yield error
        except ApiError as error:
            if error.status < 500:
                raise
            yield error
        if time.monotonic() >= deadline:
            return
        time.sleep(_POLL)
