"""Where a payload's pieces wait until its dump has succeeded."""

from __future__ import annotations

import itertools
import pickle
import sys
from collections.abc import Callable, Iterator
from typing import Any

_NEAREST = 64  # parts of a hook's answer that are searched for views


class KeptBuffers:
    """A `buffer_callback` of our own, whose `buffers` are read only after the dump."""

    def __init__(self, buffers: list[pickle.PickleBuffer], smallest: int) -> None:
        self.buffers, self.smallest = buffers, smallest

    def __call__(self, buffer: pickle.PickleBuffer) -> bool:
        is_small = memoryview(buffer).nbytes < self.smallest
        if not is_small:
            self.buffers.append(buffer)
        return is_small


class BufferLog:
    """Wraps a `buffer_callback`, so that a second walk hands over no buffer twice."""

    def __init__(self, callback: Callable[[pickle.PickleBuffer], Any]) -> None:
        self._callback = callback
        self.restart()

    def restart(self) -> None:
        self._by_source: dict[tuple[int, int], pickle.PickleBuffer] = {}
        self._unread = self._checked = 0
        self._viewed: dict[int, object] = {}
        self.out_of_band: list[pickle.PickleBuffer] = []

    def __call__(self, buffer: pickle.PickleBuffer) -> Any:
        in_band = self._callback(buffer)
        if not in_band:
            self.out_of_band.append(buffer)
        return in_band

    def offer_again(self, buffer: pickle.PickleBuffer) -> pickle.PickleBuffer | None:
        """The out-of-band buffer that has this one's memory, or None if it goes in band."""
        for handed in self.out_of_band[self._unread :]:
            self._by_source[_source(handed)] = handed
        self._unread = len(self.out_of_band)
        if _source(buffer) in self._by_source:
            return self._by_source[_source(buffer)]
        return None if self(buffer) else self.out_of_band[-1]

    def note_views(self, answer: object) -> None:
        """A hook that answers with a view may have filled a buffer that the next one fills too."""
        if type(self._callback) is KeptBuffers:
            self._viewed.update((id(owner), owner) for owner in memory_viewed(answer))

    def copy_viewed(self) -> None:
        """Read those views now. The rest stay borrowed, since copies might not fit in memory."""
        handed, callback = self.out_of_band, self._callback
        if self._viewed and type(callback) is KeptBuffers:
            for index in range(self._checked - len(handed), 0):
                if id(_owner(handed[index])) in self._viewed:
                    self._by_source.pop(_source(handed[index]), None)
                    view = handed[index].raw()
                    copy = pickle.PickleBuffer(bytes(view) if view.readonly else bytearray(view))
                    handed[index] = callback.buffers[index] = copy
        self._checked = len(handed)


def _source(buffer: pickle.PickleBuffer) -> tuple[int, int]:
    view = memoryview(buffer)
    # Slices of one memoryview have the same owner and may have the same size.
    whole = view.obj is not None and memoryview(view.obj).nbytes == view.nbytes
    return id(view.obj if whole else buffer), view.nbytes


class Borrowed:
    """The large buffers among a payload's chunks, which still are their owners' memory."""

    __slots__ = ("_chunks", "_owned", "log")

    def __init__(self, chunks: list[Any], log: BufferLog | None = None) -> None:
        self._chunks, self._owned = chunks, 0
        self.log = log  # has those that went out of band

    def watch(self, chunks: list[Any]) -> None:
        self._chunks, self._owned = chunks, 0

    def rewind(self, count: int) -> None:
        self._owned = min(self._owned, count)

    def copy(self) -> None:
        """Read them now, as pickle has: a hook is about to run, and may write there."""
        chunks = self._chunks
        if self.log is not None:
            self.log.copy_viewed()
        if len(chunks) == self._owned:
            return
        for index in range(self._owned, len(chunks)):
            if type(_owner(chunks[index])) is not bytes:
                chunks[index] = pickle.PickleBuffer(chunks[index]).raw().tobytes()
        self._owned = len(chunks)


def memory_viewed(answer: object) -> Iterator[object]:
    """The owners of the memory that the first parts of a hook's answer are views of."""
    parts = [answer]
    for part in itertools.islice(parts, _NEAREST):
        if type(part) is tuple or type(part) is list or type(part) is dict:
            parts += itertools.islice(part.values() if type(part) is dict else part, _NEAREST)
        elif (owner := _owner(part)) is not part and type(owner) is not bytes:
            yield owner


def _owner(obj: Any) -> object:
    array = getattr(sys.modules.get("numpy"), "ndarray", ())
    while True:
        base: object
        if type(obj) in (memoryview, pickle.PickleBuffer):
            base = memoryview(obj).obj
        else:
            base = obj.base if issubclass(type(obj), array) else None
        if base is None:
            return obj
        obj = base


class Frames(list[Any]):
    """A file for the pure-Python pickler. Large buffers are kept without a copy."""

    def write(self, data: Any) -> None:
        # A frame is a view of a BytesIO, which could not be collected beside it.
        is_frame = type(data) is memoryview and type(data.obj).__module__ == "_io"
        self.append(bytes(data) if is_frame else data)
