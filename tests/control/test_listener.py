"""The control listener through rotations, races and outages."""

import ssl
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

from tests.support.certificates import self_signed
from tests.support.control import RUNTIME, Control, audited
from tests.support.node import eventually, ok
from tests.support.proxy import Proxy


def test_certificates_rotate_on_every_listener_or_on_none(make_node, tmp_path):
    def tls(name, days):
        cert_file, key_file = self_signed(tmp_path / name, days=days)
        return {"cert_file": str(cert_file), "key_file": str(key_file)}

    def served():
        return [ssl.get_server_certificate(("127.0.0.1", p)) for p in (node.port, control.port)]

    def on_disk():
        return [(tmp_path / f"{name}.crt").read_text() for name in ("api", "control")]

    def expiry():
        counters = ok(control.get(RUNTIME))["counters"]
        [found] = [each for each in counters.values() if "certificate_expiry_seconds" in each]
        return found["certificate_expiry_seconds"]

    control = Control(tls=tls("control", 1))
    node = make_node(api={"tls": tls("api", 1)}, **control.config)
    node.http.base_url = f"https://127.0.0.1:{node.port}"
    node.start()
    before, first_expiry = on_disk(), expiry()

    with control.client(control.token) as kept:
        connection = kept.get("/health").extensions["network_stream"]
        tls("api", 30)
        (tmp_path / "control.key").write_text("half written")
        failure = ok(control.post(f"{RUNTIME}/reload-certs"), 500)
        assert failure["reloaded"] is False and "control.key" in failure["error"]
        assert served() == before
        assert audited(node, action="cert_reload.result", failure_class="listener_tls")

        tls("control", 30)
        assert ok(control.post(f"{RUNTIME}/reload-certs"), 202)["listeners"] == ["api", "control"]
        assert served() == on_disk() != before
        assert kept.get("/health").extensions["network_stream"] is connection
    assert all(expiry()[name] - first_expiry[name] > 28 * 86400 for name in ("api", "control"))


def test_it_answers_at_the_sessions_limits_and_without_the_database(make_node, database):
    control, port = Control(), urlsplit(database).port
    with Proxy(port) as proxy:
        through = database.replace(f":{port}", f":{proxy.port}")
        node = make_node(database=through, api={"max_streams": 1}, **control.config).start()
        session = node.session()
        with node.stream(session):
            assert node.get(f"/v1/sessions/{session}/events/stream").status_code in (429, 503)
            assert ok(control.get(RUNTIME))["readiness"] == "ready"

        proxy.stall(new=True)
        assert ok(control.get("/health"))["status"] == "ok"
        assert ok(control.get("/ready"), 503) == {"ready": False, "restart_requested": False}
        snapshot = ok(control.get(RUNTIME))
        quota = snapshot["observability"]["quota_backend_health_summary"]
        assert (snapshot["readiness"], quota["availability"]) == ("not_ready", "unavailable")

        def activate(_):
            return control.post(f"{RUNTIME}/activate", json={"expected_generation": 1}).status_code

        with ThreadPoolExecutor(6) as pool:
            assert sorted(pool.map(activate, range(6))) == [202, 409, 409, 409, 409, 409]
        assert ok(control.get(f"{RUNTIME}/history"))["active_generation"] == 2

        proxy.cut()
        proxy.heal()
        eventually(lambda: control.get("/ready").status_code == 200)
