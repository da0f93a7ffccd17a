import socket
import ssl
import stat
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from click.testing import CliRunner
from cryptography import x509

from keeld.cli.pki import pki as command
from keeld.pki import Authority, is_member, self_signed


@pytest.fixture
def ca(tmp_path):
    return Authority.create(tmp_path / "pki")


@pytest.fixture
def pki(ca):
    def run(*arguments, code=0, directory=ca.directory):
        arguments = [*arguments, "--dir", str(directory)]
        result = CliRunner().invoke(command, arguments, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.output

    return run


def context(protocol, trusted, pair=None, crl=None):
    """As strict as Python 3.13's default."""
    made = ssl.SSLContext(protocol)
    made.verify_flags |= ssl.VERIFY_X509_STRICT
    made.verify_mode = ssl.CERT_REQUIRED
    made.load_verify_locations(trusted)
    if pair:
        made.load_cert_chain(pair.cert_file, pair.key_file)
    if crl:
        made.load_verify_locations(crl)
        made.verify_flags |= ssl.VERIFY_CRL_CHECK_LEAF
    return made


def handshake(server, client, host="localhost"):
    """The client's certificate, as the server sees it."""
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = client.wrap_bio(down, up, server_hostname=host), server.wrap_bio(up, down, True)
    for end in ends * 2:
        with suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return ends[1].getpeercert(binary_form=True)


def serving(ca, pair):
    return context(ssl.PROTOCOL_TLS_SERVER, ca.cert_file, pair, ca.crl_file)


def mutual(ca, server, client, host="localhost"):
    dialling = context(ssl.PROTOCOL_TLS_CLIENT, ca.cert_file, client)
    return handshake(serving(ca, server), dialling, host)


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def test_a_node_serves_each_of_its_names_and_dials_as_a_member(ca, pki):
    pki("node", "a", "--host", "A.example.com", "--host", "192.0.2.7")
    node = ca.pair("node", "a")
    for host in ("a", "a.example.com", "192.0.2.7", "localhost", "127.0.0.1", "::1"):
        der = mutual(ca, node, node, host)
    assert is_member(der)
    assert x509.load_der_x509_certificate(der).subject.rfc4514_string() == "CN=a"
    with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
        mutual(ca, node, node, "b.example.com")


def test_a_client_has_a_role_and_is_neither_member_nor_server(ca, pki):
    pki("client", "localhost", "--role", "operator")
    node, client = ca.node("a", ["localhost"]), ca.pair("client", "localhost")
    der = mutual(ca, node, client)
    assert (
        x509.load_der_x509_certificate(der).subject.rfc4514_string() == "CN=localhost,OU=operator"
    )
    assert not is_member(der)
    with pytest.raises(ssl.SSLCertVerificationError, match="purpose"):
        mutual(ca, client, node)


def test_a_self_signed_certificate_passes_strict_verification(tmp_path):
    file = tmp_path / "both.pem"
    file.write_bytes(b"".join(self_signed(["localhost", "127.0.0.1"])))
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(file)
    assert handshake(server, context(ssl.PROTOCOL_TLS_CLIENT, file), "127.0.0.1") is None


def test_curl_accepts_the_certificates(ca):
    node, client = ca.node("a", ["127.0.0.1"]), ca.client("ci", "viewer")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.settimeout(30)
        url = f"https://127.0.0.1:{listener.getsockname()[1]}/"
        files = ["--cacert", ca.cert_file, "--cert", client.cert_file, "--key", client.key_file]
        curl = ["curl", "-sS", "--noproxy", "*", "--crlfile", ca.crl_file, *files, url]
        with (
            subprocess.Popen(curl, stdout=subprocess.PIPE) as process,
            serving(ca, node).wrap_socket(listener.accept()[0], server_side=True) as connection,
        ):
            connection.recv(4096)
            connection.sendall(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi")
            assert process.communicate()[0] == b"hi"


def test_revoking_a_name_shuts_out_all_its_certificates_and_no_other(ca, pki):
    node, other = ca.node("a", ["localhost"]), ca.client("other", "admin")
    first = context(ssl.PROTOCOL_TLS_CLIENT, ca.cert_file, ca.client("ci", "admin"))
    pki("client", "ci", "--role", "viewer", "--renew")
    assert handshake(serving(ca, node), first)
    assert pki("revoke", "ci").count("revoked client ci") == 2
    with pytest.raises(ssl.SSLCertVerificationError, match="revoked"):
        handshake(serving(ca, node), first)
    with pytest.raises(ssl.SSLCertVerificationError, match="revoked"):
        mutual(ca, node, ca.pair("client", "ci"))
    assert mutual(ca, node, other)
    assert "already" in pki("revoke", "ci")


def test_the_list_gives_the_serial_by_which_to_revoke_one(ca, pki):
    ca.client("a", "admin")
    ca.client("old", "viewer", days=-1)
    ca.node("a", ["localhost"])
    assert "a node and a client" in pki("revoke", "a", code=1)
    assert "no certificate" in pki("revoke", "b", code=1)
    pki("revoke", pki("list").splitlines()[1].split()[-1].upper())
    rows = [line.split() for line in pki("list").splitlines()[1:]]
    assert [(*row[:3], row[4]) for row in rows] == [
        ("a", "client", "admin", "revoked"),
        ("old", "client", "viewer", "expired"),
        ("a", "node", "-", "valid"),
    ]


def test_revocations_at_the_same_time_all_count(ca):
    names = [f"c{n}" for n in range(8)]
    for name in names:
        ca.client(name, "viewer")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(ca.revoke, names))
    assert [entry.status for entry in ca.issued()] == ["revoked"] * 8


def test_the_revocation_list_lasts_as_long_as_the_authority_and_no_certificate_longer(ca, pki):
    pki("client", "ci", "--role", "admin", "--days", "30000")
    pki("revoke", "ci")
    end = x509.load_pem_x509_certificate(ca.cert_file.read_bytes()).not_valid_after_utc
    assert x509.load_pem_x509_crl(ca.crl_file.read_bytes()).next_update_utc == end
    assert [entry.expires for entry in ca.issued()] == [end]


def test_renewal_keeps_a_node_s_names(ca, pki):
    pki("node", "a", "--host", "192.0.2.7")
    node = ca.pair("node", "a")
    before = mutual(ca, node, node)
    pki("node", "a", "--renew")
    assert mutual(ca, node, node, "192.0.2.7") != before


def test_keys_are_private_and_the_rest_is_readable(pki, tmp_path):
    folder = tmp_path / "new"
    for arguments in (["ca"], ["node", "a"], ["client", "b", "--role", "admin"]):
        pki(*arguments, directory=folder)
    modes = {(file.suffix, stat.S_IMODE(file.stat().st_mode)) for file in folder.rglob("*")}
    assert modes == {(".key", 0o600), (".crt", 0o644), (".pem", 0o644), ("", 0o755)}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["ca"], "never overwritten"),
        (["node", "a"], "--renew"),
        (["client", "../ca", "--role", "admin", "--renew"], "cannot be a certificate's name"),
        (["client", "x" * 65, "--role", "admin"], "at most 64"),
        (["client", "", "--role", "admin"], "cannot be a certificate's name"),
        (["node", "b\n"], "'b\\n'"),
        (["node", "b", "--host", "https://b:9902"], "no scheme or port"),
        (["node", "b", "--host", "192.0.2.256"], "neither an IP address"),
    ],
)
def test_a_refusal_says_why_and_changes_nothing(ca, pki, arguments, words):
    pki("node", "a")
    before = contents(ca.directory)
    assert words in pki(*arguments, code=1)
    assert contents(ca.directory) == before


def test_a_missing_or_damaged_authority_is_named(ca, pki, tmp_path):
    assert "keeld pki ca" in pki("list", directory=tmp_path / "none", code=1)
    ca.key_file.write_bytes(Authority.create(tmp_path / "other").key_file.read_bytes())
    assert "ca.key is not what keeld wrote" in pki("node", "a", code=1)
