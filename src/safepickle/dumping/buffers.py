"""Where a payload's pieces wait until its dump has succeeded."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any


class BufferLog:
    """Wraps a `buffer_callback`, so that a second walk hands over no buffer twice."""

    def __init__(self, callback: Callable[[pickle.PickleBuffer], Any]) -> None:
        self._callback = callback
        self.restart()

    def restart(self) -> None:
        self._by_source: dict[tuple[int, int], pickle.PickleBuffer] = {}
        self._unread = 0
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


def _source(buffer: pickle.PickleBuffer) -> tuple[int, int]:
    view = memoryview(buffer)
    # Slices of one memoryview have the same owner and may have the same size.
    whole = view.obj is not None and memoryview(view.obj).nbytes == view.nbytes
    return id(view.obj if whole else buffer), view.nbytes


class Frames(list[Any]):
    """A file for the pure-Python pickler. Large buffers are kept without a copy."""

    def write(self, data: Any) -> None:
        # A frame is a view of a BytesIO, which could not be collected beside it.
        is_frame = type(data) is memoryview and type(data.obj).__module__ == "_io"
        self.append(bytes(data) if is_frame else data)
