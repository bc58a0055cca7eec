"""Windows sends no descriptor over a socket. The parent puts a handle into the worker instead."""

from __future__ import annotations

import os
import sys
from multiprocessing import reduction
from typing import Any

from safepickle.pool.transport.descriptors import Descriptor
from safepickle.pool.transport.payloads import attached

assert sys.platform == "win32"

import _winapi  # noqa: E402
import msvcrt  # noqa: E402


class Handle(Descriptor):
    """Owns a handle in place of a file descriptor, which a lock cannot have."""

    __slots__ = ()

    def open_again(self) -> int:
        return msvcrt.open_osfhandle(reduction.duplicate(self.fd), os.O_NOINHERIT)

    def close(self, close: Any = _winapi.CloseHandle) -> None:
        Descriptor.close(self, close)

    __del__ = close


def hold(handle: int) -> Handle:
    """A duplicate, which outlasts the program's own."""
    return Handle(reduction.duplicate(handle))


def give(descriptor: Descriptor, process: int) -> int:
    """The number of a duplicate that belongs to another process."""
    is_file = not isinstance(descriptor, Handle)
    handle = msvcrt.get_osfhandle(descriptor.fd) if is_file else descriptor.fd
    try:
        return reduction.duplicate(handle, process)
    except PermissionError:  # it has ended, and will never read the number
        return 0


def attached_handle(index: int) -> int:
    """A new handle for one that came beside the payload that is being loaded."""
    return reduction.duplicate(attached(index).fd)
