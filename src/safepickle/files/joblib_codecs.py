"""Expanding the compressed files that joblib writes, without importing joblib."""

from __future__ import annotations

import io
import zlib
from collections.abc import Iterator
from typing import IO, Any

from safepickle.errors import LoadError
from safepickle.files import compression, detection, streams

_LZ4 = compression.Codec("lz4.frame", (), b"\x04\x22\x4d\x18", 0, range(0), 0)
_OLD_HEADER = 21  # "ZF", and the length in hexadecimal


def expanded(head: bytes, file: IO[bytes]) -> tuple[bytes, IO[bytes]]:
    """The first bytes of a file's content, and a file that reads it, compressed or not."""
    codec = (
        compression.XZ if head.startswith(compression.LZMA_MAGIC) else compression.by_content(head)
    )
    if codec:
        return detection.expanded_head_of(file, codec)
    if not head.startswith(detection.JOBLIB_MAGICS):
        return head, file
    if head.startswith(_LZ4.magic):
        try:
            return detection.head_of(io.BufferedReader(_Lz4(file, _LZ4)))
        except ModuleNotFoundError:
            raise LoadError("this file is compressed with LZ4: pip install lz4") from None
    # The oldest releases put one more space after the header.
    start = file.read(_OLD_HEADER + 1)[_OLD_HEADER:].lstrip(b" ") if head[:1] == b"Z" else b""
    return detection.head_of(io.BufferedReader(_Zlib(start, file), 1 << 20))


def content_from(file: IO[bytes], start: int) -> Iterator[bytes]:
    """The pieces of a file's content, read again from `start`."""
    file.seek(start)
    _, content = expanded(*detection.head_of(file))
    yield from iter(lambda: content.read(1 << 14), b"")


def _damaged(how: object) -> LoadError:
    return compression.DamagedError(f"the compressed file is damaged or truncated: {how}")


class _Lz4(compression.Expanding):
    """What an LZ4 file holds. That library reports damage as a RuntimeError."""

    def readinto(self, target: object, /) -> int:
        try:
            return super().readinto(target)
        except RuntimeError as error:
            raise _damaged(error) from error


class _Zlib(io.RawIOBase):
    """What zlib streams in a row hold. The standard library has no file class for them."""

    def __init__(self, start: bytes, file: IO[bytes]) -> None:
        self._waiting, self._file, self._expander = start, file, zlib.decompressobj()

    def readable(self) -> bool:
        return True

    def readinto(self, target: Any, /) -> int:
        while not self._expander.eof:
            data = self._waiting or self._file.read(1 << 16)
            try:
                piece = self._expander.decompress(data, len(target))
            except zlib.error as error:
                raise _damaged(error) from error
            self._waiting = self._expander.unconsumed_tail
            if self._expander.eof:
                self._start_next_stream()
            if piece:
                target[: len(piece)] = piece
                return len(piece)
            if not data and not self._expander.eof:
                raise _damaged("it ends before its checksum")
        return 0

    def _start_next_stream(self) -> None:
        rest = self._expander.unused_data
        if streams.can_seek(self._file):  # a read from a pipe may wait for ever
            rest += self._file.read(2)
        if rest.startswith(detection.ZLIB_MAGICS):
            self._waiting, self._expander = rest, zlib.decompressobj()
        elif rest and streams.can_seek(self._file):  # it is for the next load
            self._file.seek(self._file.tell() - len(rest))
