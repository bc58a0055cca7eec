"""Open and closed files. Nothing here creates or truncates one."""

from __future__ import annotations

import io
import os
import sys
from typing import Any

from safepickle.errors import LoadError, reraise_if_signalled

__all__ = [
    "Content",
    "buffered",
    "closed",
    "compressed",
    "content",
    "large_reader",
    "standard_stream",
    "subclass_file",
    "text",
    "unchanged_path",
    "writer",
]

_CAN_STOP_APPENDING = os.name == "posix"  # Windows cannot take O_APPEND off an open file


class Content(io.BytesIO):
    """A file's bytes in memory, under the file's name and mode."""

    name: Any
    mode: str

    def writable(self) -> bool:
        return super().writable() and self.mode.strip("b") != "r"

    def write(self, data: Any) -> int:
        if not self.writable():
            raise io.UnsupportedOperation("not writable")
        if "a" in self.mode:
            self.seek(0, os.SEEK_END)
        return super().write(data)

    def readall(self) -> bytes:
        return self.read()


class Appender(io.FileIO):
    """Writes at the end, whatever other processes add, until it is told to seek elsewhere."""

    follows_end = True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        before = self.tell()
        after = super().seek(offset, whence)
        if after != before and (offset, whence) != (0, os.SEEK_END):
            self.follows_end = False
            if _CAN_STOP_APPENDING:
                import fcntl

                fcntl.fcntl(self, fcntl.F_SETFL, fcntl.fcntl(self, fcntl.F_GETFL) & ~os.O_APPEND)
        return after

    def write(self, data: Any, /) -> int:
        if self.follows_end and not _CAN_STOP_APPENDING:
            super().seek(0, os.SEEK_END)
        return super().write(data)


def standard_stream(name: str, binary: bool) -> Any:
    stream = {n: getattr(sys, n) for n in ("stdout", "stderr", "__stdout__", "__stderr__")}[name]
    return stream.buffer if binary else stream


def content(data: bytes, name: Any, mode: str, position: int) -> Content:
    file = Content(data)
    file.name, file.mode = name, mode
    file.seek(position)
    return file


def large_reader(path: str, size: int, modified_ns: int, position: int) -> io.FileIO:
    file = _reopen(io.FileIO, path, "r", 0)
    status = os.fstat(file.fileno())
    if (status.st_size, status.st_mtime_ns) != (size, modified_ns):
        file.close()
        raise LoadError(f"{path} is opened again by its path, and has changed since the dump")
    file.seek(position)
    return file


def unchanged_path(path: str, size: int, modified_ns: int) -> str:
    """The path of a file that a library is about to open again."""
    large_reader(path, size, modified_ns, 0).close()
    return path


def writer(path: str, mode: str, position: int | None) -> io.FileIO:
    """With no position, the file was at its end, and the copy appends."""
    follows_end = position is None and "a" not in mode
    flags = os.O_APPEND if follows_end and _CAN_STOP_APPENDING else 0
    file = _reopen(Appender if follows_end else io.FileIO, path, mode, flags)
    file.seek(*((0, os.SEEK_END) if position is None else (position,)))
    return file


def _reopen(cls: type[io.FileIO], path: str, mode: str, extra_flags: int) -> io.FileIO:
    def opener(path: str, flags: int) -> int:
        return os.open(path, flags & ~(os.O_CREAT | os.O_TRUNC | os.O_EXCL) | extra_flags)

    try:
        return cls(path, mode, opener=opener)
    except OSError as error:
        reraise_if_signalled(error)
        raise LoadError(
            f"the payload has a handle on {path}, which cannot be opened here: {error.strerror}"
        ) from error


def buffered(cls: Any, raw: Any, position: int | None) -> Any:
    if position is not None:
        raw.seek(position)
    return cls(raw)


def text(cls: Any, buffer: Any, settings: dict[str, Any], position: int | None) -> Any:
    file = io.TextIOWrapper.__new__(cls)
    io.TextIOWrapper.__init__(file, buffer, **settings)
    if position is not None:
        file.seek(position)
    return file


def closed(name: Any, mode: str, layer: str, encoding: str | None) -> Any:
    """`layer` is "raw", "buffered" or "text". The file need not exist."""
    file: Any = content(b"", name, mode, 0)
    if layer != "raw":
        file = (io.BufferedWriter if file.writable() else io.BufferedReader)(file)
    if layer == "text":
        file = io.TextIOWrapper(file, encoding)
        file.mode = mode
    file.close()
    return file


def compressed(cls: Any, source: Any, position: int) -> Any:
    """A gzip, bz2 or xz reader. Its decompressor cannot be copied, so it reads up to its place."""
    source.seek(0)
    file = cls(fileobj=source, mode="rb") if hasattr(cls, "myfileobj") else cls(source, "rb")
    file.seek(position)
    return file


def standard_base(cls: type) -> Any:
    return next(base for base in cls.__mro__ if base.__module__ in ("_io", "gzip", "bz2", "lzma"))


def subclass_file(cls: type, source: Any, position: int | None) -> Any:
    """A buffered or compressed file from its base's constructor. Its own may take other things."""
    base = standard_base(cls)
    file = base.__new__(cls)
    if base.__module__ == "_io":
        base.__init__(file, source)
    else:
        source.seek(0)
        base.__init__(
            file, **{"fileobj" if base.__module__ == "gzip" else "filename": source}, mode="rb"
        )
    if position is not None:
        base.seek(file, position)
    return file
