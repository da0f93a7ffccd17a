"""The server's side of a TLS handshake, and telling a client why it was refused."""

import socket
import ssl
from contextlib import suppress

import trio

ALERT_PATIENCE = 1.0
RECORD_BYTES = 16 * 1024

# Python's ssl module hides what a client offered by ALPN, and carries on if nothing matches.
# So we look for the extension itself: its type, two lengths, and the one name.
_OFFER_OF_H2_ALONE = b"\x00\x10\x00\x05\x00\x03\x02h2"
_NO_APPLICATION_PROTOCOL = b"\x15\x03\x03\x00\x02\x02\x78"  # a fatal alert, RFC 7301


class Refused(Exception):
    def __init__(self, reason: str, alert: bytes = b"") -> None:
        super().__init__(reason)
        self._alert = alert

    async def tell(self, transport: trio.SocketStream) -> None:
        """Closing with input unread would reset the connection, and the alert could be lost."""
        if self._alert:
            with trio.move_on_after(ALERT_PATIENCE), suppress(trio.BrokenResourceError):
                await transport.send_all(self._alert)
                await transport.send_eof()
                async for _ in transport:
                    pass


async def accept(stream: trio.SSLStream[trio.SocketStream], timeout: float) -> bool:
    """Return False if the peer hung up, as a port check does: then we refused nothing."""
    try:
        with trio.fail_after(timeout):
            hello = await stream.transport_stream.socket.recv(RECORD_BYTES, socket.MSG_PEEK)
            if _OFFER_OF_H2_ALONE in hello:
                raise Refused("the client offers only HTTP/2", _NO_APPLICATION_PROTOCOL)
            await stream.do_handshake()
        return True
    except trio.TooSlowError:
        raise Refused("handshake timed out") from None
    except OSError:
        return False
    except trio.BrokenResourceError as error:
        cause = error.__cause__
        if not isinstance(cause, ssl.SSLError) or isinstance(cause, ssl.SSLEOFError):
            return False
        if isinstance(cause, ssl.SSLCertVerificationError):
            reason = cause.verify_message
        else:
            reason = (cause.reason or "handshake failed").lower().replace("_", " ")
        # OpenSSL has written an alert, which trio neither sends nor offers in public.
        raise Refused(reason, stream._outgoing.read()) from None
