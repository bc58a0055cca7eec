"""A local path that stands for a file or folder anywhere, and takes its place only when whole."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from safepickle.errors import add_note
from safepickle.files import replacing
from safepickle.imports import public

_URL = re.compile(r"[A-Za-z][A-Za-z0-9+.-]+(://|::.*://)")


@public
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
    return system, path if _has_query(system, path) else path.rstrip("/")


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
    if replacing.is_written_in_place(path):
        yield path
        return
    target = os.path.realpath(path)  # a link stays a link
    if os.path.exists(target) and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), path)
    folder, name = os.path.split(target)
    try:
        scratch = tempfile.mkdtemp(prefix=".safepickle-", dir=folder)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, path) from None
    if os.path.islink(path):  # writers go by its suffix, and readers look beside it
        folder, name = os.path.realpath(os.path.dirname(path)), os.path.basename(path)
    local = os.path.join(scratch, name)
    with _staged(scratch, local, path) as finished:
        yield local
        places = {entry: os.path.join(folder, entry) for entry in finished()}
        replacing.move_all(scratch, places | {name: target})


@contextlib.contextmanager
def _staged(scratch: str, local: str, destination: str) -> Iterator[Callable[[], list[str]]]:
    """Removes `scratch`, unless it has a finished copy that did not reach its destination."""
    keep = False

    def finished() -> list[str]:
        """The names that the block wrote. `local` is last, since it may refer to the rest."""
        nonlocal keep, local
        name = os.path.basename(local)
        beside = sorted(set(os.listdir(scratch)) - {name})
        if os.path.exists(local):
            keep = True
            return [*beside, name]
        if beside:  # such as the file of a writer that adds a suffix
            keep, local = True, os.path.join(scratch, beside[0])
        raise FileNotFoundError(
            f"the block wrote nothing at the path it was given, so {destination} is unchanged"
        )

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
    """Add `note` to an error's message if possible, since some hosts do not show notes."""
    if isinstance(error, OSError) and error.strerror:
        error.strerror = f"{error.strerror} ({note})"
    elif len(error.args) == 1 and isinstance(error.args[0], str):
        error.args = (f"{error.args[0]} ({note})",)
    if note not in str(error):
        add_note(error, note)


@contextlib.contextmanager
def _download(system: Any, path: str) -> Iterator[str]:
    # Windows cannot remove a file that is still mapped.
    with tempfile.TemporaryDirectory(prefix="safepickle-", ignore_cleanup_errors=True) as scratch:
        local = os.path.join(scratch, _base_name(system, path))
        system.invalidate_cache()  # another process may have written since the last listing
        # A presigned address is good for one method, and perhaps for one request.
        if _has_query(system, path) or system.info(path)["type"] != "directory":
            system.get_file(path, local)
        else:
            os.mkdir(local)
            for remote in system.find(path):
                if not remote.endswith("/"):  # some stores mark a folder with such an object
                    system.get_file(remote, _place_within(local, remote[len(path) :]))
        yield local


def _place_within(folder: str, key: str) -> str:
    parts = key.replace(os.sep, "/").split("/")
    # On Windows a backslash divides a path too, and a colon names a drive or a file's stream.
    if ".." in parts or (os.name == "nt" and ":" in key):
        raise ValueError(f"the stored name {key!r} leads out of its folder")
    place = os.path.join(folder, *filter(None, parts))
    os.makedirs(os.path.dirname(place), exist_ok=True)
    return place


@contextlib.contextmanager
def _upload(system: Any, path: str, url: str) -> Iterator[str]:
    scratch = tempfile.mkdtemp(prefix="safepickle-")
    local = os.path.join(scratch, _base_name(system, path))
    parent = path.rpartition("/")[0]
    with _staged(scratch, local, url) as finished:
        yield local
        *beside, _ = finished()
        tops = [(os.path.join(scratch, name), f"{parent}/{name}") for name in beside]
        entries = [entry for top in [*tops, (local, path)] for entry in _entries(*top, ())]
        system.invalidate_cache()
        for source, remote in entries:
            if os.path.isdir(source) and system.isfile(remote):
                raise NotADirectoryError(errno.ENOTDIR, "a file is stored under that name", remote)
        _make_folder(system, parent)
        for source, remote in entries:
            if os.path.isdir(source):
                _make_folder(system, remote)
            else:
                system.put_file(source, remote)


def _entries(local: str, remote: str, above: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """Each file and folder to upload, with its place in the store. Links are followed."""
    os.stat(local)  # a broken link fails before anything is uploaded
    yield local, remote
    if os.path.isdir(local):
        real = os.path.realpath(local)
        if real in above:
            raise OSError(errno.ELOOP, "a link leads to a folder that it is in", local)
        for name in sorted(os.listdir(local)):
            yield from _entries(os.path.join(local, name), f"{remote}/{name}", (*above, real))


def _has_query(system: Any, path: str) -> bool:
    return "?" in path and "http" in _protocols(system)


def _base_name(system: Any, path: str) -> str:
    """The file name for a local copy. It keeps the suffix, by which writers choose a format."""
    name = (path.partition("?")[0] if _has_query(system, path) else path).rpartition("/")[2]
    if os.name == "nt":
        name = re.sub(r'[\\:*?"<>|]', "_", name)
    return "data" if name in ("", ".", "..") else name
