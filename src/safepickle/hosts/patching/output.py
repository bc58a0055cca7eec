"""Where a host's pickler writes. Nothing is passed on until its dump has succeeded."""

from __future__ import annotations

import collections
import pickle
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from safepickle.imports import lazy_module

if TYPE_CHECKING:
    from safepickle.dumping import buffers
else:
    buffers = lazy_module("dumping.buffers")

BufferCallback = Callable[[pickle.PickleBuffer], object]
_SKIP_BUFFER = pickle.NEXT_BUFFER + pickle.POP


class HeldBack(list[Any]):
    """The pieces of a payload. Large buffers are not copied."""

    write = list.append
    callback: BufferCallback | None = None  # the pickler's `buffer_callback`
    _borrowed: buffers.Borrowed | None = None

    def copy_borrowed(self) -> None:
        """A hook is about to run, and may fill anew a buffer that the host would have written."""
        if self._borrowed is None:
            self._borrowed = buffers.Borrowed(weakref.proxy(self))  # a cycle would hold the pieces
        self._borrowed.copy()

    def restart(self) -> None:
        self.clear()
        self._borrowed = None


class Output(HeldBack):
    """Stands between a pickler and its file and `buffer_callback`.

    With `defers_buffers`, the caller's callback is known to take every buffer out of band.
    """

    def __init__(self, file: Any, defers_buffers: bool = False) -> None:
        self._file, self._defers_buffers = file, defers_buffers
        self._buffers: list[pickle.PickleBuffer] = []
        self._owed: collections.deque[pickle.PickleBuffer] = collections.deque()
        self.is_holding = False  # outside a watched dump, as after `unpatch`, all passes through
        self.has_written = False

    def write(self, data: Any) -> None:
        if not self.is_holding:
            self._file.write(data)
        elif type(data) is memoryview and type(data.obj).__module__ == "_io":
            self.append(bytes(data))  # a view of a frame, which could not be collected beside it
        else:
            self.append(data)

    def through(self, argument: Any) -> Any:
        """What to give the pickler for an argument. The only callable one is the callback."""
        if not callable(argument):
            return argument
        self._callers_callback: BufferCallback = argument
        return self._take_buffer

    @property
    def callback(self) -> BufferCallback | None:  # type: ignore[override]
        return self._take_buffer if "_callers_callback" in vars(self) else None

    def _take_buffer(self, buffer: pickle.PickleBuffer) -> object:
        if not self.is_holding:
            return self._callers_callback(buffer)
        if self._owed:  # an earlier pass has handed these over, and the load takes them in order
            in_band: object = not _is_same(buffer, self._owed[0])
            buffer = buffer if in_band else self._owed.popleft()
        else:
            in_band = not self._defers_buffers and self._callers_callback(buffer)
        if not in_band:
            self._buffers.append(buffer)
        return in_band

    def restart(self) -> None:
        super().restart()
        if not self._defers_buffers:
            self._owed.extendleft(reversed(self._buffers))
        self._buffers.clear()

    def pass_on(self) -> None:
        if self._owed:  # skipped before the end, so that a next payload gets its own
            ending = _SKIP_BUFFER * len(self._owed) + pickle.STOP
            self[-1:] = bytes(self[-1][:-1]) + ending[:1], ending[1:]
        for buffer in self._buffers if self._defers_buffers else ():
            self._callers_callback(buffer)
        for chunk in self:
            self._file.write(chunk)
        self.has_written = True

    def release(self) -> None:
        self.restart()
        self._owed.clear()
        self.is_holding = False

    def tell(self) -> Any:
        """dill asks this when it traces."""
        return self._file.tell()


def _is_same(one: pickle.PickleBuffer, other: pickle.PickleBuffer) -> bool:
    first, second = one.raw(), other.raw()
    return one is other or (first.readonly == second.readonly and first == second)
