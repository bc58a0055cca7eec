"""Which attributes an unfinished instance gets early, so that a key in its cycle can be hashed."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from safepickle.introspect import collector
from safepickle.introspect.hooks import hooks_of
from safepickle.rebuild.constants import ATOMS, is_constant
from safepickle.reducers.hash_cycles import ANY_NAME, names_read
from safepickle.reducers.instances import raw_attributes

T = TypeVar("T")

_FLAT = (list, set, frozenset, dict)


class EarlyAttributes:
    """Chooses the early attributes of one walk. `hashed_types` grows as the walk goes on."""

    def __init__(self, hashed_types: set[type]) -> None:
        self._hashed_types = hashed_types
        self._hashed_by_class: dict[type, set[str]] = {}
        self._hashed: set[str] = set()
        self._compared: set[str] = set()

    def choose(
        self, owners: Sequence[object], written: Container[int]
    ) -> Iterator[tuple[int, dict[str, Any]]]:
        """The index of an owner, and attributes for it, in the order in which to write them.

        First comes all that cannot lead to another key. Then, one by one, whatever else a
        `__hash__` names, other hashable values, and last what an `__eq__` names.
        """
        for cls in self._hashed_types - self._hashed_by_class.keys():
            self._hashed_by_class[cls] = names_read(cls, "__hash__")
            self._hashed |= self._hashed_by_class[cls]
            self._compared |= names_read(cls, "__eq__")

        later: list[tuple[int, int, dict[str, Any]]] = []
        for index, owner in enumerate(owners):
            variables, slots = raw_attributes(owner)
            attributes, at_once = {**variables, **slots}, {}
            # A hash that names none of them reads them some other way, as through a format.
            reads_any = ANY_NAME in self._hashed or self._hashed.isdisjoint(attributes)
            for name, value in attributes.items():
                if leads_nowhere(value, written):
                    at_once[name] = value
                elif turn := self._turn(name, value, type(owner), written, reads_any):
                    later.append((turn, index, {name: value}))
            if at_once:
                yield index, at_once
        later.sort(key=lambda entry: entry[0])
        yield from (entry[1:] for entry in later)

    def needed_by(self, keys: list[Any], early: Mapping[int, Mapping[str, T]]) -> Iterator[T]:
        """The entries of `early`, by owner's id and attribute, that these keys' hashes may read."""
        found, seen = list(keys), set(map(id, keys))
        for obj in found:  # it grows
            parts: list[object] = []
            if issubclass(type(obj), (tuple, list)):
                parts = collector.referents(obj)
            elif not issubclass(type(obj), collector.OPAQUE):
                variables, slots = raw_attributes(obj)
                attributes, own = {**variables, **slots}, early.get(id(obj), {})
                names = self._hashed_by_class.get(type(obj), self._hashed)
                reads_any = ANY_NAME in names or names.isdisjoint(attributes)
                for name, value in attributes.items():
                    is_named = name in self._hashed
                    if name in own and (is_named or reads_any):
                        yield own[name]
                    if is_named or (reads_any and (id(value) in early or type(value) is tuple)):
                        parts.append(value)
            for part in parts:
                if type(part) not in ATOMS and id(part) not in seen:
                    seen.add(id(part))
                    found.append(part)

    def _turn(
        self, name: str, value: object, owner: type, written: Container[int], reads_any: bool
    ) -> int:
        """When an attribute is set early, or 0 for never."""
        if name in self._hashed:
            return 1
        if _is_hashed_by_value(value, written):
            return 2
        if owner not in self._hashed_types or hooks_of(owner):  # a hook may leave it out, rightly
            return 0
        return 3 if reads_any or name in self._compared or ANY_NAME in self._compared else 0


def leads_nowhere(value: Any, written: Container[int]) -> bool:
    """Whether writing a value leads to no other object, and so to no key."""
    cls = type(value)
    if id(value) in written or is_constant(value):
        return True
    if cls is tuple:
        return all(id(part) in written or is_constant(part) for part in value)
    return cls in _FLAT and all(map(is_constant, value.items() if cls is dict else value))


def _is_hashed_by_value(value: Any, written: Container[int]) -> bool:
    parts, seen = [value], set()
    for part in parts:  # it grows, since a tuple may be nested deeper than the stack allows
        cls = type(part)
        if cls not in (tuple, frozenset):
            hook: object = cls.__hash__
            if hook is None or hook is object.__hash__ or callable(part):
                return False
        elif id(part) not in seen:
            seen.add(id(part))
            parts += (inner for inner in part if not leads_nowhere(inner, written))
    return True
