"""A pickle and its buffers, ready to cross to another process.

A large one lies in a file in shared memory that has no name, so no crash can leave it behind. A
worker maps it copy-on-write. The parent copies out of it, so that no result keeps it in being.
"""

from __future__ import annotations

import marshal
import mmap
import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Callable
from typing import Any

from safepickle.dumping.buffers import KeptBuffers
from safepickle.dumping.context import DumpContext
from safepickle.dumping.driver import dump_chunks
from safepickle.errors import raised_by_signal_handler
from safepickle.pool import signals
from safepickle.pool.transport.descriptors import Descriptor, is_scarce
from safepickle.reducers.calls import Call

SHARED_MEMORY = "/dev/shm" if os.name == "posix" else os.devnull  # macOS has none either
_SHARED_SIZE = 1 << 20  # below this the pipe is as quick
_OUT_OF_BAND_SIZE = 1 << 16
_HUGE_SIZE = 4 << 20
_ALIGNMENT = 64
_MOST_MAPPINGS = 32  # each holds a descriptor for as long as a task keeps its array
_mappings: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
_loading = threading.local()
may_share_memory = True  # not in a worker whose parent has no descriptor to spare for it


class Payload:
    """`data` is a bare pickle, unless `layout` gives the sizes of a pickle and its buffers.

    Those follow one another in `segment`, or in `data` where there is none. `files` are open
    files that travel beside it, which `attached_file` gives to the load.
    """

    __slots__ = ("data", "files", "layout", "segment", "size")

    def __init__(self, data: Any, layout: bytes = b"", segment: Descriptor | None = None) -> None:
        self.data = data
        self.layout = layout
        self.segment = segment
        self.files: tuple[Descriptor, ...] = ()
        self.size: int = sum(marshal.loads(layout)) if layout else len(data)

    def load(self, may_map: bool = False) -> Any:
        """With pickle's own loader, since ours advises options that a pool does not have."""
        if not self.files:
            return self._load_parts(may_map) if self.layout else pickle.loads(self.data)
        outer, _loading.files = getattr(_loading, "files", ()), self.files  # loads may nest
        try:
            return self._load_parts(may_map) if self.layout else pickle.loads(self.data)
        finally:
            _loading.files = outer

    def _load_parts(self, may_map: bool) -> Any:
        if self.segment is not None and self.segment.fd < 0:
            raise OSError("too many open files to receive shared memory; raise `ulimit -n`")
        whole = self._map() if may_map else None
        parts, offset = [], 0
        for size in marshal.loads(self.layout):
            parts.append(whole[offset : offset + size] if whole else self._copy(offset, size))
            offset += size + -size % _ALIGNMENT
        return pickle.loads(parts[0], buffers=parts[1:])

    def _map(self) -> memoryview | None:
        if self.segment is None or len(_mappings) >= _MOST_MAPPINGS or is_scarce(self.segment.fd):
            return None
        mapping = _Block(self.segment.fd, 0, access=mmap.ACCESS_COPY)
        _mappings.add(mapping)
        return memoryview(mapping)

    def _copy(self, offset: int, size: int) -> Any:
        block = _allocate(size)
        if self.segment is None:
            block[:] = memoryview(self.data)[offset : offset + size]
            return block
        view, done = memoryview(block), 0
        while done < size:
            count = os.preadv(self.segment.fd, [view[done:]], offset + done)
            if not count:
                raise EOFError("shared memory was cut short")
            done += count
        return block


EMPTY = Payload(b"")


def attached_file(index: int) -> int:
    """A new descriptor for a file that came beside the payload that is being loaded."""
    return attached(index).open_again()


def attached(index: int) -> Descriptor:
    return _loading.files[index]  # type: ignore[no-any-return]


class _Block(mmap.mmap):
    """Private memory, though its base class suggests otherwise."""


def _allocate(size: int) -> Any:
    """Page faults cost more than the copy, so large blocks ask for huge pages as numpy's do."""
    if size < _HUGE_SIZE or not _HAS_HUGE_PAGES:
        return bytearray(size)
    block = _Block(-1, size, flags=mmap.MAP_PRIVATE)
    block.madvise(mmap.MADV_HUGEPAGE)
    return block


_HAS_HUGE_PAGES = hasattr(mmap, "MADV_HUGEPAGE") and os.path.exists(
    "/sys/kernel/mm/transparent_hugepage"
)


def pack(obj: Any, context: DumpContext) -> Payload:
    kept = KeptBuffers([], _OUT_OF_BAND_SIZE)
    chunks = dump_chunks(obj, context, kept)
    buffers = [buffer.raw() for buffer in kept.buffers]
    if len(chunks) == 1 and not buffers and len(chunks[0]) < _SHARED_SIZE:
        return Payload(chunks[0])
    stream = [flat(chunk) for chunk in chunks]
    sizes = [sum(map(len, stream)), *map(len, buffers)]
    pieces: list[Any] = stream
    for size, buffer in zip(sizes, buffers, strict=False):
        pieces += bytes(-size % _ALIGNMENT), buffer
    segment = _share(pieces) if sum(sizes) >= _SHARED_SIZE and may_share_memory else None
    return Payload(b"" if segment else b"".join(pieces), marshal.dumps(sizes), segment)


def pack_call(loads: Callable[[bytes], Any], data: bytes) -> Payload:
    """What another pickler wrote, with the function that loads it."""
    return Payload(pickle.dumps(Call(loads, data), 5))


def pack_plain(obj: Any) -> Payload:
    """For what needs no reducer."""
    return Payload(pickle.dumps(obj, 5))


def is_tiny(obj: Any) -> bool:
    """Whether `pack_plain` will do, told at a glance."""
    kind = type(obj)
    return kind in _NUMBERS or (kind is str and len(obj) < _OUT_OF_BAND_SIZE)


_NUMBERS = frozenset({int, float, bool, type(None)})


def flat(chunk: Any) -> memoryview:
    return pickle.PickleBuffer(chunk).raw()


def _share(pieces: list[memoryview]) -> Descriptor | None:
    """Written rather than mapped: a full device then gives an error, not a SIGBUS."""
    try:
        with signals.deferred():  # tempfile takes a handler's TimeoutError for its own failure
            file = tempfile.TemporaryFile(dir=SHARED_MEMORY)  # noqa: SIM115
        with file:
            if is_scarce(file.fileno()):
                return None
            segment = Descriptor(os.dup(file.fileno()))
            for piece in pieces:
                file.write(piece)
    except OSError as error:  # shared memory is short or absent, and the pipe takes over
        if raised_by_signal_handler(error):
            raise
        return None
    return segment
