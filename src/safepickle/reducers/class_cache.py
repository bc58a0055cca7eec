"""A cache, for the whole process, of what was worked out about the classes of libraries.

A result is kept under a token: the class's bases, its pickling hooks, and the imported modules.
A library's class rarely changes in any other way. A user's class may change in every way, and must
be free to be collected, so it is never kept here. Callers keep its result for one dump.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable
from typing import Any, TypeVar

from safepickle.introspect import origins
from safepickle.rebuild.constants import IMMUTABLE_TYPE
from safepickle.reducers.by_name.module_index import class_body, imported

T = TypeVar("T")

_HOOKS = (
    *("__reduce__", "__reduce_ex__", "__getstate__", "__setstate__", "__slots__"),
    *("__new__", "__init__", "__getnewargs__", "__getnewargs_ex__", "__hash__"),
    *("__getattr__", "__getattribute__", "__setattr__"),
)
_lacks_all: Any = type({}.keys()).isdisjoint


def cached_for_libraries(compute: Callable[[Any], T]) -> Callable[[type], T]:
    """Keep `compute(cls)` for a library's class, for as long as its token stays the same."""
    # Each entry holds its class, so that no other class can get its id.
    entries: dict[int, tuple[type, _Token | None, T]] = {}

    def cached(cls: type) -> T:
        entry = entries.get(id(cls))
        if entry is None:
            if not _belongs_to_library(cls):
                return compute(cls)
        elif entry[1] is None or entry[1].fits(cls):
            return entry[2]
        token = None if cls.__flags__ & IMMUTABLE_TYPE else _Token(cls)
        entry = entries[id(cls)] = cls, token, compute(cls)
        return entry[2]

    return cached


class _Token:
    """A class's bases and hooks, and the imported modules, at one moment."""

    __slots__ = ("_bodies", "_edition", "_hooks", "_lacked", "_mro", "_read_hooks")

    def __init__(self, cls: type) -> None:
        # An import may add a shared instance of the class, which then goes by name.
        self._mro, self._edition = cls.__mro__, imported().edition
        present = [name for name in _HOOKS if hasattr(cls, name)]
        self._read_hooks = operator.attrgetter(*present)
        self._hooks = self._read_hooks(cls)
        # Asking a class for what it lacks raises an error, which is slow, so its bodies are asked.
        self._lacked = itertools.repeat([name for name in _HOOKS if name not in present])
        owners = (*cls.__mro__, *type(cls).__mro__)
        self._bodies = [class_body(c).keys() for c in owners if not c.__flags__ & IMMUTABLE_TYPE]

    def fits(self, cls: type) -> bool:
        try:
            return (
                cls.__mro__ == self._mro
                and self._read_hooks(cls) == self._hooks
                and all(map(_lacks_all, self._bodies, self._lacked))
                and imported().edition is self._edition
            )
        except AttributeError:  # it has lost a hook
            return False


def _belongs_to_library(cls: type) -> bool:
    """Whether a class is written in C, or an installed or standard module has it under its name."""
    if cls.__flags__ & IMMUTABLE_TYPE:
        return True
    module = class_body(cls).get("__module__")
    if type(module) is not str or module == "__main__":
        return False
    is_library = origins.is_library(origins.package_of(module))
    return is_library and origins.resolve(module, cls.__qualname__) is cls
