"""Sets and dicts whose keys are hashed while a cycle is still being loaded."""

from __future__ import annotations

from typing import Any

from safepickle.errors import LoadError
from safepickle.rebuild.instances import slots_of

__all__ = ["check_hashes", "last", "lend", "rehash", "take_back"]


def lend(obj: Any, attributes: dict[str, Any]) -> list[str]:
    """Give an unfinished instance the attributes that a hash may read. Returns those it lacked."""
    slots, lent = slots_of(type(obj)), []
    for name, value in attributes.items():
        if name in slots:
            slots[name].__set__(obj, value)
        elif name not in vars(obj):
            vars(obj)[name] = value
            lent.append(name)
    return lent


def take_back(obj: Any, lent: list[str]) -> None:
    """Undo `lend`, just before the real state arrives in its own order."""
    for name in lent:
        vars(obj).pop(name, None)


def last(*values: Any) -> Any:
    """A state, which loads after the early attributes that come before it."""
    return values[-1]


def rehash(container: Any, items: list[Any]) -> None:
    """Fill a set, or a mapping from its pairs, again, now that every key is whole."""
    container.clear()
    if isinstance(container, set):
        container.update(items)
    else:
        for key, value in items:
            container[key] = value


def check_hashes(container: frozenset[Any], count: int) -> None:
    if len(container) != count or not all(item in container for item in container):
        raise LoadError(
            "a frozenset is part of a cycle, and its items' hashes read attributes that were not "
            "loaded yet. Use a set, or pass those attributes to the constructor in __reduce__"
        )
