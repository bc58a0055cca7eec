"""The pool's descriptors, which a forked child must not keep open.

A stray copy would hide the end of a worker or of the parent, or pin shared memory.
"""

from __future__ import annotations

import _socket
import contextlib
import os
import socket
import sys
import threading
import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

if sys.platform != "win32":
    import resource

T = TypeVar("T")

_private: weakref.WeakSet[Any] = weakref.WeakSet()
_forking = threading.local()


def private(owner: T) -> T:
    """Have `owner` closed in every forked child."""
    _private.add(owner)
    return owner


def private_numbers() -> set[int]:
    numbers = set()
    for owner in list(_private):
        with contextlib.suppress(OSError, ValueError):  # it is closed
            numbers.add(owner.fd if isinstance(owner, Descriptor) else owner.fileno())
    return numbers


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

    def open_again(self) -> int:
        """A new file descriptor, which the caller owns."""
        return os.dup(self.fd)

    def detach(self) -> int:
        fd, self.fd = self.fd, -1
        return fd

    def close(self, close: Any = os.close) -> None:  # `os` may be gone at the interpreter's end
        if (fd := self.detach()) >= 0:
            close(fd)

    __del__ = close


def socket_pair() -> tuple[socket.socket, socket.socket]:
    one, other = socket.socketpair()
    if one.family in (socket.AF_INET, socket.AF_INET6):  # as on Windows
        for end in (one, other):
            end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
    return private(one), private(other)


def local_pair() -> tuple[socket.socket, socket.socket]:
    """A pair that can carry descriptors, whatever the program has made of `socket.socketpair`."""
    one, other = (socket.socket(fileno=end.detach()) for end in _socket.socketpair())
    for end in (one, other):
        end.setblocking(True)
    return private(one), private(other)


def is_scarce(fd: int) -> bool:
    """Whether over half of the descriptors are in use, given the number of a new one."""
    return sys.platform != "win32" and 0 <= resource.getrlimit(resource.RLIMIT_NOFILE)[0] < 2 * fd


def make_room(count: int) -> bool:
    """Raise the soft limit on open files if `count` more would be scarce. Tell if they are not."""
    with open(os.devnull, "rb") as probe:
        wanted = probe.fileno() + count
    if is_scarce(wanted):
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        soft = 2 * wanted if hard < 0 else min(2 * wanted, hard)
        with contextlib.suppress(ValueError):  # macOS allows less than its hard limit says
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
    return not is_scarce(wanted)


def _close_in_child() -> None:
    kept, _forking.kept = getattr(_forking, "kept", ()), ()
    for owner in list(_private):
        if owner not in kept:
            owner.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_in_child)
