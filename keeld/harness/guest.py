"""Calls a plugin's code, so that whatever it raises stays its own affair."""

import inspect
import traceback
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import trio

from keeld.config.values import Secret
from keeld.errors import first_leaf

THREADS = 32  # for each function, so that one that hangs starves no other


class GuestFailed(Exception):
    """The message holds no secret of the plugin's. `place` is the line that raised."""

    def __init__(self, error: BaseException, settings: object = None) -> None:
        error = first_leaf(error)
        text = "".join(traceback.format_exception_only(error)).strip()
        for secret in sorted(_secrets(settings), key=len, reverse=True):
            text = text.replace(secret, "[secret]")
        super().__init__(text)
        frames = traceback.extract_tb(error.__traceback__)
        self.place = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else ""


class Guest:
    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._threads = trio.CapacityLimiter(THREADS)

    async def call(self, settings: object, /, *args: object, **kwargs: object) -> object:
        """Raises `GuestFailed`. On a cancel, a function that blocks is left to end by itself."""
        work = partial(self._function, *args, **kwargs)
        try:
            if inspect.iscoroutinefunction(work):
                return await work()
            # A plain decorator hides that a function is async, and trio refuses a bare coroutine.
            [result] = await trio.to_thread.run_sync(
                lambda: [work()], abandon_on_cancel=True, limiter=self._threads
            )
            return await result if inspect.iscoroutine(result) else result
        except BaseException as error:
            await trio.lowlevel.checkpoint_if_cancelled()  # only a true cancel passes
            raise GuestFailed(error, settings) from None


def revealed(settings: Any) -> Any:
    """A copy for the plugin to keep, with each secret as text."""
    if isinstance(settings, dict):
        return {key: revealed(value) for key, value in settings.items()}
    if isinstance(settings, list):
        return [revealed(value) for value in settings]
    return settings.value if isinstance(settings, Secret) else settings


def _secrets(settings: object) -> Iterator[str]:
    if isinstance(settings, Secret):
        yield settings.value
    elif isinstance(settings, dict | list):
        for value in settings.values() if isinstance(settings, dict) else settings:
            yield from _secrets(value)
