"""TLS contexts. One travels only inside a client, which can tell what it will load into it."""

from __future__ import annotations

import dataclasses
import os
import ssl
from typing import Any

from safepickle.errors import UnpicklableError
from safepickle.rebuild import tls as rebuild
from safepickle.rebuild.instances import fill_raw
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import Reduction, two_phase
from safepickle.reducers.context import Context
from safepickle.reducers.instances import expect, with_changes
from safepickle.reducers.stdlib.tls_probes import ALPN, GROUPS, NATIVE, has_certificate, offer_of

builtin = Family(Holds.RESOURCE)

_SETTINGS = (
    "verify_mode",
    "check_hostname",
    "verify_flags",
    "options",
    "minimum_version",
    "maximum_version",
    "post_handshake_auth",
    "_host_flags",
)
# What `set_ecdh_curve` calls each group that a hello gives by number.
_CURVES = {22: "secp256k1", 23: "prime256v1", 24: "secp384r1", 25: "secp521r1"}
_CURVES |= {29: "X25519", 30: "X448"}
_TRUSTSTORE = "truststore._api"

Description = tuple[int, dict[str, Any], dict[str, Any]]


@dataclasses.dataclass
class Use:
    """What the clients that hold a context put into it themselves, whenever they connect."""

    gets_authorities: bool = False
    got_certificate: bool = False
    got_locations: set[tuple[Any, Any]] = dataclasses.field(default_factory=set)  # file and data


def used_by_client(tls: Any, context: Context) -> Use:
    """Let a context travel in this dump. The client fills in the record that it gets."""
    uses: dict[int, tuple[Any, Use]] = context.shared("TLS contexts of clients", None, dict)
    return uses.setdefault(id(tls), (tls, Use()))[1]


def _use_of(tls: Any, context: Context) -> Use:
    if id(tls) not in context.shared("TLS contexts of clients", None, dict):
        raise UnpicklableError(
            "its keys cannot be read; send their paths, and make the context from them"
        )
    return used_by_client(tls, context)


@builtin("ssl.SSLContext")
def reduce_context(tls: Any, context: Context) -> Reduction:
    cls = type(tls)
    is_standard = cls.__base__ is NATIVE and cls.__module__ == "ssl"
    made = None if is_standard else cls, *_describe(tls, _use_of(tls, context))
    return two_phase(rebuild.context, made, fill_raw, with_changes(tls))


@builtin("truststore._api.SSLContext")
def reduce_system_context(tls: Any, context: Context) -> Reduction:
    """truststore's context wraps a standard one, and adds the system's authorities to that."""
    use = dataclasses.replace(_use_of(tls, context), gets_authorities=True)
    expect(tls, "_ctx", "_ctx_lock")
    if type(tls).__module__ != _TRUSTSTORE:
        raise _refusal("only its own constructor can make this subclass of truststore's context")
    if bundle := ssl.get_default_verify_paths().cafile:
        use.got_locations = {*use.got_locations, (bundle, None)}
    # On macOS and Windows, the checks are switched off while a handshake holds this lock.
    if not tls._ctx_lock.acquire(timeout=10):
        raise UnpicklableError("a handshake is using it; send the client when it is idle")
    try:
        made = type(tls), *_describe(tls._ctx, use)
    finally:
        tls._ctx_lock.release()
    inner = {
        name: value
        for name, value in vars(tls._ctx).items()
        if getattr(value, "__module__", None) != _TRUSTSTORE  # the constructor makes these anew
    }
    state = with_changes(tls, ("_ctx", "_ctx_lock")), inner
    return two_phase(rebuild.system_context, made, rebuild.fill_system_context, state)


def _describe(tls: Any, use: Use) -> Description:
    """The protocol, settings and calls that make such a context. A trial proves that they do."""
    protocol = _read(tls, "protocol")
    if protocol == ssl.PROTOCOL_TLS_SERVER:
        raise _refusal("it is a server's TLS context")
    if _read(tls, "sni_callback") or _read(tls, "_msg_callback"):
        raise _refusal("its TLS callback is tied to this context")
    if not use.got_certificate and has_certificate(tls):
        raise UnpicklableError(
            "its TLS private key cannot be read; send the key's path, and make the client from it"
        )
    settings = {name: _read(tls, name) for name in _SETTINGS}
    offer = offer_of(tls)
    calls = _calls_for(tls, offer)
    trial = rebuild.context(None, protocol, settings, calls)
    if offer_of(trial) != offer or _strength_of(trial) != _strength_of(tls):
        raise _refusal("its TLS handshake has a setting that cannot be read")
    if authorities := _authorities_of(tls, use):
        calls["load_verify_locations"] = {"cadata": authorities}
    if key_log := _read(tls, "keylog_filename"):
        settings["keylog_filename"] = os.path.abspath(key_log)
    return protocol, settings, calls


def _read(tls: Any, name: str) -> Any:
    return vars(NATIVE)[name].__get__(tls)


def _strength_of(tls: Any) -> tuple[Any, ...]:
    return NATIVE.get_ciphers(tls), [_read(tls, name) for name in (*_SETTINGS, "security_level")]


def _calls_for(tls: Any, offer: dict[int, bytes]) -> dict[str, Any]:
    ciphers = [cipher["name"] for cipher in NATIVE.get_ciphers(tls)]
    level = f"@SECLEVEL={_read(tls, 'security_level')}"
    calls: dict[str, Any] = {"set_ciphers": ":".join([*ciphers, level])}
    # Each of these extensions is a list, after two bytes of length.
    if protocols := offer.get(ALPN, b"")[2:]:
        calls["_set_alpn_protocols"] = protocols
    if curve := _CURVES.get(int.from_bytes(offer.get(GROUPS, b"")[2:], "big")):
        calls["set_ecdh_curve"] = curve
    return calls


def _authorities_of(tls: Any, use: Use) -> bytes:
    """The certificates of the authorities, which are all that Python can read of a store."""
    counts = NATIVE.cert_store_stats(tls)
    authorities = b"".join(NATIVE.get_ca_certs(tls, True))
    if counts["crl"] or counts["x509"] != counts["x509_ca"]:
        trial = NATIVE(ssl.PROTOCOL_TLS_CLIENT)
        for file, data in (*use.got_locations, (None, authorities)):
            if data or (file and os.path.exists(file)):
                trial.load_verify_locations(file, None, data)
        if trial.cert_store_stats() != counts:
            raise _refusal(
                "its TLS context holds a revocation list, or a certificate that is no authority's, "
                "which cannot be read"
            )
    elif not authorities and not use.gets_authorities and _read(tls, "verify_mode"):
        raise _refusal("its TLS context trusts nobody, or a `capath` folder that cannot be read")
    return authorities


def _refusal(cause: str) -> UnpicklableError:
    return UnpicklableError(f"{cause}; send its paths and settings, and make the client from them")
