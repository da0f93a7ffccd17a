"""The connection flags, and the clients that they lead to."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import click

from keeld.cli.ctl.exits import Exit, Failure
from keeld.cli.ctl.settings import Settings
from keeld.cli.ctl.text import inert
from keeld.client import ApiError, Client, KeelError, Unreachable
from keeld.client._cluster import DEFAULT_URL
from keeld.client._control import ControlClient

F = TypeVar("F", bound=Callable[..., Any])
C = TypeVar("C")

DEFAULT_CONTROL_URL = "https://127.0.0.1:9902"
CONTROL_TIMEOUT = 45.0  # a node takes up to 30 s to check that it could start again

_FLAGS = "keelctl.connection"
_EXITS = {401: Exit.DENIED, 403: Exit.DENIED, 409: Exit.CONFLICT}
_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def _remember(context: click.Context, option: click.Parameter, value: object) -> None:
    if value:
        context.meta.setdefault(_FLAGS, {})[option.name] = value


def _options(*flags: dict[str, dict[str, Any]]) -> Callable[[F], F]:
    def accept(command: F) -> F:
        for name, settings in reversed([each for group in flags for each in group.items()]):
            click.option(name, expose_value=False, callback=_remember, **settings)(command)
        return command

    return accept


_SESSIONS: dict[str, dict[str, Any]] = {
    "--url": {"multiple": True, "metavar": "URL", "help": "A node; repeat to fail over."},
    "--password-file": {"type": _FILE, "help": "Holds the passphrase."},
    "--tenant": {"metavar": "UUID", "help": "For a daemon in header mode."},
}
_CONTROL: dict[str, dict[str, Any]] = {
    "--control-url": {"metavar": "URL", "help": "A node's control listener."},
    "--token-file": {"type": _FILE, "help": "Holds a token for the control listener."},
    "--cert-file": {"type": _FILE, "help": "A client certificate for the control listener."},
    "--key-file": {"type": _FILE, "help": "The private key of that certificate."},
}
_COMMON: dict[str, dict[str, Any]] = {
    "--ca-file": {"type": _FILE, "help": "The authority that signed the node's certificate."},
    "--insecure": {"is_flag": True, "help": "Do not check the node's certificate."},
    "--profile": {"type": _FILE, "help": "A YAML file of these settings."},
}

# Groups and commands alike may take these.
connection_options = _options(_SESSIONS, _COMMON)
control_options = _options(_CONTROL, _COMMON)
all_connection_options = _options(_SESSIONS, _CONTROL, _COMMON)


def from_flags(build: Callable[..., C], **overrides: Any) -> C:
    """Call `build_client` or `build_control_client` with the running command's flags."""
    try:
        return build(**click.get_current_context().meta.get(_FLAGS, {}) | overrides)
    except ValueError as error:
        raise click.UsageError(inert(str(error))) from None


@contextmanager
def connect() -> Iterator[Client]:
    """A client for the running command. Its errors end the command with a message."""
    with from_flags(build_client) as client:
        try:
            yield client
        except Unreachable as error:
            raise Failure(f"{error}\n{_remedy(error)}", Exit.UNREACHABLE) from None
        except ApiError as error:
            hint = (
                "\nCredentials come from --password-file or KEEL_PASSWORD, and --tenant, "
                "or from a profile that has this URL."
            )
            code = _EXITS.get(error.status, Exit.REJECTED)
            raise Failure(f"{error}{hint if error.status == 401 else ''}", code) from None
        except KeelError as error:
            raise Failure(str(error)) from None


def build_client(url: tuple[str, ...] = (), **flags: Any) -> Client:
    settings = Settings({"url": url, **flags}, "url", DEFAULT_URL)
    secure = any(each.lower().startswith("https:") for each in settings.urls)
    return Client(
        settings.urls,
        password=settings.secret("password"),
        admin_key=settings.secret("admin_key"),
        tenant=settings.get("tenant"),
        tls=settings.tls() if secure or flags.get("ca_file") else None,
        patience=0,  # someone is waiting; a command that can outlast an outage raises this
    )


def build_control_client(**flags: Any) -> ControlClient:
    settings = control_settings(**flags)
    return control_client(ControlClient, settings, settings.urls[0])  # `keeld dev` may have several


def control_settings(**flags: Any) -> Settings:
    return Settings(flags, "control_url", DEFAULT_CONTROL_URL)


def control_client(kind: Callable[..., C], settings: Settings, url: str) -> C:
    """The caller answers for sending the credentials of `settings` to `url`."""
    if not url.lower().startswith("https://"):
        shown = "" if "@" in url else f", not {url!r}"
        raise ValueError(f"expected a control URL such as {DEFAULT_CONTROL_URL}{shown}")
    token = (settings.secret("token") or "").strip()
    if not token.isprintable():
        raise ValueError("the control token must be one line of printable text")
    return kind(url, password=token, tls=settings.mutual_tls(), patience=0, timeout=CONTROL_TIMEOUT)


def _remedy(error: Unreachable) -> str:
    if "CERTIFICATE_VERIFY_FAILED" in str(error):
        return "Name the authority that signed the node's certificate with --ca-file."
    return "Start a daemon with `keeld dev`, or name a running one with --url or KEEL_URL."
