"""Which of the director API's two listeners a command talks to, and what its errors mean."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import click
import msgspec

from keeld.cli.ctl.connection import (
    DEFAULT_CONTROL_URL,
    F,
    control_options,
    control_settings,
    from_flags,
)
from keeld.cli.ctl.exits import Exit, Failure
from keeld.cli.ctl.refusals import Refused, explained
from keeld.cli.ctl.settings import Settings
from keeld.cli.ctl.text import one_line
from keeld.client import ApiError, Unreachable
from keeld.client._director import DirectorClient

DEFAULT_URL = "http://localhost:9103"
URL_VARIABLES = ("KEEL_DIRECTOR_URL", "YARILO_ADMIN_URL")
TOKEN_VARIABLES = ("KEEL_DIRECTOR_TOKEN", "YARILO_ADMIN_TOKEN", "DIRECTOR_API_TOKEN")

_FLAGS = "keelctl.director"
_SIGNS_OF_CONTROL = ("control_url", "token", "token_file", "cert_file", "insecure")


class _Explanation(msgspec.Struct):
    detail: str


def _remember(context: click.Context, option: click.Parameter, value: str | None) -> None:
    if value:
        context.meta.setdefault(_FLAGS, {})[option.name] = (
            (value,) if option.name == "url" else value
        )


def _option(name: str, **settings: Any) -> Callable[[F], F]:
    return click.option(name, expose_value=False, callback=_remember, **settings)


def token_before_command(command: F) -> F:
    return _option("--token", hidden=True)(command)


def director_options(command: F) -> F:
    _option("--token", metavar="TOKEN", help="Its token. --token-file keeps it out of ps.")(command)
    _option("--url", metavar="URL", help="The director API's own listener.")(command)
    return control_options(command)


@contextmanager
def connect() -> Iterator[DirectorClient]:
    """A client for the running command. Its errors end the command with a message."""
    own = click.get_current_context().meta.get(_FLAGS, {})
    client, is_control = from_flags(build_client, **own)
    with client, explained(client):
        try:
            yield client
        except ApiError as error:
            with suppress(ValueError):
                error.message += f": {msgspec.json.decode(error._body, type=_Explanation).detail}"
            if is_control or error.status not in (401, 403):
                raise
            remedy = "\nGive it with --token-file, --token or KEEL_DIRECTOR_TOKEN."
            message = one_line(str(error)) + remedy * (error.status == 401)
            raise Refused(message, Exit.DENIED, {"error": error.message}) from None
        except Unreachable as error:
            if is_control:
                raise
            raise Failure(
                f"{one_line(str(error))}\nCheck that keeld's configuration has a `director` "
                "section, and name its API with --url or KEEL_DIRECTOR_URL.",
                Exit.UNREACHABLE,
            ) from None


def build_client(url: tuple[str, ...] = (), **flags: Any) -> tuple[DirectorClient, bool]:
    """The client, and whether it is for the control listener. Neither gets the other's token."""
    if len(url) > 1:
        raise ValueError("a director command asks one node; give --url once")
    named = url[0] if url else _first_set(URL_VARIABLES)
    token = flags.get("token") or _first_set(TOKEN_VARIABLES)
    if url or not (flags.get("control_url") or flags.get("profile")):
        given = {key: value for key, value in flags.items() if key != "token_file"}
        if named or token or not any(map(control_settings(**given).get, _SIGNS_OF_CONTROL)):
            named = named or DEFAULT_URL
            settings = Settings({**flags, "director_url": named}, "director_url", "")
            token = settings.secret("token") if flags.get("token_file") else token
            return _client(named, token, settings), False
    settings = control_settings(**flags)
    if not settings.urls[0].lower().startswith("https://"):
        raise ValueError(
            f"expected a control URL such as {DEFAULT_CONTROL_URL}; "
            "name the director API's own listener with --url"
        )
    return _client(settings.urls[0], settings.secret("token"), settings), True


def _client(url: str, token: str | None, settings: Settings) -> DirectorClient:
    if not (token or "").strip().isprintable():
        raise ValueError("the token must be one line of printable text")
    tls = settings.mutual_tls() if url.lower().startswith("https:") else None
    return DirectorClient(url, password=token, tls=tls, patience=0)


def _first_set(variables: tuple[str, ...]) -> str | None:
    return next(filter(None, map(os.environ.get, variables)), None)
