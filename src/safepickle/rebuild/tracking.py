"""Which classes were sent by value, and whether this process has the original or a copy."""

from __future__ import annotations

import functools
import os
import sys
import threading
import weakref
from typing import Any

from cloudpickle import cloudpickle

from safepickle.rebuild.constants import is_constant

__all__: list[str] = []


class Record:
    __slots__ = ("is_copy", "key", "received", "ref")

    def __init__(self, obj: Any, key: str, is_copy: bool) -> None:
        self.ref = weakref.ref(obj, functools.partial(_forget, id(obj), key))
        self.key = key
        self.is_copy = is_copy
        # For a copy: each attribute's stamp when it last arrived. None until the first fill.
        self.received: dict[str, Any] | None = None


_by_id: dict[int, Record] = {}
_by_key: dict[str, Record] = {}
lock = threading.RLock()
# cloudpickle gets the same keys, so a class comes home even if the way back is cloudpickle's.
_PEERS_KEYS = cloudpickle._DYNAMIC_CLASS_TRACKER_BY_CLASS
_PEERS_CLASSES = cloudpickle._DYNAMIC_CLASS_TRACKER_BY_ID


def key_of(obj: Any) -> str:
    """The name by which every process knows this class or type variable."""
    record = _by_id.get(id(obj))
    if record is None:
        with lock:
            key = _PEERS_KEYS.get(obj) or os.urandom(16).hex()
            record = _by_id.get(id(obj)) or _track(obj, key, is_copy=False)
    return record.key


def find(key: str) -> Any:
    record = _by_key.get(key)
    return record.ref() if record else _PEERS_CLASSES.get(key)


def copy_record(obj: Any) -> Record | None:
    """The record of `obj` if it is a copy; None for what this process defined itself."""
    record = _by_id.get(id(obj))
    return record if record and record.is_copy else None


def track_copy(obj: Any, key: str) -> Any:
    """Remember a new copy. Returns the one to use, as another thread may have been first."""
    with lock:
        known = find(key)
        return _track(obj, key, is_copy=True).ref() if known is None else known


def constant_stamp(value: Any) -> Any:
    """Tells 1 from 1.0 and True, which compare equal."""
    return type(value), value, tuple(map(type, value)) if type(value) is tuple else None


def _track(obj: Any, key: str, is_copy: bool) -> Record:
    record = _by_id[id(obj)] = _by_key[key] = Record(obj, key, is_copy)
    _PEERS_KEYS[obj], _PEERS_CLASSES[key] = key, obj
    return record


def _forget(address: int, key: str, ref: weakref.ref[Any]) -> None:
    _by_id.pop(address, None)
    record = _by_key.get(key)
    if record and record.ref is ref:
        _by_key.pop(key, None)


def _before_fork() -> None:
    """Key the script's classes now, so that the child knows its own as their copies."""
    for value in list(getattr(sys.modules.get("__main__"), "__dict__", {}).values()):
        is_class = issubclass(type(value), type) and type(value).__hash__ is not None
        if is_class and vars(value).get("__module__") == "__main__":
            key_of(value)


def _in_forked_child() -> None:
    global lock
    lock = threading.RLock()
    for record in list(_by_id.values()):
        cls = record.ref()
        if not record.is_copy and isinstance(cls, type):
            body = vars(cls).items()
            record.received = {k: constant_stamp(v) for k, v in body if is_constant(v)}
        record.is_copy = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_forked_child)
