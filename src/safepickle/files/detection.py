"""Telling what kind of file a stream is, by its first bytes."""

from __future__ import annotations

import io
import pickle
from typing import IO, Any, cast

from safepickle.errors import LoadError
from safepickle.files import compression, streams
from safepickle.files.archive.layout import ZIP_MAGIC, starts_like_zip

_HEAD = 512  # the header of a tar
ZLIB_MAGICS = b"x\x01", b"x^", b"x\x9c", b"x\xda"  # at each level
# zlib, LZMA, LZ4 and joblib's oldest format. No pickle starts like these.
JOBLIB_MAGICS = *ZLIB_MAGICS, compression.LZMA_MAGIC, b"\x04\x22\x4d\x18", b"ZF0x"
_MAGICS = ZIP_MAGIC, *JOBLIB_MAGICS, *(codec.magic for codec in compression.CODECS)
_MAGICS += compression.SKIPPABLE_MAGICS
_UNDECIDED = frozenset(magic[:size] for magic in _MAGICS for size in range(len(magic)))
_FRAMED = tuple(pickle.PROTO + bytes([protocol]) + pickle.FRAME for protocol in (4, 5))
# What torch.save wrote before it wrote zips starts with a pickle of this number.
TORCH_NUMBER = 0x1950A86A20F9469CFC6C
OLD_TORCH = pickle.dumps(TORCH_NUMBER, 2) + pickle.PROTO


def buffered_plain_pickle(file: Any) -> bytes | None:
    """The next frame, if it is in the buffer, may be a whole pickle, and names no code."""
    try:
        head: bytes = file.peek(_HEAD)
    except EOFError as error:
        raise _truncated(error) from error
    if not head.startswith(_FRAMED):
        return None
    end = 11 + int.from_bytes(head[3:11], "little")
    frame = head[:end]
    # A name ends in a newline, or is followed by STACK_GLOBAL.
    is_plain = len(frame) == end and 10 not in frame and 0x93 not in frame
    return frame if is_plain and frame.endswith(pickle.STOP) else None


def head_of(file: Any) -> tuple[bytes, IO[bytes]]:
    """The first bytes, and the file to read from the start. Never waits for more than a pickle."""
    try:
        return _head_of(file)
    except EOFError as error:
        raise _truncated(error) from error


def _truncated(error: EOFError) -> LoadError:
    """The error to raise for a decompressor's EOFError, which would end a loop quietly."""
    return LoadError(f"the pickle is truncated: {error}")


def may_be_tar(head: bytes) -> bool:
    return head.startswith(b"ustar", 257)


def expanded_head_of(file: IO[bytes], codec: compression.Codec) -> tuple[bytes, IO[bytes]]:
    """The first bytes of a compressed file's content, and a file that reads all of it."""
    head, inner = head_of(io.BufferedReader(compression.Expanding(file, codec), 1 << 16))
    # Each seek would expand it again, so it is to be copied out.
    if starts_like_zip(head) or may_be_tar(head):
        return head, cast("IO[bytes]", streams.Rejoined(b"", inner))
    return head, inner


def _head_of(file: Any) -> tuple[bytes, IO[bytes]]:
    if hasattr(file, "peek"):
        try:
            head = bytes(file.peek(_HEAD)[:_HEAD])
        except NotImplementedError:  # as pickle allows
            pass
        else:
            if not head or head not in _UNDECIDED:
                return head, file
    if streams.can_seek(file):
        start = file.tell()
        head = file.read(_HEAD)
        file.seek(start)
        return (b"" if isinstance(head, str) else bytes(head)), file
    head = b""
    while head in _UNDECIDED and (byte := file.read(1)):
        head += byte
    rejoined: Any = streams.Rejoined(head, file)
    return head, rejoined
