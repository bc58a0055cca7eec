"""Telling a warm `cached_property` from a value that was assigned, changed or has gone stale.

The only proof is to compute it again. That is done on a copy, and only where the object can reach
nothing that touches the world outside. In any other case the value counts.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Collection
from types import FunctionType, ModuleType
from typing import Any

from safepickle.hashing.digests import digest_of
from safepickle.hashing.instructions import reading_of
from safepickle.hashing.reader import Reader
from safepickle.rebuild.bytecode import closure_variables, facts_of
from safepickle.rebuild.constants import is_constant

_QUIET_MODULES = frozenset(
    "__future__ _abc _collections _functools _operator _thread abc bisect builtins cmath "  # noqa: SIM905
    "collections copy copyreg dataclasses decimal enum fractions functools hashlib heapq itertools "
    "json math operator re reprlib safepickle statistics string textwrap types typing "
    "unicodedata".split()
)
_LOUD_BUILTINS = frozenset(
    f"builtins.{name}"
    for name in ("open", "print", "input", "exec", "eval", "breakpoint", "__import__")
)
_MUTATORS = frozenset(
    {"add", "append", "appendleft", "clear", "discard", "extend", "insert", "pop", "popitem"}
    | {"popleft", "remove", "reverse", "setdefault", "sort", "update", "next"}
)


class CacheCheck:
    def __init__(self, new_graph: Callable[[], Reader]) -> None:
        self._new_graph = new_graph
        self._names_by_class: dict[type, list[str]] = {}
        # One probe and one copy serve all objects, so that shared parts are visited once.
        self._probe = functools.cache(new_graph)
        self._copies: dict[int, Any] = {}
        self._writes = False

    def warm(self, obj: Any) -> Collection[str]:
        cls = type(obj)
        if cls not in self._names_by_class:
            self._names_by_class[cls] = _cached_properties(cls)
        names = [name for name in self._names_by_class[cls] if name in vars(obj)]
        if not names or not self._is_quiet(obj):
            return ()
        try:
            twin = copy.deepcopy(obj, self._copies)
            if twin is obj:
                return ()
            for name in names:
                vars(twin).pop(name, None)
            return [
                n for n in names if self._digest(getattr(twin, n)) == self._digest(vars(obj)[n])
            ]
        except Exception:  # no proof, so the values count
            return ()

    def _is_quiet(self, obj: Any) -> bool:
        probe = self._probe()
        probe.add(obj)
        self._writes = self._writes or any(map(_may_write_outside, probe.own_functions))
        probe.own_functions.clear()
        return (
            not probe.errors
            and not self._writes
            and probe.names.isdisjoint(_LOUD_BUILTINS)
            and all(name.partition(".")[0] in _QUIET_MODULES for name in probe.names)
        )

    def _digest(self, value: Any) -> bytes:
        return digest_of(self._new_graph().read(value))


def _may_write_outside(func: FunctionType) -> bool:
    """Whether a function may change a global, a closure or a class, which a copy still shares."""
    facts, operations = facts_of(func.__code__), reading_of(func.__code__).operations
    if "STORE_GLOBAL" in operations or ("STORE_DEREF" in operations and func.__closure__):
        return True
    shared = [func.__globals__.get(name) for name in facts.global_names]
    shared += [value for name, value in closure_variables(func).items() if name != "__class__"]
    if "STORE_ATTR" in operations and func.__name__ not in ("__init__", "__post_init__"):
        changeable = [value for value in shared if not is_constant(value)]
        if changeable or not {"type", "__class__"}.isdisjoint(facts.names):
            return True
    changes = "STORE_SUBSCR" in operations or not _MUTATORS.isdisjoint(facts.names)
    return changes and not all(map(_is_fixed, shared))


def _is_fixed(value: Any) -> bool:
    return is_constant(value) or callable(value) or type(value) in (frozenset, ModuleType)


def _cached_properties(cls: type) -> list[str]:
    body = {name: value for base in reversed(cls.__mro__) for name, value in vars(base).items()}
    names = [name for name, value in body.items() if type(value) is functools.cached_property]
    return names if cls.__dictoffset__ else []
