"""A cache, for the whole process, of what was worked out about the classes of libraries.

A result is kept under a token: the class's bases, its pickling hooks, and the imported modules.
A library's class rarely changes in any other way. A user's class may change in every way, and must
be free to be collected, so it is never kept here. Callers keep its result for one dump.
"""

from __future__ import annotations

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


def cached_for_libraries(compute: Callable[[Any], T]) -> Callable[[type], T]:
    """Keep `compute(cls)` for a library's class, for as long as its token stays the same."""
    # Each entry holds its class, so that no other class can get its id.
    entries: dict[int, tuple[type, object, T]] = {}

    def cached(cls: type) -> T:
        entry = entries.get(id(cls))
        if entry is None and not _belongs_to_library(cls):
            return compute(cls)
        token = _token(cls)
        if entry is None or entry[1] != token:
            entry = entries[id(cls)] = cls, token, compute(cls)
        return entry[2]

    return cached


def _token(cls: type) -> object:
    if cls.__flags__ & IMMUTABLE_TYPE:
        return None
    hooks = [getattr(cls, name, None) for name in _HOOKS]
    # An import may add a shared instance of the class, which then goes by name.
    return cls.__mro__, imported().edition, hooks


def _belongs_to_library(cls: type) -> bool:
    """Whether a class is written in C, or an installed or standard module has it under its name."""
    if cls.__flags__ & IMMUTABLE_TYPE:
        return True
    module = class_body(cls).get("__module__")
    if type(module) is not str or module == "__main__":
        return False
    is_library = origins.is_library(origins.package_of(module))
    return is_library and origins.resolve(module, cls.__qualname__) is cls
