"""The items of a container whose inherited `__reduce__` would pass them through a subclass again.

The subclass's constructor or `append` may add to them or change them, and has done so once already.
"""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import Any

from safepickle.rebuild import instances as rebuild
from safepickle.reducers.context import Context

_MUTABLE = (collections.OrderedDict, dict, list, set, collections.deque)
_FIXED = (tuple, frozenset)
_SCALARS = (str, bytes, int, float, complex)
_FILLERS = ("__init__", "__new__", "__setitem__", "__iter__", "items", "append", "extend", "add")
_DEPTH = 3  # arguments, a list among them, and its pairs


def mutable_base(cls: type) -> Any:
    return next((base for base in _MUTABLE if issubclass(cls, base)), None)


def may_change(cls: type, hook_at: int) -> bool:
    """Whether the hook's class is no container, or a subclass has its own way to fill one."""
    if mutable_base(cls) is None:
        return False
    if mutable_base(cls.__mro__[hook_at]) is None:
        return True
    return any(name in vars(base) for base in cls.__mro__[:hook_at] for name in _FILLERS)


def items_to_restore(
    obj: Any, hook_at: int, returned: tuple[Any, ...], context: Context
) -> list[Any] | None:
    """The container's items, unless the hook knew of them and chose to leave some out."""
    cls = type(obj)
    base = mutable_base(cls)
    is_mapping = issubclass(base, dict)
    items = list(base.items(obj) if is_mapping else base.__iter__(obj))
    parts = [part for pair in items for part in pair] if is_mapping else items
    if _has_all(returned, parts):
        return items
    is_blind = mutable_base(cls.__mro__[hook_at]) is None
    return items if is_blind and all(map(context.mark_optional, parts)) else None


def _has_all(returned: Iterable[Any], wanted: Iterable[Any]) -> bool:
    missing, level = set(map(id, wanted)), list(returned)
    for _ in range(_DEPTH):
        tables = [part for part in level if type(part) in (*_MUTABLE, *_FIXED)]
        level = [item for table in tables for item in table]
        level += [value for table in tables if isinstance(table, dict) for value in table.values()]
        missing.difference_update(map(id, level))
    return not missing


def is_own_value(obj: Any, arguments: tuple[Any, ...]) -> bool:
    """Whether the one argument is the immutable value itself, as its `__new__` has left it."""
    if len(arguments) != 1:
        return False
    base, value = rebuild.native_base(type(obj)), arguments[0]
    if base in _SCALARS:
        return isinstance(value, base) and base.__eq__(obj, value) is True
    if base not in _FIXED or not isinstance(value, (*_FIXED, list, set)):
        return False
    own, other = map(id, base.__iter__(obj)), map(id, value)
    return bool(base(own) == base(other))
