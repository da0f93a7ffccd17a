"""What a call can raise."""


class KeelError(Exception):
    """The base of the client's errors."""


class ApiError(KeelError):
    """A node, or a gateway before it, answered with an error."""

    def __init__(
        self, status: int, message: str, retry_after: float | None = None, body: bytes = b""
    ) -> None:
        super().__init__(status, message, retry_after)
        self.status = status
        self.message = message
        self.retry_after = retry_after
        self._body = body  # a refusal of the control API says more than `message`

    def __str__(self) -> str:
        return f"{self.message} (HTTP {self.status})"


class Unreachable(KeelError):
    """No node answered in time. A write may have been committed all the same."""


class BadReply(KeelError):
    """The answer was not one that keeld gives."""
