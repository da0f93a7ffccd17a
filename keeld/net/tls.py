"""TLS contexts."""

import ssl
from pathlib import Path
from typing import NoReturn

from cryptography import x509

from keeld.errors import StartupError


def server_context(cert_file: Path, key_file: Path) -> ssl.SSLContext:
    """Return a context for HTTP/1.1 over TLS 1.2 or newer."""

    def refuse_to_prompt() -> NoReturn:
        raise StartupError(f"{key_file} is encrypted; decrypt it with `openssl pkey`")

    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    context.options |= ssl.OP_NO_RENEGOTIATION
    context.set_alpn_protocols(["http/1.1"])
    # OpenSSL does not say which of the two files it dislikes, so each gets a look first.
    try:
        x509.load_pem_x509_certificates(_read(cert_file))
    except ValueError as error:
        raise StartupError(
            f"{cert_file} holds no certificate; give a PEM file with BEGIN CERTIFICATE"
        ) from error
    _read(key_file)
    try:
        context.load_cert_chain(cert_file, key_file, password=refuse_to_prompt)
    except ssl.SSLError as error:
        raise StartupError(
            f"cannot use {key_file} with {cert_file} ({error.reason or 'no PEM key found'}); "
            "give the PEM private key of that certificate"
        ) from error
    return context


def _read(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise StartupError(
            f"cannot read {path}: {error.strerror}; check the path and its permissions"
        ) from error
