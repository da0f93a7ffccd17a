"""Requests are read as h11 reads them, wherever the network divides the bytes."""

import h11
import pytest

from keeld.net.request_parser import Malformed, RequestParser
from tests.fuzz.damage import cuts, damaged_bytes, divided, fuzz

NEXT = b"GET /next?a=%20 HTTP/1.1\r\nHost: x\r\n\r\n"
CHUNKED = b"POST /a HTTP/1.1\r\nHost: x\r\nTransfer-Encoding: Chunked\r\n"
UPGRADE = b"Connection: Upgrade\r\nUpgrade: h2c\r\n"
REQUESTS = (
    b"patch /a HTTP/1.1\r\nHost: x\r\nA:  b c \r\nB:\r\nContent-Length: 04\r\n\r\n\r\n\r\n",
    b"PUT http://x/a HTTP/1.1\nHost: x\nExpect: 100-Continue\nContent-Length: 2\n\nhi",
    b"POST / HTTP/1.1\r\nHost: x\r\n" + UPGRADE + b"Content-Length: 2\r\n\r\nhi",
    CHUNKED + b"\r\n2;a=b\r\nhi\r\n4 \r\n\r\n\r\n\r\n0\r\n\r\n",
    CHUNKED + UPGRADE + b"\r\n1\r\n\n\r\n0\r\n" + UPGRADE + b"\r\n",
    b"GET / HTTP/1.1\r\nHost: x\r\nConnection: TE, Close\r\n\r\n",
    b"\r\nPOST / HTTP/1.1\r\nHost: x\r\nContent-Length: 2\r\n\r\nhi\r\n",
    b"GET / HTTP/1.0\r\n\r\n",
)


def read(pieces):
    """The whole requests before the first fault."""
    parser, requests, head = RequestParser(1 << 15), [], None
    try:
        for piece in pieces:
            parser.unread += piece
            while True:
                if not head:
                    head, body = parser.read_head(), b""
                body += parser.read_body() if head else b""
                if not head or parser.is_in_body:
                    break
                requests.append((head.method, head.target, head.headers, body, head.keeps_alive))
                if not head.keeps_alive:
                    return requests
                head = None
    except Malformed:
        pass
    return requests


def read_with_h11(data):
    """Each request has a new parser, since h11 refuses the blank lines that may precede it."""
    if not (data := data.lstrip(b"\r\n")):
        return []
    parser, body = h11.Connection(h11.SERVER), b""
    parser.receive_data(data)
    try:
        head = parser.next_event()
        while isinstance(event := parser.next_event(), h11.Data):
            body += event.data
    except h11.RemoteProtocolError:
        return []
    if event is h11.NEED_DATA:
        return []
    parser.send(h11.Response(status_code=404, headers=[("content-length", "0")]))
    parser.send(h11.EndOfMessage())
    keeps_alive = parser.our_state is h11.DONE
    rest = read_with_h11(parser.trailing_data[0]) if keeps_alive else []
    return [(head.method, head.target, head.headers, body, keeps_alive), *rest]


def comparable(requests):
    """h11 puts `chunked` in lower case."""
    return [
        (method, target, [(name, value.lower()) for name, value in headers], *rest)
        for method, target, headers, *rest in requests
    ]


@pytest.mark.parametrize("sample", REQUESTS)
def test_a_valid_request_and_the_next_are_read_wherever_they_are_cut(sample):
    data = sample + NEXT
    expected = comparable(read_with_h11(data))
    assert len(expected) == (2 if expected[0][-1] else 1)
    for place in range(len(data)):
        assert comparable(read(divided(data, [place]))) == expected
    assert comparable(read(divided(data, range(len(data))))) == expected


@fuzz(damaged_bytes(*REQUESTS), cuts)
def test_a_damaged_request_is_refused_or_read_as_h11_reads_it(sample, places):
    data = sample + NEXT
    ours = read(divided(data, places))
    assert ours == read([data])
    assert comparable(ours) == comparable(read_with_h11(data))[: len(ours)]
