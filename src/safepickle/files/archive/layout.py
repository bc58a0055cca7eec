"""What the writer and the reader of an archive agree on. docs/format.md is the specification."""

from __future__ import annotations

import hmac
from typing import Any

from safepickle.errors import LoadError, printable

FORMAT = "safepickle archive"
VERSION = 1
MANIFEST = "manifest.json"
PICKLE = "payload.pkl"
ALIGNMENT = 64
HEADER_SIZE = 30  # of a member's header in a zip, up to its name
ZIP_MAGIC = b"PK\x03\x04"
DESCRIPTOR_MAGIC = b"PK\x07\x08"
_FIRST_NAME = bytes([len(MANIFEST), 0, 0, 0]) + MANIFEST.encode()  # after two lengths
SIGNATURE_LABEL = b"safepickle-hmac-sha256:"
SIGNATURE_SIZE = len(SIGNATURE_LABEL) + 64

Manifest = dict[str, Any]
Key = bytes | str


def buffer_name(index: int) -> str:
    return f"buffers/{index}"


def starts_like_zip(head: bytes) -> bool:
    """Whether a file's first bytes are those of a zip.

    Our first member's name counts too, so that damage before it is reported as damage.
    """
    return head.startswith(ZIP_MAGIC) or head.startswith(_FIRST_NAME, HEADER_SIZE - 4)


def new_hmac(key: Key) -> hmac.HMAC:
    if not isinstance(key, (str, bytes, bytearray)):
        raise TypeError(f"key must be bytes or a string, not {type(key).__name__}")
    if not key:
        raise ValueError("key is empty, and so would prove nothing")
    return hmac.new(key.encode() if isinstance(key, str) else key, digestmod="sha256")


def signature(digest: hmac.HMAC) -> bytes:
    return SIGNATURE_LABEL + digest.hexdigest().encode()


def damaged(how: str) -> LoadError:
    return LoadError(f"the archive is damaged: {printable(how)}")
