"""The nodes that a client knows, and how it presents itself to them."""

import ssl
from collections.abc import Callable, Iterable
from typing import Any
from uuid import UUID

import httpx2

from keeld.client._errors import KeelError

DEFAULT_URL = "http://127.0.0.1:13740"

_CONNECT_TIMEOUT = 5.0
_LONGEST_TIMEOUT = 2e6  # a socket takes no infinity, and poll() counts milliseconds in 31 bits


class Cluster:
    def __init__(
        self,
        urls: str | Iterable[str] = DEFAULT_URL,
        *,
        password: str | None = None,
        admin_key: str | None = None,
        tenant: UUID | str | None = None,
        tls: ssl.SSLContext | None = None,
        patience: float = 30.0,
        timeout: float = 30.0,
        stream_timeout: float = 40.0,
        on_retry: Callable[[KeelError], object] | None = None,
    ) -> None:
        given = [urls] if isinstance(urls, str) else urls
        self.urls = tuple(dict.fromkeys(_checked(url) for url in given))
        if not self.urls:
            raise ValueError(f"urls is empty; give at least one, such as {DEFAULT_URL}")
        if not (isinstance(patience, int | float) and patience >= 0):
            raise ValueError(f"patience must be 0 or more seconds, not {patience!r}")
        self.patience = patience
        self.on_retry = on_retry
        self._preferred = self.urls[0]  # the last one to answer
        self._timeout = _seconds(timeout, "timeout")
        self._stream_timeout = _seconds(stream_timeout, "stream_timeout")
        self._tenant = {"X-Tenant-ID": str(as_uuid(tenant, "tenant"))} if tenant else {}
        self._password = _bearer(password, "password")
        self._admin_key = _bearer(admin_key, "admin_key")
        self._open(
            verify=tls or _default_tls(self.urls),
            # Each stream holds a connection, so a limit here would starve the calls beside them.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=20),
            # HTTP_PROXY would hand the credentials to a host that the caller did not name.
            trust_env=False,
        )

    def _open(self, **settings: Any) -> None:
        raise NotImplementedError

    def _headers(self, *, admin: bool) -> httpx2.Headers:
        headers = httpx2.Headers((admin and self._admin_key) or self._password)
        headers.update(self._tenant)
        return headers

    def _timeouts(
        self, timeout: float | None = None, *, streaming: bool
    ) -> dict[str, float | None]:
        timeout = timeout or self._timeout
        return httpx2.Timeout(
            timeout,
            connect=min(timeout, _CONNECT_TIMEOUT),
            read=self._stream_timeout if streaming else timeout,
        ).as_dict()


def as_uuid(value: UUID | str, what: str) -> UUID:
    try:
        return UUID(str(value))
    except ValueError:
        raise ValueError(f"{what} must be a UUID, unlike {value!r}") from None


def _seconds(value: float, what: str) -> float:
    if not (isinstance(value, int | float) and value > 0):
        raise ValueError(f"{what} must be a positive number of seconds, not {value!r}")
    return min(value, _LONGEST_TIMEOUT)


def _checked(url: str) -> str:
    if "@" in url:
        raise ValueError("a URL must not hold credentials; give the password separately")
    try:
        parts = httpx2.URL(url)
        if (
            parts.scheme in ("http", "https")
            and parts.host
            and 0 < (80 if parts.port is None else parts.port) < 2**16
            and not (parts.query or parts.fragment)
        ):
            return url.rstrip("/")
    except (httpx2.InvalidURL, UnicodeError):
        pass
    raise ValueError(f"expected a URL such as {DEFAULT_URL}, not {url!r}")


def _bearer(secret: str | None, what: str) -> dict[bytes, bytes]:
    secret = (secret or "").strip()
    # Left to the HTTP library, this complaint would quote the secret.
    if not secret.isprintable():
        raise ValueError(f"the {what} must be one line of printable text")
    return {b"Authorization": b"Bearer " + secret.encode()} if secret else {}


def _default_tls(urls: Iterable[str]) -> ssl.SSLContext:
    if any(httpx2.URL(url).scheme == "https" for url in urls):
        return httpx2.create_ssl_context()
    return ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)  # loading the system's authorities is slow
