"""fsspec's local files, and the file systems that can be made without connecting."""

from __future__ import annotations

import os
import sys
from types import FunctionType, MethodType
from typing import Any

from safepickle.errors import UnpicklableError
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import LEFT_TO_PICKLE, Reduction
from safepickle.reducers.context import Context
from safepickle.reducers.instances import expect, from_state

builtin = Family(Holds.VIEW)

_FILLED_BY_USE = ("dircache", "session")
_ABSENT = object()


@builtin("fsspec.implementations.local.LocalFileOpener")
def reduce_local_file(file: Any, context: Context) -> Reduction:
    """fsspec reopens a reader by its path, but loses the handle of a writer or a closed file."""
    expect(file, "f", "autocommit")
    if not file.closed and not file.f.writable():
        if not _is_at_its_path(file):
            raise UnpicklableError("its file was removed or replaced; send what was read from it")
        return LEFT_TO_PICKLE
    if not file.closed and not file.autocommit:
        raise UnpicklableError("its transaction is open; commit it, and send its path")
    return from_state(file, vars(file))


def _is_at_its_path(file: Any) -> bool:
    if not os.path.exists(file.path):
        return False
    # Not every decompressor has a descriptor.
    return bool(file.compression) or os.path.samestat(os.fstat(file.f.fileno()), os.stat(file.path))


@builtin(
    "fsspec.implementations.dirfs.DirFileSystem",
    "fsspec.implementations.http.HTTPFileSystem",
    "fsspec.implementations.local.LocalFileSystem",
    "fsspec.implementations.memory.MemoryFileSystem",
    "s3fs.core.S3FileSystem",
    subclasses=False,
)
def reduce_file_system(system: Any, context: Context) -> Reduction:
    """fsspec makes the copy from the constructor's arguments, which must still describe it."""
    expect(system, "storage_args", "storage_options", "_intrans")
    if system._intrans:
        raise UnpicklableError("its transaction is open; complete it first")
    fresh = _fresh_attributes(system)
    wrapping = getattr(sys.modules.get("fsspec.asyn"), "__dict__", None)
    changed = [
        name
        for name, value in vars(system).items()
        if name[:1] != "_" and name not in _FILLED_BY_USE
        if not (
            type(value) is FunctionType
            and value.__globals__ is wrapping
            and _is_own_coroutine(value.__dict__.get("__wrapped__"), system, f"_{name}")
        )
        if not _is_same(value, fresh.get(name, _ABSENT))
    ]
    if changed:
        raise UnpicklableError(
            f"its {', '.join(changed)} changed after it was made; "
            "give its settings to the constructor"
        )
    return LEFT_TO_PICKLE


def _is_own_coroutine(wrapped: Any, system: Any, name: str) -> bool:
    """Whether `wrapped` is the `_cat` for which fsspec gave the instance a blocking `cat`, say."""
    if wrapped == getattr(system, name, _ABSENT):
        return True
    # The class may have been given another coroutine since.
    is_own = type(wrapped) is MethodType and wrapped.__self__ is system
    return is_own and getattr(wrapped, "__name__", None) == name


def _fresh_attributes(system: Any) -> dict[str, Any]:
    """The attributes that a copy will have, less the blocking methods, which are slow to make."""
    cls, arguments = type(system), system.storage_args
    options = sys.modules["fsspec.config"].apply_config(cls, system.storage_options)
    fresh = type.__call__(cls, *arguments, **options)
    return {**vars(fresh), "storage_args": arguments, "storage_options": options}


def _is_same(value: Any, fresh: Any) -> bool:
    if callable(value) and callable(fresh):  # a constructor may make its functions anew
        return bool(getattr(value, "__code__", value) == getattr(fresh, "__code__", fresh))
    return value is fresh or (type(value) is type(fresh) and bool(value == fresh))
