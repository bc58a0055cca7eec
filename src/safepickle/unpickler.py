"""`loads`, `load` and `Unpickler`. Loading a pickle runs code: load only what you trust."""

from __future__ import annotations

import os
import pickle
import sys
from collections.abc import Iterable, Mapping
from typing import IO, TYPE_CHECKING, Any

from safepickle.forking import part

if TYPE_CHECKING:
    from safepickle.loading.checked import CheckedLoader
    from safepickle.loading.finder import Finder

    NUMPY_NAMES: frozenset[str]
    STDLIB_NAMES: frozenset[str]

_stock_loads = pickle.loads
_StockUnpickler = pickle.Unpickler
# Up to this size, searching a payload for dill's names costs less than a `find_class` in Python.
_SEARCHED_SIZE = 8192
_DILL_MODULES = frozenset({"dill", "dill.dill", "dill._dill", "dill._shims", "dill.session"})
_DILL_BUILTINS = ("__main__", "NoneType")


def loads(
    data: Any,
    /,
    ignore: bool | None = None,
    allow: Iterable[Any] | None = None,  # as keyword-only, these cost a small payload 7%
    rename: Mapping[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Return the object in a payload that safepickle, pickle, cloudpickle or dill wrote.

    Loading runs whatever code the payload asks for, so load only what you trust. `allow` lists
    the only names that it may use, which narrows the risk and is no sandbox. `rename` maps the old
    names of modules and classes to new ones. pickle's `fix_imports`, `encoding`, `errors` and
    `buffers` are passed on. dill's `ignore` is accepted, and has no effect.
    """
    if (
        allow is None
        and rename is None
        and type(data) is bytes
        and len(data) <= _SEARCHED_SIZE
        # A name ends in a newline, or is followed by STACK_GLOBAL.
        and ((10 not in data and 0x93 not in data) or not _may_be_dills(data))
    ):
        try:
            return _stock_loads(data, **options) if options else _stock_loads(data)
        except Exception as error:
            part("loading.faults").clarify(error, part("loading.readers").BufferReader(data))
            raise
    reader = part("loading.readers").BufferReader(data)
    return Unpickler(reader, allow=allow, rename=rename, **options).load()


def _may_be_dills(data: bytes) -> bool:
    return data.find(b"dill") >= 0 or data.find(b"c__builtin__\n") >= 0


def load(
    file: IO[bytes] | str | os.PathLike[str],
    ignore: bool | None = None,
    *,
    storage_options: dict[str, Any] | None = None,
    **options: Any,
) -> Any:
    """Return the next object in a file, or the first at a path or URL.

    Loading runs whatever code the payload asks for, so load only what you trust. It takes the
    options of `loads`, and fsspec's `storage_options` for a URL. The end of a file is an EOFError;
    an end in the middle of a payload is an UnpicklingError.
    """
    if hasattr(file, "read") or not isinstance(file, (str, os.PathLike)):
        return Unpickler(file, **options).load()  # type: ignore[arg-type]
    local_path = part("storage").local_path
    with local_path(file, "r", **storage_options or {}) as path, open(path, "rb") as local:
        return Unpickler(local, **options).load()


class Unpickler(pickle.Unpickler):
    """pickle's unpickler, with the options of `loads`. Loading runs the payload's code."""

    # Mangled, since subclasses have attributes of their own.
    __finder: Finder | None = None
    __checker: CheckedLoader | None = None
    __source: Any = None

    def __init__(
        self,
        file: IO[bytes],
        *,
        fix_imports: bool = True,
        encoding: str = "ASCII",
        errors: str = "strict",
        buffers: Iterable[Any] | None = None,
        ignore: bool | None = None,
        allow: Iterable[Any] | None = None,
        rename: Mapping[str, Any] | None = None,
    ) -> None:
        readers = part("loading.readers")
        source = file if type(file) is readers.BufferReader else readers.WatchedFile(file)
        options: Any = {
            "fix_imports": fix_imports,
            "encoding": encoding,
            "errors": errors,
            "buffers": buffers,
        }
        _StockUnpickler.__init__(self, source, **options)
        self.__source = source
        self.__finder = self.__checker = None
        if allow is not None:
            self.__finder = part("loading.allowing").GuardedFinder(allow, rename)
            self.__checker = part("loading.checked").CheckedLoader(self.__finder, options)
        elif rename is not None:
            self.__finder = part("loading.finder").Finder(rename)

    def find_class(self, module: str, name: str, /) -> Any:
        finder = self.__finder
        if finder is not None and finder.decides(module, name):
            sys.audit("pickle.find_class", module, name)
            return finder.find(module, name)
        if module in _DILL_MODULES or (module == "__builtin__" and name in _DILL_BUILTINS):
            sys.audit("pickle.find_class", module, name)
            return part("loading.dill_streams").find(module, name)
        return _StockUnpickler.find_class(self, module, name)

    def load(self) -> Any:
        source = self.__source
        if source is None:  # __init__ was not called, as pickle will say
            return _StockUnpickler.load(self)
        source.begin()
        if self.__checker is not None:
            return self.__checker.load_from(source, self)
        try:
            return _StockUnpickler.load(self)
        except Exception as error:
            part("loading.faults").clarify(error, source)
            raise


def __getattr__(name: str) -> Any:
    if name not in ("NUMPY_NAMES", "STDLIB_NAMES"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(part("loading.ready_lists"), name)
