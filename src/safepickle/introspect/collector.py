"""What objects hold, as the garbage collector sees it. None of their code is run."""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Callable, Container, Iterable, Iterator
from types import FunctionType, ModuleType
from typing import Any

from safepickle.errors import UnpicklableError

# These lead to the whole interpreter.
OPAQUE = (type, FunctionType, ModuleType)
_LEAVES = frozenset({type(None), bool, int, float, str, bytes})

# The collector's own answers, unwrapped, since they stand in the inner loops of their callers.
# Nobody promises the order of referents, so a reader of it needs a `layout_check`. Until 3.14 a
# dict or tuple of atoms is not tracked. A count includes the reference that the call itself holds.
referents, referrers, all_objects = gc.get_referents, gc.get_referrers, gc.get_objects
is_tracked, reference_count = gc.is_tracked, sys.getrefcount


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


def count_parts(root: object, most: int, known: Container[int] = ()) -> int:
    """About how many objects `root` leads to, outside those `known` by id. It stops past `most`."""
    seen: set[int] = set()
    count, level = 0, [root]
    while level and count <= most:
        new = {id(obj): obj for obj in level if id(obj) not in seen and id(obj) not in known}
        seen.update(new)
        level = gc.get_referents(*(o for o in new.values() if not issubclass(type(o), OPAQUE)))
        count += len(level)
    return count


def parts_of(obj: object) -> list[Any]:
    """What the collector sees in an object, less the one reference to its own type."""
    parts = gc.get_referents(obj)
    is_own_type = [part is type(obj) for part in parts]
    if any(is_own_type):
        del parts[is_own_type.index(True)]
    return parts


def layout_check(advice: str) -> Callable[[Callable[[], bool]], Callable[[], None]]:
    """Turn a trial on a known sample into a check that refuses wherever the trial fails."""

    def decorate(trial: Callable[[], bool]) -> Callable[[], None]:
        @functools.cache
        def passes() -> bool:
            try:
                return trial()
            except (LookupError, TypeError, ValueError):  # other parts than the reader expects
                return False

        def check() -> None:
            if not passes():
                raise UnpicklableError(f"this build of Python hides its state; {advice}")

        return check

    return decorate
