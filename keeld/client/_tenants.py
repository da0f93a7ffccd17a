"""The routes of tenants."""

from datetime import datetime
from typing import Any
from uuid import UUID, uuid4

from keeld.client._cluster import as_uuid
from keeld.client._drivers import operation
from keeld.client._exchange import Call
from keeld.client._ids import Id
from keeld.events import Record
from keeld.wire.keys import KeyCreated, KeyPage, KeyView, NewKey, PageRange, TenantPage
from keeld.wire.tenants import (
    NewTenant,
    TenantCreated,
    TenantDocument,
    TenantRevision,
    UsagePage,
    UsageRange,
)


class TenantConfig(Record, frozen=True):
    """The document stays plain JSON, so that an edit keeps the keys of a later release."""

    tenant_id: UUID
    revision: int
    config: dict[str, Any]


class TenantRoutes:
    @operation
    def create_tenant(self, name: str, *, tenant_id: Id | None = None) -> Call[TenantCreated]:
        headers = {"X-Tenant-ID": str(as_uuid(tenant_id or uuid4(), "tenant_id"))}
        body = NewTenant(name)
        return Call(
            "POST", "/v1/tenants", TenantCreated, body, headers=headers, idempotent=True, admin=True
        )

    @operation
    def tenants(self, *, limit: int = 50, after: str = "") -> Call[TenantPage]:
        return Call("GET", "/v1/tenants", TenantPage, query=PageRange(limit, after), admin=True)

    @operation
    def create_key(self, tenant: Id, *, name: str | None = None) -> Call[KeyCreated]:
        """Each call makes a key, which no later call can show."""
        return Call("POST", f"{_tenant(tenant)}/keys", KeyCreated, NewKey(name), admin=True)

    @operation
    def keys(self, tenant: Id, *, limit: int = 50, after: str = "") -> Call[KeyPage]:
        query = PageRange(limit, after)
        return Call("GET", f"{_tenant(tenant)}/keys", KeyPage, query=query, admin=True)

    @operation
    def revoke_key(self, tenant: Id, key_id: Id) -> Call[KeyView]:
        path = f"{_tenant(tenant)}/keys/{as_uuid(key_id, 'key_id')}"
        return Call("DELETE", path, KeyView, idempotent=True, admin=True)

    @operation
    def tenant_config(self, tenant: Id) -> Call[TenantConfig]:
        return Call("GET", f"{_tenant(tenant)}/config", TenantConfig, admin=True)

    @operation
    def set_tenant_config(
        self, tenant: Id, document: TenantDocument | dict[str, Any]
    ) -> Call[TenantRevision]:
        """Replace the tenant's document. Each call makes a revision."""
        return Call("PUT", f"{_tenant(tenant)}/config", TenantRevision, document, admin=True)

    @operation
    def usage(
        self,
        tenant: Id,
        *,
        since: datetime | None = None,
        until: datetime | None = None,
        limit: int = 200,
        after: str = "",
    ) -> Call[UsagePage]:
        query = UsageRange(since, until, limit, after)
        return Call("GET", f"{_tenant(tenant)}/usage", UsagePage, query=query, admin=True)


def _tenant(tenant: Id) -> str:
    return f"/v1/tenants/{as_uuid(tenant, 'tenant')}"
