"""One call, from its description to its reply, with no I/O."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar

import httpx2
import msgspec

from keeld.client._cluster import Cluster
from keeld.client._errors import BadReply, Unreachable
from keeld.client._failover import Failover, unreachable

R = TypeVar("R")

_ASK_AGAIN_AFTER = 0.5


@dataclass(frozen=True)
class Call(Generic[R]):
    method: str
    path: str
    reply: type[R]
    body: object = None
    query: msgspec.Struct | None = None
    headers: dict[str, str] = field(default_factory=dict)
    # A write that has the same effect when it arrives twice. A GET always has.
    idempotent: bool = False
    # Present the admin key, if the client has one.
    admin: bool = False
    # About one node, so it goes to the first URL and never fails over.
    local: bool = False
    # An error status whose body is a `reply` all the same.
    also: int | None = None
    # For a call that the node holds open: whether this reply is the one waited for.
    until: Callable[[R], bool] | None = None
    # If it is not: a read to make first. When that one's `until` holds, the reply stands.
    unless: "Callable[[R], Call[Any]] | None" = None
    # In place of the client's own.
    timeout: float | None = None

    @property
    def repeatable(self) -> bool:
        return self.idempotent or self.method == "GET"


class Exchange(Generic[R]):
    """Until `done`: wait `pause()`, send `request()`, and report to `answered` or `broke`."""

    reply: R

    def __init__(self, cluster: Cluster, call: Call[R]) -> None:
        self.done = False
        self._cluster = cluster
        self._call = call
        self._failover = Failover(cluster, first_only=call.local)
        self._probing = False
        self._check: Call[Any] | None = None  # what `unless` gave, until it is answered

    def pause(self) -> float:
        return self._failover.pause()

    def request(self) -> httpx2.Request:
        call, url = self._check or self._call, self._failover.url
        extensions = {"timeout": self._cluster._timeouts(call.timeout, streaming=False)}
        if self._probing:
            return httpx2.Request("GET", f"{url}/v1/health", extensions=extensions)
        headers = self._cluster._headers(admin=call.admin)
        headers.update(call.headers)
        if call.body is not None:
            headers["Content-Type"] = "application/json"
        return httpx2.Request(
            call.method,
            url + call.path,
            params=msgspec.to_builtins(call.query) or None,
            headers=headers,
            content=None if call.body is None else msgspec.json.encode(call.body),
            extensions=extensions,
        )

    def answered(self, response: httpx2.Response) -> None:
        call, failover = self._check or self._call, self._failover
        probed, self._probing = self._probing, False
        if not response.is_success and response.status_code != call.also:
            failover.refused(response, repeatable=call.repeatable)
            return
        if probed:
            failover.answered()
            return
        try:
            reply = msgspec.json.decode(
                b"null" if response.status_code == 204 else response.content, type=call.reply
            )
        except ValueError as error:
            if not response.is_success:  # a gateway's, with the same status as `also`
                failover.refused(response, repeatable=call.repeatable)
                return
            raise BadReply(
                f"{failover.url} did not answer {call.method} {call.path} as keeld does: {error}"
            ) from None
        failover.answered()
        if call is self._call:
            self.reply = reply
        self.done = call.until is None or call.until(reply)
        self._check = call.unless(reply) if call.unless and not self.done else None
        if not (self.done or self._check):  # the node is draining, and let go of us early
            failover.move_on(_ASK_AGAIN_AFTER)

    def broke(self, error: httpx2.RequestError) -> None:
        probed, self._probing = self._probing, False
        if self._call.until and isinstance(error, httpx2.ReadTimeout) and not probed:
            # A long run is as silent as a dead node. Only the dead node should cost patience.
            self._probing = True
        elif self._call.repeatable or isinstance(
            error, httpx2.ConnectError | httpx2.ConnectTimeout
        ):
            self._failover.broke(error)
        else:
            raise Unreachable(
                f"{unreachable(self._failover.url, error)}. {self._call.method} {self._call.path} "
                "may have taken effect, so it was not sent again"
            ) from error
