"""The TLS settings of clients. On its own a context is refused: its keys cannot be read."""

from __future__ import annotations

import _ssl
import contextlib
import ssl
from typing import Any

from safepickle.errors import UnpicklableError
from safepickle.rebuild.libraries import system_tls_context, tls_context
from safepickle.reducers.calls import Call
from safepickle.reducers.context import Context
from safepickle.reducers.instances import expect

_SETTINGS = (
    "verify_mode",
    "check_hostname",
    "verify_flags",
    "options",
    "minimum_version",
    "maximum_version",
    "post_handshake_auth",
    "hostname_checks_common_name",
)
# Why OpenSSL gives up a handshake when the server has no certificate.
_NO_CERTIFICATE = ("NO_SHARED_CIPHER", "NO_SUITABLE_SIGNATURE_ALGORITHM")


def client_context(tls: Any, context: Context) -> Any:
    """What stands for a client's context: its settings, and the authorities that it has loaded."""
    cls = type(tls)
    if (cls.__module__, cls.__name__) == ("truststore._api", "SSLContext"):
        expect(tls, "_ctx")  # which does the work, after the system's authorities are added to it
        inner, make = tls._ctx, (system_tls_context, cls)
        return context.shared(("tls", id(tls)), tls, lambda: Call(*make, *_describe(inner)))
    if cls.__base__ is not _ssl._SSLContext or cls.__module__ != "ssl":
        return tls
    return context.shared(("tls", id(tls)), tls, lambda: Call(tls_context, *_describe(tls)))


def _describe(tls: ssl.SSLContext) -> tuple[int, dict[str, int], str, bytes]:
    if _has_certificate(tls):
        raise UnpicklableError(
            "its TLS private key cannot be read; send the key's path, and make the client from it"
        )
    settings = {name: int(getattr(tls, name)) for name in _SETTINGS}
    ciphers = ":".join(cipher["name"] for cipher in tls.get_ciphers())
    return int(tls.protocol), settings, ciphers, b"".join(tls.get_ca_certs(binary_form=True))


def _has_certificate(tls: ssl.SSLContext) -> bool:
    """Python cannot tell, so see whether a server with this context answers a hello in memory."""
    hello = ssl.MemoryBIO()
    client = type(tls)(ssl.PROTOCOL_TLS_CLIENT).wrap_bio(ssl.MemoryBIO(), hello, False, "probe")
    with contextlib.suppress(ssl.SSLWantReadError):
        client.do_handshake()
    server = type(tls)(ssl.PROTOCOL_TLS_SERVER).wrap_bio(hello, ssl.MemoryBIO(), True)
    server.context = tls  # a client's context cannot make a server, but can lend one its keys
    try:
        server.do_handshake()
    except ssl.SSLError as error:
        return getattr(error, "reason", None) not in _NO_CERTIFICATE
    return True
