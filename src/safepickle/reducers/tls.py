"""The TLS settings of HTTP clients. On its own a context is refused: its keys cannot be read."""

from __future__ import annotations

import ctypes
import ssl
from typing import TYPE_CHECKING, Any

from safepickle.errors import UnpicklableError
from safepickle.rebuild.libraries import tls_context
from safepickle.reducers.calls import Call

if TYPE_CHECKING:
    from safepickle.reducers.session import Session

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


def client_context(context: Any, session: Session) -> Any:
    """What stands for a client's context: its settings, and the authorities that it has loaded."""
    if type(context) is not ssl.SSLContext:
        return context
    return session.shared(("tls", id(context)), context, lambda: _describe(context))


def _describe(context: ssl.SSLContext) -> Call:
    if _has_certificate(context):
        raise UnpicklableError("its TLS private key cannot be read; create it inside the task")
    settings = {name: int(getattr(context, name)) for name in _SETTINGS}
    ciphers = ":".join(cipher["name"] for cipher in context.get_ciphers())
    authorities = b"".join(context.get_ca_certs(binary_form=True))
    return Call(tls_context, int(context.protocol), settings, ciphers, authorities)


def _has_certificate(context: ssl.SSLContext) -> bool:
    """Python cannot tell, so ask OpenSSL. Its handle is the first field of the C object."""
    library = ctypes.CDLL(getattr(ssl._ssl, "__file__", None))  # type: ignore[attr-defined]
    certificate_of = library.SSL_CTX_get0_certificate
    certificate_of.restype = ctypes.c_void_p
    handle = ctypes.c_void_p.from_address(id(context) + object.__basicsize__)
    return certificate_of(handle) is not None
