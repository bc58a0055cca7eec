"""The pool's descriptors, which a forked child must not keep open.

A stray copy would hide the end of a worker or of the parent, or pin shared memory.
"""

from __future__ import annotations

import contextlib
import os
import socket
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

T = TypeVar("T")

_private: weakref.WeakSet[Any] = weakref.WeakSet()
_forking = threading.local()


def private(resource: T) -> T:
    """Have `resource` closed in every forked child."""
    _private.add(resource)
    return resource


@contextlib.contextmanager
def keep_in_child(resources: tuple[Any, ...]) -> Iterator[None]:
    """The child that this thread forks meanwhile keeps these."""
    _forking.kept = resources
    try:
        yield
    finally:
        _forking.kept = ()


class Descriptor:
    """Owns a file descriptor, and closes it when dropped."""

    __slots__ = ("__weakref__", "fd")

    def __init__(self, fd: int) -> None:
        self.fd = fd
        private(self)

    def detach(self) -> int:
        fd, self.fd = self.fd, -1
        return fd

    def close(self, close: Any = os.close) -> None:  # `os` may be gone at the interpreter's end
        if (fd := self.detach()) >= 0:
            close(fd)

    __del__ = close


def socket_pair() -> tuple[socket.socket, socket.socket]:
    one, other = socket.socketpair()
    return private(one), private(other)


def make_room(count: int) -> None:
    """Raise the soft limit on open files, where `count` more would take over half of it."""
    if sys.platform != "win32":
        import resource

        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if 0 <= soft < 2 * count:
            wanted = soft + count if hard < 0 else min(soft + count, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def _close_in_child() -> None:
    kept, _forking.kept = getattr(_forking, "kept", ()), ()
    for resource in list(_private):
        if resource not in kept:
            resource.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
