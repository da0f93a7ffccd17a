"""How this process was started, which is also how it starts again."""

import os
import socket
import sys
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from keeld.config.load import parse
from keeld.config.reader import ConfigError, read_text
from keeld.config.schema import Config


@dataclass(frozen=True)
class Invocation:
    file: Path
    instance: int | None = None
    paused: bool = False
    # Symbolic links stay as they are: one may lead to a newer release by the time we restart.
    program: str = field(default_factory=lambda: str(Path(sys.argv[0]).absolute()))

    def load(self) -> Config:
        return self.read(read_text(self.file), self.file.absolute().parent)

    def read(self, text: str, folder: Path) -> Config:
        config = parse(text, folder)
        return config if self.instance is None else _as_instance(config, self.instance)

    def check_command(self) -> list[str]:
        instance = [] if self.instance is None else ["--instance", str(self.instance)]
        return [self.program, "check", "--config", os.fspath(self.file), *instance]

    def restart_command(self, *, paused: bool) -> list[str]:
        return [self.program, *(word for word in sys.argv[1:] if paused or word != "--paused")]


def _as_instance(config: Config, number: int) -> Config:
    """One file serves every process of a host."""
    if not config.database.url:
        raise ConfigError("--instance needs one database for all instances", "database.url")

    def shifted(port: int, key: str, stride: int = 1) -> int:
        if (port := port + stride * number) > 65535:
            raise ConfigError(f"instance {number} would need port {port}; lower it", key)
        return port

    if director := config.director:
        # Its two ports are neighbours by default, hence the stride.
        earlier = [director.address.with_port(director.port + 2 * n) for n in range(number)]
        api = replace(director.api, port=shifted(director.api.port, "director.api.port", 2))
        port = shifted(director.port, "director.port", 2)
        director = replace(director, port=port, api=api, peers=(*director.peers, *earlier))

    node, control = config.node, config.observability.control_api
    assert node.state_dir
    control = replace(control, port=shifted(control.port, "observability.control_api.port"))
    return replace(
        config,
        node=replace(
            node,
            id=f"{node.id or socket.gethostname()}-{number}",
            state_dir=node.state_dir / str(number),
        ),
        api=replace(config.api, port=shifted(config.api.port, "api.port")),
        director=director,
        observability=replace(config.observability, control_api=control),
    )
