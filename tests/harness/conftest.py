from types import SimpleNamespace

import pytest

from tests.support.acting import Acting
from tests.support.mock_model import MockModel


@pytest.fixture
def acting(tmp_path):
    return Acting(tmp_path)


@pytest.fixture(scope="module")
def shared_lab(make_shared_node, tmp_path_factory):
    acting = Acting(tmp_path_factory.mktemp("acting"))
    with MockModel(models=("mock", "other"), context_window=4000) as model:
        models = {"mock": {"context_window": 4000}, "other": {}}
        providers = {kind: model.provider(kind, models=models) for kind in ("openai", "anthropic")}
        agents = {kind: {"provider": kind, "model": "mock", "tools": ["*"]} for kind in providers}
        agents["default"] = agents["openai"] | {"subagents": ["anthropic"]}
        agents["plain"] = {
            "provider": "openai",
            "model": "mock",
            "approval": {"all_except": ["act"]},
        }
        settings = acting.config | {"agents": agents, "subagents": {"max_depth": 2}}
        node = make_shared_node(providers=providers, **settings).start()
        yield SimpleNamespace(node=node, model=model, acting=acting)


@pytest.fixture
def lab(shared_lab):
    """One node for a module, with both kinds of provider and the tools of `Acting`."""
    respond = shared_lab.model.respond
    shared_lab.model.requests.clear()
    yield shared_lab
    shared_lab.model.respond = respond
