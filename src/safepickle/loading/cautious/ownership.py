"""Which objects a payload made, and so may change, and which the process shares.

A call may return either: `OrderedDict()` is new, and `logging.getLogger("app")` is everyone's.
A result is new if nothing outside the load refers to it.
"""

from __future__ import annotations

import collections
import enum
import types
from collections.abc import Mapping
from typing import Any

from safepickle.errors import LoadError, printable, type_name
from safepickle.introspect import collector
from safepickle.introspect.origins import package_defining
from safepickle.loading.finder import name_of

_NAMED = (type, types.ModuleType, types.FunctionType, types.MethodType, enum.Enum)
_CONSTANTS = frozenset({str, bytes, int, float, complex, bool, type(None), tuple, frozenset})
_NATIVE_CONTAINERS = (dict, list, set, collections.deque)
_ITEM_SETTERS = ("__setitem__", "append", "extend", "add")
_MOST_FOLLOWED = 20_000  # objects, in the search for the references to one result


class Ownership:
    """What the payload that is being loaded has made."""

    def __init__(self) -> None:
        # Both tables hold their objects, which keeps the ids from reuse.
        self.made: dict[int, object] = {}
        self._shared: dict[int, object] = {}
        self._has_shared_container = False

    def start(self) -> None:
        self.made.clear()

    def note_shared(self, obj: object) -> None:
        if type(obj) not in _CONSTANTS:
            self._shared[id(obj)] = obj
            if any(hasattr(type(obj), name) for name in _ITEM_SETTERS):
                self._has_shared_container = True

    def note_result(self, holder: list[Any], maker: object, arguments: tuple[Any, ...]) -> None:
        """Note what a call returned. The caller refers to it through `holder` alone."""
        key, cls = id(holder[0]), type(holder[0])
        if cls in _CONSTANTS or key in self.made or key in self._shared:
            return
        is_new = not issubclass(cls, _NAMED) and (
            (maker is cls and _is_always_new(cls)) or self._is_private(holder)
        )
        if is_new and not self._is_view_of_shared(holder[0], arguments):
            self.made[key] = holder[0]
        else:
            self.note_shared(holder[0])

    def check_state(self, target: object, state: object) -> None:
        """Refuse to give `target` a state, unless that changes only the payload's own objects."""
        self._check_made(target)
        holder = [_attributes(target)]
        if holder[0] is not None and id(holder[0]) not in self.made:
            is_targets_alone = collector.reference_count(holder[0]) == _ALONE + 1
            if not (is_targets_alone or self._is_private(holder, target)):
                raise _refusal(target)  # as where a class's instances share one __dict__
        if self._has_shared_container:
            self._check_not_adopted(state)

    def check_items(self, target: object) -> None:
        """Refuse to put items into `target`, unless they stay in the payload's own objects."""
        self._check_made(target)
        if not issubclass(type(target), _NATIVE_CONTAINERS):
            # It may pass them on, as a ChainMap does to its first dict. Pickles of the standard
            # library's wrappers and of arrays never ask for this.
            package = package_defining(type(target))
            if self._has_shared_container or package in ("builtins", "collections", "numpy"):
                raise LoadError(
                    f"this pickle would change what a {printable(type_name(type(target)))} "
                    "holds, which allow= forbids"
                )

    def is_needless(self, target: object, state: object) -> bool:
        """Whether a shared object has this state already, as an interned value does."""
        if id(target) in self.made or type(state) is not dict or issubclass(type(target), _NAMED):
            return False
        attributes = _attributes(target)
        return attributes is not None and all(
            name in attributes and _is_same(attributes[name], value)
            for name, value in state.items()
        )

    def _check_made(self, target: object) -> None:
        if id(target) not in self.made:
            if type(target) in _CONSTANTS:
                raise LoadError(f"the pickle is damaged: it changes a {type(target).__name__}")
            raise _refusal(target)

    def _check_not_adopted(self, state: object, levels: int = 3) -> None:
        """Refuse a shared mapping as a state: a hook may pop from it, or use it as __dict__."""
        if type(state) is tuple and levels:
            for part in state:
                self._check_not_adopted(part, levels - 1)
        elif isinstance(state, Mapping):
            for part in state, state["__dict__"] if "__dict__" in state else None:  # noqa: SIM401
                if id(part) in self._shared:
                    raise _refusal(part)

    def _is_view_of_shared(self, result: object, arguments: tuple[Any, ...]) -> bool:
        return (
            self._has_shared_container
            and any(id(part) in self._shared and _has_buffer(part) for part in arguments)
            and _has_buffer(result)
        )

    def _is_private(self, holder: list[Any], *owners: object) -> bool:
        """Whether only `holder`, the payload's objects and the object's own parts refer to it."""
        if collector.reference_count(holder[0]) == _ALONE:
            return True
        holder += owners
        seen, done, next_look = set(map(id, holder)), 0, 4
        try:
            while done < len(holder) <= _MOST_FOLLOWED:
                holder += self._new_parts(holder[done], seen)
                done += 1
                if done in (next_look, len(holder)):
                    if not self._is_reached_from_outside(holder):
                        return True
                    next_look *= 4
            return False
        finally:
            del holder[1:]

    def _new_parts(self, obj: object, seen: set[int]) -> list[object]:
        if type(obj) is types.FunctionType:  # its globals lead to everything
            parts = [obj.__closure__, obj.__defaults__]
        else:
            parts = collector.referents(obj)
        new = {
            id(part): part
            for part in parts
            if collector.is_tracked(part)
            and id(part) not in seen
            and id(part) not in self._shared
            and not issubclass(type(part), (type, types.ModuleType))
        }
        seen.update(new)
        return list(new.values())

    def _is_reached_from_outside(self, group: list[Any]) -> bool:
        """The collector's test: references that the group does not explain come from outside."""
        links = {id(group[n]): [*map(id, collector.referents(group[n]))] for n in range(len(group))}
        inside = collections.Counter(key for keys in links.values() for key in keys)
        reached = [
            key
            for n, key in enumerate(links)
            if key not in self.made and collector.reference_count(group[n]) - _ALONE > inside[key]
        ]
        while reached:
            reached += links.pop(reached.pop(), ())
        return id(group[0]) not in links


def _count_when_alone() -> int:
    holder = [object()]
    return collector.reference_count(holder[0])


_ALONE = _count_when_alone()


def _is_always_new(cls: Any) -> bool:
    """Whether calling a class always makes a new instance, even one that it then registers."""
    native = getattr(cls.__new__, "__self__", None)
    return type(cls).__call__ is type.__call__ and (
        native is object
        or (isinstance(native, type) and issubclass(native, (*_NATIVE_CONTAINERS, BaseException)))
    )


def _attributes(obj: object) -> dict[str, Any] | None:
    try:
        return object.__getattribute__(obj, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return None


def _is_same(one: object, other: object) -> bool:
    return one is other or (type(one) is type(other) and type(one) in _CONSTANTS and one == other)


def _has_buffer(obj: Any) -> bool:
    try:
        memoryview(obj).release()
    except (TypeError, ValueError):
        return hasattr(type(obj), "__array_interface__")  # an array of dates has no buffer
    return True


def _refusal(target: object) -> LoadError:
    name = name_of(target) if issubclass(type(target), _NAMED) else None
    name = name or f"a shared {type_name(type(target))}"
    return LoadError(f"this pickle would change {printable(name)}, which allow= forbids")
