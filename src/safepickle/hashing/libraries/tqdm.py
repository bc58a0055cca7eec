"""A progress bar counts by what it iterates over, not by its clock."""

from __future__ import annotations

from typing import Any

from safepickle.hashing.nodes import Node, record
from safepickle.hashing.reader import Reader


def describe_bar(bar: Any, graph: Reader) -> Node:
    parts = {f".{name}": getattr(bar, name) for name in ("__class__", "iterable", "total", "n")}
    return record("progress bar", parts, has_identity=True)
