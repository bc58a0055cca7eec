"""Which attributes an unfinished instance gets early, so that a key in its cycle can be hashed."""

from __future__ import annotations

from collections.abc import Container, Iterator, Sequence
from typing import Any

from safepickle.dumping.reductions import hooks_of
from safepickle.rebuild.constants import is_constant
from safepickle.reducers.hash_cycles import ANY_NAME, names_read
from safepickle.reducers.instances import raw_attributes

_FLAT = (list, set, frozenset, dict)


class Lender:
    """Chooses the loans of one walk. `hashed_types` grows as the walk meets more of them."""

    def __init__(self, hashed_types: set[type]) -> None:
        self._hashed_types = hashed_types
        self._known: set[type] = set()
        self._hashed: set[str] = set()
        self._compared: set[str] = set()

    def loans(
        self, owners: Sequence[object], written: Container[int]
    ) -> Iterator[tuple[int, dict[str, Any]]]:
        """The index of an owner, and attributes for it, in the order in which to write them.

        First comes all that cannot lead to another key. Then, one by one, whatever else a
        `__hash__` names, other hashable values, and last what an `__eq__` names.
        """
        for cls in self._hashed_types - self._known:
            self._known.add(cls)
            self._hashed |= names_read(cls, "__hash__")
            self._compared |= names_read(cls, "__eq__")

        later: list[tuple[int, int, dict[str, Any]]] = []
        for index, owner in enumerate(owners):
            variables, slots = raw_attributes(owner)
            attributes, settled = {**variables, **slots}, {}
            # A hash that names none of them reads them some other way, as through a format.
            reads_any = ANY_NAME in self._hashed or self._hashed.isdisjoint(attributes)
            for name, value in attributes.items():
                if is_settled(value, written):
                    settled[name] = value
                elif turn := self._turn(name, value, type(owner), written, reads_any):
                    later.append((turn, index, {name: value}))
            if settled:
                yield index, settled
        later.sort(key=lambda loan: loan[0])
        yield from (loan[1:] for loan in later)

    def _turn(
        self, name: str, value: object, owner: type, written: Container[int], reads_any: bool
    ) -> int:
        """When an attribute is lent, or 0 for never."""
        if name in self._hashed:
            return 1
        if _is_hashed_by_value(value, written):
            return 2
        if owner not in self._hashed_types or hooks_of(owner):  # a hook may leave it out, rightly
            return 0
        return 3 if reads_any or name in self._compared or ANY_NAME in self._compared else 0


def is_settled(value: Any, written: Container[int]) -> bool:
    """Whether writing a value leads to no other object, and so to no key."""
    cls = type(value)
    if id(value) in written or is_constant(value):
        return True
    if cls is tuple:
        return all(id(part) in written or is_constant(part) for part in value)
    return cls in _FLAT and all(map(is_constant, value.items() if cls is dict else value))


def _is_hashed_by_value(value: Any, written: Container[int]) -> bool:
    cls = type(value)
    if cls in (tuple, frozenset):
        return all(is_settled(p, written) or _is_hashed_by_value(p, written) for p in value)
    hook: object = cls.__hash__
    return hook is not None and hook is not object.__hash__ and not callable(value)
