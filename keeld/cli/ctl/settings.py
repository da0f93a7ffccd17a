"""Which daemon a command talks to, and with which credentials. A mistake is a ValueError."""

import os
import ssl
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from msgspec.structs import asdict

from keeld.cli import pointer
from keeld.cli.ctl import profile

_ENVIRONMENT = {
    "url": "KEEL_URL",
    "password": "KEEL_PASSWORD",
    "admin_key": "KEEL_ADMIN_KEY",
    "tenant": "KEEL_TENANT",
    "ca_file": "KEEL_CA_FILE",
    "control_url": "KEEL_CONTROL_URL",
    "token": "KEEL_CONTROL_TOKEN",
    "cert_file": "KEEL_CERT_FILE",
    "key_file": "KEEL_KEY_FILE",
}


@dataclass(frozen=True)
class _Source:
    values: Mapping[str, Any]
    urls: tuple[str, ...]
    # The flags and the environment. Without URLs of their own, they mean whichever is chosen.
    explicit: bool = False


class Settings:
    """For one of a node's APIs: that whose address has the key `url_key`."""

    def __init__(self, flags: Mapping[str, Any], url_key: str, default_url: str) -> None:
        sources = _sources(flags, url_key)
        self.urls = next((source.urls for source in sources if source.urls), (default_url,))
        # Every URL gets the same credentials, so one stranger among them rules a source out.
        self._applicable = [
            source.values
            for source in sources
            if (source.explicit and not source.urls)
            or set(self.urls) <= set(source.urls or [default_url])
        ]

    def get(self, key: str) -> Any:
        return next((values[key] for values in self._applicable if values.get(key)), None)

    def secret(self, key: str) -> str | None:
        for values in self._applicable:
            if file := values.get(f"{key}_file"):
                return _read_secret(file)
            if values.get(key):
                return str(values[key])
        return None

    def tls(self) -> ssl.SSLContext:
        if self.get("insecure"):
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            return context
        ca_file = self.get("ca_file")
        try:
            return ssl.create_default_context(cafile=ca_file)
        except ssl.SSLError:
            raise ValueError(f"the CA file {ca_file} holds no PEM certificate") from None
        except OSError as error:
            raise ValueError(f"cannot read the CA file {ca_file}: {error.strerror}") from None

    def mutual_tls(self) -> ssl.SSLContext:
        """`tls()`, with the client certificate if there is one."""
        cert_file, key_file = self.get("cert_file"), self.get("key_file")
        if key_file and not cert_file:
            raise ValueError(f"the key {key_file} needs its certificate; add --cert-file")
        context = self.tls()
        if not cert_file:
            return context
        key_file = key_file or cert_file

        def refuse_to_prompt() -> NoReturn:
            raise ValueError(f"{key_file} is encrypted; decrypt it with `openssl pkey`")

        try:
            context.load_cert_chain(cert_file, key_file, password=refuse_to_prompt)
        except ssl.SSLError:
            raise ValueError(
                f"cannot use {cert_file} with the key in {key_file}; give a PEM certificate "
                "with --cert-file, and its own private key with --key-file"
            ) from None
        except OSError as error:
            raise ValueError(f"cannot read {cert_file} or {key_file}: {error.strerror}") from None
        return context


def _sources(flags: Mapping[str, Any], url_key: str) -> list[_Source]:
    """The strongest comes first."""

    def source(values: Mapping[str, Any], explicit: bool = False) -> _Source:
        return _Source(values, _urls(values.get(url_key) or ()), explicit)

    given = source(flags, explicit=True)
    environment = {key: os.environ.get(name) for key, name in _ENVIRONMENT.items()}
    sources = [given, source(environment, explicit=True)]
    if personal := profile.personal(flags.get("profile")):
        own = source(asdict(personal))
        named_together = flags.get("profile") and given.urls
        sources.append(replace(own, urls=given.urls) if named_together else own)
    if (dev := pointer.read()) and (running := source(_of_dev(dev))).urls:
        sources.append(running)
    if not personal and (system_wide := profile.system_wide()):
        sources.append(source(asdict(system_wide)))
    return sources


def _of_dev(dev: pointer.Pointer) -> dict[str, Any]:
    files = {
        "password_file": dev.password_file,
        "admin_key_file": dev.admin_key_file,
        "token_file": dev.admin_key_file,
        "ca_file": Path(dev.state_dir, "pki/ca.crt"),
    }
    present = {key: file for key, file in files.items() if file.exists()}
    return {"url": dev.urls, "control_url": dev.control_urls, **present}


def _urls(given: str | Iterable[str]) -> tuple[str, ...]:
    urls = given.replace(",", " ").split() if isinstance(given, str) else given
    return tuple(url.rstrip("/") for url in urls)


def _read_secret(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ValueError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{file} is not UTF-8 text; save it as UTF-8") from None
