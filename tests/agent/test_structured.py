import socket

import pytest

from keeld.agent import structured
from keeld.errors import Invalid


async def test_a_schema_cannot_make_the_check_run_for_ever(monkeypatch):
    monkeypatch.setattr(structured, "TIME_LIMIT", 0.05)
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    steps = {f"d{n}": dialect | {"allOf": [{"$ref": f"#/$defs/d{n + 1}"}] * 2} for n in range(40)}
    doubling = {"$defs": steps | {"d40": {}}, "$ref": "#/$defs/d0"}
    for schema in (doubling, {"pattern": "^(a|aa)+$"}, {"$ref": "#"}):
        with pytest.raises(Invalid, match="within the limits"):
            await structured.parse_output(f'"{"a" * 80}!"', schema)


async def test_a_reference_is_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        with pytest.raises(Invalid, match="leads nowhere"):
            await structured.parse_output(
                "1", {"$ref": f"http://127.0.0.1:{server.getsockname()[1]}/"}
            )
        with pytest.raises(BlockingIOError):
            server.accept()
