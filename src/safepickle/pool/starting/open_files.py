"""What a fork would share of this process's descriptors, and the files that a worker flushes."""

from __future__ import annotations

import contextlib
import errno
import functools
import gc
import io
import itertools
import operator
import os
import socket
import stat
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from safepickle.introspect import collector
from safepickle.pool.backends import LIBRARIES
from safepickle.pool.transport import descriptors

_FOLDER = "/proc/self/fd"
_IS_LISTED = sys.platform == "linux" and os.path.isdir(_FOLDER)
_HARMLESS_DEVICES = (
    "/dev/null",
    "/dev/zero",
    "/dev/random",
    "/dev/urandom",
    "/dev/tty",
    "/dev/pts/",
)
BUFFERED = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
_examined: set[tuple[int, int]] = set()  # descriptors, each with its inode
_writers: weakref.WeakSet[Any] = weakref.WeakSet()


class OpenFiles:
    """This process's descriptors, just before a fork. `obstacle` names one that is unsafe."""

    def __init__(self) -> None:
        self.obstacle: str | None = None
        # Where each worker opens a file again, by descriptor, device, inode and access mode.
        self._positions: dict[tuple[int, int, int, int], int] = {}
        self._seekers: list[weakref.ref[io.FileIO]] = []
        self._objects: list[Any] | None = None
        for fd, status in _descriptors().items():
            with _unless_closed():
                if (what := self._consider(fd, status)) and not self.obstacle:
                    self.obstacle = f"descriptor {fd} is {what}"
        self._objects = None
        flush()  # or each worker would write the parent's pending bytes again

    def _consider(self, fd: int, status: os.stat_result) -> str | None:
        mode, path = status.st_mode, os.readlink(f"{_FOLDER}/{fd}")
        if _is_file(status, path):
            return self._consider_file(fd, status, path)
        if stat.S_ISCHR(mode) or stat.S_ISDIR(mode):
            is_harmless = stat.S_ISDIR(mode) or path.startswith(_HARMLESS_DEVICES)
            return None if is_harmless else f"the device {path}"
        if not (stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)):
            return f"{path}, as an event loop has"
        # Python makes no pipe inheritable, so whoever started this process has left it there.
        if (stat.S_ISFIFO(mode) and os.get_inheritable(fd)) or fd in _kept_by_multiprocessing():
            return None
        connections = [library.connection.Connection for library in LIBRARIES]
        if any(end._handle == fd for end in self._instances(connections)) and _is_unnamed(fd, mode):
            return None  # a Pipe or a Queue, which is made to be shared
        return "an open pipe" if stat.S_ISFIFO(mode) else "an open socket"

    def _consider_file(self, fd: int, status: os.stat_result, path: str) -> str | None:
        details = _details(fd)
        flags, position = int(details[b"flags"], 8), int(details[b"pos"])
        access, appends = flags & os.O_ACCMODE, flags & os.O_APPEND
        owners = []
        if access != os.O_RDONLY:
            _writers.update(f for f in self._instances(BUFFERED) if _descriptor_of(f) == fd)
            flush()
            position = os.lseek(fd, 0, os.SEEK_CUR)
            owners = [f for f in self._instances([io.FileIO]) if _descriptor_of(f) == fd]
        is_behind = access == os.O_RDWR and (appends or position < os.fstat(fd).st_size)
        if access == os.O_RDONLY or (is_behind and owners):
            self._positions[fd, status.st_dev, status.st_ino, access] = position
            if not os.access(f"{_FOLDER}/{fd}", os.R_OK, effective_ids=True):
                return f"{path}, which cannot be opened again"
        elif not appends:
            self._seekers += map(weakref.ref, owners)
        if b"lock" in details:
            return f"{path}, which this process has locked"
        if access == os.O_RDWR and not (appends or owners or _is_mapped(status)):
            return f"{path}, which a library keeps open, as for a database"
        return None

    def _instances(self, classes: Iterable[type]) -> list[Any]:
        """The search of the heap is made once, and only if some descriptor calls for it."""
        if self._objects is None:
            connections = (library.connection.Connection for library in LIBRARIES)
            self._objects = _find((*BUFFERED, io.FileIO, *connections), _every_object())
        return [obj for obj in self._objects if issubclass(type(obj), tuple(classes))]

    def adopt(self) -> None:
        """In a worker: read at a position of its own, and write where the parent does."""
        import fcntl

        for fd, status in _descriptors().items():  # another thread may have opened some since
            with _unless_closed():
                access = fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
                key = fd, status.st_dev, status.st_ino, access
                if key in self._positions:
                    _open_again(fd, self._positions[key])
                elif access == os.O_RDONLY and _is_file(status, os.readlink(f"{_FOLDER}/{fd}")):
                    details = _details(fd)
                    if b"lock" not in details:  # a fork hook's, which closing would release
                        _open_again(fd, int(details[b"pos"]))
        for file in filter(None, (reference() for reference in self._seekers)):
            vars(file)["seek"] = functools.partial(_seek_alone, weakref.proxy(file))


def _is_file(status: os.stat_result, path: str) -> bool:
    return stat.S_ISREG(status.st_mode) and not path.startswith("anon_inode")


def _details(fd: int) -> dict[bytes, bytes]:
    with open(f"/proc/self/fdinfo/{fd}", "rb") as file:
        return dict(line.split(b":", 1) for line in file)


def _seek_alone(file: io.FileIO, offset: int, whence: int = os.SEEK_SET, /) -> int:
    """A worker that picks a place in a file would move everyone else's position."""
    if whence == os.SEEK_SET or (whence == os.SEEK_END and offset):
        del file.seek
        _open_again(file.fileno(), 0)
        return file.seek(offset, whence)
    return os.lseek(file.fileno(), offset, whence)


def _open_again(fd: int, position: int) -> None:
    import fcntl

    try:
        own = os.open(f"{_FOLDER}/{fd}", fcntl.fcntl(fd, fcntl.F_GETFL) & _KEPT_FLAGS)
    except PermissionError:  # only where the user has asked for a fork in spite of it
        return
    except ProcessLookupError:  # a file under /proc, whose process has ended
        return
    if position:
        os.lseek(own, position, os.SEEK_SET)
    os.dup2(own, fd, os.get_inheritable(fd))
    os.close(own)


_KEPT_FLAGS = os.O_RDWR | os.O_WRONLY | os.O_APPEND


def _descriptors() -> dict[int, os.stat_result]:
    """All but the standard streams and the pools' own. None where the system does not list them."""
    listed = set(map(int, os.listdir(_FOLDER))) if _IS_LISTED else set()
    found = {}
    for fd in sorted(listed - {0, 1, 2} - descriptors.private_numbers()):
        with _unless_closed():
            found[fd] = os.fstat(fd)
    return found


@contextlib.contextmanager
def _unless_closed() -> Iterator[None]:
    """Another thread, or the collector, may close a descriptor, and a pipe may get its number."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.EBADF, errno.ENOENT, errno.ESPIPE, errno.ENOTSOCK):
            raise


def _kept_by_multiprocessing() -> set[int | None]:
    """The descriptors that either library keeps for itself, and sees to after a fork."""
    found: set[int | None] = set()
    for library in LIBRARIES:
        if tracker := sys.modules.get(f"{library.__name__}.resource_tracker"):
            found.add(tracker._resource_tracker._fd)
        if managers := sys.modules.get(f"{library.__name__}.managers"):
            connections = (
                vars(own).get("connection")
                for own, _ in managers.BaseProxy._address_to_local.values()
            )
            found.update(connection._handle for connection in connections if connection)
        for child in library.process._children:
            found.update(getattr(getattr(child._popen, "finalizer", None), "_args", None) or ())
        found.add(getattr(library.parent_process(), "_sentinel", None))
    return found


def _is_unnamed(fd: int, mode: int) -> bool:
    """Whether a descriptor is an end of a pipe or a socket pair, and no connection to a server."""
    if stat.S_ISFIFO(mode):
        return True
    is_blocking = os.get_blocking(fd)
    with socket.socket(fileno=os.dup(fd)) as end:
        os.set_blocking(fd, is_blocking)  # which a default timeout has just changed
        return end.family == socket.AF_UNIX and not (end.getsockname() or end.getpeername())


def _is_mapped(status: os.stat_result) -> bool:
    """Whether the descriptor is the one that an `mmap` keeps."""
    with open("/proc/self/maps", "rb") as file:
        return any(int(line.split()[4]) == status.st_ino for line in file)


def _every_object() -> list[Any]:
    """The collector lists no frozen object, and scripts freeze them all before a fork."""
    objects = collector.all_objects()
    if not any(map(operator.is_, objects, itertools.repeat(sys.modules))):
        gc.unfreeze()
        objects = collector.all_objects()
        gc.freeze()
    return objects


def _find(classes: tuple[type, ...], objects: list[Any]) -> list[Any]:
    kinds = list(classes)
    for kind in kinds:  # it grows
        kinds += type.__subclasses__(kind)
    wanted = map(set(map(id, kinds)).__contains__, map(id, map(type, objects)))
    return list(itertools.compress(objects, wanted))


def _descriptor_of(file: Any) -> int | None:
    """None unless it is open, and leads straight to a descriptor."""
    try:
        for layer, inner in ((io.TextIOWrapper, "buffer"), (BUFFERED[1:], "raw")):
            if issubclass(type(file), layer):
                file = getattr(file, inner)
        return file.fileno() if issubclass(type(file), io.FileIO) else None
    except ValueError:  # it is closed, or another thread is still opening it
        return None


def note_writers() -> None:
    """In a worker: find the files that an import, the initializer or a task has left open."""
    modes = {(fd, status.st_ino): status.st_mode for fd, status in _descriptors().items()}
    news = [
        fd for (fd, _), mode in modes.items() if (fd, _) not in _examined and stat.S_ISREG(mode)
    ]
    _examined.clear()
    _examined.update(modes)
    fds = set()
    for fd in news:
        with _unless_closed():
            if os.lstat(f"{_FOLDER}/{fd}").st_mode & stat.S_IWUSR:
                fds.add(fd)
    if fds := fds - set(map(_descriptor_of, _writers)):
        _writers.update(
            f for f in _find(BUFFERED, collector.all_objects()) if _descriptor_of(f) in fds
        )


def next_descriptor() -> int:
    """The number that a new one would get. It is a quick sign that a file was left open."""
    try:
        os.close(fd := os.dup(2))
    except OSError:  # there is no room, or no standard error
        return -1
    return fd


def flushed_later(make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    """Loads a file that a worker must flush after each task."""
    file = make(*arguments)
    _writers.add(file)
    return file


def flush() -> None:
    for file in list(_writers) if _writers else ():
        if _descriptor_of(file) is not None:
            with contextlib.suppress(ValueError):  # another thread is opening or closing it
                file.flush()
