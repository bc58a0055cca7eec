"""Telling when pickle might hash an object before its attributes have been loaded."""

from __future__ import annotations

import enum
from types import FunctionType
from typing import Any

from safepickle.rebuild.constants import ATOMS
from safepickle.reducers.reachable import reachable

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
    found = reachable(hashed, lambda code: [references.get(id(code))])
    return any(issubclass(type(o), (dict, set, frozenset)) and _has_careful_keys(o) for o in found)


def _has_careful_keys(container: Any) -> bool:
    keys = list(dict.keys(container) if isinstance(container, dict) else container)
    return not ATOMS.issuperset(map(type, keys)) and any(map(hashes_its_state, keys))
