"""Finding out which globals a child's own code sets, by looking before and after."""

from __future__ import annotations

import contextlib
import pickle
import sys
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

from safepickle.hosts.children import needs
from safepickle.hosts.children.needs import Place
from safepickle.introspect import collector
from safepickle.rebuild.constants import ATOMS, SCRIPT_NAMES

_CODE = (type, FunctionType, ModuleType)
# Of a large global, only so much is watched. Every worker of every pool pays for the look.
_MOST_OBJECTS, _MOST_BYTES = 10_000, 1 << 20


class Watch:
    """Sees any global being bound, and a change in place of those that some code names."""

    def __init__(self, library: str, code: list[object], unwatched: Iterable[str] = ()) -> None:
        reached = needs.Reach([(part, False) for part in code], needs.any_names).variables
        self._library = library
        self._names = reached.keys() - unwatched
        classes = (value for value in reached.values() if issubclass(type(value), type))
        self._classes = [cls for cls in classes if cls.__module__ in SCRIPT_NAMES]
        self.reset()

    def reset(self) -> None:
        self._before = self._look()

    def changed(self) -> set[Place]:
        return {place for place, mark in self._look().items() if self._before.get(place) != mark}

    def _look(self) -> dict[Place, object]:
        """A mark for each global. No value is kept alive, since a replaced pipe must close."""
        marks: dict[Place, object] = {
            (self._library, name): (id(value), name in self._names and _mark(value))
            for name, value in needs.script_globals(self._library).copy().items()
        }
        for cls in self._classes:
            marks |= {(cls, k): (id(v), _mark(v)) for k, v in vars(cls).copy().items()}
        return marks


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
        level = collector.referents(*owners)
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
        return bytes(memoryview(obj).cast("B")[:_MOST_BYTES])
    return None
