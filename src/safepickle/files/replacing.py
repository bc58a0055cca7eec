"""Putting a finished file or folder in the place of another on a local disk, losing nothing."""

from __future__ import annotations

import contextlib
import enum
import errno
import filecmp
import os
import re
import shutil
import stat
import sys
import tempfile
import threading
import warnings
from collections.abc import Iterator
from pathlib import Path

SCRATCH_PREFIX = ".safepickle-"
_DESCRIPTORS = re.compile(r"/dev/fd|/proc/\d+(/task/\d+)?/fd")
_MOST_LINKS = 40
_CANNOT_SYNC = errno.EINVAL, errno.ENOTSUP  # from a pipe, and from some file systems
_SECONDS_BETWEEN_SYNCS = 0.02
_ACCESS_LISTS = "system.posix_acl_access", "system.posix_acl_default", "system.nfs4_acl"


class Policy(enum.Enum):
    """What a new folder does about the other files of the folder that is in its place."""

    WRITE = "is refused"
    REPLACE = "removes them"
    ADD = "joins them, and is refused if a name is taken by other content"
    OVERWRITE = "joins them, and replaces those of the same name"

    @property
    def adds(self) -> bool:
        return self in (Policy.ADD, Policy.OVERWRITE)


def refusal(number: int, path: str) -> OSError:
    """The error that the system gives for this number, such as an IsADirectoryError."""
    return OSError(number, os.strerror(number), path)


def other_files(example: str) -> OSError:
    reason = (
        "the folder has other files, which would be mixed with the new ones. "
        "Pass replace=True to remove them, or mode 'a' to add to them"
    )
    return FileExistsError(errno.EEXIST, reason, example)


def no_appending(path: str) -> OSError:
    reason = "mode 'a' adds parts to a folder, and cannot add to a file. Mode 'w' replaces one"
    return FileExistsError(errno.EEXIST, reason, path)


def part_is_taken(path: str) -> OSError:
    reason = (
        "a part of this name is there already, with other content. "
        "Give the new part another name, or pass replace=True to overwrite it"
    )
    return FileExistsError(errno.EEXIST, reason, path)


def check_not_in_use(folder: str) -> None:
    """Refuse to replace the folder that this process is in, which would be left in none."""
    with contextlib.suppress(FileNotFoundError):  # it is in none already
        if Path.cwd().resolve().is_relative_to(folder):
            reason = "the working directory is in this folder. Change to another to replace it"
            raise OSError(errno.EBUSY, reason, folder)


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


def move_all(scratch: str, places: dict[str, str], policy: Policy) -> None:
    """Move each named entry of `scratch` to its place, in order, once all are on the disk."""
    for name, place in places.items():
        _check(os.path.join(scratch, name), place, policy)
    for parent, folders, files in os.walk(scratch):
        for path in (os.path.join(parent, name) for name in folders + files):
            if os.path.islink(path):
                _repoint(path, scratch, places)
            elif os.path.isfile(path) or os.path.isdir(path):
                _sync(path)
    for name, place in places.items():
        _move(os.path.join(scratch, name), place, policy)
    for folder in set(map(os.path.dirname, places.values())):
        _sync(folder)


def _repoint(link: str, scratch: str, places: dict[str, str]) -> None:
    """Point a link into the scratch folder at its target's final place, or it would dangle."""
    target = os.readlink(link)
    name, separator, rest = target.removeprefix(scratch + os.sep).partition(os.sep)
    if target.startswith(scratch + os.sep) and name in places:
        os.unlink(link)
        os.symlink(places[name] + separator + rest, link)


def _is_real_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)


def _check(local: str, target: str, policy: Policy) -> None:
    """Raise, before anything has moved, if `local` may not take the place of `target`."""
    if not _is_real_folder(local):
        if _is_real_folder(target):
            raise refusal(errno.EISDIR, target)
        if policy is Policy.ADD and os.path.lexists(target):
            _check_same(local, target)
        return
    if not os.path.lexists(target):
        return
    if not os.path.isdir(target):
        raise refusal(errno.ENOTDIR, target)
    if policy is Policy.REPLACE:
        check_not_in_use(target)
        return
    names = os.listdir(local)
    if policy is Policy.WRITE:
        for name in sorted(set(os.listdir(target)).difference(names)):
            if _holds_a_file(other := os.path.join(target, name)):
                raise other_files(other)
    for name in names:
        _check(os.path.join(local, name), os.path.join(target, name), policy)


def _check_same(local: str, target: str) -> None:
    are_links = os.path.islink(local) and os.path.islink(target)
    if are_links and os.readlink(local) == os.readlink(target):
        return
    are_files = os.path.isfile(local) and os.path.isfile(target)
    if not (are_files and filecmp.cmp(local, target, shallow=False)):
        raise part_is_taken(target)


def _holds_a_file(path: str) -> bool:
    if not _is_real_folder(path):
        return True
    return any(_holds_a_file(os.path.join(path, name)) for name in os.listdir(path))


def _move(local: str, target: str, policy: Policy) -> None:
    if policy is Policy.ADD and not _is_real_folder(local):
        try:
            _create(local, target)
        except FileExistsError:
            _check_same(local, target)
    elif not _is_real_folder(local):
        _keep_access(local, target)
        os.replace(local, target)
    elif os.path.isdir(target) or not _became(local, target):
        if policy is Policy.REPLACE:
            _swap(local, target)
            return
        _check(local, target, policy)  # another task may have made the folder since the first check
        inside = policy if policy.adds else Policy.OVERWRITE
        for name in os.listdir(local):
            _move(os.path.join(local, name), os.path.join(target, name), inside)
        _sync(target)


def _create(local: str, target: str) -> None:
    """Put a file or link at a free name. Of tasks that race for it, only one succeeds."""
    if os.path.islink(local):
        os.symlink(os.readlink(local), target)
        return
    try:
        os.link(local, target)
    except OSError:  # some disks have no hard links. If the name is taken, this raises too
        Path(target).touch(exist_ok=False)
        os.replace(local, target)


def _swap(local: str, target: str) -> None:
    """Put a folder in the place of another, which is removed only once the new one is there.

    A kill between the two renames leaves the old folder in `.safepickle-old-*`.
    """
    for parent, _, files in os.walk(local, topdown=False):
        for path in [*(os.path.join(parent, name) for name in files), parent]:
            _keep_access(path, target + path.removeprefix(local))
    folder, name = os.path.split(target)
    aside = tempfile.mkdtemp(prefix=f"{SCRATCH_PREFIX}old-", dir=folder)
    old = os.path.join(aside, name)
    try:
        os.rename(target, old)
        os.rename(local, target)
    except BaseException:
        if os.path.lexists(old):
            os.rename(old, target)
        os.rmdir(aside)
        raise
    _sync(folder)
    try:
        shutil.rmtree(aside)
    except OSError as error:
        message = f"{target} was replaced, but some of the old one is left in {aside}: {error}"
        warnings.warn(message, RuntimeWarning, stacklevel=1)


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
    """Give `local` the owner, access list and mode of what it replaces, if that is of its kind."""
    if not os.path.exists(target):
        return
    old, new = os.stat(target), os.lstat(local)
    if stat.S_IFMT(old.st_mode) != stat.S_IFMT(new.st_mode):
        return
    if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
        try:
            os.chown(local, -1, old.st_gid)  # any member of the group may do this much
            os.chown(local, old.st_uid, -1)
        except OSError as error:
            message = f"{target} gets a new owner or group: {error.strerror}"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
    _keep_access_lists(local, target)
    os.chmod(local, stat.S_IMODE(old.st_mode))  # last, since chown clears the setuid bit


def _keep_access_lists(local: str, target: str) -> None:
    """Copy the access control lists. The mode alone would give the group the rights of the mask."""
    if sys.platform == "linux":
        for name in _ACCESS_LISTS:
            old, new = _attribute(target, name), _attribute(local, name)
            if old is None and new is not None:  # it came from the folder's default list
                os.removexattr(local, name)
            elif old is not None and old != new:
                os.setxattr(local, name, old)


def _attribute(path: str, name: str) -> bytes | None:
    try:
        return os.getxattr(path, name)
    except OSError as error:
        if error.errno not in (errno.ENODATA, errno.ENOTSUP):
            raise
        return None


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
