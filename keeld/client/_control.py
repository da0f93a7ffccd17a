"""The control API of one node, for keelctl. Only reads are ever sent a second time."""

from keeld.client._drivers import Driver, operation
from keeld.client._exchange import Call
from keeld.wire.control import (
    Activated,
    CertsReloaded,
    ChangeRequest,
    GenerationHistory,
    Health,
    History,
    Plan,
    Reloaded,
    RestartAccepted,
    RestartRequest,
    RollbackRequest,
    RolledBack,
    Snapshot,
)
from keeld.wire.runtime import Drain, RuntimeStatus

_RUNTIME = "/admin/runtime"


class ControlClient(Driver):
    """Takes one URL, and the bearer token as `password`."""

    @property
    def url(self) -> str:
        return self.urls[0]

    @operation
    def health(self) -> Call[Health]:
        return Call("GET", "/health", Health)

    @operation
    def snapshot(self, timeout: float | None = None) -> Call[Snapshot]:
        return Call("GET", _RUNTIME, Snapshot, timeout=timeout)

    @operation
    def history(self) -> Call[History]:
        return Call("GET", f"{_RUNTIME}/history", History)

    @operation
    def generation(self, number: int) -> Call[GenerationHistory]:
        return Call("GET", f"{_RUNTIME}/history/{number:d}", GenerationHistory)

    @operation
    def validate(self, request: ChangeRequest) -> Call[Plan]:
        """A file that cannot be activated is no error; the plan says so."""
        return Call("POST", f"{_RUNTIME}/validate", Plan, request)

    @operation
    def preview(self, request: ChangeRequest) -> Call[Plan]:
        return Call("POST", f"{_RUNTIME}/preview", Plan, request)

    @operation
    def activate(self, request: ChangeRequest) -> Call[Activated]:
        return Call("POST", f"{_RUNTIME}/activate", Activated, request)

    @operation
    def reload(self, request: ChangeRequest) -> Call[Reloaded]:
        return Call("POST", f"{_RUNTIME}/reload", Reloaded, request)

    @operation
    def rollback(self, request: RollbackRequest) -> Call[RolledBack]:
        return Call("POST", f"{_RUNTIME}/rollback", RolledBack, request)

    @operation
    def reload_certs(self) -> Call[CertsReloaded]:
        return Call("POST", f"{_RUNTIME}/reload-certs", CertsReloaded)

    @operation
    def drain(self, request: Drain) -> Call[RuntimeStatus]:
        return Call("POST", f"{_RUNTIME}/drain", RuntimeStatus, request)

    @operation
    def resume(self) -> Call[RuntimeStatus]:
        return Call("POST", f"{_RUNTIME}/resume", RuntimeStatus)

    @operation
    def restart(self, request: RestartRequest) -> Call[RestartAccepted]:
        return Call("POST", f"{_RUNTIME}/restart", RestartAccepted, request)
