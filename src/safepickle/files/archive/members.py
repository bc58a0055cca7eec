"""Reading the members of a zip, with their sums checked.

zipfile reads the directory. Its own reader of members would copy each one, and expand bzip2 and
LZMA without a limit.
"""

from __future__ import annotations

import mmap
import os
import struct
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any
from zipfile import ZIP_STORED, ZipInfo

from safepickle.errors import reraise_if_signalled
from safepickle.files import compression
from safepickle.files.archive import layout
from safepickle.files.streams import Advance

PIECE = 1 << 21  # a huge page


def allocate(size: int) -> memoryview:
    """Writable memory. A bytearray would be zeroed first, which takes longer than reading."""
    if size < PIECE // 8:
        return memoryview(bytearray(size))
    try:
        memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    except (OSError, OverflowError) as error:
        reraise_if_signalled(error)
        raise MemoryError(f"there is no memory for {size:,} bytes of the archive") from error
    try:
        memory.madvise(mmap.MADV_HUGEPAGE)
    except (AttributeError, OSError) as error:  # only some kernels have huge pages
        reraise_if_signalled(error)
    return memoryview(memory)


class Members:
    """The members of the zip in a seekable file."""

    def __init__(self, file: IO[bytes], advance: Advance) -> None:
        self._file = file
        self._advance = advance
        self._size = file.seek(0, os.SEEK_END) or file.tell()

    def offset_of(self, entry: ZipInfo) -> int:
        """Where a member's data starts."""
        name = entry.filename.encode()
        header = memoryview(bytearray(layout.HEADER_SIZE + len(name)))
        self._read_into(header, entry.header_offset)
        magic, name_size, extra_size = struct.unpack_from("<4s22x2H", header)
        if magic != layout.ZIP_MAGIC or bytes(header[layout.HEADER_SIZE :][:name_size]) != name:
            raise layout.damaged(f"the header of {entry.filename} is not where it should be")
        offset = entry.header_offset + layout.HEADER_SIZE + int(name_size + extra_size)
        is_stored = entry.compress_type == ZIP_STORED
        if offset + entry.compress_size > self._size or (
            is_stored and entry.compress_size != entry.file_size
        ):
            raise layout.damaged(f"{entry.filename} does not have the size that it declares")
        return offset

    def read(self, entries: Sequence[ZipInfo], keep: bool = True) -> list[memoryview]:
        """Check each member's sum. With `keep`, also return each in memory of its own."""
        kept = []
        for entry in entries:
            offset = self.offset_of(entry)
            if entry.compress_type == ZIP_STORED:
                target = allocate(entry.file_size) if keep else None
                crc = self._read_stored(entry, offset, target)
            else:
                target = self._allocate_declared(entry, offset) if keep else None
                crc = self._read_compressed(entry, offset, target)
            if crc != entry.CRC:
                raise layout.damaged(f"the checksum of {entry.filename} is wrong")
            if target is not None:
                kept.append(target)
        return kept

    def _allocate_declared(self, entry: ZipInfo, offset: int) -> memoryview:
        try:
            return allocate(entry.file_size)
        except MemoryError:
            self._read_compressed(entry, offset, None)  # it raises if the size is false
            raise

    def _read_stored(self, entry: ZipInfo, offset: int, target: memoryview | None) -> int:
        """Read a member into `target`, if there is one, and return its CRC-32."""
        crc = 0
        for start in range(0, entry.file_size, PIECE):
            end = min(start + PIECE, entry.file_size)
            piece = memoryview(bytearray(end - start)) if target is None else target[start:end]
            self._read_into(piece, offset + start)
            crc = zlib.crc32(piece, crc)
            self._advance(len(piece))
        return crc

    def _read_compressed(self, entry: ZipInfo, offset: int, target: memoryview | None) -> int:
        """Expand a member into `target`, if there is one, and return its CRC-32."""
        crc = done = 0
        try:
            for piece in _expanded(entry, self._pieces(offset, entry.compress_size)):
                if done + len(piece) > entry.file_size:
                    raise layout.damaged(f"{entry.filename} is larger than it declares")
                if target is not None:
                    target[done : done + len(piece)] = piece
                done += len(piece)
                crc = zlib.crc32(piece, crc)
                self._advance(len(piece))
        except Exception as error:
            if compression.is_lack_of_memory(error):
                raise MemoryError(f"there is no memory to expand {entry.filename}") from error
            if not compression.is_codec_error(error):
                raise
            raise layout.damaged(f"{entry.filename} cannot be expanded: {error}") from None
        if done < entry.file_size:
            raise layout.damaged(f"{entry.filename} is smaller than it declares")
        return crc

    def _pieces(self, offset: int, size: int) -> Iterator[bytearray]:
        for start in range(0, size, PIECE // 8):
            piece = bytearray(min(PIECE // 8, size - start))
            self._read_into(memoryview(piece), offset + start)
            yield piece

    def _read_into(self, target: memoryview, offset: int) -> None:
        if not 0 <= offset <= self._size - len(target):
            raise layout.damaged("a member lies outside it")
        self._file.seek(offset)
        read_exactly(self._file, target)


def read_exactly(file: Any, target: memoryview) -> None:
    while target:
        count = file.readinto(target)
        if not count:
            raise layout.damaged("it is truncated")
        target = target[count:]


def _expanded(entry: ZipInfo, pieces: Iterator[bytearray]) -> Iterator[bytes]:
    """A member's data. No more is made than one byte past its declared size."""
    codec = next((c for c in compression.CODECS if c.zip_method == entry.compress_type), None)
    if codec is None:
        raise layout.damaged(f"{entry.filename} has the unknown method {entry.compress_type}")
    module: Any = compression.module_of(codec)
    if codec is compression.GZIP:
        expander: Any = zlib.decompressobj(-zlib.MAX_WBITS)
    elif codec is compression.XZ:
        expander = module.LZMADecompressor(module.FORMAT_ALONE, memlimit=1 << 30)
    else:
        expander = (
            module.BZ2Decompressor() if codec is compression.BZ2 else module.ZstdDecompressor()
        )
    room = entry.file_size + 1
    for index, data in enumerate(pieces):
        if codec is compression.XZ and index == 0:  # zip's header, into that of a .lzma file
            data[:9] = data[4:9] + b"\xff" * 8
        while room and not expander.eof and (out := expander.decompress(data, min(room, PIECE))):
            room -= len(out)
            yield out
            # Only zlib hands back the input that it has not used.
            data = getattr(expander, "unconsumed_tail", bytearray())
