"""What objects hold, as the garbage collector sees it. None of their code is run."""

from __future__ import annotations

import gc
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

# These lead to the whole interpreter.
OPAQUE = (type, FunctionType, ModuleType)


def reachable(
    roots: Iterable[object],
    inside: Callable[[Any], Iterable[object]] = lambda _: (),
    enters: Callable[[type], bool] | None = None,
) -> Iterator[Any]:
    """Each object once, nearest first.

    `inside` gives what counts of a class, function or module. Of the other objects, only those
    whose type `enters` accepts are looked into.
    """
    seen: dict[int, object] = {}
    level = list(roots)
    while level:
        following: list[object] = []
        entered = []
        for obj in level:
            if id(obj) in seen:
                continue
            seen[id(obj)] = obj
            yield obj
            if issubclass(type(obj), OPAQUE):
                following += inside(obj)
            elif enters is None or enters(type(obj)):
                entered.append(obj)
        level = following + [
            part for part in gc.get_referents(*entered) if type(part) not in _LEAVES
        ]


_LEAVES = frozenset({type(None), bool, int, float, str, bytes})
