"""The loader's own `__main__`, as patched pools and pipes use and complete it."""

from __future__ import annotations

import os
import pickle
import sys
from types import FunctionType
from typing import Any

__all__ = ["home_or", "named", "named_or_copy", "namespace", "settle", "settled"]

# Shared by a process and its descendants, which all run the same script.
family = os.urandom(8)
# The tokens under which a parent knows this process, with the pid that each was given to.
tokens: dict[bytes, int] = {}
# The globals that came in payloads, each with its version.
_delivered: dict[str, tuple[Any, Any]] = {}
_reimported: dict[int, dict[str, Any]] = {}


def namespace() -> dict[str, Any]:
    """The globals of the script's functions. Under spawn, `__main__` holds only a copy of them."""
    variables: dict[str, Any] = vars(sys.modules["__main__"])
    if variables.get("__name__") != "__mp_main__":
        return variables
    if id(variables) not in _reimported:
        functions = (f for value in list(variables.values()) for f in functions_of(value))
        homes = (f.__globals__ for f in functions if f.__globals__.get("__name__") == "__mp_main__")
        _reimported[id(variables)] = next(homes, variables)
    return _reimported[id(variables)]


def functions_of(value: Any) -> list[FunctionType]:
    """A function and those that it wraps, or the methods of a class."""
    kind = type(value)
    if issubclass(kind, type):
        members = [m for m in list(vars(value).values()) if not issubclass(type(m), type)]
        return [func for member in members for func in functions_of(member)]
    if kind in (classmethod, staticmethod):
        return functions_of(value.__func__)
    if kind is property:
        return [f for f in (value.fget, value.fset, value.fdel) if type(f) is FunctionType]
    found = []
    while (kind is FunctionType or kind.__name__ == "_lru_cache_wrapper") and value not in found:
        found.append(value)
        value = vars(value).get("__wrapped__")
        kind = type(value)
    return [func for func in found if type(func) is FunctionType]


def named(qualname: str) -> Any:
    found: Any = sys.modules["__main__"]
    for name in qualname.split("."):
        found = getattr(found, name)
    return found


def named_or_copy(qualname: str, sender: bytes, newer_for: tuple[bytes, ...], copy: bytes) -> Any:
    """This process's own function or class if it is the sender's, or else the copy."""
    name = qualname.partition(".")[0]
    own = name in vars(sys.modules["__main__"]) and name not in _delivered
    if own and sender == family and not _is_in(newer_for):
        return named(qualname)
    return pickle.loads(copy)


def settle(name: str, value: Any, version: Any, newer_for: tuple[bytes, ...]) -> Any:
    """Bind a global that this process lacks or has an older form of. Returns what is bound."""
    variables = namespace()
    if name in variables:
        if name in _delivered:  # what this process has bound since is its own
            earlier, earlier_version = _delivered[name]
            outdated = variables[name] is earlier and version != earlier_version
        else:
            outdated = _is_in(newer_for)
        if not outdated:
            return variables[name]
    _delivered[name] = value, version
    variables[name] = vars(sys.modules["__main__"])[name] = value
    return value


def settled(obj: Any, variables: dict[str, Any]) -> None:
    """The state setter of what goes by name. Loading `variables` has bound them already."""


def home_or(private: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """The script's globals if they have all of `names`, or else a namespace of the payload's."""
    variables = namespace()
    return variables if all(name in variables for name in names) else private


def _is_in(chosen: tuple[bytes, ...]) -> bool:
    return any(tokens.get(token) == os.getpid() for token in chosen)
