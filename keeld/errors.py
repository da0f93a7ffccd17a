"""Failures that are someone else's to fix. Any other exception is a bug of ours."""

from typing import ClassVar


class StartupError(Exception):
    """keeld cannot run here. The message tells the operator what to change."""


class Refusal(Exception):
    """A request that keeld will not carry out. The message says what is wrong and what to do."""

    status: ClassVar[int]

    def __init__(self, message: str, *, retry_after: float | None = None, **fields: object) -> None:
        super().__init__(message)
        self.retry_after = retry_after
        self.fields = fields  # they join `error` in the reply


class Invalid(Refusal):
    status = 400


class Unauthorized(Refusal):
    status = 401


class Forbidden(Refusal):
    status = 403


class NotFound(Refusal):
    status = 404


class TooSlow(Refusal):
    status = 408


class Conflict(Refusal):
    status = 409


class TooLarge(Refusal):
    status = 413


class Busy(Refusal):
    status = 429


class Unavailable(Refusal):
    status = 503
