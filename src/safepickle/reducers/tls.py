"""The TLS settings of HTTP clients. On its own a context is refused: its keys cannot be read."""

from __future__ import annotations

import ctypes
import ssl
from typing import Any

from safepickle.errors import UnpicklableError
from safepickle.rebuild.libraries import tls_context
from safepickle.reducers.calls import Call
from safepickle.reducers.context import Context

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


def client_context(tls: Any, context: Context) -> Any:
    """What stands for a client's context: its settings, and the authorities that it has loaded."""
    if type(tls) is not ssl.SSLContext:
        return tls
    return context.shared(("tls", id(tls)), tls, lambda: _describe(tls))


def _describe(tls: ssl.SSLContext) -> Call:
    if _has_certificate(tls):
        raise UnpicklableError("its TLS private key cannot be read; create it inside the task")
    settings = {name: int(getattr(tls, name)) for name in _SETTINGS}
    ciphers = ":".join(cipher["name"] for cipher in tls.get_ciphers())
    authorities = b"".join(tls.get_ca_certs(binary_form=True))
    return Call(tls_context, int(tls.protocol), settings, ciphers, authorities)


def _has_certificate(tls: ssl.SSLContext) -> bool:
    """Python cannot tell, so ask OpenSSL. Its handle is the first field of the C object."""
    library = ctypes.CDLL(getattr(ssl._ssl, "__file__", None))  # type: ignore[attr-defined]
    certificate_of = library.SSL_CTX_get0_certificate
    certificate_of.restype = ctypes.c_void_p
    handle = ctypes.c_void_p.from_address(id(tls) + object.__basicsize__)
    return certificate_of(handle) is not None
