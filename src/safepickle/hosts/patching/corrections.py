"""The objects that a host writes without complaint, and that then fail to load or arrive wrong.

docs/patching.md shows this list. Any other object is the host's, unless the host fails on it.
The tests here load no reducer: `rescue` has what is done about each.
"""

from __future__ import annotations

import _thread
import enum
import functools
import io
import sys
from collections.abc import Callable
from types import FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple

from safepickle.hosts.patching.state import Dump
from safepickle.imports import lazy_module
from safepickle.introspect.hooks import answers_when_empty, hooks_of, outgrew_its_hook
from safepickle.introspect.origins import package_of
from safepickle.rebuild.constants import IMMUTABLE_TYPE, SCRIPT_NAMES

if TYPE_CHECKING:
    from safepickle.introspect import origins
    from safepickle.reducers import catalog
else:
    catalog = lazy_module("reducers.catalog")
    origins = lazy_module("introspect.origins")

CACHED_FUNCTION = type(functools.lru_cache(len))
FUNCTION_TYPES = (FunctionType, CACHED_FUNCTION)
_TAKES_MORE = 0x4  # the flag of code that has *args
_LOCKS = (_thread.LockType, _thread.RLock)  # type: ignore[attr-defined,unused-ignore]
FILES = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom, io.FileIO)


class Correction(NamedTuple):
    """One row of the table. `mend` names its reducer in `mends`."""

    mend: str
    applies: Callable[[Any, Dump], bool]  # to a type, under this dump's host
    is_needed: Callable[[Any, Dump], bool] = lambda obj, dump: True


def correction_for(cls: type, dump: Dump) -> Correction | None:
    if not dump.host.takes_corrections or dump.host.is_registered(dump.pickler, cls):
        return None
    return next((row for row in CORRECTIONS if row.applies(cls, dump)), None)


def is_definition_type(cls: type) -> bool:
    """Whether its instances are functions or classes."""
    return cls is FunctionType or issubclass(cls, type)


def standard_streams() -> list[Any]:
    return [sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__]


def _in_table(cls: type, dump: Dump) -> bool:
    return cls in dump.host.table(dump.pickler)


def _has_writer(cls: type, dump: Dump) -> bool:
    return dump.host.writer(dump.pickler, cls) is not None


def _is_logger_sent_by_name(cls: type, dump: Dump) -> bool:
    return cls.__module__ == "logging" and cls.__name__ == "Logger" and _in_table(cls, dump)


def _is_unknown_logger(logger: Any, dump: Dump) -> bool:
    return sys.modules["logging"].root.manager.loggerDict.get(logger.name) is not logger


def _arrives_held(lock: Any, dump: Dump) -> bool:
    """dill's copy of an RLock is held even where the original is free."""
    return type(lock) is not _thread.LockType or lock.locked()


def _is_file_harmed(file: Any, dump: Dump) -> bool:
    """cloudpickle makes a StringIO of a text file. dill opens any file again, in its first mode."""
    if any(file is stream for stream in standard_streams()):
        return False
    if not _has_writer(type(file), dump):
        return True
    mode = getattr(file, "mode", "")
    return ("w" in mode or "x" in mode) and not getattr(
        dump.pickler, "_safepickle_chose_fmode", False
    )


def _has_links(error: BaseException, dump: Dump) -> bool:
    has_context = error.__context__ is not None and not error.__suppress_context__
    return has_context or error.__cause__ is not None


def _is_method_sent_by_name(cls: type, dump: Dump) -> bool:
    if cls is not MethodType or _has_writer(cls, dump):
        return False
    reducer = dump.host.table(dump.pickler).get(cls)
    return reducer is None or getattr(reducer, "__name__", None) == "_reduce_method"


def _has_another_name(method: MethodType, dump: Dump) -> bool:
    """Whether a method's name finds nothing (`self.__f`) or another function (`super().f`)."""
    found = getattr(method.__self__, getattr(method, "__name__", ""), None)
    return getattr(found, "__func__", None) is not method.__func__


def _is_cache_sent_by_name(cls: type, dump: Dump) -> bool:
    return cls is CACHED_FUNCTION and dump.host.sends_code and not _has_writer(cls, dump)


def _is_from_script(function: object, dump: Dump) -> bool:
    return getattr(function, "__module__", None) in SCRIPT_NAMES


def _is_enum_for_dill(cls: type, dump: Dump) -> bool:
    return issubclass(cls, enum.EnumMeta) and _has_writer(cls, dump)


def _is_sent_by_value(cls: type, dump: Dump) -> bool:
    if cls.__module__ == "__main__":
        return not getattr(dump.pickler, "_byref", False)
    return origins.resolve(cls.__module__, cls.__qualname__) is not cls


def _is_ours(module: ModuleType, dump: Dump) -> bool:
    """dill takes an editable install of safepickle for the user's own, and copies its insides."""
    return package_of(vars(module).get("__name__")) == "safepickle"


def _cannot_be_loaded(cls: Any, dump: Dump) -> bool:
    """pickle makes an instance by a bare `__new__`, and asks the empty one for `__setstate__`."""
    if cls.__flags__ & IMMUTABLE_TYPE or issubclass(cls, type):
        return False
    if cls.__reduce__ is not object.__reduce__ or cls.__reduce_ex__ is not object.__reduce_ex__:
        return False
    if type(cls.__new__) is FunctionType and not _new_fits(cls, cls.__new__):
        return True
    is_asked = hasattr(cls, "__getattr__") and not hasattr(cls, "__setstate__")
    return is_asked and not answers_when_empty(cls)


def _new_fits(cls: Any, new: FunctionType) -> bool:
    """Whether `__new__` takes what pickle will give it, as far as that is known."""
    code = new.__code__
    if hasattr(cls, "__getnewargs_ex__"):
        return True
    if code.co_kwonlyargcount > len(new.__kwdefaults__ or ()):
        return False
    hook = getattr(cls, "__getnewargs__", None)
    if hook is not None and getattr(hook, "__module__", None) != "collections":
        return True
    given = 1 + (len(cls._fields) if hook else 0)  # a named tuple gives its fields
    is_enough = given >= code.co_argcount - len(new.__defaults__ or ())
    return is_enough and (given <= code.co_argcount or bool(code.co_flags & _TAKES_MORE))


def _inherits_its_hook(cls: Any, dump: Dump) -> bool:
    """Whether the user's class has a library's hook. A base of their own omits on purpose."""
    if cls.__flags__ & IMMUTABLE_TYPE or issubclass(cls, (type, enum.Enum)):
        return False
    bases = cls.__mro__[1:-1]
    is_suspect = (
        any(hooks_of(base) or base.__flags__ & IMMUTABLE_TYPE for base in bases)
        and "__getnewargs__" not in vars(cls)
    ) or (type(cls.__setattr__) is FunctionType and hasattr(cls, "__slots__"))
    if not is_suspect or _has_writer(cls, dump):
        return False
    if not origins.is_users(cls) or any(
        origins.is_users(hook) for base in bases for hook in hooks_of(base)
    ):
        return False
    return catalog.reducer_for_subclass(cls) is not None


CORRECTIONS = (
    Correction("logger", _is_logger_sent_by_name, _is_unknown_logger),
    Correction(
        "held_lock", lambda cls, dump: cls in _LOCKS and _has_writer(cls, dump), _arrives_held
    ),
    Correction(
        "file",
        lambda cls, dump: cls in FILES and (_has_writer(cls, dump) or _in_table(cls, dump)),
        _is_file_harmed,
    ),
    Correction("error", lambda cls, dump: issubclass(cls, BaseException) and outgrew_its_hook(cls)),
    Correction("error", lambda cls, dump: issubclass(cls, BaseException), _has_links),
    Correction("method", _is_method_sent_by_name, _has_another_name),
    Correction("cached_function", _is_cache_sent_by_name, _is_from_script),
    Correction("enum_class", _is_enum_for_dill, _is_sent_by_value),
    Correction("sentinel", lambda cls, dump: cls is object),
    Correction("module", lambda cls, dump: cls is ModuleType and _has_writer(cls, dump), _is_ours),
    Correction("unloadable", _cannot_be_loaded),
    Correction("subclass", _inherits_its_hook),
)
