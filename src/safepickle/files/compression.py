"""The codecs: of a whole file, known by its suffix or its first bytes, and of a zip's member."""

from __future__ import annotations

import contextlib
import importlib
import io
import os
import sys
from collections.abc import Iterator
from types import ModuleType
from typing import IO, NamedTuple, cast

from safepickle.errors import LoadError, add_note
from safepickle.files.streams import can_seek, drain
from safepickle.loading.other_formats import OtherFormatError

Compress = bool | int | str | tuple[str, int] | None


class Codec(NamedTuple):
    """One way to compress. Its module is imported only when it is used."""

    module: str
    suffixes: tuple[str, ...]
    magic: bytes
    zip_method: int
    levels: range
    default_level: int


_ZSTD_PACKAGE = "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
GZIP = Codec("gzip", (".gz", ".gzip"), b"\x1f\x8b", 8, range(10), 3)
BZ2 = Codec("bz2", (".bz2",), b"BZh", 12, range(1, 10), 9)
XZ = Codec("lzma", (".xz",), b"\xfd7zXZ\0", 14, range(10), 6)
ZSTD = Codec(_ZSTD_PACKAGE, (".zst", ".zstd"), b"\x28\xb5\x2f\xfd", 93, range(-7, 23), 3)
CODECS = GZIP, BZ2, XZ, ZSTD
LZMA_MAGIC = b"]\0"  # of the format before xz, which the same module reads and joblib writes
_BY_FIRST_BYTE = {codec.magic[:1]: codec for codec in CODECS}
# A zstd file may start with a frame for readers to skip, as all of pzstd's do.
SKIPPABLE_MAGICS = tuple(bytes([first]) + b"*M\x18" for first in range(0x50, 0x60))
_BY_NAME = dict(deflate=GZIP, gzip=GZIP, zlib=GZIP, bz2=BZ2, bzip2=BZ2, xz=XZ, lzma=XZ, zstd=ZSTD)  # noqa: C408


def module_of(codec: Codec) -> ModuleType:
    try:
        return importlib.import_module(codec.module)
    except ModuleNotFoundError as error:
        if codec.module == "backports.zstd":
            add_note(error, "before Python 3.14, zstd needs: pip install backports.zstd")
        raise


def chosen(compress: Compress) -> tuple[Codec | None, int | None]:
    """The codec and level that `compress=` asks for. A number is a level, as in joblib."""
    if compress in (None, False):
        return None, None
    name: object = compress
    level: object = None
    if isinstance(compress, int):
        name, level = "deflate", None if compress is True else compress
    elif isinstance(compress, tuple) and len(compress) == 2:
        name, level = compress
    codec = _BY_NAME.get(name.lower()) if isinstance(name, str) else None
    if codec is None:
        raise ValueError(
            f"compress takes True, a level, one of {', '.join(_BY_NAME)}, or a name and a level, "
            f"not {compress!r}"
        )
    if level is not None and (type(level) is not int or level not in codec.levels):
        raise ValueError(
            f"{name} takes a level from {codec.levels[0]} to {codec.levels[-1]}, not {level!r}"
        )
    module_of(codec)
    return codec, codec.default_level if level is None else level


def by_suffix(path: str) -> Codec | None:
    suffix = os.path.splitext(path)[1].lower()
    return next((codec for codec in CODECS if suffix in codec.suffixes), None)


def by_content(head: bytes) -> Codec | None:
    if head.startswith(SKIPPABLE_MAGICS):
        # Four of them also start a string in an old pickle. A frame's size ends in a zero.
        return ZSTD if head[:1] not in b"TUVX" or head[7:8] == b"\0" else None
    codec = _BY_FIRST_BYTE.get(head[:1])
    return codec if codec and head.startswith(codec.magic) else None


def compressing(file: IO[bytes], codec: Codec) -> IO[bytes]:
    module = module_of(codec)
    if codec is GZIP:  # with no name or time, so that the same object gives the same file
        opened = module.GzipFile("", "wb", codec.default_level, file, mtime=0)
    elif codec is ZSTD:  # the others always have a checksum
        opened = module.open(file, "wb", options={module.CompressionParameter.checksum_flag: 1})
    else:
        opened = module.open(file, "wb")
    return cast("IO[bytes]", opened)


class DamagedError(LoadError):
    """A compressed file that its codec cannot read to the end."""


class _XzStreams:
    """What an xz file holds. `lzma.open` fails or stops at the zeros that may follow a stream."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._begin(b"")
        self._at = 0

    def _begin(self, data: bytes) -> None:
        self._expander, self._waiting = module_of(XZ).LZMADecompressor(), data

    def _has_more(self) -> bool:
        if not self._expander.eof:
            return True
        data = self._expander.unused_data.lstrip(b"\0")
        while len(data) < len(XZ.magic) and (more := self._file.read(io.DEFAULT_BUFFER_SIZE)):
            data = (data + more).lstrip(b"\0")
        if data.startswith(LZMA_MAGIC) or (data and XZ.magic.startswith(data[: len(XZ.magic)])):
            self._begin(data)
        return not self._expander.eof

    def read(self, size: int) -> bytes:
        while size and self._has_more():
            data, self._waiting = self._waiting, b""
            if self._expander.needs_input and not data:
                data = self._file.read(io.DEFAULT_BUFFER_SIZE)
                if not data:
                    raise EOFError("it ends in the middle of a stream")
            if piece := self._expander.decompress(data, size):
                self._at += len(piece)
                return bytes(piece)
        return b""

    def readinto(self, target: memoryview) -> int:
        piece = self.read(len(target))
        target[: len(piece)] = piece
        return len(piece)

    def seek(self, offset: int, whence: int) -> int:
        if whence == os.SEEK_END:
            while self.read(1 << 20):
                pass
        goal = offset if whence == os.SEEK_SET else self._at + offset
        if goal < self._at:
            self._at = self._file.seek(0)
            self._begin(b"")
        while self.read(min(goal - self._at, 1 << 20)):
            pass
        return self._at


@contextlib.contextmanager
def one_load(content: IO[bytes], is_whole_file: bool, advice: str) -> Iterator[None]:
    """Around a load from an expanding file, whose checksum comes after the pickle's end."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, (DamagedError, OtherFormatError)):
            drain(content)  # if the file is damaged, that is the error to report
        raise
    if drain(content) and not is_whole_file:
        raise LoadError(
            "this compressed file holds more than one pickle, and the rest would be lost: "
            f"{advice}, and load from that"
        )


class Expanding(io.RawIOBase):
    """What a compressed file holds. Each codec's own errors become a LoadError."""

    def __init__(self, file: IO[bytes], codec: Codec) -> None:
        self._inner = _XzStreams(file) if codec is XZ else module_of(codec).open(file, "rb")
        self._can_seek = can_seek(file) and file.tell() == 0  # the codecs rewind to the start
        self._lacked_memory = False

    def seekable(self) -> bool:
        """Whether a failed load can read the pickle again, to say what is wrong with it."""
        return self._can_seek

    def seek(self, offset: int, whence: int = 0, /) -> int:
        with self._errors():
            return int(self._inner.seek(offset, whence))

    def readable(self) -> bool:
        return True

    def readinto(self, target: object, /) -> int:
        with self._errors():
            # The codecs make a copy of what is asked for, so a large read goes in pieces.
            return int(self._inner.readinto(memoryview(target)[: 1 << 20]))  # type: ignore[arg-type]

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # A codec that ran out of memory has lost its place, so its later errors prove nothing.
            self._lacked_memory |= is_lack_of_memory(error)
            if self._lacked_memory:
                raise MemoryError("there is no memory to expand the compressed file") from error
            if not is_codec_error(error):
                raise
            raise DamagedError(f"the compressed file is damaged or truncated: {error}") from error


def is_lack_of_memory(error: Exception) -> bool:
    """Whether a decompressor could not allocate. zlib and zstd may say so only in their text."""
    is_in_text = str(error).startswith("Error -4 ") or "not enough memory" in str(error)
    return isinstance(error, MemoryError) or (is_codec_error(error) and is_in_text)


def is_codec_error(error: Exception) -> bool:
    """Whether a decompressor raised this for its data. A failing disk's error has a number."""
    if isinstance(error, OSError):
        return type(error).__name__ in ("OSError", "BadGzipFile") and error.errno is None
    return type(error) is EOFError or type(error).__name__ in ("error", "LZMAError", "ZstdError")
