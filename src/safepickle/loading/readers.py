"""What the unpickler reads from. Each can say afterwards what it gave, to explain a failure."""

from __future__ import annotations

import contextlib
import functools
import io
import pickle
from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING, Any

from safepickle.errors import LoadError, reraise_if_signalled
from safepickle.imports import lazy_module

if TYPE_CHECKING:
    from safepickle.loading import other_formats
else:
    other_formats = lazy_module("loading.other_formats")

_PROTO = pickle.PROTO[0]
_HEAD_SIZE = 512


class BufferReader:
    """A payload in memory. `peek` hands over all of it at once, and nothing is copied."""

    __slots__ = ("_at", "_view")

    def __init__(self, data: Any) -> None:
        try:
            self._view = memoryview(data).cast("B")
        except TypeError:
            raise TypeError(
                f"a bytes-like object is required, not {type(data).__name__!r}"
            ) from None
        self._at = 0

    def begin(self) -> None:
        """A buffer holds one payload, at its start."""

    @property
    def has_started(self) -> bool:
        return bool(self._view)

    def replay(self) -> contextlib.AbstractContextManager[IO[bytes]]:
        return self.as_file()

    def as_file(self) -> IO[bytes]:
        view = self._view
        whole = type(view.obj) is bytes and len(view.obj) == len(view)
        return io.BytesIO(view.obj if whole else view)

    def peek(self, size: int) -> memoryview:
        return self._view[self._at :]

    def read(self, size: int) -> Any:
        part = self._view[self._at : self._at + size]
        self._at += len(part)
        return part if len(part) == size else b""

    def readline(self) -> bytes:
        """Return nothing: pickle asks only when the rest of the buffer has no newline."""
        return b""


class WatchedFile:
    """A file that notes whether a load got any bytes, which tells a cut from a clean end."""

    def __init__(self, file: Any) -> None:
        if not (hasattr(file, "read") and hasattr(file, "readline")):
            raise TypeError("file must have 'read' and 'readline' attributes")
        self._file = file
        self._start: int | None = None
        self._is_new = True
        self._is_first = False
        self.has_started = False

    def begin(self) -> None:
        self._is_first, self.has_started, self._start = self._is_new, False, None
        self._is_new = False
        # A later payload may use the memo of earlier ones, so it cannot be replayed alone.
        if self._is_first:
            try:
                self._start = self._file.tell() if self._file.seekable() else None
            except (AttributeError, OSError) as error:  # pickle asks only for `read` and `readline`
                reraise_if_signalled(error)

    @contextlib.contextmanager
    def replay(self) -> Iterator[WatchedFile | None]:
        """The file at the start of the payload, if it can go back. It then returns to its place."""
        place = self._rewind()
        try:
            yield None if place is None else self
        finally:
            if place is not None:
                self._file.seek(place)

    def _rewind(self) -> int | None:
        if self._start is None:
            return None
        try:
            place: int = self._file.tell()
            self._file.seek(self._start)
        except OSError as error:  # gzip calls itself seekable even on a pipe
            reraise_if_signalled(error)
            return None
        return place

    def read(self, size: int) -> Any:
        return self._watched(self._file.read, size)

    def readline(self) -> Any:
        return self._watched(self._file.readline)

    # pickle looks for these two, and does without them if the file's lookup fails.

    @property
    def peek(self) -> Callable[[int], Any]:
        return functools.partial(self._watched, self._file.peek)

    @property
    def readinto(self) -> Callable[[memoryview], Any]:
        return functools.partial(self._watched, self._file.readinto)

    def _watched(self, method: Callable[..., Any], *arguments: Any) -> Any:
        try:
            result = method(*arguments)
        except EOFError as error:
            # A real file gives no bytes at its end. gzip and its like raise where they were cut.
            if not (self.has_started or isinstance(self._file, io.IOBase)):
                raise
            self.has_started = True
            raise LoadError(f"the stream is truncated: {str(error) or 'it was cut'}") from error
        if not self.has_started and result:
            self.has_started = True
            if type(result) is bytes and result[0] != _PROTO:
                self.refuse_crlf(result)
        return result

    def refuse_crlf(self, head: bytes = b"") -> None:
        """Raise if the first payload, which begins with `head`, is text with CRLF line ends."""
        if self._is_first:
            head = head if len(head) > 1 else head + self._ahead()
            other_formats.refuse_crlf(head[:_HEAD_SIZE])

    def _ahead(self) -> bytes:
        """The next bytes, if the file can show them and stay in its place."""
        if hasattr(self._file, "peek"):
            with contextlib.suppress(NotImplementedError):  # pickle too does without it then
                return bytes(self._file.peek(_HEAD_SIZE))
        if self._start is None:
            return b""
        place = self._file.tell()
        ahead = self._file.read(_HEAD_SIZE)
        self._file.seek(place)
        return ahead if isinstance(ahead, bytes) else b""
