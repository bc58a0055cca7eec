"""The limits that keep a cautious load from crashing, and its work in proportion to the payload."""

from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Sized
from typing import Any

from safepickle.errors import LoadError
from safepickle.introspect import collector

# The interpreter hashes a tuple, and frees a slice or a deque, by recursion in C with no check.
DEEPEST = 10_000
_STEPS_FOR_ANY_PAYLOAD = 2_000_000
_STEPS_FOR_A_BYTE = 32
_CONTAINERS = (tuple, list, dict, set, frozenset)


def allowance(size: int) -> int:
    """The small steps, such as items copied or hashed, that `size` bytes of payload may ask for."""
    return _STEPS_FOR_ANY_PAYLOAD + _STEPS_FOR_A_BYTE * size


def check_depth(depth: int) -> None:
    if depth > DEEPEST:
        raise LoadError(
            f"this pickle nests tuples or their like more than {DEEPEST:,} deep, "
            "which is the limit of scan and allow="
        )


class Budget:
    """Counts the work on values that a payload uses again and again, at two bytes a time."""

    def __init__(self) -> None:
        self._left = 0

    def start(self, size: int) -> None:
        self._left = allowance(size)

    def spend(self, steps: int) -> None:
        self._left -= steps
        if self._left < 0:
            raise LoadError(
                "this pickle uses its large values so often that the work is out of all "
                "proportion to its size, which allow= forbids"
            )

    def spend_on(self, value: object, levels: int = 3) -> None:
        """Charge for going through a container, or through those that a state's tuples hold."""
        if isinstance(value, Sized) and type(value) in _CONTAINERS:
            self.spend(len(value))
            if type(value) is tuple and levels:
                for part in value:
                    self.spend_on(part, levels - 1)


class Nesting:
    """The depths of the tuples and native objects of a load, which a scan knows only in part."""

    def __init__(self) -> None:
        self._depths: dict[int, tuple[int, object]] = {}  # the object keeps its id from reuse
        self._held: set[int] = set()
        self._deepest = 0
        # A deque that is filled once something holds it makes its holders deeper too. They are not
        # known, so all such growth counts for every object.
        self._late_growth = 0

    def measure(self, obj: object, parts: Iterable[Any] | None = None) -> None:
        """Note that `obj` holds `parts`, which are by default all that it refers to."""
        depths = self._depths
        depth = before = depths[id(obj)][0] if id(obj) in depths else 1
        for key in map(id, collector.referents(obj) if parts is None else parts):
            if key in depths:
                depth = max(depth, depths[key][0] + 1)
                if type(depths[key][1]) is deque:
                    self._held.add(key)
        depths[id(obj)] = depth, obj
        if depth > before:
            if id(obj) in self._held:
                self._late_growth += depth - before
            self._deepest = max(self._deepest, depth)
            check_depth(self._deepest + self._late_growth)
