"""What the unpickler reads from. Each can say afterwards what it gave, to explain a failure."""

from __future__ import annotations

import io
from typing import IO, Any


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

    def replay(self) -> IO[bytes]:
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
        """Asked only when the rest of the buffer has no newline."""
        return b""


class WatchedFile:
    """A file that notes whether a load got any bytes, which tells a cut from a clean end."""

    def __init__(self, file: Any) -> None:
        for optional in ("peek", "readinto"):
            if hasattr(file, optional):
                setattr(self, optional, getattr(file, optional))
        if not all([hasattr(file, "read"), hasattr(file, "readline")]):
            raise TypeError("file must have 'read' and 'readline' attributes")
        self._file = file
        self._read = file.read
        self._start: int | None = None
        self._is_new = True
        self.has_started = False
        self.readline = file.readline

    def begin(self) -> None:
        is_first, self.has_started, self._start = self._is_new, False, None
        self._is_new = False
        # A later payload may use the memo of earlier ones, so it cannot be replayed alone.
        if is_first:
            try:  # noqa: SIM105
                self._start = self._file.tell() if self._file.seekable() else None
            except (AttributeError, OSError):  # pickle asks only for `read` and `readline`
                pass

    def replay(self) -> IO[bytes] | None:
        """The file, back at the start of the payload, if it can go back."""
        if self._start is None:
            return None
        self._file.seek(self._start)
        return self._file  # type: ignore[no-any-return]

    def read(self, size: int) -> Any:
        data = self._read(size)
        if data:
            self.has_started = True
        return data
