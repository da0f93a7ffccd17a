"""The `keeld` command."""

from pathlib import Path

import click

from keeld import __version__
from keeld.cli.dev import dev
from keeld.cli.launch import launch, reporting
from keeld.config.load import load
from keeld.config.reader import ConfigError
from keeld.config.schema import Config
from keeld.errors import StartupError
from keeld.net.tls import server_context
from keeld.state import StateDir

_config_option = click.option(
    "--config",
    "-c",
    "file",
    required=True,
    type=click.Path(path_type=Path),
    help="The YAML configuration file.",
)


@click.group(context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="keeld")
def main() -> None:
    """Keep LLM-agent sessions running through crashes, restarts and deploys."""


main.add_command(dev)


@main.command()
@_config_option
def serve(file: Path) -> None:
    """Run a node until SIGTERM or SIGINT."""
    with reporting(file):
        config = _checked(file)
        assert config.node.state_dir
        with StateDir.open(config.node.state_dir) as state:
            launch(config, state)


@main.command()
@_config_option
def check(file: Path) -> None:
    """Check a configuration and the files it names, without starting anything."""
    with reporting(file):
        config = _checked(file)
    click.echo(f"{file} is valid")
    for name, agent in config.agents.items():
        only_echoes = config.providers[agent.provider].type == "echo"
        click.echo(f"agent {name}: {agent.provider}/{agent.model}" + " (only echoes)" * only_echoes)


def _checked(file: Path) -> Config:
    config = load(file)
    if tls := config.api.tls:
        try:
            server_context(tls.cert_file, tls.key_file)
        except StartupError as error:
            raise ConfigError(str(error), "api.tls") from None
    return config
