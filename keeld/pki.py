"""A small certificate authority in a directory, for nodes and for those who operate them.

ca.crt  ca.key  crl.pem
nodes/NAME.crt    nodes/NAME.key
clients/NAME.crt  clients/NAME.key
issued/SERIAL.crt    everything ever signed, so that a replaced certificate can be revoked
"""

import fcntl
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from ipaddress import ip_address
from pathlib import Path
from typing import Literal, Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from keeld.errors import StartupError
from keeld.state import write_private

ROLES = ("viewer", "operator", "admin")
AUTHORITY_DAYS = 3650
DAYS = 365

_MEMBER = x509.UniformResourceIdentifier("keeld:member")
_SKEW = timedelta(hours=1)  # another host's clock may be behind ours
_PEM = serialization.Encoding.PEM
_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.@-]{0,63}")
_HOST = re.compile(r"(\*\.)?([A-Za-z0-9_-]{1,63}\.)*(?![0-9]+\Z)[A-Za-z0-9_-]{1,63}")

Kind = Literal["node", "client"]
_Key = ec.EllipticCurvePrivateKey


@dataclass(frozen=True)
class Pair:
    cert_file: Path
    key_file: Path


@dataclass(frozen=True)
class Issued:
    name: str
    kind: Kind
    role: str | None
    serial: str
    expires: datetime
    status: Literal["valid", "expired", "revoked"]


def self_signed(names: Iterable[str]) -> tuple[bytes, bytes]:
    """A server's certificate and key, as PEM. A client trusts the certificate itself."""
    key, subject = _new_key(), _subject("keeld")
    certificate = _leaf(subject, key, subject, key, _now() + timedelta(AUTHORITY_DAYS))
    certificate = certificate.add_extension(
        x509.SubjectAlternativeName(_hosts(names)), critical=False
    ).add_extension(x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]), critical=False)
    return certificate.sign(key, hashes.SHA256()).public_bytes(_PEM), _key_pem(key)


def is_member(der: bytes) -> bool:
    """Whether a certificate, which the caller has verified, is a node's."""
    return _is_member(x509.load_der_x509_certificate(der))


class Authority:
    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.cert_file = directory / "ca.crt"
        self.key_file = directory / "ca.key"
        self.crl_file = directory / "crl.pem"

    @classmethod
    def create(cls, directory: Path, days: int = AUTHORITY_DAYS) -> Self:
        self = cls(directory)
        _make_public_directory(directory)
        with self._locked():
            for file in (self.cert_file, self.key_file, self.crl_file):
                if os.path.lexists(file):
                    raise StartupError(
                        f"{file} exists, and an authority is never overwritten; "
                        "use it, or choose another directory"
                    )
            key = _new_key()
            subject = _subject(f"keeld authority {os.urandom(4).hex()}")
            certificate = (
                _builder(subject, key, subject, key, _now() + timedelta(days))
                .add_extension(x509.BasicConstraints(ca=True, path_length=0), critical=True)
                .add_extension(_usage(authority=True), critical=True)
                .sign(key, hashes.SHA256())
            )
            write_private(self.key_file, _key_pem(key))
            _publish(self.cert_file, certificate.public_bytes(_PEM))
            self._write_crl([], number=1)
        return self

    def node(
        self, name: str, hosts: Iterable[str], days: int = DAYS, *, renew: bool = False
    ) -> Pair:
        """One certificate for a host's listeners and its ring links. It carries no role."""
        purposes = [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
        names = x509.SubjectAlternativeName([*_hosts(hosts), _MEMBER])
        pair = self.pair("node", name)
        return self._issue(
            pair, _subject(name), [x509.ExtendedKeyUsage(purposes), names], days, renew
        )

    def client(self, name: str, role: str, days: int = DAYS, *, renew: bool = False) -> Pair:
        if role not in ROLES:
            raise StartupError(f"{role!r} is not a role; choose one of {', '.join(ROLES)}")
        purposes = x509.ExtendedKeyUsage([ExtendedKeyUsageOID.CLIENT_AUTH])
        pair = self.pair("client", name)
        return self._issue(pair, _subject(name, role), [purposes], days, renew)

    def pair(self, kind: Kind, name: str) -> Pair:
        if not _NAME.fullmatch(name):
            raise StartupError(
                f"{name!r} cannot be a certificate's name; use at most 64 letters, digits and "
                ". _ - @, starting with a letter or digit"
            )
        folder = self.directory / f"{kind}s"
        return Pair(folder / f"{name}.crt", folder / f"{name}.key")

    def hosts(self, name: str) -> list[str]:
        """The DNS names and addresses in a node's present certificate."""
        extensions = _certificate(self.pair("node", name).cert_file).extensions
        names = extensions.get_extension_for_class(x509.SubjectAlternativeName).value
        return [str(entry.value) for entry in names if entry != _MEMBER]

    def issued(self) -> list[Issued]:
        revoked = {entry.serial_number for entry in self._crl()}
        found = []
        for file in (self.directory / "issued").glob("*.crt"):
            certificate = _certificate(file)
            subject, expires = certificate.subject, certificate.not_valid_after_utc
            roles = subject.get_attributes_for_oid(NameOID.ORGANIZATIONAL_UNIT_NAME)
            unrevoked: Literal["valid", "expired"] = "valid" if expires > _now() else "expired"
            found.append(
                Issued(
                    name=str(subject.get_attributes_for_oid(NameOID.COMMON_NAME)[0].value),
                    kind="node" if _is_member(certificate) else "client",
                    role=str(roles[0].value) if roles else None,
                    serial=_serial(certificate),
                    expires=expires,
                    status="revoked" if certificate.serial_number in revoked else unrevoked,
                )
            )
        return sorted(found, key=lambda entry: (entry.kind, entry.name, entry.expires))

    def revoke(self, which: str) -> list[Issued]:
        """Revoke one serial number, or all of a name's certificates. Returns those it added."""
        self._certificate()
        with self._locked():
            matches = [e for e in self.issued() if which == e.name or which.lower() == e.serial]
            if not matches:
                raise StartupError(
                    f"no certificate has the name or serial {which!r}; see `keeld pki list`"
                )
            if len({entry.kind for entry in matches}) > 1:
                raise StartupError(
                    f"{which!r} names a node and a client; give a serial from `keeld pki list`"
                )
            fresh = [entry for entry in matches if entry.status != "revoked"]
            added = [
                x509.RevokedCertificateBuilder(int(entry.serial, 16), _now()).build()
                for entry in fresh
            ]
            crl = self._crl()
            number = crl.extensions.get_extension_for_class(x509.CRLNumber).value.crl_number
            self._write_crl([*crl, *added], number + 1)
        return fresh

    def _issue(
        self,
        pair: Pair,
        subject: x509.Name,
        extensions: list[x509.ExtensionType],
        days: int,
        renew: bool,
    ) -> Pair:
        authority, signer = self._signer()
        if authority.not_valid_after_utc <= _now():
            raise StartupError(f"{self.cert_file} has expired; make a new authority elsewhere")
        key = _new_key()
        until = min(_now() + timedelta(days), authority.not_valid_after_utc)
        builder = _leaf(subject, key, authority.subject, signer, until)
        for extension in extensions:
            builder = builder.add_extension(extension, critical=False)
        certificate = builder.sign(signer, hashes.SHA256())
        pem = certificate.public_bytes(_PEM)
        with self._locked():
            if not renew and (pair.cert_file.exists() or pair.key_file.exists()):
                raise StartupError(
                    f"{pair.cert_file} or its key exists; choose another name, or add --renew"
                )
            former = pair.key_file.stat() if pair.key_file.exists() else None
            _publish(self.directory / "issued" / f"{_serial(certificate)}.crt", pem)
            _make_public_directory(pair.key_file.parent)
            write_private(pair.key_file, _key_pem(key))
            if former:  # the service must be able to read a key that root renewed
                os.chown(pair.key_file, former.st_uid, former.st_gid)
            _publish(pair.cert_file, pem)
        return pair

    def _write_crl(self, revoked: list[x509.RevokedCertificate], number: int) -> None:
        authority, signer = self._signer()
        crl = (
            x509.CertificateRevocationListBuilder(revoked_certificates=revoked)
            .issuer_name(authority.subject)
            .last_update(_now() - _SKEW)
            # OpenSSL refuses every certificate once the list is stale, so it lasts as we do.
            .next_update(authority.not_valid_after_utc)
            .add_extension(x509.CRLNumber(number), critical=False)
            .add_extension(_signed_by(signer), critical=False)
            .sign(signer, hashes.SHA256())
        )
        _publish(self.crl_file, crl.public_bytes(_PEM))

    def _certificate(self) -> x509.Certificate:
        if not self.cert_file.exists():
            raise StartupError(
                f"{self.directory} holds no authority; name its directory with --dir, "
                "or make one with `keeld pki ca`"
            )
        return _certificate(self.cert_file)

    def _signer(self) -> tuple[x509.Certificate, _Key]:
        certificate = self._certificate()
        with _reading(self.key_file):
            key = serialization.load_pem_private_key(self.key_file.read_bytes(), password=None)
            if not isinstance(key, _Key) or key.public_key() != certificate.public_key():
                raise ValueError
        return certificate, key

    def _crl(self) -> x509.CertificateRevocationList:
        self._certificate()
        with _reading(self.crl_file):
            return x509.load_pem_x509_crl(self.crl_file.read_bytes())

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Of two revocations at once, neither may be lost."""
        descriptor = os.open(self.directory, os.O_RDONLY)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)


def _builder(
    subject: x509.Name, key: _Key, issuer: x509.Name, signer: _Key, until: datetime
) -> x509.CertificateBuilder:
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(min(_now(), until) - _SKEW)
        .not_valid_after(until)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
        .add_extension(_signed_by(signer), critical=False)
    )


def _leaf(
    subject: x509.Name, key: _Key, issuer: x509.Name, signer: _Key, until: datetime
) -> x509.CertificateBuilder:
    return (
        _builder(subject, key, issuer, signer, until)
        .add_extension(x509.BasicConstraints(ca=False, path_length=None), critical=True)
        .add_extension(_usage(authority=False), critical=True)
    )


def _usage(*, authority: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=not authority,
        key_cert_sign=authority,
        crl_sign=authority,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        encipher_only=False,
        decipher_only=False,
    )


def _signed_by(signer: _Key) -> x509.AuthorityKeyIdentifier:
    return x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key())


def _subject(name: str, role: str | None = None) -> x509.Name:
    unit = [x509.NameAttribute(NameOID.ORGANIZATIONAL_UNIT_NAME, role)] if role else []
    return x509.Name([*unit, x509.NameAttribute(NameOID.COMMON_NAME, name)])


def _hosts(names: Iterable[str]) -> list[x509.GeneralName]:
    return list(dict.fromkeys(map(_host, names)))


def _host(name: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ip_address(name))
    except ValueError:
        if len(name) > 253 or not _HOST.fullmatch(name):
            raise StartupError(
                f"{name!r} is neither an IP address nor a DNS name; give one host, in ASCII, "
                "with no scheme or port"
            ) from None
        return x509.DNSName(name.lower())


def _is_member(certificate: x509.Certificate) -> bool:
    try:
        names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName)
    except x509.ExtensionNotFound:
        return False
    return _MEMBER in names.value


def _serial(certificate: x509.Certificate) -> str:
    return f"{certificate.serial_number:040x}"


def _certificate(file: Path) -> x509.Certificate:
    with _reading(file):
        return x509.load_pem_x509_certificate(file.read_bytes())


@contextmanager
def _reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError):
        raise StartupError(f"{file} is not what keeld wrote; restore it from a backup") from None


def _new_key() -> _Key:
    return ec.generate_private_key(ec.SECP256R1())


def _key_pem(key: _Key) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


def _publish(file: Path, data: bytes) -> None:
    _make_public_directory(file.parent)
    write_private(file, data)
    file.chmod(0o644)


def _make_public_directory(path: Path) -> None:
    if not path.is_dir():
        path.mkdir(parents=True, exist_ok=True)
        path.chmod(0o755)  # whatever the umask: each key has its own mode


def _now() -> datetime:
    return datetime.now(UTC)
