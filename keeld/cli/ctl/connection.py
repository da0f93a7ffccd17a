"""Which daemon a command talks to, and with which credentials."""

import os
import ssl
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import click

from keeld.cli import pointer
from keeld.cli.ctl.text import Failure
from keeld.client import ApiError, Client, KeelError, Unreachable

F = TypeVar("F", bound=Callable[..., Any])

DEFAULT_URL = "http://127.0.0.1:13740"

_FLAGS = "keelctl.connection"


def connection_options(command: F) -> F:
    """Accept the flags that `connect` reads. Groups and commands alike may take them."""

    def remember(context: click.Context, option: click.Parameter, value: object) -> None:
        if value:
            context.meta.setdefault(_FLAGS, {})[option.name] = value

    def option(*names: str, **settings: Any) -> Callable[[F], F]:
        return click.option(*names, expose_value=False, callback=remember, **settings)

    file = click.Path(exists=True, dir_okay=False, path_type=Path)
    options = [
        option("--url", "urls", multiple=True, metavar="URL", help="A node; repeat to fail over."),
        option("--password-file", type=file, help="Holds the passphrase."),
        option("--tenant", metavar="UUID", help="For a daemon in header mode."),
        option("--ca-file", type=file, help="The authority that signed the node's certificate."),
    ]
    for add in reversed(options):
        command = add(command)
    return command


@contextmanager
def connect() -> Iterator[Client]:
    """A client for the running command. Its errors end the command with a message."""
    try:
        client = build_client(**click.get_current_context().meta.get(_FLAGS, {}))
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    with client:
        try:
            yield client
        except Unreachable as error:
            raise Failure(f"{error}\n{_remedy(error)}") from None
        except ApiError as error:
            hint = "\nCredentials come from --password-file or KEEL_PASSWORD, and --tenant."
            raise Failure(f"{error}{hint if error.status == 401 else ''}") from None
        except KeelError as error:
            raise Failure(str(error)) from None


def build_client(
    urls: tuple[str, ...] = (),
    password_file: Path | None = None,
    tenant: str | None = None,
    ca_file: Path | None = None,
) -> Client:
    """Flags come first, then the environment, then a running `keeld dev`."""
    dev = pointer.read()
    urls = urls or tuple(os.environ.get("KEEL_URL", "").replace(",", " ").split())
    urls = urls or (dev.urls if dev else (DEFAULT_URL,))
    password = _secret(password_file) if password_file else os.environ.get("KEEL_PASSWORD")
    admin_key = os.environ.get("KEEL_ADMIN_KEY")
    # Every URL gets the same credentials, so one stranger among them rules these out.
    if dev and {url.rstrip("/") for url in urls} <= {url.rstrip("/") for url in dev.urls}:
        password = password or _secret_if_any(dev.password_file)
        admin_key = admin_key or _secret_if_any(dev.admin_key_file)
    return Client(
        urls,
        password=password,
        admin_key=admin_key,
        tenant=tenant or os.environ.get("KEEL_TENANT"),
        tls=_trusting(ca_file) if ca_file else None,
        patience=0,  # someone is waiting; a command that can outlast an outage raises this
    )


def _secret(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{file} is not UTF-8 text; save it as UTF-8") from None


def _secret_if_any(file: Path) -> str | None:
    return _secret(file) if file.exists() else None


def _trusting(ca_file: Path) -> ssl.SSLContext:
    try:
        return ssl.create_default_context(cafile=ca_file)
    except OSError as error:
        raise ValueError(f"--ca-file {ca_file} holds no PEM certificate: {error}") from None


def _remedy(error: Unreachable) -> str:
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return "Name the authority that signed the node's certificate with --ca-file."
    return "Start a daemon with `keeld dev`, or name a running one with --url or KEEL_URL."
