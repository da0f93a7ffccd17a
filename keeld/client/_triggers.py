"""The routes of triggers."""

from keeld.client._drivers import operation
from keeld.client._exchange import Call
from keeld.client._ids import or_new, segment
from keeld.wire.triggers import Fire, FireReceipt, TriggerList


class TriggerRoutes:
    @operation
    def triggers(self) -> Call[TriggerList]:
        return Call("GET", "/v1/triggers", TriggerList)

    @operation
    def fire(
        self, trigger: str, *, idempotency_key: str | None = None, reason: str | None = None
    ) -> Call[FireReceipt]:
        body = Fire(or_new(idempotency_key), reason)
        path = f"/v1/triggers/{segment(trigger)}/fire"
        return Call("POST", path, FireReceipt, body, idempotent=True)
