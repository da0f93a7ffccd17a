"""What went wrong with a control call, as a message, a remedy and an exit code."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import msgspec

from keeld.cli.ctl import report
from keeld.cli.ctl.exits import Exit, Failure
from keeld.cli.ctl.text import one_line
from keeld.client import ApiError, KeelError, Unreachable
from keeld.client._control import ControlClient
from keeld.wire.control import Plan, RejectedChange

# TLS 1.3 lets the client finish its handshake before the node has looked at its certificate.
# So a refusal shows up later, as an alert or as nothing but a closed connection.
_HUNG_UP = re.compile(r"ALERT|EOF|disconnected|reset by peer|Broken pipe")

_DENIALS = {
    "missing_authentication": "Give a token with --token-file or KEEL_CONTROL_TOKEN, or a "
    "certificate with --cert-file. Credentials that came with another URL are not sent here.",
    "invalid_bearer_token": "Give a token from this node's observability.control_api.",
    "source_ip_not_allowed": "Call from an address in observability.control_api.ip_allowlist.",
}


class Refused(Failure):
    """A failure that has the node's own reply."""

    def __init__(self, message: str, code: Exit, reply: object) -> None:
        super().__init__(message, code)
        self.reply = reply


class _Refusal(msgspec.Struct):
    error: str
    kind: str | None = None
    reason: str | None = None
    required_role: str | None = None
    rejected_changes: list[RejectedChange] = []


def verdict(plan: Plan) -> Exit:
    if plan.candidate_status == "staged":
        return Exit.OK
    return _exit_for(change.kind for change in plan.rejected_changes)


@contextmanager
def explained(control: ControlClient) -> Iterator[None]:
    """Turn the client's errors into a `Failure`."""
    try:
        yield
    except ApiError as error:
        raise _refused(error) from None
    except Unreachable as error:
        raise _unreachable(control, str(error)) from None
    except KeelError as error:
        raise Failure(one_line(str(error))) from None


def _exit_for(kinds: Iterable[str]) -> Exit:
    """A restart is the answer only if nothing else stands in the way."""
    obstacles = set(kinds)
    if "illegal_transition" in obstacles:
        return Exit.CONFLICT
    return Exit.NEEDS_RESTART if obstacles == {"restart_required"} else Exit.REJECTED


def _refused(error: ApiError) -> Failure:
    try:
        reply = msgspec.json.decode(error._body)
        refusal = msgspec.convert(reply, _Refusal)
    except ValueError:
        return Failure(one_line(str(error)))
    changes = refusal.rejected_changes
    # `error` repeats the first of the changes.
    lines = ["nothing was changed", *report.rejections(changes)] if changes else [str(error)]
    if error.status in (401, 403):
        code = Exit.DENIED
        if remedy := _DENIALS.get(refusal.reason or ""):
            lines.append(remedy)
        elif refusal.required_role:
            lines.append(f"Use credentials that have the {refusal.required_role} role.")
    elif error.status == 409:
        code = _exit_for([each.kind for each in changes] or [refusal.kind or "illegal_transition"])
    else:
        code = Exit.REJECTED
    return Refused("\n".join(map(one_line, lines)), code, reply)


def _unreachable(control: ControlClient, problem: str) -> Failure:
    if _HUNG_UP.search(problem) and _hangs_up(control):
        return Failure(
            f"{control.url} closed the connection in the TLS handshake\n"
            "It wants a client certificate that its authority signed, and that is neither expired "
            "nor revoked. Give one with --cert-file and --key-file; `keeld pki` makes them.",
            Exit.DENIED,
        )
    if "may have taken effect" in problem:
        remedy = "Look at `keelctl runtime status` and `history` before you try again."
    elif "mismatch" in problem:
        remedy = "Use a name or an address that the node's certificate lists in --control-url."
    elif "has expired" in problem:
        remedy = "Renew the node's certificate, then run `keelctl runtime reload-certs --insecure`."
    elif "CERTIFICATE_VERIFY_FAILED" in problem:
        remedy = (
            "Name the authority that signed the node's certificate with --ca-file; for a "
            "self-signed certificate that is the certificate itself. --insecure skips the check."
        )
    elif "[SSL" in problem:
        remedy = "That port does not speak TLS. Name the control listener with --control-url."
    else:
        remedy = (
            "Check that keeld runs with observability.control_api.enabled, and name its control "
            "listener with --control-url or KEEL_CONTROL_URL."
        )
    return Failure(f"{one_line(problem)}\n{remedy}", Exit.UNREACHABLE)


def _hangs_up(control: ControlClient) -> bool:
    """Tell a refused handshake, which happens every time, from a connection that was lost."""
    try:
        control.health()
    except KeelError as error:
        return isinstance(error, Unreachable) and bool(_HUNG_UP.search(str(error)))
    return False
