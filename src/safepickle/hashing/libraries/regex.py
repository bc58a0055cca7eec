"""A pattern of the regex package counts by its source: its compiled form follows set order."""

from __future__ import annotations

from typing import Any

from safepickle.hashing.nodes import Node, record
from safepickle.hashing.reader import Reader


def describe_pattern(pattern: Any, graph: Reader) -> Node:
    parts = {f".{name}": getattr(pattern, name) for name in ("pattern", "flags", "named_lists")}
    return record("pattern", {".<package>": graph.named("regex"), **parts})
