import ssl

import pytest
import trio
from cryptography.hazmat.primitives import serialization

from keeld.errors import StartupError
from keeld.net.limits import Limits
from keeld.net.routing import Raw, Request, Routes
from keeld.net.tls import server_context
from tests.net.serving import serving, until
from tests.support.certificates import self_signed, trusting

routes = Routes()


@routes.add("GET", "/certificate", None)
async def certificate(request: Request) -> Raw:
    return Raw(request.certificate or b"", None, headers={"secure": str(request.secure)})


@pytest.fixture
def files(tmp_path):
    return self_signed(tmp_path / "server")


async def test_http_2_is_never_negotiated_or_spoken(files):
    async with serving(routes, tls=lambda: server_context(*files)) as server:
        client = await server.connect(trusting(files[0]))
        answer = await client.ask("GET", "/certificate")
        assert client.stream.selected_alpn_protocol() == "http/1.1"
        assert (answer.headers["secure"], answer.body) == ("True", b"")

        client = await server.connect(trusting(files[0], ["h2"]))
        with pytest.raises(trio.BrokenResourceError) as refused:
            await client.stream.do_handshake()
        assert "no application protocol" in str(refused.value.__cause__)

        client = await server.connect(trusting(files[0], ["h2", "spdy/3"]))
        await client.send(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n")
        assert client.stream.selected_alpn_protocol() is None
        assert (await client.answer()).status == 505
        assert await client.is_closed()


async def test_a_new_context_serves_new_connections_and_spares_old_ones(files, tmp_path):
    context = server_context(*files)
    async with serving(routes, tls=lambda: context) as server:
        old = await server.connect(trusting(files[0]))
        await old.ask("GET", "/certificate")
        renewed = self_signed(tmp_path / "renewed")
        context = server_context(*renewed)
        for client in [old, await server.connect(trusting(renewed[0]))]:
            assert (await client.ask("GET", "/certificate")).status == 200


async def test_a_verified_certificate_reaches_the_handler_and_others_are_reported(files, tmp_path):
    alice, stranger = self_signed(tmp_path / "alice"), self_signed(tmp_path / "stranger")
    context = server_context(*files)
    context.verify_mode = ssl.CERT_REQUIRED
    context.load_verify_locations(alice[0])
    refused = []

    async def connect_as(identity):
        tls = trusting(files[0])
        if identity:
            tls.load_cert_chain(*identity)
        client = await server.connect(tls)
        await client.stream.do_handshake()
        return client

    async with serving(
        routes, tls=lambda: context, on_refused_handshake=lambda *why: refused.append(why)
    ) as server:
        answer = await (await connect_as(alice)).ask("GET", "/certificate")
        assert answer.body == ssl.PEM_cert_to_DER_cert(alice[0].read_text())
        await (await server.connect()).stream.aclose()  # a port check
        for identity in [stranger, None]:
            assert await (await connect_as(identity)).is_closed()
    assert refused == [
        ("127.0.0.1", "self-signed certificate"),
        ("127.0.0.1", "peer did not return a certificate"),
    ]


async def test_a_handshake_that_never_comes_is_cut(files):
    limits = Limits(handshake=0.1)
    async with serving(routes, tls=lambda: server_context(*files), limits=limits) as server:
        assert await (await server.connect()).is_closed()
        await until(lambda: server.statistics().refused_handshakes == 1)


async def test_a_refusal_reaches_a_client_that_is_still_sending(files):
    async with serving(routes, tls=lambda: server_context(*files)) as server:
        client = await server.connect(trusting(files[0]))
        with trio.fail_after(20):
            assert (await client.ask("GET", "/certificate", bytes(8_000_000))).status == 413


def test_an_unusable_file_is_named(files, tmp_path):
    cert, key = files
    _, other = self_signed(tmp_path / "other")
    locked = self_signed(tmp_path / "locked", serialization.BestAvailableEncryption(b"secret"))
    for pair, expected in [
        ((tmp_path / "absent.crt", key), "cannot read .*absent.crt"),
        ((cert, tmp_path / "absent.key"), "cannot read .*absent.key"),
        ((key, cert), "server.key holds no certificate"),
        ((cert, other), "other.key with .*server.crt"),
        (locked, "locked.key is encrypted"),
    ]:
        with pytest.raises(StartupError, match=expected):
            server_context(*pair)
