"""pickle's own `dump` and `dumps`.

They are written in C, so stand-ins take their names. Each first runs unwatched, since watching a
small dump would cost several times the dump itself. `Pickler` is left alone: its memo outlives a
dump, so it could not start again.
"""

from __future__ import annotations

import _pickle
import functools
import io
import sys
from collections.abc import Callable
from types import FrameType, ModuleType
from typing import TYPE_CHECKING, Any

from safepickle.hosts import activation
from safepickle.hosts.changes import Changes
from safepickle.hosts.patching.picklers import dump_as_pickle, dumps_as_pickle
from safepickle.hosts.patching.rebinding import rebind
from safepickle.hosts.stores import Store
from safepickle.imports import lazy_module
from safepickle.introspect.origins import package_of

if TYPE_CHECKING:
    from safepickle.hosts.patching import refusals
else:
    refusals = lazy_module("hosts.patching.refusals")

dump, dumps = _pickle.dump, _pickle.dumps
# These hash what pickle writes, or have a better way to take when it fails.
_LEFT_ALONE = ("safepickle", "dask", "dask_expr", "distributed", "joblib", "datasets")
_ON_THE_WAY = (__name__, "safepickle.hosts.patching.")


class _Host(Store):
    takes_corrections = False
    puts_registry_first = False

    def stands_back(self) -> bool:
        frame: FrameType | None = sys._getframe()
        while frame and str(frame.f_globals.get("__name__")).startswith(_ON_THE_WAY):
            frame = frame.f_back
        caller = frame and frame.f_globals.get("__name__")
        return not activation.is_on("pickle") or package_of(caller) in _LEFT_ALONE


_HOST = _Host()


def _can_help(error: Exception) -> bool:
    return not _HOST.stands_back() and refusals.is_pickling_error(error)


def _dumps(
    obj: object, protocol: Any = None, *, fix_imports: bool = True, buffer_callback: Any = None
) -> bytes:
    if buffer_callback is not None:
        file = io.BytesIO()
        _dump_watched(obj, file, protocol, fix_imports, buffer_callback)
        return file.getvalue()
    try:
        return dumps(obj, protocol) if fix_imports else dumps(obj, protocol, fix_imports=False)
    except Exception as error:
        if not _can_help(error):
            raise
    return dumps_as_pickle(_HOST, obj, protocol, fix_imports=fix_imports)


def _dump(
    obj: object,
    file: Any,
    protocol: Any = None,
    *,
    fix_imports: bool = True,
    buffer_callback: Any = None,
) -> None:
    """pickle writes as it goes, so only a file that can be wound back gets an unwatched dump."""
    kind = type(file)
    can_wind_back = kind is io.BytesIO or (
        kind is io.BufferedWriter and getattr(file, "mode", None) == "wb" and file.seekable()
    )
    if buffer_callback is not None or not can_wind_back:
        return _dump_watched(obj, file, protocol, fix_imports, buffer_callback)
    start = file.tell()
    try:
        return dump(obj, file, protocol, fix_imports=fix_imports)
    except Exception as error:
        if not _can_help(error):
            raise
    _write_over(file, start, dumps_as_pickle(_HOST, obj, protocol, fix_imports=fix_imports))


def _write_over(file: Any, start: int, payload: bytes) -> None:
    """Put a payload in the place of what a failed dump has written since `start`."""
    reached = file.tell()
    if reached == start:
        file.write(payload)
        return
    was_last = file.seek(0, io.SEEK_END) == reached
    file.seek(start)
    file.write(payload)
    file.flush()
    if file.tell() != start + len(payload):  # as when the shell has opened it with >>
        raise OSError("a part of the pickle was written twice; open the file in mode 'ab'")
    if was_last:
        file.truncate()


def _dump_watched(obj: object, file: Any, protocol: Any, fix_imports: bool, callback: Any) -> None:
    if not hasattr(file, "write"):
        return dump(obj, file)  # for pickle's own error
    dump_as_pickle(_HOST, obj, file, protocol, fix_imports=fix_imports, buffer_callback=callback)


def _like_builtin(stock: Any, function: Callable[..., Any]) -> Any:
    """A stand-in that is pickled by the built-in's name, and that no class binds as a method."""
    function.__name__ = function.__qualname__ = stock.__name__  # for the errors of a wrong call
    body = {
        "__call__": staticmethod(function),
        "__reduce__": lambda self: self.__name__,
        "__repr__": lambda self: f"<built-in function {self.__name__}>",
        "__class__": type(stock),  # with the next, so that joblib hashes it as the built-in
        "__self__": stock.__self__,
    }
    return functools.update_wrapper(type(stock.__name__, (), body)(), stock)


_STAND_INS: list[tuple[object, object]] = [
    (dump, _like_builtin(dump, _dump)),
    (dumps, _like_builtin(dumps, _dumps)),
]


def _patch(pickle: ModuleType, changes: Changes) -> None:
    rebind(_STAND_INS)
    changes.on_undo(lambda: rebind([(ours, stock) for stock, ours in _STAND_INS]))
    # Whatever still holds an original can be pickled only if its module and name lead to it.
    for function in dump, dumps:
        changes.on_undo(functools.partial(setattr, function, "__module__", function.__module__))
        function.__module__ = __name__


SEAMS = {"pickle": _patch}
