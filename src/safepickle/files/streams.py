"""Opening a path, a URL or an open file alike, and the small file objects that reading needs."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import pickle
from collections.abc import Callable, Iterator
from typing import IO, TYPE_CHECKING, Any

from safepickle.errors import add_note, reraise_if_signalled
from safepickle.imports import lazy_module

if TYPE_CHECKING:
    from safepickle.files import local_paths
else:
    local_paths = lazy_module("files.local_paths")

File = IO[bytes] | io.BufferedIOBase | str | os.PathLike[str]
StorageOptions = dict[str, Any] | None
Advance = Callable[[int], object]
# Opening one by its name would empty the file that it is redirected to.
_STANDARD_STREAMS = {"/dev/stdout": 1, "/dev/stderr": 2}


def is_path(file: object, method: str) -> bool:
    """Whether this is a path or URL. An open file is not, even if path-like, as fsspec's are."""
    return not hasattr(file, method) and isinstance(file, (str, os.PathLike))


@contextlib.contextmanager
def opened(
    file: Any, mode: str, storage_options: StorageOptions, permissions: int = 0o666
) -> Iterator[IO[bytes]]:
    """An open file as it is. A path or URL is opened as by `local_path`.

    A new file is created with `permissions`, less the umask.
    """
    method = "write" if mode == "wb" else "read"
    if not is_path(file, method):
        if not hasattr(file, method):
            raise TypeError(f"file must be a path, a URL or have a {method!r} attribute")
        yield file
        return
    if mode == "wb" and (descriptor := _STANDARD_STREAMS.get(os.fsdecode(file))):
        with open(descriptor, mode, closefd=False) as stream:
            yield stream
        return
    with (
        local_paths.local_file(file, mode, storage_options or {}) as path,
        open(path, mode, opener=lambda name, flags: os.open(name, flags, permissions)) as local,
    ):
        yield local


def name_of(path: Any) -> str:
    """A path or URL, less the query of a web address and the outer links of fsspec's chains."""
    name = os.fsdecode(path)
    name = name.partition("::")[0] if name.partition("::")[0].count("://") else name
    return name.partition("?")[0] if name.startswith(("http://", "https://")) else name


def can_seek(file: Any) -> bool:
    try:
        return bool(file.seekable())
    except (
        AttributeError,
        OSError,
    ) as error:  # in a streamed tar, the method raises
        reraise_if_signalled(error)
        return False


def drain(file: IO[bytes]) -> int:
    """Read to the end, and return how many bytes that took."""
    return sum(map(len, iter(lambda: file.read(1 << 20), b"")))


def write_all(file: IO[bytes], data: memoryview) -> None:
    """An unbuffered file may take only part of what it is given."""
    written = file.write(data)
    while isinstance(file, io.RawIOBase) and written != len(data):
        if written is None:
            raise BlockingIOError("the file does not block, and took no more bytes")
        data = data[written:]
        written = file.write(data)


def bytes_of(chunk: Any) -> memoryview:
    """A flat view of a piece of a pickle, which may be an array in Fortran's order."""
    return pickle.PickleBuffer(chunk).raw()


@contextlib.contextmanager
def progress_bar(wanted: bool, label: str, total: int) -> Iterator[Advance]:
    if not wanted:
        yield lambda count: None
        return
    try:
        from tqdm.auto import tqdm
    except ModuleNotFoundError as error:
        add_note(error, "progress=True needs tqdm: pip install tqdm")
        raise
    with tqdm(total=total, desc=label, unit="B", unit_scale=True) as bar:
        yield bar.update


class MemoryFile(io.RawIOBase):
    """A file to read, on memory that is not copied as BytesIO would copy it."""

    def __init__(self, memory: memoryview) -> None:
        self.memory = memory
        self._at = [0]
        # A new BufferedReader drops any error from `tell`, so no signal handler may run in it.
        vars(self)["tell"] = functools.partial(self._at.__getitem__, 0)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0, /) -> int:
        self._at[0] = max(0, offset + (0, self._at[0], len(self.memory))[whence])
        return self._at[0]

    def readinto(self, target: Any, /) -> int:
        part = self.memory[self._at[0] : self._at[0] + len(target)]
        target[: len(part)] = part
        self._at[0] += len(part)
        return len(part)


class Rejoined:
    """A stream that cannot seek, with the bytes that were taken from its start put back."""

    def __init__(self, taken: bytes, rest: IO[bytes]) -> None:
        self._taken = io.BytesIO(taken)
        self._rest = rest

    def seekable(self) -> bool:
        return False

    def read(self, size: int = -1) -> bytes:
        data = self._taken.read(size)
        if not data:
            return self._rest.read(size)
        return data if len(data) == size else data + self._rest.read(max(size - len(data), -1))

    def readline(self) -> bytes:
        line = self._taken.readline()
        return line if line.endswith(b"\n") else line + self._rest.readline()


class InPieces:
    """A file to write that passes large buffers on in pieces, so that no codec holds one whole."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def write(self, chunk: Any) -> None:
        data = bytes_of(chunk)
        for start in range(0, len(data), 1 << 20):
            self._file.write(data[start : start + (1 << 20)])
