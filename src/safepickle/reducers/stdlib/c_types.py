"""ctypes. An address means nothing in another process: it is found again by name, or refused."""

from __future__ import annotations

import ctypes
import functools
import operator
import os
from typing import Any

from safepickle.errors import UnpicklableError
from safepickle.introspect.collector import parts_of
from safepickle.rebuild import foreign as rebuild
from safepickle.rebuild import instances
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import LEFT_TO_PICKLE, Reduction, two_phase
from safepickle.reducers.context import Context
from safepickle.reducers.definitions import classes
from safepickle.reducers.instances import with_changes

builtin = Family(Holds.VIEW)

_ADDRESS = "it holds an address, which means nothing in another process; send what it points to"
_POINTER_CODES = ("P", "z", "Z", "O", "X")  # void, char, wchar_t, PyObject and BSTR
_FUNCTION: Any = ctypes._CFuncPtr  # type: ignore[attr-defined]
_USE_ERRNO, _USE_LAST_ERROR = ctypes._FUNCFLAG_USE_ERRNO, ctypes._FUNCFLAG_USE_LASTERROR  # type: ignore[attr-defined]


@builtin("ctypes.CDLL")
def reduce_library(library: Any, context: Context) -> Reduction:
    """The functions that it has looked up travel with it, since they have their prototypes."""
    name = library._name and os.fspath(library._name)
    if name and os.path.dirname(name):
        name = os.path.abspath(name)
    if _handle_of(name) != library._handle:
        raise UnpicklableError(f"the name {name!r} does not lead to it; open it by its full path")
    flags = library._FuncPtr._flags_
    arguments = type(library), name, bool(flags & _USE_ERRNO), bool(flags & _USE_LAST_ERROR)
    state = with_changes(library, ("_name", "_handle", "_FuncPtr"))
    return two_phase(rebuild.library, arguments, instances.fill_raw, state)


def _handle_of(name: str | None) -> int | None:
    try:
        return ctypes.CDLL(name, getattr(os, "RTLD_NOLOAD", 0))._handle
    except OSError:
        return None


@builtin("_ctypes.CFuncPtr", "_ctypes.PyCFuncPtr")
def reduce_function(function: Any, context: Context) -> Reduction:
    """A library's function, or a callback made from a Python function."""
    kept = function._objects
    owner = kept.get("0") if type(kept) is dict else None
    state = {
        **vars(function),
        **{name: getattr(function, name) for name in ("argtypes", "restype", "errcheck")},
    }
    name = state.get("__name__")
    if isinstance(owner, ctypes.CDLL) and isinstance(name, str):
        found = _looked_up(owner, name)
        if found is not None and bytes(found) == bytes(function):
            return two_phase(operator.getitem, (owner, name), rebuild.fill_function, state)
    if type(owner).__name__ == "CThunkObject":
        targets = [part for part in parts_of(owner) if callable(part) and not _is_c_type(part)]
        if len(targets) == 1 and _from_cache(type(function)):
            return two_phase(type(function), (*targets,), rebuild.fill_function, state)
    raise UnpicklableError(
        "it is known only by its address; send its library, and look it up by name there"
    )


def _looked_up(library: ctypes.CDLL, name: str) -> Any:
    try:
        return library[name]
    except AttributeError:
        return None


def _is_c_type(obj: object) -> bool:
    return isinstance(obj, type) and hasattr(obj, "from_address")


@builtin("_ctypes._CData")
def reduce_data(data: Any, context: Context) -> Reduction:
    """ctypes refuses most pointers itself, but not those that a subclass inherits."""
    cls = type(data)
    if context.shared(("pointers", id(cls)), cls, lambda: _has_pointer(cls)):
        raise UnpicklableError(_ADDRESS)
    return LEFT_TO_PICKLE


def _has_pointer(cls: Any) -> bool:
    if issubclass(cls, (ctypes._Pointer, _FUNCTION)):
        return True
    if issubclass(cls, ctypes.Array):
        return _has_pointer(cls._type_)
    if issubclass(cls, ctypes._SimpleCData):
        return cls._type_ in _POINTER_CODES
    fields = (field for base in cls.__mro__ for field in vars(base).get("_fields_", ()))
    return any(_has_pointer(field[1]) for field in fields)


@builtin("_ctypes.PyCArrayType", "_ctypes.PyCPointerType")
def reduce_derived_type(cls: Any, context: Context) -> Reduction:
    """`c_int * 3` and `POINTER(c_int)` are cached, and a prototype accepts only the cached one."""
    item = vars(cls).get("_type_")
    if item is not None:
        if issubclass(cls, ctypes.Array):
            if item * cls._length_ is cls:
                return operator.mul, (item, cls._length_)
        elif ctypes.POINTER(item) is cls:
            return ctypes.POINTER, (item,)
    return classes.reduce_class(cls, context)


@builtin("_ctypes.PyCFuncPtrType")
def reduce_prototype(cls: Any, context: Context) -> Reduction:
    return _from_cache(cls) or classes.reduce_class(cls, context)


def _from_cache(prototype: Any) -> Reduction:
    """The call of `CFUNCTYPE` that gives this class, or None."""
    if "_argtypes_" not in vars(prototype):
        return None
    make = functools.partial(ctypes.CFUNCTYPE, use_errno=bool(prototype._flags_ & _USE_ERRNO))
    types = prototype._restype_, *prototype._argtypes_
    return (make, types) if make(*types) is prototype else None
