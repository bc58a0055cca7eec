"""Copying files and folders from and to one of fsspec's file systems, by the rules of a disk."""

from __future__ import annotations

import contextlib
import errno
import filecmp
import os
import re
import tempfile
from collections.abc import Iterator
from typing import Any

from safepickle.files import addresses
from safepickle.files.replacing import Policy, no_appending, other_files, part_is_taken, refusal

_Tree = dict[str, bool]  # for each path in a store, whether it is a folder
# These have no folders. An empty object whose name ends in a slash stands for one.
_MARKS_FOLDERS = {"s3", "gs"}


def protocols(system: Any) -> set[str]:
    return {system.protocol} if isinstance(system.protocol, str) else set(system.protocol)


def base_name(path: str) -> str:
    """The file name for a local copy. It keeps the suffix, by which writers choose a format."""
    name = addresses.without_query(path).rpartition("/")[2]
    if os.name == "nt":
        name = re.sub(r'[\\:*?"<>|]', "_", name)
    return "data" if name in ("", ".", "..") else name


def download(system: Any, path: str, local: str, *, only_file: bool, only_folder: bool) -> None:
    if addresses.is_web(path):  # a presigned one is good for one method, and perhaps one request
        system.get_file(path, local)
        return
    system.invalidate_cache()  # another process may have written since the last listing
    is_folder = system.info(path)["type"] == "directory"
    if only_folder and not (is_folder or _listing(system, path)):
        raise refusal(errno.ENOTDIR, path)
    if not (is_folder or only_folder):
        system.get_file(path, local)
        return
    if only_file:
        raise refusal(errno.EISDIR, path)
    os.mkdir(local)
    for remote, is_folder in _listing(system, path).items():
        place = _place_within(local, remote[len(path) :])
        os.makedirs(place if is_folder else os.path.dirname(place), exist_ok=True)
        if not is_folder:
            system.get_file(remote, place)


def _place_within(folder: str, key: str) -> str:
    parts = key.replace(os.sep, "/").split("/")
    # On Windows a backslash divides a path too, and a colon names a drive or a file's stream.
    if ".." in parts or (os.name == "nt" and ":" in key):
        raise ValueError(f"the stored name {key!r} leads out of its folder")
    return os.path.join(folder, *filter(None, parts))


def _listing(system: Any, folder: str) -> _Tree:
    """All that is below a folder. A folder that an object marks is listed with its slash too."""
    found = system.find(folder, withdirs=True, detail=True)
    return {
        name: name.endswith("/") or details.get("type") == "directory"
        for name, details in found.items()
        if name.startswith(f"{folder}/")
    }


def check_name(path: str) -> None:
    """Refuse to write where a store would keep ".." as a name, and a disk would not."""
    parts = path.split("/")
    if not addresses.is_web(path) and (".." in parts or parts[-1] == "."):
        raise OSError(errno.EINVAL, "a store does not resolve '.' or '..'", path)


def upload(system: Any, local: str, path: str, beside: list[str], policy: Policy) -> None:
    """Upload `local`, after the named entries beside it. Every refusal comes before any change."""
    parent = path.rpartition("/")[0]
    tops = {f"{parent}/{name}": os.path.join(os.path.dirname(local), name) for name in beside}
    tops[path] = local
    sources = dict(entry for top, source in tops.items() for entry in _entries(source, top, ()))
    new = {remote: os.path.isdir(source) for remote, source in sources.items()}
    old: _Tree = {}
    if not addresses.is_web(path):  # a web server has no folders to ask about
        system.invalidate_cache()
        _check_parents(system, parent)
        for top in tops:
            old |= _stored(system, top, new, policy)
    if policy.adds and old.get(path) is False and not new[path]:
        raise no_appending(path)
    clashes = [remote for remote in new if old.get(remote, new[remote]) != new[remote]]
    for remote in clashes:
        if remote in tops or policy is not Policy.REPLACE:
            raise refusal(errno.EISDIR if old[remote] else errno.ENOTDIR, remote)
    if policy is Policy.ADD:
        for remote in (name for name, is_folder in old.items() if not is_folder):
            _check_same(system, sources.pop(remote), remote)
    others = {name: is_folder for name, is_folder in old.items() if name not in new}
    if policy is Policy.WRITE and not all(others.values()):
        raise other_files(next(name for name, is_folder in others.items() if not is_folder))
    for remote in clashes:
        inside = {name: others.pop(name) for name in list(others) if name.startswith(f"{remote}/")}
        _remove(system, {remote: old[remote], **inside})
    _put(system, parent, sources)
    if policy is Policy.REPLACE:  # last, so that a failed upload has removed nothing
        _remove(system, {n: kind for n, kind in others.items() if n.rstrip("/") not in new})


def _check_same(system: Any, local: str, remote: str) -> None:
    if system.size(remote) != os.path.getsize(local):
        raise part_is_taken(remote)
    with tempfile.TemporaryDirectory(prefix="safepickle-") as scratch:
        system.get_file(remote, stored := os.path.join(scratch, "part"))
        if not filecmp.cmp(local, stored, shallow=False):
            raise part_is_taken(remote)


def _entries(local: str, remote: str, above: tuple[str, ...]) -> Iterator[tuple[str, str]]:
    """The place in the store of each file and folder, and its source. Links are followed."""
    os.stat(local)  # a broken link fails before anything is uploaded
    yield remote, local
    if os.path.isdir(local):
        real = os.path.realpath(local)
        if real in above:
            raise OSError(errno.ELOOP, "a link leads to a folder that it is in", local)
        for name in sorted(os.listdir(local)):
            yield from _entries(os.path.join(local, name), f"{remote}/{name}", (*above, real))


def _is_folder(system: Any, path: str) -> bool | None:
    """Whether a folder is stored at a path. None if nothing is, or if we may write but not look."""
    try:
        return bool(system.info(path)["type"] == "directory")
    except (FileNotFoundError, PermissionError):
        return None
    except OSError as error:
        if str(error).startswith("Forbidden"):  # gcsfs gives a 403 no type or number
            return None
        raise


def _check_parents(system: Any, folder: str) -> None:
    while "/" in folder:  # a bucket is no file
        is_folder = _is_folder(system, folder)
        # Some tools mark a folder with an object of the very same name.
        if is_folder is False and not _listing(system, folder):
            raise refusal(errno.ENOTDIR, folder)
        if is_folder is not None:
            return
        folder = folder.rpartition("/")[0]


def _stored(system: Any, top: str, new: _Tree, policy: Policy) -> _Tree:
    """What the store has at and below `top`, as far as it bears on the upload."""
    is_folder = _is_folder(system, top)
    old = {} if is_folder is None else {top: is_folder}
    if not new[top] or is_folder is False:
        return old
    if not policy.adds:
        with contextlib.suppress(FileNotFoundError):
            old |= _listing(system, top)
    elif is_folder:  # each of many tasks asks about its own parts, and none lists them all
        kinds = {name: _is_folder(system, name) for name in new if name.startswith(f"{top}/")}
        old |= {name: kind for name, kind in kinds.items() if kind is not None}
    return old


def _put(system: Any, parent: str, sources: dict[str, str]) -> None:
    has_folders = not system.async_impl  # an object store needs none, and might make a bucket
    if parent and has_folders:
        system.makedirs(parent, exist_ok=True)
    for remote, source in sources.items():
        if not os.path.isdir(source):
            system.put_file(source, remote)
        elif protocols(system) & _MARKS_FOLDERS:
            if "/" in remote and not os.listdir(source):
                system.pipe_file(f"{remote}/", b"")
        elif has_folders or not os.listdir(source):
            system.makedirs(remote, exist_ok=True)


def _remove(system: Any, tree: _Tree) -> None:
    """Remove each entry by its exact name. `rm` would take "[0]" or "*" in one for a pattern."""
    for name in sorted(tree, reverse=True):  # a folder comes after what it holds
        with contextlib.suppress(FileNotFoundError):  # a folder may go with its last file
            if not tree[name] or name.endswith("/"):
                system.rm_file(name)
            elif not protocols(system) & _MARKS_FOLDERS:
                system.rmdir(name)
