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
from safepickle.files.streams import can_seek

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
_BY_FIRST_BYTE = {codec.magic[:1]: codec for codec in CODECS}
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


class Expanding(io.RawIOBase):
    """What a compressed file holds. Each codec's own errors become a LoadError."""

    def __init__(self, file: IO[bytes], codec: Codec) -> None:
        self._inner = module_of(codec).open(file, "rb")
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
