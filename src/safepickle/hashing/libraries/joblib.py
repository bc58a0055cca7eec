"""A function that `joblib.Memory` caches counts by its code, not by its text or its store."""

from __future__ import annotations

from typing import Any

from safepickle.hashing.nodes import Node, record
from safepickle.hashing.reader import Reader


def describe_cached(cached: Any, graph: Reader) -> Node:
    parts = {f".{name}": getattr(cached, name) for name in ("__class__", "func", "mmap_mode")}
    return record("cached function", {**parts, ".ignore": tuple(cached.ignore)}, has_identity=True)
