"""The TLS contexts of clients."""

from __future__ import annotations

from typing import Any

__all__ = ["context", "fill_system_context", "system_context"]


def context(cls: Any, protocol: int, settings: dict[str, Any], calls: dict[str, Any]) -> Any:
    """A context of class `cls`, made without its constructor. None means the standard class."""
    import ssl

    native = _native_class()
    if cls is None:  # truststore may have put its subclass, which trusts more, under this name
        cls = next(base for base in ssl.SSLContext.__mro__ if base.__base__ is native)
    made = native.__new__(cls, protocol)
    _configure(made, settings, calls)
    return made


def system_context(cls: Any, protocol: int, settings: dict[str, Any], calls: dict[str, Any]) -> Any:
    """truststore's context, which also trusts the authorities of the system that loads it."""
    made = cls(protocol)
    _configure(made._ctx, settings, calls)
    return made


def fill_system_context(made: Any, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    """Set the attributes of truststore's context, and of the standard one inside it."""
    vars(made).update(state[0])
    vars(made._ctx).update(state[1])


def _native_class() -> Any:
    import _ssl

    return _ssl._SSLContext


def _configure(made: Any, settings: dict[str, Any], calls: dict[str, Any]) -> None:
    """Set each setting, and call each method with its keywords or argument, past any subclass."""
    native = vars(_native_class())
    native["check_hostname"].__set__(made, False)  # or verify_mode could not be lowered
    for name, value in settings.items():
        if native[name].__get__(made) != value:
            native[name].__set__(made, value)
    for name, argument in calls.items():
        if isinstance(argument, dict):
            native[name](made, **argument)
        else:
            native[name](made, argument)
