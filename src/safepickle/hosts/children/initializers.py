"""Finding out what a pool's initializer sets, by looking before and after. No hook is run."""

from __future__ import annotations

import contextlib
import gc
import pickle
import sys
import zlib
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from safepickle.hosts.children import needs
from safepickle.hosts.children.needs import Place
from safepickle.rebuild.constants import ATOMS, SCRIPT_NAMES

_CODE = (type, FunctionType, ModuleType)
# Of a large global, only so much is watched. Every worker of every pool pays for the look.
_MOST_OBJECTS, _MOST_BYTES = 10_000, 1 << 20


def run(library: str, initializer: Callable[..., object], args: tuple[object, ...]) -> set[Place]:
    """The globals and class attributes that the call binds, or changes in place."""
    assigned = needs.assigned_by(initializer)
    reached = needs.Reach([(initializer, False)], needs.any_names).variables
    classes = [v for v in reached.values() if isinstance(v, type) and v.__module__ in SCRIPT_NAMES]

    def bound() -> dict[Place, Any]:
        found = {(library, k): v for k, v in needs.script_globals(library).copy().items()}
        return found | {(cls, k): v for cls in classes for k, v in vars(cls).copy().items()}

    def marks() -> dict[Place, int]:
        names = reached.keys() - assigned
        used = {p: v for p, v in bound().items() if p[0] != library or p[1] in names}
        return {place: _mark(value) for place, value in used.items()}

    # A value that the initializer replaces is freed at once, as a pipe's end must be.
    addresses, before = {place: id(value) for place, value in bound().items()}, marks()
    initializer(*args)
    changed = {place for place, value in bound().items() if addresses.get(place) != id(value)}
    changed |= {place for place, mark in marks().items() if before.get(place) != mark}
    return changed | {(library, name) for name in assigned}


def _mark(root: object) -> int:
    """Differs once something that `root` holds has changed."""
    seen: set[int] = set()
    level, mark = [root], 0
    while level and len(seen) < _MOST_OBJECTS:
        owners = []
        for obj in level:
            if type(obj) not in ATOMS and not issubclass(type(obj), _CODE) and id(obj) not in seen:
                seen.add(id(obj))
                owners.append(obj)
        level = gc.get_referents(*owners)
        count, level = len(level), level[:_MOST_OBJECTS]
        # By value where it can be, since a new number may get the address of a freed one.
        parts = [part if type(part) in ATOMS else id(part) for part in level]
        mark = hash((mark, count, *parts, *map(_hidden_state, owners)))
    return mark


def _hidden_state(obj: Any) -> object:
    """What the collector does not see of a random generator or a block of memory."""
    random: Any = sys.modules.get("_random")
    generators: Any = sys.modules.get("numpy.random")
    if random and issubclass(type(obj), random.Random):
        return random.Random.getstate(obj)
    if generators and type(obj) in (generators.Generator, generators.RandomState):
        return pickle.dumps(obj)
    with contextlib.suppress(TypeError, ValueError, BufferError):  # it is no plain block of memory
        return zlib.crc32(memoryview(obj).cast("B")[:_MOST_BYTES])
    return None
