"""Writing the zip of an archive, so that a reader which cannot seek, such as Java's, reads it too.

Such a reader needs a stored member's size and sum before its data, and tells the width of a
descriptor by the sizes alone. zipfile gives neither on a stream. So stored and deflated members
are written here, and zipfile writes the other codecs and the directory.
"""

from __future__ import annotations

import importlib
import io
import os
import shutil
import struct
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from typing import IO, Any

from safepickle.files import compression, streams
from safepickle.files.archive import layout

_PIECE = 1 << 20  # summed, then written while it is still in the processor's cache
_SPOOLED_IN_MEMORY = 1 << 22
_PADDING_FIELD = 0xD935  # the extra field with which Android's zipalign pads
_ZIP64_FIELD_SIZE = 20
_HUGE = 1 << 30  # well short of the size at which zipfile needs ZIP64
_LARGEST_32_BITS = 0xFFFFFFFF
_HAS_DESCRIPTOR = 8


class Zip:
    """A zip that is being written. It gets its directory only if the block ends cleanly."""

    def __init__(
        self,
        file: IO[bytes],
        key: layout.Key | None,
        codec: compression.Codec | None,
        level: int | None,
        is_ours: bool,
    ) -> None:
        self._sink, self._codec, self._level = _Sink(file, key, is_ours), codec, level
        needs_backport = codec is compression.ZSTD and sys.version_info < (3, 14)
        library = importlib.import_module("backports.zstd.zipfile") if needs_backport else zipfile
        method = codec.zip_method if codec else zipfile.ZIP_STORED
        self._archive = library.ZipFile(self._sink, "w", method, compresslevel=level)

    def __enter__(self) -> Zip:
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is None:
            self._sink.finish(self._archive)
        else:
            self._sink.hold_back()  # with no directory, what was written cannot pass for an archive
            self._archive.close()

    def add_manifest(self, text: bytes) -> None:
        entry = self._entry(layout.MANIFEST, len(text))
        entry.CRC = zlib.crc32(text)
        self._sink.write(entry.FileHeader() + text)
        self._list(entry)

    def add(self, name: str, views: Sequence[memoryview], advance: streams.Advance) -> None:
        entry, pieces = self._entry(name, sum(map(len, views))), _in_pieces(views, advance)
        if self._codec is None:
            self._store(entry, pieces)
        elif self._codec is compression.GZIP:
            self._deflate(entry, pieces)
        else:
            with self._archive.open(name, "w", force_zip64=entry.file_size > _HUGE) as member:
                for piece in pieces:
                    member.write(piece)

    def _entry(self, name: str, size: int) -> zipfile.ZipInfo:
        entry = zipfile.ZipInfo(name)
        entry.header_offset, entry.external_attr = self._sink.tell(), 0o600 << 16
        entry.file_size, entry.compress_size, entry.CRC = size, size, 0
        return entry

    def _list(self, entry: zipfile.ZipInfo) -> None:
        """Give zipfile a finished member for its directory."""
        entry.extra = b""  # the directory needs no padding
        self._archive.filelist.append(entry)
        self._archive.start_dir = self._sink.tell()

    def _store(self, entry: zipfile.ZipInfo, pieces: Iterator[bytes]) -> None:
        is_huge = entry.file_size > _HUGE
        header = layout.HEADER_SIZE + len(entry.filename) + 6 + is_huge * _ZIP64_FIELD_SIZE
        padding = -(entry.header_offset + header) % layout.ALIGNMENT
        entry.extra = struct.pack(f"<3H{padding}x", _PADDING_FIELD, 2 + padding, layout.ALIGNMENT)
        if self._sink.can_rewrite:
            self._sink.write(entry.FileHeader(is_huge))
            entry.CRC = _copy_and_sum(pieces, self._sink)
            self._sink.rewrite(entry.header_offset, entry.FileHeader(is_huge))
        else:  # the sum must come first, and the array may change before it is read again
            with tempfile.SpooledTemporaryFile(_SPOOLED_IN_MEMORY) as copy:
                entry.CRC = _copy_and_sum(pieces, copy)
                self._sink.write(entry.FileHeader(is_huge))
                copy.seek(0)
                shutil.copyfileobj(copy, self._sink, _PIECE)
        self._list(entry)

    def _deflate(self, entry: zipfile.ZipInfo, pieces: Iterator[bytes]) -> None:
        entry.compress_type, entry.flag_bits = zipfile.ZIP_DEFLATED, _HAS_DESCRIPTOR
        self._sink.write(entry.FileHeader(entry.file_size > _LARGEST_32_BITS))
        start = self._sink.tell()
        packer = zlib.compressobj(self._level or 0, wbits=-zlib.MAX_WBITS)
        for piece in pieces:
            entry.CRC = zlib.crc32(piece, entry.CRC)
            self._sink.write(packer.compress(piece))
        self._sink.write(packer.flush())
        entry.compress_size = self._sink.tell() - start
        sizes = entry.compress_size, entry.file_size
        form = "<4sL2Q" if max(sizes) > _LARGEST_32_BITS else "<4s3L"
        self._sink.write(struct.pack(form, layout.DESCRIPTOR_MAGIC, entry.CRC, *sizes))
        self._list(entry)


def _in_pieces(views: Sequence[memoryview], advance: streams.Advance) -> Iterator[bytes]:
    """Copy the views piece by piece.

    The sum of a copy matches what is written, even if another thread changes the array.
    """
    for view in views:
        for at in range(0, len(view), _PIECE):
            piece = bytes(view[at : at + _PIECE])
            yield piece
            advance(len(piece))


def _copy_and_sum(pieces: Iterator[bytes], file: Any) -> int:
    crc = 0
    for piece in pieces:
        crc = zlib.crc32(piece, crc)
        file.write(piece)
    return crc


def _can_seek_back(file: Any) -> bool:
    """Whether a write after a seek lands there. `seekable` says so of gzip and mode "a" too."""
    if type(file) is io.BytesIO:
        return True
    raw = file.raw if type(file) in (io.BufferedWriter, io.BufferedRandom) else file
    # A descriptor that came from elsewhere may append, whatever its mode says.
    is_named_file = type(raw) is io.FileIO and type(raw.name) is not int
    return is_named_file and "a" not in raw.mode and os.path.isfile(raw.fileno())


class _Sink:
    """What the zip is written to. It has no `seek`, so zipfile only appends. It signs the bytes."""

    def __init__(self, file: IO[bytes], key: layout.Key | None, is_ours: bool) -> None:
        self._file = file
        self._hmac = None if key is None else layout.new_hmac(key)
        self._size = 0
        self._held: bytearray | None = None
        # A file that is rewritten is signed by reading it back, which needs its path.
        self.can_rewrite = _can_seek_back(file) and (key is None or is_ours)

    def write(self, data: Any) -> int:
        if self._held is not None:
            self._held += data
        else:
            if self._hmac and not self.can_rewrite:
                self._hmac.update(data)
            streams.write_all(self._file, memoryview(data))
        self._size += len(data)
        return len(data)

    def rewrite(self, offset: int, data: bytes) -> None:
        end = self._file.tell()
        self._file.seek(end - self._size + offset)
        streams.write_all(self._file, memoryview(data))
        self._file.seek(end)

    def tell(self) -> int:
        return self._size

    def flush(self) -> None:
        """Do nothing: the file's owner flushes it."""

    def hold_back(self) -> bytearray:
        self._held = bytearray()
        return self._held

    def finish(self, archive: zipfile.ZipFile) -> None:
        """Write the directory. The signature is the zip's comment, which is its last bytes."""
        tail = self.hold_back()
        archive.comment = bytes(layout.SIGNATURE_SIZE if self._hmac else 0)
        archive.close()
        if self._hmac:
            if self.can_rewrite:
                self._file.flush()
                with open(self._file.name, "rb") as written:
                    while piece := written.read(_PIECE):
                        self._hmac.update(piece)
            self._hmac.update(tail[: -layout.SIGNATURE_SIZE])
            tail[-layout.SIGNATURE_SIZE :] = layout.signature(self._hmac)
        streams.write_all(self._file, memoryview(tail))
