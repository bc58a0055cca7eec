"""Finding out what a pool's initializer sets, by looking before and after. No hook is run."""

from __future__ import annotations

import collections
import contextlib
import gc
import zlib
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from safepickle.hosts.children import needs
from safepickle.rebuild.constants import ATOMS, SCRIPT_NAMES
from safepickle.rebuild.instances import native_base

Place = tuple[Any, str]
_CODE = (type, FunctionType, ModuleType)
# The collector sees all that these hold.
_OPEN = (object, dict, list, set, tuple, frozenset, collections.deque)
_OPEN += (collections.OrderedDict, collections.defaultdict)  # type: ignore[assignment]


def run(library: str, initializer: Callable[..., object], args: tuple[object, ...]) -> set[Place]:
    """The globals and class attributes that the call binds, or changes in place."""
    assigned = needs.assigned_by(initializer)
    reached = needs.Reach([(initializer, False)], needs.any_names).variables
    classes = [v for v in reached.values() if isinstance(v, type) and v.__module__ in SCRIPT_NAMES]

    def bound() -> dict[Place, Any]:
        found = {(library, k): v for k, v in needs.script_globals(library).copy().items()}
        return found | {(cls, k): v for cls in classes for k, v in vars(cls).copy().items()}

    def marks() -> dict[Place, object]:
        names = reached.keys() - assigned
        used = {p: v for p, v in bound().items() if p[0] != library or p[1] in names}
        return {place: _mark(value) for place, value in used.items()}

    # A value that the initializer replaces is freed at once, as a pipe's end must be.
    addresses, before = {place: id(value) for place, value in bound().items()}, marks()
    initializer(*args)
    changed = {place for place, value in bound().items() if addresses.get(place) != id(value)}
    changed |= {place for place, mark in marks().items() if before.get(place) != mark}
    return changed | {(library, name) for name in assigned}


def _mark(root: object) -> object:
    """Differs once anything that `root` holds has changed, and wherever that cannot be seen."""
    seen, level, mark = set(), [root], 0
    while level:
        fresh = []
        for obj in level:
            if type(obj) in ATOMS or issubclass(type(obj), _CODE) or id(obj) in seen:
                continue
            seen.add(id(obj))
            fresh.append(obj)
            if (hidden := _hidden_state(obj)) is None:
                return object()
            mark = hash((mark, hidden))
        level = gc.get_referents(*fresh)
        # By value where it can be, since a new number may get the address of a freed one.
        mark = hash((mark, *(part if type(part) in ATOMS else id(part) for part in level)))
    return mark


def _hidden_state(obj: Any) -> int | None:
    """A digest of what a type written in C keeps from the collector, or None if there is none."""
    native = native_base(type(obj))
    is_value = native.__hash__ is not None and native.__hash__ is not object.__hash__
    if is_value or native in _OPEN or hasattr(type(obj), "__get__"):
        return 0
    with contextlib.suppress(TypeError, ValueError, BufferError):  # it is no plain block of memory
        return zlib.crc32(obj)
    return None
