"""What the hosts that write files share: their own pickle if it works, and ours if it fails.

Nothing is written until one of the two has succeeded, so the file need not be able to seek.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import IO, Any

from safepickle.dumping import writing_hooks
from safepickle.dumping.buffers import Borrowed
from safepickle.dumping.driver import Chunks
from safepickle.dumping.pickler import Pickler
from safepickle.errors import raised_by_signal_handler
from safepickle.hosts.changes import StandIn


def succeeds(dump: Callable[[], object]) -> bool:
    """Whether the host's own dump works. If it does not, ours reports what is in the way."""
    try:
        dump()
    except Exception as error:
        if raised_by_signal_handler(error):
            raise
        return False
    return True


class _Stock(pickle.Pickler):
    """pickle's own, whose instances can be given a `reducer_override`."""


class FallbackPickler:
    """Stands for `pickle.Pickler`, for a host that dumps one object with each."""

    def __init__(self, file: IO[bytes], protocol: int | None = None, **options: Any) -> None:
        self._file, self._options = file, options
        self._protocol = pickle.DEFAULT_PROTOCOL if protocol is None else protocol

    def dump(self, obj: object) -> None:
        chunks = Chunks()
        if not succeeds(lambda: self._dump_with(_Stock, obj, chunks)):
            chunks.clear()
            self._dump_with(Pickler, obj, chunks)
        for chunk in chunks:
            self._file.write(chunk)

    def _dump_with(self, base: Any, obj: object, chunks: Chunks) -> None:
        if hook := getattr(self, "persistent_id", None):
            base = type(base.__name__, (base,), {"persistent_id": lambda _, obj: hook(obj)})
        pickler = base(chunks, self._protocol, **self._options)
        if issubclass(base, _Stock) and self._protocol not in range(5):  # only 5 lends buffers
            pickler.reducer_override = writing_hooks.calling_first(Borrowed(chunks).copy)
        pickler.dump(obj)


def dump(obj: object, file: IO[bytes], protocol: int | None = None, **options: Any) -> None:
    FallbackPickler(file, protocol, **options).dump(obj)


def dumps(obj: object, protocol: int | None = None, **options: Any) -> bytes:
    chunks: Any = Chunks()
    dump(obj, chunks, protocol, **options)
    return b"".join(chunks)


PICKLE = StandIn(pickle, Pickler=FallbackPickler, dump=dump, dumps=dumps)
