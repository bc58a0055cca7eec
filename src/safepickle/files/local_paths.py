"""A local path that stands for a file or folder anywhere, and takes its place only when whole."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import stat
import tempfile
from collections.abc import Iterator
from typing import Any

from safepickle.errors import add_note

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(://|::.*://)")


@contextlib.contextmanager
def local_path(
    url: str | os.PathLike[str], mode: str = "r", **storage_options: Any
) -> Iterator[str]:
    """Give a reader or writer that knows only local paths one for `url`, a file or a folder.

    Mode "r" downloads it. Mode "w" gives a path where nothing is yet, and what the block leaves
    there replaces `url` if the block ends cleanly. `storage_options` go to fsspec.
    """
    if mode not in ("r", "w", "rb", "wb"):
        raise ValueError(f"mode must be 'r' or 'w', not {mode!r}")
    location = os.fsdecode(url)
    if not location:
        raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), location)
    reading = mode[0] == "r"
    if _URL.match(location):
        system, path = _file_system(location, storage_options)
        if "file" not in _protocols(system):
            with _download(system, path) if reading else _upload(system, path, location) as local:
                yield local
            return
        location = path
        if not reading:
            _make_folder(system, os.path.dirname(path))
    with _read_here(location) if reading else _write_here(location) as local:
        yield local


def _file_system(url: str, options: dict[str, Any]) -> tuple[Any, str]:
    try:
        from fsspec.core import url_to_fs
    except ModuleNotFoundError as error:
        add_note(error, "safepickle reads and writes URLs through fsspec: pip install fsspec")
        raise
    # fsspec keeps instances for each process, so a forked worker gets one of its own.
    system, path = url_to_fs(url, **options)
    return system, path.rstrip("/")


def _make_folder(system: Any, path: str) -> None:
    if path and not system.async_impl:  # an object store needs none, and might make a bucket
        system.makedirs(path, exist_ok=True)


def _protocols(system: Any) -> tuple[str, ...]:
    return (system.protocol,) if isinstance(system.protocol, str) else tuple(system.protocol)


@contextlib.contextmanager
def _read_here(path: str) -> Iterator[str]:
    os.stat(path)
    yield path


@contextlib.contextmanager
def _write_here(path: str) -> Iterator[str]:
    if os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path)):
        yield path  # a pipe or a device is written to, never replaced
        return
    target = os.path.realpath(path)  # a link stays a link
    if os.path.exists(target) and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
    folder, name = os.path.split(target)
    try:
        scratch = tempfile.mkdtemp(prefix=".safepickle-", dir=folder)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, path) from None
    local = os.path.join(scratch, name)
    with _staged(scratch, local, path) as finished:
        yield local
        finished()
        _move(local, target)


@contextlib.contextmanager
def _staged(scratch: str, local: str, destination: str) -> Iterator[Any]:
    """Removes `scratch`, unless it has a finished copy that did not reach its destination."""
    keep = False

    def finished() -> None:
        nonlocal keep
        if not os.path.exists(local):
            raise FileNotFoundError(
                f"the block wrote nothing at the path it was given, so {destination} is unchanged"
            )
        keep = True

    try:
        yield finished
        keep = False
    except BaseException as error:
        if keep:
            _say_where(error, f"{destination} was not written; the finished copy is at {local}")
        raise
    finally:
        if not keep:
            shutil.rmtree(scratch)


def _say_where(error: BaseException, note: str) -> None:
    """In the message where that can be done, since a task's error may be shown without notes."""
    if isinstance(error, OSError) and error.strerror:
        error.strerror = f"{error.strerror} ({note})"
    elif len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]} ({note})",)
    if note not in str(error):
        add_note(error, note)


def _move(local: str, target: str) -> None:
    if os.path.exists(target) and os.path.isdir(target) == os.path.isdir(local):
        os.chmod(local, stat.S_IMODE(os.stat(target).st_mode))
    if not (os.path.isdir(local) and os.path.isdir(target)):
        os.replace(local, target)
        return
    for name in os.listdir(local):  # other tasks may be adding their parts to the same folder
        _move(os.path.join(local, name), os.path.join(target, name))


@contextlib.contextmanager
def _download(system: Any, path: str) -> Iterator[str]:
    with tempfile.TemporaryDirectory(prefix="safepickle-") as scratch:
        local = os.path.join(scratch, _base_name(path))
        system.invalidate_cache()  # another process may have written since the last listing
        if system.info(path)["type"] != "directory":
            system.get_file(path, local)
        else:
            os.mkdir(local)
            for remote in system.find(path):
                if not remote.endswith("/"):  # some stores mark a folder with such an object
                    system.get_file(remote, _place_within(local, remote[len(path) :]))
        yield local


def _place_within(folder: str, key: str) -> str:
    parts = key.split("/")
    if ".." in parts:
        raise ValueError(f"the stored name {key!r} leads out of its folder")
    place = os.path.join(folder, *filter(None, parts))
    os.makedirs(os.path.dirname(place), exist_ok=True)
    return place


@contextlib.contextmanager
def _upload(system: Any, path: str, url: str) -> Iterator[str]:
    scratch = tempfile.mkdtemp(prefix="safepickle-")
    local = os.path.join(scratch, _base_name(path))
    with _staged(scratch, local, url) as finished:
        yield local
        finished()
        if not os.path.isdir(local):
            _make_folder(system, path.rpartition("/")[0])
            system.put_file(local, path)
        for folder, _, names in os.walk(local):
            inner = os.path.relpath(folder, local).replace(os.sep, "/")
            remote = path if inner == "." else f"{path}/{inner}"
            _make_folder(system, remote)
            for name in sorted(names):
                system.put_file(os.path.join(folder, name), f"{remote}/{name}")


def _base_name(path: str) -> str:
    """Writers choose a format by the suffix, so the local copy keeps the name."""
    name = path.rpartition("/")[2]
    return "data" if name in ("", ".", "..") else name
