import errno
import os
import resource
import socket
from collections import Counter
from typing import Annotated

import pytest
import trio
import trio.testing

from keeld.errors import StartupError, Unauthorized
from keeld.net.connection import CHUNK
from keeld.net.limits import REQUEST_BATCH, Limits
from keeld.net.routing import TAKES_BYTES, Raw, Request, Routes, StreamedBody
from keeld.net.transport import Transport
from keeld.service.sockets import bind
from tests.net.serving import message, serving, until

MIB = 1024 * 1024
CHUNKED = ["Transfer-Encoding: chunked"]
SHORT = 0.2


class Site:
    """Routes that let a test see, and hold up, what their handlers do."""

    def __init__(self):
        self.release = trio.Event()
        self.running = 0
        self.pieces = []
        self.routes = routes = Routes()

        @routes.add("GET", "/say/{word}", None)
        async def say(request: Request, word: str) -> Raw:
            return Raw(word.encode(), "text/plain")

        @routes.add("POST", "/echo", None)
        async def echo(request: Request) -> Annotated[Raw, TAKES_BYTES]:
            return Raw(await request.read(MIB), "text/plain")

        @routes.add("POST", "/locked", None, max_body=64 * MIB)
        async def locked(request: Request) -> Annotated[None, TAKES_BYTES]:
            raise Unauthorized("who?")

        @routes.add("POST", "/upload", None, max_body=64 * MIB)
        async def upload(request: Request) -> Annotated[int, TAKES_BYTES]:
            await self.release.wait()
            while piece := await request.receive():
                self.pieces.append(len(piece))
            return sum(self.pieces)

        @routes.add("GET", "/stream/{kind}", None)
        async def stream(request: Request, kind: str) -> StreamedBody:
            async def produce(send):
                self.running += 1
                try:
                    await send(b"")
                    while kind == "flood":
                        await send(bytes(MIB))
                    while kind == "chatter":
                        await send(b"a")
                    if kind == "pair":
                        async with trio.open_nursery() as nursery:
                            nursery.start_soon(send, b"a" * MIB)
                            nursery.start_soon(send, b"b" * MIB)
                        return
                    await self.release.wait()
                    await send(b"late")
                finally:
                    self.running -= 1

            return StreamedBody("text/plain", produce)


@pytest.fixture
def site():
    return Site()


@pytest.fixture
async def server(site):
    async with serving(site.routes) as server:
        yield server


async def open_stream(server, kind="quiet", headers=()):
    client = await server.connect()
    await client.send(message("GET", f"/stream/{kind}", headers=headers))
    assert (await client.head()).status == 200
    return client


async def test_a_whole_reply_leaves_in_one_write(server, monkeypatch):
    client = await server.connect()
    writes = []
    write = Transport.write

    def record(transport, data):
        writes.append(data)
        write(transport, data)

    monkeypatch.setattr(Transport, "write", record)
    await client.ask("GET", "/say/hello")
    [reply] = writes
    assert reply.startswith(b"HTTP/1.1 200")
    assert reply.endswith(b"hello")


async def test_pipelined_requests_are_answered_in_order(server):
    client = await server.connect()
    bodies = [b"%d" % n * (1 + n * 2000) for n in range(20)]
    async with trio.open_nursery() as nursery:
        nursery.start_soon(client.send, b"".join(message("POST", "/echo", b) for b in bodies))
        assert [(await client.answer()).body for _ in bodies] == bodies
    assert (server.statistics().accepted, server.statistics().requests) == (1, 20)


async def test_old_clients_and_proxies_are_understood(server):
    client = await server.connect()
    await client.send(b"GET /say/old HTTP/1.0\r\n\r\n")
    assert (await client.answer()).body == b"old"
    assert await client.is_closed()
    assert (await server.ask("GET", "http://localhost/say/whole?a=1")).body == b"whole"


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 505),
        (b"\x16\x03\x01\x02\x00", 400),
        (message("GET", "?a"), 400),
        (message("GET", "http://%5B/a"), 400),
        (message("HEAD", "*"), 400),
        (message("GET", "/", headers=["Authorization hunter2"]), 400),
        (message("GET", "/", headers=["Big: " + "a" * 40_000]), 431),
        (b"GET /" + b"a" * 200_000, 431),
        (message("POST", "/echo", b"0\r\n\r\n", CHUNKED), 400),
        (message("POST", "/echo", headers=CHUNKED) + b"zz\r\n", 400),
        (message("POST", "/echo", headers=CHUNKED) + b"1;" + b"a" * 40_000, 400),
        (message("POST", "/echo", headers=CHUNKED) + b"1; a = b\r\na\r\n0\r\n\r\n", 400),
        (message("POST", "/echo", headers=["Transfer-Encoding: gzip, chunked"]), 501),
        (message("GET", "/", headers=["Host: another"]), 400),
        (b"GET / HTTP/1.1\r\n\r\n", 400),
        (message("GET", "/", headers=["Content-Length: " + "0" * 5000]), 400),
        (message("GET", "/", headers=["Content-Length: 0"] * 2), 400),
        (message("GET", "/", headers=["Folded: a", " b"]), 400),
        (message("GET", "/", headers=["Cookie: a=\x01"]), 400),
    ],
    ids=lambda value: repr(value)[:24],
)
async def test_what_is_not_http_1_is_refused_and_ends_the_connection(server, sent, status):
    client = await server.connect()
    await client.send(sent)
    answer = await client.answer("HEAD" if sent.startswith(b"HEAD") else "GET")
    assert (answer.status, answer.headers["connection"]) == (status, "close")
    assert answer.headers["content-type"] == "application/json"
    assert answer.headers["x-request-id"]
    assert b"hunter2" not in answer.body
    assert await client.is_closed()


@pytest.mark.parametrize("protocol", ["h2c", "websocket"])
async def test_an_offer_to_upgrade_is_passed_over(server, protocol):
    client = await server.connect()
    for _ in range(2):
        offer = ["Connection: Upgrade", f"Upgrade: {protocol}"]
        assert (await client.ask("GET", "/say/plain", headers=offer)).body == b"plain"


@pytest.mark.parametrize("headers", [[], ["Upgrade: h2c"], ["Connection: close"]])
async def test_a_disconnect_cancels_the_handler(server, site, headers):
    client = await open_stream(server, headers=headers)
    assert site.running == 1
    await client.stream.aclose()
    await until(lambda: site.running == server.statistics().connections == 0)


async def test_concurrent_sends_do_not_interleave(server):
    body = (await server.ask("GET", "/stream/pair")).body
    assert body in (b"a" * MIB + b"b" * MIB, b"b" * MIB + b"a" * MIB)


async def test_a_body_announced_as_too_large_is_refused_without_being_invited(server):
    headers = [f"Content-Length: {MIB + 1}", "Expect: 100-continue"]
    answer = await server.ask("POST", "/echo", headers=headers)
    assert answer.status == 413
    assert str(MIB) in answer.json["error"]


async def test_a_client_that_waits_is_invited_to_send_its_body(server):
    client = await server.connect()
    await client.send(message("POST", "/echo", b"hi", ["Expect: 100-continue"])[:-2])
    assert (await client.head()).status == 100
    await client.send(b"hi")
    assert (await client.answer()).body == b"hi"


async def test_a_chunked_body_is_refused_when_it_passes_the_limit(server):
    client = await server.connect()
    await client.send(message("POST", "/echo", headers=CHUNKED) + b"200000\r\n" + bytes(MIB + 1))
    assert (await client.answer()).status == 413


@pytest.mark.parametrize(("path", "status"), [("/echo", 413), ("/locked", 401)])
async def test_a_client_that_sends_all_before_reading_still_sees_the_refusal(server, path, status):
    client = await server.connect()
    assert (await client.ask("POST", path, bytes(24 * MIB))).status == status
    await client.stream.aclose()
    await until(lambda: server.statistics().connections == 0)


async def test_an_upload_waits_in_the_socket_until_the_handler_reads(server, site):
    client = await server.connect()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(client.send, message("POST", "/upload", bytes(32 * MIB)))
        await until(lambda: server.statistics().active_requests == 1)
        await trio.testing.wait_all_tasks_blocked(0.02)
        assert nursery.child_tasks
        site.release.set()
    assert (await client.answer()).json == 32 * MIB
    assert max(site.pieces) <= 2 * CHUNK


async def trickle(client):
    while True:
        await client.send(b"a")
        await trio.sleep(SHORT / 10)


@pytest.mark.parametrize("earlier_requests", [0, 1])
async def test_a_trickled_head_is_cut(site, earlier_requests):
    async with serving(site.routes, limits=Limits(head=3 * SHORT)) as server:
        client = await server.connect()
        for _ in range(earlier_requests):
            await client.ask("GET", "/say/a")
        with trio.fail_after(20), pytest.raises(trio.BrokenResourceError):
            await trickle(client)


async def test_a_trickled_body_is_refused(site):
    async with serving(site.routes, limits=Limits(body=SHORT)) as server:
        client = await server.connect()
        await client.send(message("POST", "/echo", headers=["Content-Length: 100000"]))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(trickle, client)
            assert (await client.answer()).status == 408
            nursery.cancel_scope.cancel()


async def test_a_refused_client_cannot_linger_for_ever(site):
    async with serving(site.routes, limits=Limits(linger=SHORT)) as server:
        client = await server.connect()
        await client.ask("POST", "/locked", headers=["Content-Length: 100000"])
        with trio.fail_after(20), pytest.raises(trio.BrokenResourceError):
            await trickle(client)


async def test_idle_connections_end_but_a_quiet_stream_outlives_every_deadline(site):
    limits = Limits(head=3 * SHORT, idle=SHORT, body=SHORT, write=3 * SHORT)
    async with serving(site.routes, limits=limits) as server:
        stream = await open_stream(server)
        used, silent = await server.connect(), await server.connect()
        await used.ask("GET", "/say/a")
        assert await used.is_closed()
        assert await silent.is_closed()
        site.release.set()
        assert (await stream.event()).data == b"late"


async def test_a_client_that_stops_reading_is_cut(site):
    async with serving(site.routes, limits=Limits(write=SHORT)) as server:
        await open_stream(server, "flood")
        await until(lambda: site.running == server.statistics().connections == 0)


async def test_close_cuts_streams_and_clients_that_stopped_reading(site):
    async with serving(site.routes, limits=Limits(grace=SHORT)) as server:
        await open_stream(server, "flood")
        quiet = await open_stream(server)
        with trio.fail_after(20):
            await server.listener.close()
        assert site.running == server.statistics().connections == 0
        assert await quiet.is_closed()


async def test_close_answers_a_last_request_and_leaves_newcomers_in_the_backlog(site):
    async with serving(site.routes, limits=Limits(grace=600)) as server:
        client = await server.connect()
        assert "connection" not in (await client.ask("GET", "/say/a")).headers
        with trio.fail_after(20):
            async with trio.open_nursery() as nursery:
                nursery.start_soon(server.listener.close)
                await trio.testing.wait_all_tasks_blocked()
                await server.connect()
                assert (await client.ask("GET", "/say/b")).headers["connection"] == "close"
                await client.stream.aclose()
        assert server.statistics().accepted == 1
        server.sock.accept()[0].close()


async def test_at_the_limit_the_longest_idle_connection_makes_room(site):
    async with serving(site.routes, max_connections=lambda: 3) as server:
        await open_stream(server)
        recent, headless = await server.connect(), await server.connect()
        await headless.send(b"GET /sa")
        await until(lambda: server.statistics().connections == 3)
        await recent.ask("GET", "/say/a")
        await until(lambda: server.statistics().active_requests == 1)
        assert (await server.ask("GET", "/say/new")).status == 200
        assert await headless.is_closed()
        assert (await recent.ask("GET", "/say/b")).status == 200
        assert (site.running, server.statistics().evicted) == (1, 1)


async def test_at_the_limit_with_nobody_idle_the_newcomer_is_refused(site):
    async with serving(site.routes, max_connections=lambda: 1) as server:
        await open_stream(server)
        assert await (await server.connect()).is_closed()
        assert (site.running, server.statistics().refused) == (1, 1)


async def test_at_the_limit_a_slow_body_makes_room(site):
    async with serving(site.routes, max_connections=lambda: 1) as server:
        slow = await server.connect()
        await slow.send(message("POST", "/echo", b"hi", ["Expect: 100-continue"])[:-2])
        assert (await slow.head()).status == 100
        await trio.testing.wait_all_tasks_blocked()
        assert (await server.ask("GET", "/say/new")).status == 200
        assert await slow.is_closed()


async def test_at_the_limit_a_client_that_stopped_reading_makes_room(site):
    async with serving(site.routes, max_connections=lambda: 1) as server:
        await open_stream(server, "flood")
        await trio.testing.wait_all_tasks_blocked(SHORT)
        assert (await server.ask("GET", "/say/new")).status == 200
        await until(lambda: site.running == 0)


async def test_at_the_limit_a_client_that_keeps_up_is_not_cut_in_the_midst_of_a_write(site):
    async with serving(site.routes, max_connections=lambda: 1) as server:
        await open_stream(server, "chatter")
        for _ in range(5):
            assert await (await server.connect()).is_closed()
        assert (site.running, server.statistics().refused) == (1, 5)


async def test_without_file_descriptors_an_idle_connection_makes_room(server, caplog):
    idle = await server.connect()
    await idle.ask("GET", "/say/a")
    await until(lambda: server.statistics().active_requests == 0)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    hoard = []
    with trio.socket.socket() as newcomer:
        resource.setrlimit(resource.RLIMIT_NOFILE, (newcomer.fileno() + 10, limits[1]))
        try:
            with pytest.raises(OSError, match=os.strerror(errno.EMFILE)):
                while True:
                    hoard.append(os.dup(newcomer.fileno()))
            await newcomer.connect(("127.0.0.1", server.port))
            await newcomer.send(message("GET", "/say/b"))
            with trio.fail_after(20):
                reply = await newcomer.recv(1000)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            for descriptor in hoard:
                os.close(descriptor)
    assert reply.startswith(b"HTTP/1.1 200")
    assert await idle.is_closed()
    assert "open-file limit" in caplog.text


async def test_a_bug_in_one_connection_is_logged_and_spares_the_listener(site, caplog):
    async with serving(site.routes, tls=lambda: 1 / 0, bugs=2) as server:
        for _ in range(2):
            assert await (await server.connect()).is_closed()
    assert [record.exc_info[0] for record in caplog.records] == [ZeroDivisionError] * 2


def test_a_port_in_use_is_named_with_a_remedy():
    with bind("127.0.0.1", 0) as first:
        assert first.getsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR)
        port = first.getsockname()[1]
        with pytest.raises(StartupError, match=f"127.0.0.1:{port}: .*in use; .*another port"):
            bind("127.0.0.1", port)


async def test_a_flood_of_requests_begins_a_few_to_a_turn_of_the_scheduler():
    routes, begun, turn = Routes(), Counter(), 0

    @routes.add("GET", "/", None)
    async def note(request: Request) -> None:
        begun[turn] += 1

    async with serving(routes) as server:
        clients = [await server.connect() for _ in range(5 * REQUEST_BATCH)]
        await until(lambda: server.statistics().connections == len(clients))
        for client in clients:  # with no turn of the scheduler between them
            os.write(client.stream.socket.fileno(), message("GET", "/"))
        while begun.total() < len(clients):
            turn += 1
            await trio.lowlevel.checkpoint()
    assert max(begun.values()) <= 2 * REQUEST_BATCH  # our own place in a turn is random
