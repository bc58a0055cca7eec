"""Putting a finished file or folder in the place of another on a local disk, losing nothing."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import stat
import threading
import warnings
from collections.abc import Iterator

_DESCRIPTORS = re.compile(r"/dev/fd|/proc/\d+(/task/\d+)?/fd")
_MOST_LINKS = 40
_CANNOT_SYNC = errno.EINVAL, errno.ENOTSUP  # from a pipe, and from some file systems
_SECONDS_BETWEEN_SYNCS = 0.02


def is_written_in_place(path: str) -> bool:
    """A pipe, a device, or a name such as /dev/stdout for a file that a process has open."""
    if os.path.exists(path) and not os.path.isfile(path):
        return not os.path.isdir(path)
    for _ in range(_MOST_LINKS):
        folder = os.path.realpath(os.path.dirname(path))
        if _DESCRIPTORS.fullmatch(folder):
            return True
        if not os.path.islink(path):
            break
        path = os.path.join(folder, os.readlink(path))
    return False


def move_all(scratch: str, places: dict[str, str]) -> None:
    """Move each named entry of `scratch` to its place, in order, once all are on the disk."""
    for parent, folders, files in os.walk(scratch):
        for path in (os.path.join(parent, name) for name in folders + files):
            if os.path.islink(path):
                _repoint(path, scratch, places)
            elif os.path.isfile(path) or os.path.isdir(path):
                _sync(path)
    for name, place in places.items():
        _move(os.path.join(scratch, name), place)
    for folder in set(map(os.path.dirname, places.values())):
        _sync(folder)


def _repoint(link: str, scratch: str, places: dict[str, str]) -> None:
    """Point a link into the scratch folder at its target's final place, or it would dangle."""
    target = os.readlink(link)
    name, separator, rest = target.removeprefix(scratch + os.sep).partition(os.sep)
    if target.startswith(scratch + os.sep) and name in places:
        os.unlink(link)
        os.symlink(places[name] + separator + rest, link)


def _move(local: str, target: str) -> None:
    if os.path.islink(local):
        os.replace(local, target)
    elif not os.path.isdir(local):
        if os.path.isfile(target):
            _keep_access(local, target)
        os.replace(local, target)
    elif os.path.isdir(target) or not _became(local, target):
        for name in os.listdir(local):  # other tasks may be adding their parts to the same folder
            _move(os.path.join(local, name), os.path.join(target, name))
        _sync(target)


def _became(local: str, target: str) -> bool:
    """Rename a folder, unless another task has just made one of that name."""
    try:
        os.rename(local, target)
    except OSError:
        if not os.path.isdir(target):
            raise
        return False
    return True


def _keep_access(local: str, target: str) -> None:
    old, new = os.stat(target), os.stat(local)
    if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
        try:
            os.chown(local, -1, old.st_gid)  # any member of the group may do this much
            os.chown(local, old.st_uid, -1)
        except OSError as error:
            message = f"{target} gets a new owner or group: {error.strerror}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
    os.chmod(local, stat.S_IMODE(old.st_mode))  # last, since chown clears the setuid bit


@contextlib.contextmanager
def syncing_meanwhile(descriptor: int) -> Iterator[None]:
    """Keeps the disk at work while the block writes, so that the last sync has little to do."""
    done = threading.Event()
    errors: list[OSError] = []

    def work() -> None:
        try:
            while not done.wait(_SECONDS_BETWEEN_SYNCS):
                os.fsync(descriptor)
        except OSError as error:
            errors.append(error)

    thread = threading.Thread(target=work, name="safepickle-sync", daemon=True)
    with contextlib.suppress(RuntimeError):  # where no thread can start, the last sync does it all
        thread.start()
    try:
        yield
    finally:
        done.set()
        if thread.is_alive():
            thread.join()
    if errors and errors[0].errno not in _CANNOT_SYNC:
        raise errors[0]  # the system reports a lost write only once


def _sync(path: str) -> None:
    # Windows opens no folder, and a folder for uploads may be closed to readers.
    with contextlib.suppress(PermissionError):
        descriptor = os.open(path, os.O_RDWR if os.name == "nt" else os.O_RDONLY)
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in _CANNOT_SYNC:
                raise
        finally:
            os.close(descriptor)
