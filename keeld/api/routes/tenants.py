"""Tenants, their documents and their usage."""

from uuid import UUID, uuid4

from keeld.agent.loadout import check_document
from keeld.api.call import Access, ApiRoutes, Call
from keeld.errors import Unauthorized
from keeld.wire.tenants import (
    NewTenant,
    TenantConfig,
    TenantCreated,
    TenantDocument,
    TenantRevision,
    UsagePage,
    UsageRange,
)

routes = ApiRoutes()


@routes.add("POST", "/v1/tenants", Access.ADMIN, status=201)
async def create_tenant(call: Call, body: NewTenant) -> TenantCreated:
    """Create a tenant with the id in `X-Tenant-ID`, or a new one. A repeat changes nothing."""
    given = call.request.header("x-tenant-id")
    try:
        id = UUID(given) if given else uuid4()
    except ValueError:
        raise Unauthorized("X-Tenant-ID must be a UUID; leave it out to have one made") from None
    return TenantCreated(id, await call.node.store.tenants.create(id, body.name))


@routes.add("PUT", "/v1/tenants/{tenant_id}/config", Access.ADMIN)
async def put_tenant_config(call: Call, tenant_id: UUID, body: TenantDocument) -> TenantRevision:
    """Replace the tenant's document. It applies from the next attempt on."""
    check_document(call.node.live.config, body)
    return TenantRevision(tenant_id, await call.node.store.tenants.configure(tenant_id, body))


@routes.add("GET", "/v1/tenants/{tenant_id}/config", Access.OWNER)
async def get_tenant_config(call: Call, tenant_id: UUID) -> TenantConfig:
    """Read the tenant's document."""
    tenant = await call.node.store.tenants.read(call.own(tenant_id))
    return TenantConfig(tenant.id, tenant.revision, tenant.document)


@routes.add("GET", "/v1/tenants/{tenant_id}/usage", Access.OWNER)
async def get_usage(call: Call, tenant_id: UUID, query: UsageRange) -> UsagePage:
    """Count tokens by session, provider and model. `totals` covers every page."""
    return await call.node.store.tenants.usage(call.own(tenant_id), query)
