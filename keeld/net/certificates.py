"""The TLS context in force on each listener."""

import logging
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

import trio

from keeld import pki
from keeld.config.control import ClientAuth
from keeld.config.live import Live
from keeld.config.schema import Config
from keeld.errors import StartupError
from keeld.metrics import gauge
from keeld.net import tls
from keeld.state import StateDir

RING = "ring"
READ_TIMEOUT = 10
SELF_SIGNED_CERT = "control.crt"
SELF_SIGNED_KEY = "control.key"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class CertificateStatistics:
    certificate_expiry_seconds: dict[str, float] = gauge(
        "When the listener's certificate expires, in Unix time", "listener"
    )
    ca_expiry_seconds: dict[str, float] = gauge(
        "When the first of the authorities that it trusts expires, in Unix time", "listener"
    )
    crl_expiry_seconds: dict[str, float] = gauge(
        "When its revocation list lapses and every certificate is refused, in Unix time", "listener"
    )


@dataclass(frozen=True)
class _Recipe:
    key: str  # of the section that it comes from
    pair: tuple[Path, Path] | None  # the certificate and its key; None for a self-signed one
    peers: ClientAuth = field(default_factory=ClientAuth)
    ring: bool = False


def _recipes(config: Config) -> dict[str, _Recipe]:
    recipes = {}
    if api := config.api.tls:
        recipes["api"] = _Recipe("api.tls", (api.cert_file, api.key_file))
    if config.observability.control_api.enabled:
        own = config.observability.control_api.tls
        pair = (own.cert_file, own.key_file) if own.cert_file and own.key_file else None
        recipes["control"] = _Recipe("observability.control_api.tls", pair, own.client_auth)
    if ring := config.director and config.director.tls:
        members = ClientAuth(mode="required", ca_file=ring.ca_file, crl_file=ring.crl_file)
        recipes[RING] = _Recipe("director.tls", (ring.cert_file, ring.key_file), members, ring=True)
    return recipes


class _Loaded:
    def __init__(self, recipe: _Recipe, pair: tuple[Path, Path]) -> None:
        self.recipe = recipe
        self.read_at = time.monotonic()
        with _blaming(recipe.key):
            if recipe.ring:
                self.context = tls.ring_context(*pair, server=True)
                self.dialing = tls.ring_context(*pair, server=False)
                _trust(self.dialing, recipe.peers)
            else:
                self.context = tls.server_context(*pair)
            self.expiry = {"certificate": _first_expiry(pair[0])}
            self.expiry |= _trust(self.context, recipe.peers)


class Certificates:
    """Each failure is a `StartupError`, and changes nothing. Open connections are never touched."""

    def __init__(self, config: Config, state: StateDir) -> None:
        self._state = state
        self._loaded: dict[str, _Loaded] = {}
        self._install(self._load(config))

    @property
    def names(self) -> list[str]:
        return list(self._loaded)

    def context(self, name: str) -> ssl.SSLContext:
        return self._loaded[name].context

    def ring_context(self, *, server: bool) -> ssl.SSLContext | None:
        """For one end of a new ring connection. None if the ring runs without TLS."""
        if (ring := self._loaded.get(RING)) is None:
            return None
        return ring.context if server else ring.dialing

    async def stage(self, config: Config) -> Callable[[], None]:
        with trio.move_on_after(READ_TIMEOUT):
            loaded = await trio.to_thread.run_sync(self._load, config, abandon_on_cancel=True)
            return lambda: self._install(loaded)
        raise StartupError(f"the TLS files were not read within {READ_TIMEOUT} s; check their disk")

    async def reload(self, live: Live) -> list[str]:
        """Read every file again, and return the listeners' names."""
        while True:
            generation = live.generation
            install = await self.stage(generation.config)
            if generation is live.generation:  # or this would undo an activation
                install()
                return self.names

    def statistics(self) -> CertificateStatistics:
        def of(part: str) -> dict[str, float]:
            return {name: it.expiry[part] for name, it in self._loaded.items() if part in it.expiry}

        return CertificateStatistics(of("certificate"), of("ca"), of("crl"))

    def _load(self, config: Config) -> dict[str, _Loaded]:
        return {
            name: _Loaded(recipe, recipe.pair or self._self_signed(config))
            for name, recipe in _recipes(config).items()
        }

    def _install(self, loaded: dict[str, _Loaded]) -> None:
        for name, new in loaded.items():
            old = self._loaded.get(name)
            if old and old.recipe == new.recipe and old.read_at > new.read_at:
                continue  # reloaded while this one was staged, perhaps with a revocation
            self._loaded[name] = new
            for part, expiry in new.expiry.items():
                if expiry < time.time():
                    log.warning(
                        "a TLS file has expired; renew it and run `keelctl runtime reload-certs`",
                        extra={"listener": name, "part": part},
                    )

    def _self_signed(self, config: Config) -> tuple[Path, Path]:
        pair = self._state.path / SELF_SIGNED_CERT, self._state.path / SELF_SIGNED_KEY
        with suppress(StartupError):  # absent or damaged
            tls.server_context(*pair)
            if _first_expiry(pair[0]) > time.time():
                return pair
        address = str(config.observability.control_api.address)
        names = ["localhost", "127.0.0.1", "::1", socket.gethostname(), address]
        certificate, key = pki.self_signed(list(dict.fromkeys(names)))
        try:
            self._state.write(SELF_SIGNED_KEY, key)
            self._state.write(SELF_SIGNED_CERT, certificate)
        except OSError as error:
            raise StartupError(
                f"cannot write {pair[0]}: {error.strerror}; mend the state directory, "
                "or set observability.control_api.tls.cert_file"
            ) from error
        log.info("made a self-signed certificate for the control listener", extra={"file": pair[0]})
        return pair


def check(config: Config) -> None:
    """Load every file that `config` names, and write none."""
    for recipe in _recipes(config).values():
        if recipe.pair:
            _Loaded(recipe, recipe.pair)
        else:
            with _blaming(recipe.key):
                _trust(ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), recipe.peers)


def _trust(context: ssl.SSLContext, peers: ClientAuth) -> dict[str, float]:
    """Have `context` verify its peers, and return when the grounds for that expire."""
    if peers.mode == "disabled" or not peers.ca_file:
        return {}
    tls.verify_peers(context, peers.ca_file, peers.crl_file)
    if peers.mode == "optional":
        context.verify_mode = ssl.CERT_OPTIONAL
    expiry = {"ca": _first_expiry(peers.ca_file)}
    crls = tls.read_crls(peers.crl_file) if peers.crl_file else []
    if lapses := [crl.next_update_utc for crl in crls if crl.next_update_utc]:
        expiry["crl"] = min(lapses).timestamp()
    return expiry


def _first_expiry(path: Path) -> float:
    return min(each.not_valid_after_utc for each in tls.read_certificates(path)).timestamp()


@contextmanager
def _blaming(key: str) -> Iterator[None]:
    try:
        yield
    except StartupError as error:
        raise StartupError(f"{key}: {error}") from error
