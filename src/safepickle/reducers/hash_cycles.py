"""Telling when pickle might hash an object before its attributes have been loaded."""

from __future__ import annotations

import enum
import gc
from types import FunctionType, ModuleType
from typing import Any

from safepickle.rebuild.constants import ATOMS

# These lead to the whole interpreter. What they take along by value is in `references`.
OPAQUE = (type, FunctionType, ModuleType)
_BY_NAME = (enum.Enum, type)  # these are whole as soon as they are made


def hashes_its_state(key: Any) -> bool:
    if type(key) in (tuple, frozenset):
        return not ATOMS.issuperset(map(type, key)) and any(map(hashes_its_state, key))
    return has_python_hash(type(key))


def has_python_hash(cls: type) -> bool:
    # A mock keeps a descriptor here, which would add to the mock if it were run.
    hook = cls.__dict__.get("__hash__") or cls.__hash__
    return type(hook) is FunctionType and not issubclass(cls, _BY_NAME)


def may_hash_in_a_cycle(hashed: list[Any], references: dict[int, Any]) -> bool:
    """Whether an instance that hashes its state can reach a set or dict with such a key."""
    seen: set[int] = set()
    level = hashed
    while level:
        following = []
        instances = []
        for obj in filter(gc.is_tracked, level):
            if id(obj) in seen:
                continue
            seen.add(id(obj))
            cls = type(obj)
            if issubclass(cls, OPAQUE):
                following.append(references.get(id(obj)))
                continue
            if issubclass(cls, (dict, set, frozenset)) and _has_careful_keys(obj):
                return True
            instances.append(obj)
        level = following + gc.get_referents(*instances)
    return False


def _has_careful_keys(container: Any) -> bool:
    keys = list(dict.keys(container) if isinstance(container, dict) else container)
    return not ATOMS.issuperset(map(type, keys)) and any(map(hashes_its_state, keys))
