"""`loads` and `Unpickler`. Loading a pickle runs code: load only what you trust."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Protocol, TypedDict

from safepickle.imports import lazy_module, public

if TYPE_CHECKING:
    from typing_extensions import Unpack

    from safepickle.loading import (
        class_choice,
        dill_streams,
        error_messages,
        in_python,
        old_pandas,
        other_formats,
        readers,
    )
    from safepickle.loading import finder as finders
    from safepickle.loading.cautious import allowing, checked
    from safepickle.rebuild import functions, standalone
else:
    allowing = lazy_module("loading.cautious.allowing")
    checked = lazy_module("loading.cautious.checked")
    dill_streams = lazy_module("loading.dill_streams")
    error_messages = lazy_module("loading.error_messages")
    old_pandas = lazy_module("loading.old_pandas")
    other_formats = lazy_module("loading.other_formats")
    in_python = lazy_module("loading.in_python")
    readers = lazy_module("loading.readers")
    finders = lazy_module("loading.finder")
    class_choice = lazy_module("loading.class_choice")
    functions = lazy_module("rebuild.functions")
    standalone = lazy_module("rebuild.standalone")

_stock_loads = pickle.loads
_StockUnpickler = pickle.Unpickler
# Up to this size, searching a payload for a few names costs less than a `find_class` in Python.
_SEARCHED_SIZE = 8192
_DILL_MODULES = frozenset({"dill", "dill.dill", "dill._dill", "dill._shims", "dill.session"})
_MAKE_CLASSES = ("safepickle.rebuild.classes", "safepickle.rebuild.enums")
_DILL_BUILTINS = ("__main__", "NoneType")


class Readable(Protocol):
    """All that pickle asks of a file to load from."""

    def read(self, size: int, /) -> bytes: ...

    def readline(self) -> bytes: ...


class LoadsOptions(TypedDict, total=False):
    """The keywords of `loads`, beside those that it names."""

    fix_imports: bool
    encoding: str
    errors: str
    buffers: Iterable[Any] | None
    classes: str
    missing: str


class LoadOptions(LoadsOptions, total=False):
    """The keywords that `load` passes on to `loads`."""

    allow: Iterable[Any] | None
    rename: Mapping[str, Any] | None


@public
def loads(
    data: Any,
    /,
    ignore: bool | None = None,
    allow: Iterable[Any] | None = None,  # as keyword-only, these cost a small payload 7%
    rename: Mapping[str, Any] | None = None,
    **options: Unpack[LoadsOptions],
) -> Any:
    """Return the object in a payload that safepickle, pickle, cloudpickle or dill wrote.

    Loading runs whatever code the payload asks for, so load only what you trust. `allow` lists
    the only names that it may use, which narrows the risk and is no sandbox. `rename` maps the old
    names of modules and classes to new ones. A later run of the script that dumped a class gets its
    own class of that name. `classes="saved"` always gives the saved one, and `classes="current"`
    this process's. With `missing="placeholder"`, a `Placeholder` stands for each object that cannot
    be made. pickle's `fix_imports`, `encoding`, `errors` and `buffers` are passed on.
    dill's `ignore` is accepted, and has no effect.
    """
    if (
        allow is None
        and rename is None
        and (not options or ("classes" not in options and "missing" not in options))
        and type(data) is bytes
        and len(data) <= _SEARCHED_SIZE
        # A name ends in a newline, or is followed by STACK_GLOBAL.
        and ((10 not in data and 0x93 not in data) or not _needs_our_finder(data))
    ):
        try:
            return _stock_loads(data, **options) if options else _stock_loads(data)  # type: ignore[misc]
        except Exception as error:
            error_messages.clarify(error, readers.BufferReader(data))
            raise
    reader: Any = readers.BufferReader(data)
    return Unpickler(reader, allow=allow, rename=rename, **options).load()


def _needs_our_finder(data: bytes) -> bool:
    """Whether a payload may be another library's, have CRLF line ends, or hold a class by value."""
    find = data.find
    if find(b"rebuild.") >= 0 and (find(b"rebuild.classes") >= 0 or find(b"rebuild.enums") >= 0):
        return True
    if find(b"joblib.") >= 0 or (data[0] != pickle.PROTO[0] and find(b"\r\n") >= 0):
        return True
    return find(b"dill") >= 0 or find(b"c__builtin__\n") >= 0 or find(b"pandas.") >= 0


@public
class Unpickler(pickle.Unpickler):
    """pickle's unpickler, with the options of `loads`. Loading runs the payload's code."""

    # Mangled, since subclasses have attributes of their own.
    __finder: finders.Finder | None = None
    __checker: checked.CheckedLoader | None = None
    __chooser: class_choice.ClassChooser | None = None
    __classes: str | None = None  # None where the payload's classes need no attention
    __source: Any = None
    _reads_in_python = False  # for a subclass that changes what an opcode does
    _python_loader: in_python.PythonLoader | None = None

    def __init__(
        self,
        file: Readable,
        *,
        fix_imports: bool = True,
        encoding: str = "ASCII",
        errors: str = "strict",
        buffers: Iterable[Any] | None = None,
        ignore: bool | None = None,
        allow: Iterable[Any] | None = None,
        rename: Mapping[str, Any] | None = None,
        classes: str = "warn",
        missing: str = "error",
    ) -> None:
        if missing not in ("error", "placeholder"):
            raise ValueError(f"missing must be 'error' or 'placeholder', not {missing!r}")
        if missing != "error" and allow is not None:
            raise ValueError("allow= refuses what it does not list, so it cannot go with missing=")
        if classes not in ("saved", "warn", "current"):
            raise ValueError(f"classes must be 'saved', 'warn' or 'current', not {classes!r}")
        source: Any = file
        if type(source) is not readers.BufferReader:
            source = readers.WatchedFile(file)
        options: Any = {
            "fix_imports": fix_imports,
            "encoding": encoding,
            "errors": errors,
            "buffers": buffers,
        }
        _StockUnpickler.__init__(self, source, **options)
        self.__source = source
        self.__finder = self.__checker = self.__chooser = None
        self.__classes = None if allow is not None else classes
        if allow is not None:
            self.__finder = allowing.GuardedFinder(allow, rename)
            self.__checker = checked.CheckedLoader(self.__finder, options)
        elif rename is not None:
            self.__finder = finders.Finder(rename)
        self._python_loader = None
        if missing != "error" or self._reads_in_python:
            stream = file.as_file() if type(file) is readers.BufferReader else file
            self._python_loader = in_python.PythonLoader(stream, options, missing != "error")

    def find_class(self, module: str, name: str, /) -> Any:
        if "joblib." in module and other_formats.is_joblibs_wrapper(module, name):
            raise other_formats.OtherFormatError(other_formats.JOBLIB)
        if module.endswith("\r"):
            raise other_formats.OtherFormatError(other_formats.CRLF)
        finder = self.__finder
        if finder is not None and finder.decides(module, name):
            sys.audit("pickle.find_class", module, name)
            return finder.find(module, name)
        if module in _DILL_MODULES or (module == "__builtin__" and name in _DILL_BUILTINS):
            sys.audit("pickle.find_class", module, name)
            return dill_streams.find(module, name)
        if module.startswith("pandas."):
            module, name = old_pandas.current_name(module, name)
        if finder is not None and self.__checker is None and (module, name) == finders.RESOLVER:
            return finders.resolving(self.find_class)
        if self._python_loader is None:
            found = _StockUnpickler.find_class(self, module, name)
        else:
            found = self._python_loader.stock_find_class(module, name)
        if self.__classes is None or not module.startswith("safepickle.rebuild."):
            return found
        if self.__chooser is None:
            if module not in _MAKE_CLASSES and found is not functions.method:
                return found
            self.__chooser = class_choice.ClassChooser(self.__classes, finder)
        return self.__chooser.intercept(found)

    def load(self) -> Any:
        source = self.__source
        if source is None:  # __init__ was not called, as pickle will say
            return _StockUnpickler.load(self)
        source.begin()
        if type(source) is readers.BufferReader and bytes(source.peek(1)[:1]) != pickle.PROTO:
            other_formats.refuse(bytes(source.peek(512)[:512]))
        if self.__checker is not None:
            return self.__checker.load_from(source, self)
        token = self.__classes and standalone.find_class.set(self.find_class)
        try:
            if self._python_loader is None:
                loaded = _StockUnpickler.load(self)
            else:
                if type(source) is readers.WatchedFile:  # this loader reads the file directly
                    source.refuse_crlf()
                loaded = self._python_loader.load(self, self.__begin_reading)
        except Exception as error:
            if self._python_loader is None:
                error_messages.clarify(error, source)
            raise
        finally:
            if token:
                standalone.find_class.reset(token)
        if self.__chooser is not None:
            self.__chooser.finish()
        return loaded

    def __begin_reading(self, unpickler: Any) -> None:
        self.__chooser = None  # the classes of an earlier reading are dropped with it
        self._before_reading(unpickler)

    def _before_reading(self, unpickler: Any) -> None:
        """Where a subclass with `_reads_in_python` changes the pure-Python unpickler."""
