"""Which objects a payload holds strongly, for the weak references to them.

The search follows the dump's own reductions, nearest first, and runs no hook.
"""

from __future__ import annotations

import collections
import weakref
from collections.abc import Callable, Iterable
from types import FunctionType, ModuleType
from typing import Any

from safepickle.errors import attempt
from safepickle.introspect.collector import OPAQUE, referents
from safepickle.rebuild.bytecode import facts_of
from safepickle.rebuild.constants import ATOMS
from safepickle.reducers.calls import Reduction
from safepickle.reducers.context import Context

_CONTAINERS = frozenset({list, tuple, dict, set, frozenset})
_WEAK: Any = (
    *(weakref.ref, *weakref.ProxyTypes),
    *(weakref.WeakSet, weakref.WeakKeyDictionary, weakref.WeakValueDictionary),
)
# Gives an object's reduction, or None if that is not known yet, and whether a hook made it.
Ask = Callable[[Any], tuple[Reduction, bool]]


class Holdings:
    """One search of a payload. It stops at each target, and the next question takes it up there.

    What is behind code or a hook is only *likely* to be held: the loader may use a class of its
    own, and a `__setstate__` may drop what it is given.
    """

    def __init__(self, root: object) -> None:
        self._sure: dict[int, object] = {id(root): root}
        self._likely: dict[int, object] = {}
        self._unread_sure = collections.deque([root])
        self._unread_likely = collections.deque[object]()

    def has(self, target: object, surely: bool, ask: Ask, context: Context) -> bool:
        while id(target) not in self._sure and self._unread_sure:
            sure, likely = _parts(self._unread_sure.popleft(), ask, context)
            _add(sure, self._sure, self._unread_sure)
            _add(likely, self._likely, self._unread_likely)
        if surely or id(target) in self._sure:
            return id(target) in self._sure
        while id(target) not in self._likely and self._unread_likely:
            if id(obj := self._unread_likely.popleft()) not in self._sure:
                for parts in _parts(obj, ask, context):
                    _add(parts, self._likely, self._unread_likely)
        return id(target) in self._likely


def _add(parts: Iterable[object], found: dict[int, object], unread: collections.deque[Any]) -> None:
    for part in parts:
        if type(part) not in ATOMS and id(part) not in found:
            found[id(part)] = part
            unread.append(part)


def _parts(obj: Any, ask: Ask, context: Context) -> tuple[Iterable[object], Iterable[object]]:
    """What an object's copy is sure to hold, and what else it is likely to."""
    cls = type(obj)
    if cls in _CONTAINERS:
        return referents(obj), ()
    if issubclass(cls, _WEAK):
        return (), ()
    if issubclass(cls, OPAQUE):
        return (), _used_by(obj, context)
    answer = attempt(ask, obj)[0]  # the dump itself reports an error, or finds a way round it
    if answer is None:
        return (), ()
    reduction, is_from_hook = answer
    if not isinstance(reduction, tuple):
        return (), referents(obj) if reduction is None else ()
    _, arguments, state, items, pairs, setter = (*reduction, *[None] * 6)[:6]
    parts = [arguments, state, *(items or ()), *(pairs or ())]
    if setter is None and hasattr(cls, "__setstate__"):
        is_from_hook = is_from_hook or type(cls.__setstate__) is FunctionType
    elif setter is None and is_from_hook:
        return [state], parts  # pickle itself puts the state in place
    return ((), parts) if is_from_hook else (parts, ())


def _used_by(code: Any, context: Context) -> list[object]:
    if issubclass(type(code), ModuleType) or context.by_name(code):
        return []
    if type(code) is not FunctionType:
        return list(vars(code).values())
    used = map(code.__globals__.get, facts_of(code.__code__).global_names)
    return [*used, code.__closure__, code.__defaults__, code.__kwdefaults__, vars(code)]
