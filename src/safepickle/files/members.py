"""Reading the members of a zip, with their sums checked.

zipfile reads the directory. Its own reader of members would copy each one, sum it in one thread,
and expand bzip2 and LZMA without a limit.
"""

from __future__ import annotations

import contextlib
import functools
import io
import mmap
import os
import struct
import threading
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any
from zipfile import ZIP_STORED, ZipInfo

from safepickle.files import archive_format as layout
from safepickle.files import compression
from safepickle.files.streams import Advance

PIECE = 1 << 21  # a huge page
_MOST_THREADS = 4
_CRC_POLYNOMIAL = 0xEDB88320


def allocate(size: int) -> memoryview:
    """Writable memory. A bytearray would be zeroed first, which takes longer than reading."""
    if size < PIECE // 8:
        return memoryview(bytearray(size))
    memory = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    with contextlib.suppress(AttributeError, OSError):  # only some kernels have huge pages
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(memory)


class Members:
    """The members of the zip in a seekable file."""

    def __init__(self, file: IO[bytes], advance: Advance) -> None:
        self._file = file
        self._advance = advance
        self._size = file.seek(0, os.SEEK_END) or file.tell()
        self._lock = threading.Lock()
        # Threads can read a plain file at once. Any other takes turns.
        is_plain = type(file) is io.BufferedReader and type(file.raw) is io.FileIO
        self._descriptor = file.fileno() if is_plain and hasattr(os, "preadv") else None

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
        """Each member in memory of its own, once all have their right sums. Or only check them."""
        jobs: list[Callable[[], None]] = []
        found, sums = [], []
        for entry in entries:
            offset = self.offset_of(entry)
            if entry.compress_type == ZIP_STORED:
                target = allocate(entry.file_size) if keep else None
                # Only the first piece may be short, so that `_joined` needs only one length.
                ends = range(entry.file_size % PIECE, entry.file_size + 1, PIECE)
                parts = [0] * len(ends)
                jobs += [
                    functools.partial(self._read_piece, offset, target, end, parts, index)
                    for index, end in enumerate(ends)
                ]
            else:
                target, parts = _allocate_declared(entry) if keep else None, [0]
                jobs.append(functools.partial(self._expand, entry, offset, target, parts))
            found.append(target)
            sums.append(parts)
        _run_all(jobs, sum(entry.file_size for entry in entries) // PIECE)
        for entry, parts in zip(entries, sums, strict=True):
            if functools.reduce(_joined, parts) != entry.CRC:
                raise layout.damaged(f"the checksum of {entry.filename} is wrong")
        return [target for target in found if target is not None]

    def _read_piece(
        self, offset: int, target: memoryview | None, end: int, sums: list[int], index: int
    ) -> None:
        start = max(0, end - PIECE)
        piece = memoryview(bytearray(end - start)) if target is None else target[start:end]
        self._read_into(piece, offset + start)
        sums[index] = zlib.crc32(piece)
        self._report(len(piece))

    def _expand(
        self, entry: ZipInfo, offset: int, target: memoryview | None, sums: list[int]
    ) -> None:
        done = 0
        try:
            for piece in _expanded(entry, self._pieces(offset, entry.compress_size)):
                if done + len(piece) > entry.file_size:
                    raise layout.damaged(f"{entry.filename} is larger than it declares")
                if target is not None:
                    target[done : done + len(piece)] = piece
                done += len(piece)
                sums[0] = zlib.crc32(piece, sums[0])
                self._report(len(piece))
        except Exception as error:
            if not compression.is_codec_error(error):
                raise
            raise layout.damaged(f"{entry.filename} cannot be expanded: {error}") from None
        if done < entry.file_size:
            raise layout.damaged(f"{entry.filename} is smaller than it declares")

    def _pieces(self, offset: int, size: int) -> Iterator[bytearray]:
        for start in range(0, size, PIECE // 8):
            piece = bytearray(min(PIECE // 8, size - start))
            self._read_into(memoryview(piece), offset + start)
            yield piece

    def _read_into(self, target: memoryview, offset: int) -> None:
        if not 0 <= offset <= self._size - len(target):
            raise layout.damaged("a member lies outside it")
        done = 0 if self._descriptor is None else os.preadv(self._descriptor, [target], offset)
        if done < len(target):
            with self._lock:
                self._file.seek(offset + done)
                read_exactly(self._file, target[done:])

    def _report(self, count: int) -> None:
        with self._lock:
            self._advance(count)


def read_exactly(file: Any, target: memoryview) -> None:
    while target:
        count = file.readinto(target)
        if not count:
            raise layout.damaged("it is truncated")
        target = target[count:]


def _allocate_declared(entry: ZipInfo) -> memoryview:
    try:
        return allocate(entry.file_size)
    except (OSError, OverflowError):
        raise layout.damaged(
            f"{entry.filename} declares {entry.file_size:,} bytes, more than memory can hold"
        ) from None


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
            data = getattr(
                expander, "unconsumed_tail", bytearray()
            )  # only zlib hands its input back


def _run_all(jobs: list[Callable[[], None]], worthwhile_threads: int) -> None:
    """Plain threads, since an executor refuses work once the interpreter has begun to exit."""
    waiting = iter(jobs)
    errors: list[BaseException] = []

    def work() -> None:
        try:
            while not errors and (job := next(waiting, None)):
                job()
        except BaseException as error:
            errors.append(error)

    threads = []
    with contextlib.suppress(RuntimeError):  # where no thread can start, this one does it all
        for _ in range(min(worthwhile_threads, os.cpu_count() or 1, _MOST_THREADS) - 1):
            thread = threading.Thread(target=work, name="safepickle-load", daemon=True)
            thread.start()
            threads.append(thread)
    work()
    for thread in threads:
        thread.join()
    if errors:
        raise errors[0]


def _joined(crc: int, crc_of_next_piece: int) -> int:
    """The CRC-32 of some data and the whole piece after it, from the sum of each."""
    return _times(crc, _piece_shift()) ^ crc_of_next_piece


@functools.cache
def _piece_shift() -> int:
    """The polynomial x to the power of the number of bits in a piece."""
    power = 1 << 30
    for _ in range((8 * PIECE).bit_length() - 1):
        power = _times(power, power)
    return power


def _times(a: int, b: int) -> int:
    """The product of two polynomials modulo that of CRC-32. The highest bit is the constant."""
    product = 0
    for bit in range(31, -1, -1):
        if a >> bit & 1:
            product ^= b
        b = b >> 1 ^ (_CRC_POLYNOMIAL if b & 1 else 0)
    return product
