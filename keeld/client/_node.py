"""The routes that are about one node."""

from keeld.client._drivers import operation
from keeld.client._exchange import Call
from keeld.wire.runtime import (
    Drain,
    DrainMode,
    Health,
    Readiness,
    RuntimeStatus,
)


class NodeRoutes:
    @operation
    def health(self) -> Call[Health]:
        return Call("GET", "/v1/health", Health, local=True)

    @operation
    def ready(self) -> Call[Readiness]:
        """A node that is not ready says so in the reply; that is no error."""
        return Call("GET", "/v1/ready", Readiness, local=True, also=503)

    @operation
    def runtime_status(self) -> Call[RuntimeStatus]:
        return Call("GET", "/v1/runtime/status", RuntimeStatus, admin=True, local=True)

    @operation
    def drain(self, mode: DrainMode, *, deadline_ms: int | None = None) -> Call[RuntimeStatus]:
        body = Drain(mode, deadline_ms)
        return Call("POST", "/v1/runtime/drain", RuntimeStatus, body, admin=True, local=True)

    @operation
    def resume(self) -> Call[RuntimeStatus]:
        """Undo a handoff drain."""
        return Call("POST", "/v1/runtime/resume", RuntimeStatus, admin=True, local=True)
