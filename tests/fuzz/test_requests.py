"""The parts of a request that no OpenAPI schema describes, sent to a real node."""

import base64
import http.client
import json
from contextlib import closing, contextmanager

import pytest
from hypothesis import strategies as st

from tests.fuzz.damage import damaged_bytes, damaged_documents, fuzz
from tests.support.node import ADMIN_KEY, PASSWORD, TENANT, ok

CONTENT = bytes(range(100))
HOOK_TOKEN = "a-token-for-the-webhook"
FORM = (
    b'--b\r\nContent-Disposition: form-data; name="note"\r\n\r\nhi\r\n'
    b'--b\r\nContent-Disposition: form-data; name="file"; filename="a.txt"; '
    b"filename*=UTF-8''%C3%A9.txt\r\nContent-Type: text/plain; charset=utf-8\r\n\r\n"
    b"hello\r\n--b--\r\n"
)
CURSORS = {
    "/v1/sessions": ["2030-01-01T00:00:00Z", 7],
    "/v1/decisions": [7],
    "/v1/subagents": [7],
    "/v1/tenants": ["0001-01-01T00:00:00+14:00", TENANT],
    f"/v1/tenants/{TENANT}/keys": ["9999-12-31T23:59:59-14:00", TENANT],
    f"/v1/tenants/{TENANT}/usage": [TENANT, "echo", "echo"],
}


def header_values(*samples):
    return damaged_bytes(*samples).map(lambda raw: raw.translate(None, b"\0\r\n\v\f").strip())


@pytest.fixture(scope="module")
def node(make_shared_node):
    webhook = {"token": HOOK_TOKEN, "idempotency_from": "id", "session_from": "issue.labels.0"}
    node = make_shared_node(triggers={"hook": {"webhook": webhook, "prompt": "Look."}}).start()
    node.file_url = ok(node.post("/v1/files", content=CONTENT), 201)["url"]
    node.answered = node.session()
    node.ask(node.answered, "hi")
    return node


@contextmanager
def exchange(node, method, path, headers=(), body=None, token=PASSWORD):
    """Through a client that sends any bytes in a header. Every refusal must say why."""
    with closing(http.client.HTTPConnection("127.0.0.1", node.port, timeout=30)) as client:
        client.request(method, path, body, {"Authorization": f"Bearer {token}", **dict(headers)})
        with client.getresponse() as response:
            if response.status >= 400:
                assert json.load(response)["error"]
            yield response


@fuzz(header_values(b"bytes=10-19", b"bytes=-5", b"bytes=99-", b"bytes=100-", b"bytes=0-1,5-6"))
def test_a_range_gives_the_bytes_that_the_reply_names(node, value):
    with exchange(node, "GET", node.file_url, {"Range": value}) as response:
        if response.status == 206:
            span = response.headers["Content-Range"].removeprefix("bytes ").removesuffix("/100")
            first, last = map(int, span.split("-"))
            assert response.read() == CONTENT[first : last + 1] != b""
        elif response.status != 416:
            assert (response.status, response.read()) == (200, CONTENT)


@fuzz(header_values(b"0", b"2", b"9007199254740992"))
def test_a_last_event_id_opens_a_stream_or_is_refused(node, value):
    path = f"/v1/sessions/{node.answered}/events/stream"
    with exchange(node, "GET", path, {"Last-Event-ID": value}) as response:
        assert response.status in (200, 400)


@fuzz(st.sampled_from(list(CURSORS)), st.data())
def test_a_cursor_gives_a_page_or_is_refused(node, path, data):
    cursor = base64.urlsafe_b64encode(data.draw(damaged_documents(CURSORS[path]))).decode()
    token = ADMIN_KEY if "tenants" in path else PASSWORD
    with exchange(node, "GET", f"{path}?after={cursor.rstrip('=')}", token=token) as response:
        assert response.status in (200, 400, 431)


@fuzz(
    st.tuples(st.just(b"multipart/form-data; boundary=b"), damaged_bytes(FORM))
    | st.tuples(header_values(b'multipart/form-data; boundary="b"'), st.just(FORM))
)
def test_a_form_is_stored_or_refused(node, upload):
    content_type, body = upload
    with exchange(node, "POST", "/v1/files", {"Content-Type": content_type}, body) as response:
        assert response.status in (201, 400)


@fuzz(
    damaged_documents({"id": 7, "issue": {"labels": ["bug"]}})
    | damaged_bytes(b"payload=%7B%22id%22%3A%22%C3%A9%22%7D"),
    st.sampled_from(["application/json", "application/x-www-form-urlencoded"]),
    header_values(b"delivery-1"),
)
def test_a_webhook_fires_or_is_refused(node, body, content_type, key):
    headers = {"Content-Type": content_type, "Idempotency-Key": key, "X-GitHub-Event": key}
    with exchange(node, "POST", "/v1/triggers/hook/webhook", headers, body, HOOK_TOKEN) as response:
        assert response.status in (200, 202, 400)
