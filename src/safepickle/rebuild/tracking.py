"""Which classes were sent by value, and whether this process has the original or a copy."""

from __future__ import annotations

import functools
import os
import sys
import threading
import weakref
from typing import Any

from safepickle.rebuild.constants import is_constant

__all__: list[str] = []


class Record:
    """What is known of a class, function or type variable that has a key."""

    __slots__ = ("is_bound", "is_copy", "is_inherited", "key", "received", "ref")

    def __init__(self, obj: Any, key: str, is_copy: bool) -> None:
        self.ref = weakref.ref(obj, functools.partial(_forget, id(obj), key))
        self.key = key
        self.is_copy = is_copy
        self.is_inherited = False  # a fork has made it a copy
        self.is_bound = False  # a pool has given its methods this worker's globals
        # For a copy: each attribute's stamp when it last arrived. None until the first fill.
        self.received: dict[str, Any] | None = None


_by_id: dict[int, Record] = {}
_by_key: dict[str, Record] = {}
lock = threading.RLock()
process_token = os.urandom(8)
_CLOUDPICKLES = tuple(
    f"{owner}cloudpickle.cloudpickle" for owner in ("ray.", "pyspark.", "", "joblib.externals.")
)


def key_of(obj: Any) -> str:
    """The name by which every process knows this class or type variable."""
    return _share_with_cloudpickle(obj, _own_key(obj))


def find(key: str) -> Any:
    record = _by_key.get(key)
    found = record.ref() if record else None
    for _, classes in _cloudpickles_tables() if found is None else ():
        if (found := classes.get(key)) is not None:
            break
    return found


def copy_record(obj: Any) -> Record | None:
    """The record of `obj` if it is a copy; None for what this process defined itself."""
    record = _record_of(obj)
    return record if record and record.is_copy else None


def track_copy(obj: Any, key: str) -> Any:
    """Remember a new copy. Returns the one to use, as another thread may have been first."""
    with lock:
        known = find(key)
        if known is None:
            _share_with_cloudpickle(obj, _track(obj, key, is_copy=True).key)
        return obj if known is None else known


def constant_stamp(value: Any) -> Any:
    """Tells 1 from 1.0 and True, which compare equal."""
    return type(value), value, tuple(map(type, value)) if type(value) is tuple else None


def _record_of(obj: Any) -> Record | None:
    """The callback that removes a dead object's record can fail, as at the recursion limit."""
    record = _by_id.get(id(obj))
    return record if record and record.ref() is obj else None


def _own_key(obj: Any) -> str:
    record = _record_of(obj)
    if record is None:
        with lock:
            known = (keys.get(obj) for keys, _ in _cloudpickles_tables())
            key = next(filter(None, known), None) or os.urandom(16).hex()
            record = _record_of(obj) or _track(obj, key, is_copy=False)
    return record.key


def _track(obj: Any, key: str, is_copy: bool) -> Record:
    record = _by_id[id(obj)] = _by_key[key] = Record(obj, key, is_copy)
    return record


def _cloudpickles_tables() -> list[tuple[Any, Any]]:
    """Keys by class and classes by key, of each cloudpickle in use: some hosts embed one."""
    return [
        (peer._DYNAMIC_CLASS_TRACKER_BY_CLASS, peer._DYNAMIC_CLASS_TRACKER_BY_ID)
        for peer in map(sys.modules.get, _CLOUDPICKLES)
        # Another thread may be importing it.
        if peer is not None and hasattr(peer, "_DYNAMIC_CLASS_TRACKER_BY_ID")
    ]


def _share_with_cloudpickle(obj: Any, key: str) -> str:
    """Then a class comes home even if the way back is cloudpickle's."""
    for keys, classes in _cloudpickles_tables():
        if key not in classes:
            classes[key] = obj
            keys.setdefault(obj, key)
    return key


def _forget(address: int, key: str, ref: weakref.ref[Any]) -> None:
    if getattr(_by_id.get(address), "ref", None) is ref:
        _by_id.pop(address, None)
    if getattr(_by_key.get(key), "ref", None) is ref:
        _by_key.pop(key, None)


def _before_fork() -> None:
    """Key the script's classes now, so that the child knows its own as their copies."""
    for value in list(getattr(sys.modules.get("__main__"), "__dict__", {}).values()):
        is_class = issubclass(type(value), type) and type(value).__hash__ is not None
        if is_class and vars(value).get("__module__") == "__main__":
            _own_key(value)


def _in_forked_child() -> None:
    global lock, process_token
    lock, process_token = threading.RLock(), os.urandom(8)
    for record in list(_by_id.values()):
        cls = record.ref()
        if not record.is_copy and isinstance(cls, type):
            body = vars(cls).items()
            record.received = {k: constant_stamp(v) for k, v in body if is_constant(v)}
        record.is_inherited = record.is_inherited or not record.is_copy
        record.is_copy = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_in_forked_child)
