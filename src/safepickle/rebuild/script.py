"""The loader's own `__main__`, as pools and patched hosts use and complete it.

`patch()` imports this module, so it imports the slower ones only where it uses them.
"""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any

from safepickle.errors import attempt
from safepickle.rebuild import tracking
from safepickle.rebuild.definition import functions_in

__all__ = [
    "Copies",
    "cause",
    "class_key",
    "fill_and_reset",
    "fill_bound",
    "fill_if_new",
    "home_or",
    "named",
    "named_or_copy",
    "namespace",
    "settle",
    "settled",
]

# Shared by a process and its descendants, which all run the same script.
family = os.urandom(8)
# The tokens under which a parent knows this process, with the pid that each was given to.
tokens: dict[bytes, int] = {}
# The globals that came in payloads, each with its version.
delivered: dict[str, tuple[Any, Any]] = {}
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
    members = list(vars(value).values()) if issubclass(type(value), type) else [value]
    return [func for member in members for func in functions_in(member)]


def named(qualname: str) -> Any:
    found: Any = sys.modules["__main__"]
    for name in qualname.split("."):
        found = getattr(found, name)
    return found


def named_or_copy(qualname: str, sender: bytes, newer_for: tuple[bytes, ...], copy: bytes) -> Any:
    """This process's own function or class if it is the sender's, or else the copy."""
    name = qualname.partition(".")[0]
    own = name in vars(sys.modules["__main__"]) and name not in delivered
    if own and sender == family and not _is_in(newer_for):
        return named(qualname)
    return pickle.loads(copy)


def settle(name: str, value: Any, version: Any, newer_for: tuple[bytes, ...]) -> Any:
    """Bind a global that this process lacks or has an older form of. Returns what is bound.

    The version None is unknown, and so differs from any.
    """
    variables = namespace()
    if name in variables:
        if name in delivered:  # what this process has bound since is its own
            earlier, earlier_version = delivered[name]
            outdated = variables[name] is earlier and (
                version is None or version != earlier_version
            )
        else:
            outdated = _is_in(newer_for)
        if not outdated:
            return variables[name]
    delivered[name] = value, version
    variables[name] = vars(sys.modules["__main__"])[name] = value
    return value


def settled(obj: Any, variables: dict[str, Any]) -> None:
    """The state setter of what goes by name. Loading `variables` has bound them already."""


def home_or(private: dict[str, Any], names: tuple[str, ...]) -> dict[str, Any]:
    """The script's globals if they have all of `names`, or else a namespace of the payload's."""
    variables = namespace()
    return variables if all(name in variables for name in names) else private


class Copies(dict[str, Any]):
    """The globals that travelled with functions. The script's take over once it has them all."""

    def __init__(
        self, identity: dict[str, Any] | tuple[()] = (), assigned: tuple[str, ...] = ()
    ) -> None:
        super().__init__(identity)
        self._assigned = assigned  # Python stores these here, whatever `__getitem__` does

    def __getitem__(self, name: str) -> Any:
        from safepickle.rebuild.definition import is_dunder

        own = namespace()
        if (
            name in own
            and name not in self._assigned
            and all(map(is_dunder, self.keys() - own.keys()))
        ):
            return own[name]
        return super().__getitem__(name)


def class_key(key: str, qualname: str | None, digest: bytes | None, parent: int | None) -> str:
    """The key of this process's class that equals the sender's, or else a key for a new copy.

    The sender's `parent` takes its own class as it is, so that results are instances of it.
    """
    from safepickle.rebuild.definition import body_digest

    origin = key.partition("/")[0]
    keys = [origin, f"{origin}/{(digest or b'').hex()}", f"{origin}/{os.urandom(8).hex()}"]
    own: Any = sys.modules["__main__"] if qualname else None
    for name in (qualname or "").split("."):
        own = getattr(own, "__dict__", {}).get(name)
    known = [tracking.find(origin), own]
    for cls in (*(known if parent == os.getpid() else known[::-1]), tracking.find(keys[1])):
        is_class = isinstance(cls, type)
        if is_class and (parent == os.getpid() or (digest and body_digest(cls) == digest)):
            return tracking.key_of(cls)
    return next(key for key in keys if tracking.find(key) is None)


Filling = tuple[Callable[[type, Any], None], Any]  # a class's own setter, and its state


def fill_if_new(cls: type, filling: Filling) -> None:
    record = tracking.copy_record(cls)
    if record and record.received is None:
        filling[0](cls, filling[1])


def fill_bound(cls: type, filling: Filling) -> None:
    """For a pool's payload. No other may then give the class's methods other globals."""
    record = tracking.copy_record(cls)
    if record:
        record.is_bound = False
        filling[0](cls, filling[1])
        record.is_bound = True


def fill_and_reset(
    cls: type, filling: tuple[Callable[[type, Any], None], Any, dict[str, Any]]
) -> None:
    """As cloudpickle does, set the class's data whether or not this process has changed it."""
    fill, state, data = filling
    fill(cls, state)
    for name, value in data.items():
        if not is_same_plain(vars(cls).get(name, ...), value):
            type.__setattr__(cls, name, value)


def is_same_plain(own: object, plain: object) -> bool:
    """Whether a value is a small plain one already. Unlike `==`, it tells `[1]` from `[True]`."""
    try:
        return type(own) is type(plain) and pickle.dumps(own) == pickle.dumps(plain)
    except (pickle.PicklingError, TypeError, AttributeError):  # so it is not plain
        return False


def cause(payload: bytes, module: str, qualname: str, message: str) -> BaseException:
    """An error's cause, or what prints like it if it cannot be loaded here."""
    from safepickle.rebuild.exceptions import stand_in

    loaded, _ = attempt(pickle.loads, payload)
    if isinstance(loaded, BaseException):
        return loaded
    return stand_in(module, qualname, message)


def _is_in(chosen: tuple[bytes, ...]) -> bool:
    return any(tokens.get(token) == os.getpid() for token in chosen)
