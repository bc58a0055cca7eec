"""A local path that stands for a file or folder anywhere, and takes its place only when whole."""

from __future__ import annotations

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from safepickle.errors import add_note
from safepickle.files import addresses, replacing, stores
from safepickle.files.replacing import Policy, refusal
from safepickle.imports import public

_SEPARATORS = os.sep + (os.altsep or "")
_POLICIES = {"r": None, "w": Policy.WRITE, "a": Policy.ADD}
_REPLACING = {"w": Policy.REPLACE, "a": Policy.OVERWRITE}


@public
@contextlib.contextmanager
def local_path(
    url: str | os.PathLike[str], mode: str = "r", *, replace: bool = False, **storage_options: Any
) -> Iterator[str]:
    """Give a reader or writer that knows only local paths one for `url`, a file or a folder.

    Mode "r" downloads it. Modes "w" and "a" give a path where nothing is yet, and what the block
    leaves there is stored if the block ends cleanly. Where `url` is a folder with other files,
    "w" raises FileExistsError, "w" with `replace` removes them, and "a" adds to them. Without
    `replace`, "a" raises FileExistsError for a part whose name is taken by other content.
    `storage_options` go to fsspec.
    """
    if mode not in ("r", "w", "a", "rb", "wb", "ab"):
        raise ValueError(f"mode must be 'r', 'w' or 'a', not {mode!r}")
    if replace and mode[0] == "r":
        raise ValueError(f"replace=True is for modes 'w' and 'a', not {mode!r}")
    policy = _REPLACING[mode[0]] if replace else _POLICIES[mode[0]]
    with _local(os.fsdecode(url), policy, storage_options, only_file=False) as local:
        yield local


def local_file(
    url: str | os.PathLike[str], mode: str, storage_options: dict[str, Any]
) -> contextlib.AbstractContextManager[str]:
    """`local_path` for what must be a file, so that a folder is refused before any work."""
    return _local(os.fsdecode(url), _POLICIES[mode[0]], storage_options, only_file=True)


def _local(
    location: str, policy: Policy | None, options: dict[str, Any], only_file: bool
) -> contextlib.AbstractContextManager[str]:
    """The way to read a location, or with a `policy`, to write it."""
    if not location:
        raise refusal(errno.ENOENT, location)
    path = location
    if location.startswith("file://"):
        path = addresses.path_of_file_url(location)
    elif addresses.is_url(location):
        with addresses.web_errors(location):
            system, path = addresses.file_system(location, options)
        if "file" not in stores.protocols(system):
            if policy is None:
                return _download(system, path, location, only_file)
            return _upload(system, path, location, policy, only_file)
        path += "/" if addresses.names_a_folder(location) else ""
    if policy is None:
        os.stat(path)
        return contextlib.nullcontext(path)
    # As in any store, a URL's folders need not be there yet.
    if addresses.is_url(location) and ".." not in path.split("/"):
        with contextlib.suppress(FileExistsError):  # a file in the way is reported below
            os.makedirs(os.path.dirname(path.rstrip(_SEPARATORS)) or ".", exist_ok=True)
    return _write_here(path, policy, only_file)


@contextlib.contextmanager
def _write_here(path: str, policy: Policy, only_file: bool) -> Iterator[str]:
    if replacing.is_written_in_place(path):
        yield path
        return
    only_folder = _must_be_a_folder(path)
    if only_file and only_folder:
        raise refusal(errno.EISDIR, path)
    target = os.path.realpath(path)  # a link stays a link
    if os.path.exists(target) and not os.access(target, os.W_OK):
        raise refusal(errno.EACCES, path)
    if policy is Policy.REPLACE:
        replacing.check_not_in_use(target)
    folder, name = os.path.split(target)
    try:
        scratch = tempfile.mkdtemp(prefix=replacing.SCRATCH_PREFIX, dir=folder)
    except OSError as error:
        raise type(error)(error.errno, error.strerror, path) from None
    if os.path.islink(path):  # writers go by its suffix, and readers look beside it
        folder, name = os.path.realpath(os.path.dirname(path)), os.path.basename(path)
    local = os.path.join(scratch, name)
    with _staged(scratch, local, path) as finished:
        yield local
        places = {entry: os.path.join(folder, entry) for entry in finished()}
        if only_folder and not os.path.isdir(local):
            raise refusal(errno.EISDIR, path)
        if policy.adds and os.path.isfile(local) and os.path.isfile(target):
            raise replacing.no_appending(path)
        replacing.move_all(scratch, places | {name: target}, policy)


def _must_be_a_folder(path: str) -> bool:
    """Whether no file can be at a path. Where nothing can, this raises what `open` would.

    `realpath` works on the text where a part is missing, and so makes "notes" of both "notes/"
    and "missing/../notes".
    """
    with contextlib.suppress(FileNotFoundError):
        os.stat(path)
        return os.path.isdir(path)
    bare = path.rstrip(_SEPARATORS)
    folder = os.path.dirname(bare)
    if not os.path.isdir(folder or "."):
        raise refusal(errno.ENOENT, path)
    if os.path.islink(bare) and _must_be_a_folder(os.path.join(folder, os.readlink(bare))):
        return True
    return bare != path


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
def _download(system: Any, path: str, url: str, only_file: bool) -> Iterator[str]:
    # Windows cannot remove a file that is still mapped.
    with tempfile.TemporaryDirectory(prefix="safepickle-", ignore_cleanup_errors=True) as scratch:
        local = os.path.join(scratch, stores.base_name(path))
        only_folder = addresses.names_a_folder(url)
        with addresses.web_errors(url):
            stores.download(system, path, local, only_file=only_file, only_folder=only_folder)
        yield local


@contextlib.contextmanager
def _upload(system: Any, path: str, url: str, policy: Policy, only_file: bool) -> Iterator[str]:
    only_folder = addresses.names_a_folder(url) and not addresses.is_web(path)
    if only_file and only_folder:
        raise refusal(errno.EISDIR, url)
    stores.check_name(path)
    scratch = tempfile.mkdtemp(prefix="safepickle-")
    local = os.path.join(scratch, stores.base_name(path))
    with _staged(scratch, local, addresses.without_query(url)) as finished:
        yield local
        *beside, _ = finished()
        if only_folder and not os.path.isdir(local):
            raise refusal(errno.EISDIR, url)
        with addresses.web_errors(url):
            stores.upload(system, local, path, beside, policy)
