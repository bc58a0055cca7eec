"""What a TLS context does not tell, found out from the start of a handshake in memory.

The probes use the native class, so that no code of a subclass or an `sslobject_class` runs.
"""

from __future__ import annotations

import _ssl
import contextlib
import io
import ssl
from typing import Any

NATIVE: Any = _ssl._SSLContext

# The numbers of a hello's extensions.
GROUPS, ALPN, _PADDING, _KEY_SHARE = 10, 16, 21, 51
_CIPHERS = -1  # not an extension
# Why OpenSSL gives up a handshake when the server has no certificate.
_NO_CERTIFICATE = ("NO_SHARED_CIPHER", "NO_SUITABLE_SIGNATURE_ALGORITHM")


def offer_of(tls: Any) -> dict[int, bytes]:
    """The ciphers and extensions that a context offers to a server, less the random parts."""
    hello = io.BytesIO(_hello_of(tls).read())

    def field(width: int) -> bytes:
        return hello.read(int.from_bytes(hello.read(width), "big"))

    hello.seek(5 + 4 + 2 + 32)  # two headers, the version and the random number
    field(1)  # the session's id
    offer = {_CIPHERS: field(2)}
    field(1)  # compression
    hello.read(2)  # the length of the extensions
    while number := hello.read(2):
        offer[int.from_bytes(number, "big")] = field(2)
    return {number: data for number, data in offer.items() if number not in (_PADDING, _KEY_SHARE)}


def has_certificate(tls: Any) -> bool:
    """Whether a context has a certificate of its own, with which a server can answer a hello."""
    hello = _hello_of(NATIVE(ssl.PROTOCOL_TLS_CLIENT))
    server = NATIVE(ssl.PROTOCOL_TLS_SERVER)._wrap_bio(hello, ssl.MemoryBIO(), True)
    server.context = tls  # a client's context cannot make a server, but can lend one its keys
    try:
        server.do_handshake()
    except ssl.SSLError as error:
        return getattr(error, "reason", None) not in _NO_CERTIFICATE
    return True


def _hello_of(tls: Any) -> ssl.MemoryBIO:
    """A context's first message. One whose settings allow no handshake writes an alert instead."""
    sent = ssl.MemoryBIO()
    client = NATIVE._wrap_bio(tls, ssl.MemoryBIO(), sent, False, "probe")
    with contextlib.suppress(ssl.SSLError):  # at best, it waits for the answer
        client.do_handshake()
    return sent
