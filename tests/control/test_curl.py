"""Three typical configurations, and an operator's commands, with real curl."""

import json
import re
import subprocess
from pathlib import Path

import pytest
import yaml

from keeld.pki import Authority
from tests.support.certificates import signed_by
from tests.support.control import RUNTIME, audited
from tests.support.node import eventually
from tests.support.postgres import free_port

ROOT = Path(__file__).parents[2]

ONE_TOKEN = """
enabled: true
address: "127.0.0.1"
port: {port}
auth_token: "on-my-laptop"
"""
CERTIFICATES_WELCOME = """
enabled: true
address: "127.0.0.1"
port: {port}
tls:
  client_auth: {{mode: optional, ca_file: "{ca}"}}
auth:
  bearer_tokens:
    - {{token: "may-look", role: viewer, actor_id: "dashboard"}}
"""
CERTIFICATES_REQUIRED = """
enabled: true
required: true
address: "127.0.0.1"
port: {port}
tls:
  client_auth: {{mode: required, ca_file: "{ca}"}}
auth:
  bearer_tokens:
    - {{token: "may-operate", role: operator, actor_id: "deploys"}}
    - {{token: "may-restart", role: admin, actor_id: "on-call"}}
  identity_source: {{kind: "mtls_subject_cn", role_attribute: "OU"}}
ip_allowlist:
  cidrs: ["127.0.0.0/24"]
audit: {{enabled: true, format: json, sink: log}}
"""


class Curl:
    def __init__(self, make_node, example, ca=None):
        self.port = free_port()
        settings = yaml.safe_load(example.format(port=self.port, ca=ca))
        self.node = make_node(observability={"control_api": settings}).start()

    def run(self, path, *flags):
        command = ["curl", "-q", "-sSk", "--noproxy", "*", "-m", "60", "-w", "\n%{http_code}"]
        url = f"https://127.0.0.1:{self.port}{path}"
        return subprocess.run([*command, *flags, url], capture_output=True, text=True)

    def get(self, path, token, *flags, status=200):
        header = ["-H", f"Authorization: Bearer {token}"] if token else []
        done = self.run(path, "--http1.1", *header, *flags)
        body, _, code = done.stdout.rpartition("\n")
        assert int(code) == status, done
        return json.loads(body)

    def post(self, name, token, *flags, status=202, **body):
        data = ["-H", "content-type: application/json", "-d", json.dumps(body)] if body else []
        return self.get(f"{RUNTIME}/{name}", token, "-X", "POST", *data, *flags, status=status)


@pytest.fixture
def authority(tmp_path):
    return Authority.create(tmp_path / "pki")


def showing(authority, name, role, days=1):
    cert, key = signed_by(authority, authority.directory / name, f"OU={role},CN={name}", days=days)
    return "--cert", cert, "--key", key


def test_one_token_does_an_operators_whole_round(make_node):
    curl, token = Curl(make_node, ONE_TOKEN), "on-my-laptop"
    assert curl.get("/health", None)["watchdog"] == dict.fromkeys(
        ["enabled", "degraded", "restart_requested"], False
    )
    snapshot = curl.get(RUNTIME, token)
    block = snapshot["observability"]
    assert (snapshot["generation"], snapshot["readiness"]) == (1, "ready")
    assert (block["contract_version"], block["audit_schema_version"]) == ("v1", "v1")
    assert block["backend_health_summary"] == {"healthy": 1, "unhealthy": 0}
    assert block["quota_backend_health_summary"]["availability"] == "available"
    assert all((ROOT / f).is_file() for f in block["dashboard_packages"] + block["documentation"])

    candidate = curl.node.folder / "candidate.yaml"
    candidate.write_text(json.dumps(curl.node.config | {"runs": {"concurrency": 7}}))
    asking = {"config_path": str(candidate), "requested_by": "me", "reason": "a trial"}
    for step in ("validate", "preview"):
        plan = curl.post(step, token, status=200, **asking)
        assert (plan["candidate_status"], plan["rejected_changes"]) == ("staged", [])
    stale = curl.post("activate", token, status=409, expected_generation=12, **asking)
    assert (stale["kind"], stale["active_generation"]) == ("illegal_transition", 1)
    assert curl.post("activate", token, expected_generation=1, **asking)["active_generation"] == 2
    assert curl.get(RUNTIME, token)["admission"]["concurrency"] == 7

    retained = curl.get(f"{RUNTIME}/history", token)["retained_generations"]
    assert [each["generation"] for each in retained if each["rollback_candidate"]] == [1]
    entries = curl.get(f"{RUNTIME}/history/2", token)["entries"]
    assert (entries[0]["requested_by"], entries[0]["actor"]) == ("me", "legacy_auth_token")
    curl.get(f"{RUNTIME}/history/99", token, status=404)
    back = curl.post("rollback", token, target_generation=1, expected_active_generation=2)
    assert (back["rolled_back_to"], back["active_generation"]) == (1, 3)
    curl.post("rollback", token, status=404, target_generation=99)
    assert curl.post("reload", token) == {"reloaded": True, "generation": 4, "status": "active"}
    assert curl.post("reload", token, config_path=str(candidate))["generation"] == 5
    assert curl.post("reload-certs", token) == {"reloaded": True, "listeners": ["control"]}

    restart = curl.post("restart", token)
    assert restart["accepted"] and restart["restart_requested"]
    assert "candidate.yaml" in restart["warning"]

    def has_restarted():
        done = curl.run(RUNTIME, "-H", f"Authorization: Bearer {token}")
        return done.returncode == 0 and '"generation":6' in done.stdout

    eventually(has_restarted)


def test_optional_certificates_leave_a_viewer_token_its_role(make_node, authority):
    curl = Curl(make_node, CERTIFICATES_WELCOME, authority.cert_file)
    assert curl.get(RUNTIME, "may-look")["generation"] == 1
    assert curl.post("reload", "may-look", status=403)["reason"] == "insufficient_role"
    assert curl.get(RUNTIME, None, status=401)["reason"] == "missing_authentication"
    curl.get(RUNTIME, None, *showing(authority, "ann", "admin"), status=403)  # no role_attribute
    assert curl.run("/health", "--http2", "-w", "\n%{http_version}").stdout.endswith("\n1.1")


def test_required_certificates_are_checked_in_the_handshake(make_node, authority, tmp_path):
    curl = Curl(make_node, CERTIFICATES_REQUIRED, authority.cert_file)
    bob = authority.client("bob", "admin")
    as_bob = "--cert", bob.cert_file, "--key", bob.key_file
    curl.post("validate", "may-operate", *as_bob, status=200)
    curl.post("restart", "may-operate", *as_bob, status=403)
    authority.revoke("bob")
    with_crl = {"tls": {"client_auth": {"crl_file": str(authority.crl_file)}}}
    curl.node.configure(observability={"control_api": with_crl})
    curl.post("reload", None, *showing(authority, "ann", "operator"))

    foreign = Authority.create(tmp_path / "foreign")
    for flags, alert in [
        ((), "certificate required"),
        (showing(authority, "old", "admin", days=-1), "certificate expired"),
        (as_bob, "certificate revoked"),
        (showing(foreign, "eve", "admin"), "(unknown ca|decrypt error)"),
    ]:
        done = curl.run(RUNTIME, "-H", "Authorization: Bearer may-restart", *flags)
        assert done.stdout == "\n000"
        assert re.search(f"alert {alert}", done.stderr), done.stderr
    refused = audited(curl.node, action="auth.handshake", result="denied", peer_addr="127.0.0.1")
    assert [event["failure_class"] for event in refused] == ["listener_tls"] * 4
    assert refused[2]["reason"] == "certificate revoked"
