"""The keys of the control listener, under `observability.control_api`."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from keeld.config.values import LOOPBACK, Address, Mistake, Network, Port, Secret, Section

Role = Literal["viewer", "operator", "admin"]
RoleAttribute = Annotated[
    str, Meta(pattern=r"^(CN|O|OU|[0-2](\.[0-9]+)+)\Z", description="CN, O, OU or a dotted OID")
]


class ClientAuth(Section, frozen=True):
    mode: Literal["disabled", "optional", "required"] = "disabled"
    ca_file: Path | None = None
    crl_file: Path | None = None

    def __post_init__(self) -> None:
        if self.mode != "disabled" and not self.ca_file:
            raise Mistake("ca_file", "missing; name the authority that signs client certificates")


class ControlTls(Section, frozen=True):
    cert_file: Path | None = None
    key_file: Path | None = None
    client_auth: ClientAuth = ClientAuth()

    def __post_init__(self) -> None:
        if bool(self.cert_file) != bool(self.key_file):
            missing = "key_file" if self.cert_file else "cert_file"
            raise Mistake(missing, "missing; give both cert_file and key_file, or neither")


class BearerToken(Section, frozen=True):
    token: Secret
    role: Role
    actor_id: str | None = None

    def __post_init__(self) -> None:
        if not self.token.value:
            raise Mistake("token", "empty; give a token, or remove the entry")


class IdentitySource(Section, frozen=True):
    kind: Literal["mtls_subject_cn", "mtls_san_dns", "mtls_san_uri", "mtls_subject"] = (
        "mtls_subject_cn"
    )
    role_attribute: RoleAttribute | None = None


class ControlAuth(Section, frozen=True):
    bearer_tokens: tuple[BearerToken, ...] = ()
    identity_source: IdentitySource = IdentitySource()

    def __post_init__(self) -> None:
        if len({entry.token for entry in self.bearer_tokens}) < len(self.bearer_tokens):
            raise Mistake("bearer_tokens", "two entries have the same token; give each its own")


class Authorization(Section, frozen=True):
    protect_health: bool = False
    protect_ready: bool = False


class AllowList(Section, frozen=True):
    cidrs: tuple[Network, ...] = ()


class Audit(Section, frozen=True):
    enabled: bool = True
    format: Literal["json"] = "json"
    sink: Literal["log", "file"] = "log"
    file_path: Path | None = None

    def __post_init__(self) -> None:
        if self.sink == "file" and not self.file_path:
            raise Mistake("file_path", "missing; the file sink needs one")


class ControlApi(Section, frozen=True):
    enabled: bool = False
    required: bool = False
    address: Address = LOOPBACK
    port: Port = 9902
    auth_token: Secret | None = None
    tls: ControlTls = ControlTls()
    auth: ControlAuth = ControlAuth()
    authorization: Authorization = Authorization()
    ip_allowlist: AllowList = AllowList()
    audit: Audit = Audit()
    config_dirs: tuple[Path, ...] = ()

    def __post_init__(self) -> None:
        by_token = self.auth.bearer_tokens or (self.auth_token and self.auth_token.value)
        by_certificate = (
            self.tls.client_auth.mode != "disabled" and self.auth.identity_source.role_attribute
        )
        if self.enabled and not (by_token or by_certificate):
            raise Mistake(
                "auth",
                "nobody could authenticate; add auth.bearer_tokens, or tls.client_auth together "
                "with auth.identity_source.role_attribute",
            )


class Observability(Section, frozen=True):
    control_api: ControlApi = ControlApi()
