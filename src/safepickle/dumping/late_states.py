"""The states that wait for their cycle to close, so that a `__setstate__` meets whole instances.

They keep their order. Any other code that could read their owners makes them load at once, as
pickle would have had them, so it never meets an object that is emptier for the wait.
"""

from __future__ import annotations

import collections
import functools
import pickle
import weakref
from types import CellType, FunctionType, MethodType, SimpleNamespace
from typing import Any

from safepickle.rebuild import functions, instances
from safepickle.reducers.calls import Call

# Their loads keep what they are given, and do not look into it.
_HOLDERS = frozenset(
    {FunctionType, CellType, MethodType, functools.partial, SimpleNamespace, weakref.ref}
    | {collections.deque, collections.OrderedDict, collections.defaultdict}
)
RAW_SETTERS = (None, instances.fill, instances.fill_raw)


def only_holds(obj: object) -> bool:
    """Whether the load of an object is known to read none of its parts."""
    if type(obj) is Call:
        return getattr(obj.function, "__module__", None) == functions.__name__
    return type(obj) in _HOLDERS


class LateStates(list[tuple[int, bytes]]):
    """Each entry has the number of its owner's step, and the opcodes that set its state."""

    def __init__(self, stock: Any) -> None:
        """`stock` is the standard pickler that writes for the walker."""
        self._stock = stock

    def add(self, number: int, owner: object) -> None:
        """Take the state from the top of the loader's stack, in place of BUILD."""
        stock, place = self._stock, object()
        stock.memoize(place)
        stock.write(pickle.POP)
        both = b"".join(stock.get(stock.memo[id(obj)][0]) for obj in (owner, place))
        self.append((number, both + pickle.BUILD + pickle.POP))

    def set_from(self, number: int = 0) -> None:
        """Set the states of this step and later ones. The loader's stack stays as it is."""
        start = len(self)
        while start and self[start - 1][0] >= number:
            start -= 1
        self._stock.write(b"".join(opcodes for _, opcodes in self[start:]))
        del self[start:]
