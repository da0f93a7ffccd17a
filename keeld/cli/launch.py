"""Runs the daemon in this process, and turns its failures into messages and exit codes."""

import gc
import resource
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import click
import trio

from keeld import logs
from keeld.config.reader import ConfigError
from keeld.config.schema import Config
from keeld.errors import StartupError
from keeld.state import StateDir


class BadConfiguration(click.ClickException):
    exit_code = 2


@contextmanager
def reporting(file: Path | None = None) -> Iterator[None]:
    """Exit with 2 for a mistake in the configuration, and with 1 if keeld cannot run here."""
    try:
        yield
    except ConfigError as error:
        raise BadConfiguration(f"{file}: {error}" if file else str(error)) from None
    except (StartupError, ExceptionGroup) as error:
        cause: BaseException = error
        while isinstance(cause, ExceptionGroup) and len(cause.exceptions) == 1:
            cause = cause.exceptions[0]
        if not isinstance(cause, StartupError):
            raise
        raise click.ClickException(str(cause)) from None


def launch(config: Config, state: StateDir, on_ready: Callable[[], None] = lambda: None) -> None:
    from keeld.daemon import Daemon  # slow to import, and most commands do without

    async def main() -> None:
        await Daemon(config, state, ready).run()

    def ready() -> None:
        gc.freeze()  # the collector need not walk the imported modules again and again
        on_ready()

    logs.configure(config.log)
    gc.set_threshold(20_000, 10, 10)
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError):  # the usual 1,024 files would cap the streams
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    trio.run(main)
