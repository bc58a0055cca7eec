"""Objects that cannot be copied, where a forked worker has its own form of them."""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterable
from types import FrameType, GeneratorType
from typing import Any, NamedTuple

from safepickle.introspect import collector
from safepickle.rebuild.constants import ATOMS
from safepickle.script import own_parts
from safepickle.script.own_parts import Steps

# What these write is of use only once the same object has closed the file.
_PACKERS = ("gzip.GzipFile", "bz2.BZ2File", "lzma.LZMAFile", "zipfile.ZipFile", "tarfile.TarFile")


class Uncopyable(NamedTuple):
    """A part of a slot's value that cannot be copied."""

    steps: Steps  # from the value
    obj: object
    mark: object  # differs once a worker's own form of it is out of date


def mark_of(obj: Any, holds_data: bool) -> object:
    """None for what is as good after its use, such as a socket or a lock."""
    if type(obj) is GeneratorType:
        parts = collector.referents(obj)
        parts += collector.referents(*(part for part in parts if type(part) is FrameType))
        return [_mark_of_part(part) for part in parts if type(part) is not FrameType]
    if type(obj).__module__ == "sqlite3":  # one in memory is the data itself
        try:
            return getattr(obj, "total_changes", None)
        except sys.modules["sqlite3"].ProgrammingError:
            return "closed"
    if type(obj).__module__ in ("_hashlib", "_blake2"):
        return obj.copy().digest() if obj.digest_size else None
    if not holds_data:
        return None
    items = obj if type(obj) in (set, frozenset) else obj.values() if type(obj) is dict else ()
    return list(map(_mark_of_part, [*items, *(part for _, part in own_parts.parts_of(obj))]))


def _mark_of_part(part: object) -> object:
    if type(part) in ATOMS:
        return hash(part), type(part).__name__
    is_iterator = type(part).__module__ == "builtins" and hasattr(part, "__next__")
    return id(part), operator.length_hint(part) if is_iterator else 0


def would_lose_writes(parts: Iterable[Any]) -> bool:
    """Whether any of these objects compresses or archives what is written to it."""
    names = (name.split(".") for name in _PACKERS)
    packers = tuple(getattr(sys.modules[m], name) for m, name in names if m in sys.modules)
    for part in parts:
        if issubclass(type(part), packers) and not getattr(part, "closed", False):
            is_stream = hasattr(part, "writable")
            if part.writable() if is_stream else part.mode != "r":
                return True
    return False
