"""The user's own data in an object: what pickle would write of it, if it left the code out."""

from __future__ import annotations

from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

from safepickle.dumping.fast import Chunks, CPickler, try_dump
from safepickle.introspect import origins
from safepickle.reducers import credentials
from safepickle.reducers.calls import LEFT_TO_PICKLE, Reduction

_LEFT_OUT: Reduction = tuple, ()


def written(root: object, protocol: int) -> tuple[list[Any], dict[int, object]]:
    """The pieces that pickle writes for that data, and the instances in it by their ids.

    Each instance in the root's containers is tried apart. One that pickle fails on, as it does on
    a lock, is copied only by our reducers, so nothing in it counts.
    """
    instances: list[object] = []
    met: dict[int, object] = {}

    def set_aside(part: object) -> Reduction:
        if part is tuple:
            return LEFT_TO_PICKLE
        instances.append(part)
        return _LEFT_OUT

    def without_code(part: object) -> Reduction:
        if _is_added(part, protocol):
            return _LEFT_OUT
        met[id(part)] = part
        return LEFT_TO_PICKLE

    own, chunks, own_instances = Chunks(), Chunks(), {}
    if try_dump(CPickler(own, protocol, set_aside), root):
        return [], {}
    pickler = CPickler(chunks, protocol, without_code)  # its memo writes shared parts only once
    for instance in instances:
        if try_dump(pickler, instance):
            pickler = CPickler(chunks, protocol, without_code)
        else:
            own += chunks
            own_instances.update(met)
        chunks.clear()
        met.clear()
    return own, own_instances


def _is_added(part: Any, protocol: int) -> bool:
    """Whether this is code, or a library's client, that pickle cannot write."""
    cls = type(part)
    if issubclass(cls, (ModuleType, CodeType, CellType)):
        return True
    if issubclass(cls, (type, FunctionType)):
        return origins.resolve(str(part.__module__), part.__qualname__) is not part
    if origins.package_of(cls.__module__) not in credentials.PACKAGES:
        return False
    return try_dump(CPickler(Chunks(), protocol, lambda _: LEFT_TO_PICKLE), part) is not None
