"""`keeld dev`: a node on loopback that needs no configuration file."""

import os
import secrets
import shlex
import socket
import sys
from pathlib import Path
from typing import Any

import click
import yaml

from keeld.cli import pointer
from keeld.cli.launch import BadConfiguration, launch, reporting
from keeld.config.reader import ConfigError
from keeld.config.schema import Config
from keeld.pki import AUTHORITY_DAYS, Authority
from keeld.service.invocation import Invocation
from keeld.service.sockets import HEIRLOOMS
from keeld.state import StateDir

_TYPES = {"openai": "openai-chat-completions", "anthropic": "anthropic-messages"}
# What the user typed, for each key of the document that is made from it.
_SOURCES = {
    "providers.local.base_url": "--model-url",
    **{f"providers.{name}.models": "--model" for name in ("local", *_TYPES)},
    **{
        f"providers.{name}.{key}": f"{name}_{key}".upper()
        for name in _TYPES
        for key in ("base_url", "api_key")
    },
}


@click.command()
@click.option("--model", help="A real model. Without it, the agent only echoes.")
@click.option("--model-url", help="A local server for --model, such as http://127.0.0.1:8000/v1.")
@click.option(
    "--provider",
    type=click.Choice(list(_TYPES)),
    help="The API that serves --model, where its name and the environment do not tell.",
)
@click.option("--port", type=click.IntRange(1, 65535), default=13740, show_default=True)
@click.option(
    "--state-dir", type=click.Path(path_type=Path), default=Path(".keeld"), show_default=True
)
def dev(
    model: str | None, model_url: str | None, provider: str | None, port: int, state_dir: Path
) -> None:
    """Run a node on loopback, with a private PostgreSQL.

    A hosted model takes OPENAI_API_KEY or ANTHROPIC_API_KEY from the environment, and
    OPENAI_BASE_URL or ANTHROPIC_BASE_URL if set. Those keys are never sent to --model-url.
    """
    document: dict[str, Any] = {"log": {"level": "warning", "format": "text"}}
    if model:
        document["providers"] = _providers(model, model_url, provider)
    elif model_url or provider:
        raise click.UsageError("name the model too, with --model")

    with reporting(), StateDir.open(state_dir) as state:
        invocation = Invocation(state.path / "keeld.yaml")
        # A restart keeps its sockets, and so the file that says where they are.
        if HEIRLOOMS not in os.environ:
            text = yaml.safe_dump(document | _node(state, port), allow_unicode=True)
            state.write(
                invocation.file.name, f"# Written anew by each `keeld dev`.\n{text}".encode()
            )
        try:
            config = invocation.load()
        except ConfigError as error:
            source = _SOURCES.get(error.key, error.key)
            raise BadConfiguration(f"{source}: {error.problem}") from None
        try:
            launch(invocation, config, state, on_ready=lambda: _welcome(config, state))
        finally:
            pointer.remove(state.path)


def _node(state: StateDir, port: int) -> dict[str, object]:
    if state.read("admin-key") is None:
        state.write("admin-key", f"{secrets.token_hex(24)}\n".encode())
    if not (authority := Authority(state.path / "pki")).cert_file.exists():
        Authority.create(authority.directory)
    if not (pair := authority.pair("node", "dev")).cert_file.exists():
        authority.node("dev", ["127.0.0.1", "localhost"], AUTHORITY_DAYS, renew=True)
    key = f"file:{state.path / 'admin-key'}"
    control = {
        "enabled": True,
        "port": _free_port(),
        "auth_token": key,
        "tls": {"cert_file": str(pair.cert_file), "key_file": str(pair.key_file)},
        "audit": {"sink": "file", "file_path": str(state.path / "audit.log")},
    }
    return {
        "node": {"id": "dev", "state_dir": str(state.path)},
        "api": {"port": port, "admin_key": key},
        "observability": {"control_api": control},
    }


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _providers(model: str, url: str | None, name: str | None) -> dict[str, object]:
    def is_set(vendor: str) -> bool:
        return any(os.environ.get(f"{vendor}_{key}") for key in ("API_KEY", "BASE_URL"))

    if name is None:
        claude = is_set("ANTHROPIC") and not is_set("OPENAI")
        claude |= model.startswith("claude") and (is_set("ANTHROPIC") or not is_set("OPENAI"))
        name = "anthropic" if claude and not url else "openai"
    settings: dict[str, object] = {"type": _TYPES[name], "models": {model: {}}}
    settings["retry_for_ms"] = 15_000  # someone is watching, and would rather hear what is wrong
    if url:
        return {"local": settings | {"base_url": url}}
    vendor = name.upper()
    if not is_set(vendor):
        raise click.UsageError(f"set {vendor}_API_KEY, or give a local server with --model-url")
    if os.environ.get(f"{vendor}_API_KEY"):
        settings["api_key"] = f"env:{vendor}_API_KEY"
    return {name: settings | {"base_url": os.environ.get(f"{vendor}_BASE_URL") or None}}


def _welcome(config: Config, state: StateDir) -> None:
    url = f"http://127.0.0.1:{config.api.port}"
    try:
        pointer.write(
            [url], state.path, [f"https://127.0.0.1:{config.observability.control_api.port}"]
        )
    except OSError as error:
        click.echo(f"keelctl will not find this node ({error}); set XDG_STATE_HOME", err=True)
    agent = config.agents["default"]
    model = f"{agent.model} ({agent.provider})"
    if agent.provider == "echo":
        model = "none, so the agent only echoes; choose one with --model"
    keelctl = shlex.quote(str(Path(sys.argv[0]).with_name("keelctl")))
    password = shlex.quote(str(state.path / "password"))
    click.echo(
        f"keeld is ready at {url}\n"
        f"  model:  {model}\n"
        f"  chat:   {keelctl} chat\n"
        f'  curl:   curl -H "Authorization: Bearer $(cat {password})" {url}/v1/sessions\n'
        "Ctrl-C stops it; the sessions stay."
    )
