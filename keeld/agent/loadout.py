"""Which agent and model serve a session: the operator's file, narrowed by the tenant's document."""

from msgspec.structs import replace

from keeld.config.schema import DEFAULT_AGENT, Agent, Config
from keeld.config.tools import matches
from keeld.errors import Invalid
from keeld.events import Selection
from keeld.wire.tenants import Allowance, TenantDocument


def allows(allowance: Allowance, name: str) -> bool:
    return allowance.allow is None or matches(allowance.allow, name)


def default_agent(document: TenantDocument) -> str:
    return document.agent.name or DEFAULT_AGENT


def agent_names(config: Config, document: TenantDocument) -> list[str]:
    """The agents that the tenant may use. Its default is always among them."""
    default = default_agent(document)
    return [name for name in config.agents if name == default or allows(document.agents, name)]


def resolve_agent(config: Config, document: TenantDocument, name: str) -> Agent:
    is_default = name == default_agent(document)
    if name not in config.agents or not (is_default or allows(document.agents, name)):
        known = ", ".join(agent_names(config, document))
        raise Invalid(f"there is no agent {name!r}; choose one of: {known}")
    agent, overrides = config.agents[name], document.agent
    if not is_default:
        return agent
    if overrides.provider or overrides.model:
        offered = config.providers.get(overrides.provider or "")
        model = overrides.model or agent.model
        if offered and not overrides.model and model not in offered.models:
            model = next(iter(offered.models))
        agent = select(config, agent, Selection(model, overrides.provider))
    if overrides.system_prompt is not None:
        agent = replace(agent, system_prompt=overrides.system_prompt)
    if overrides.max_turns:
        agent = replace(agent, max_turns=overrides.max_turns)
    return agent


def select(config: Config, agent: Agent, selection: Selection) -> Agent:
    """The agent on another model. With no provider named, the agent's own is tried first."""
    if selection.provider_id and selection.provider_id not in config.providers:
        known = ", ".join(config.providers)
        raise Invalid(
            f"there is no provider {selection.provider_id[:80]!r}; choose one of: {known}"
        )
    names = (
        [selection.provider_id] if selection.provider_id else [agent.provider, *config.providers]
    )
    for name in names:
        if selection.model_id in config.providers[name].models:
            # `extra_body` is written for one provider, and another would refuse it.
            params = (
                agent.params if name == agent.provider else replace(agent.params, extra_body={})
            )
            return replace(agent, provider=name, model=selection.model_id, params=params)
    raise Invalid(f"there is no model {selection.model_id[:80]!r}; GET /v1/models lists them")


def check_document(config: Config, document: TenantDocument) -> None:
    """A document may choose only among what the operator has configured."""
    try:
        resolve_agent(config, document, default_agent(document))
    except Invalid as error:
        raise Invalid(f"agent: {error}") from None
