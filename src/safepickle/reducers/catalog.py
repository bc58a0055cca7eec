"""Choosing the built-in reducer for a type: the registry's, or else one for any instance."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any

import cloudpickle

from safepickle.imports import lazy_module
from safepickle.introspect import origins
from safepickle.reducers import instances
from safepickle.reducers.builtin import Holds, builtin_registry, holds_of
from safepickle.reducers.calls import Call, Recipe, Reduction
from safepickle.reducers.context import BuiltinReducer, Context
from safepickle.reducers.definitions.functions import by_real_name
from safepickle.reducers.instances import inherited, named_instances

if TYPE_CHECKING:
    from safepickle.reducers import dill_entries
    from safepickle.reducers.libraries import torch
else:
    dill_entries = lazy_module("reducers.dill_entries")
    torch = lazy_module("reducers.libraries.torch")

CLOUDPICKLE_TABLE = cloudpickle.Pickler.dispatch_table.maps[0]
# Each release of Cython has its own types by these names, in a module that is named after it.
_CYTHON_FUNCTIONS = ("cython_function_or_method", "fused_cython_function")
_CODE_TYPES = (
    *(type, FunctionType, BuiltinFunctionType, MethodType),
    *(CodeType, CellType, ModuleType, Call),
)


def reducer_for(cls: type) -> BuiltinReducer | None:
    """The built-in reducer for a type, then cloudpickle's, then a check of pickle's default."""
    if cls is Call:
        return None
    reducer: BuiltinReducer | None = builtin_registry.lookup(cls)
    if reducer is not None:
        if reducer not in (instances.reduce_value, instances.reduce_container):
            return reducer
        standard = origins.is_standard(cls.__module__)
        return None if standard else inherited.wrap_container(cls, reducer)
    if cls.__name__ in _CYTHON_FUNCTIONS:
        return by_real_name
    if cls in CLOUDPICKLE_TABLE:
        return _reduce_with_cloudpickle
    if getattr(vars(cls).get("__getstate__"), "__module__", "") == "torch.nn.utils.parametrize":
        return torch.reduce_parametrized  # torch makes a class for each instance
    return named_instances.wrap(cls, inherited.wrap(cls, instances.reducer_for_plain(cls)))


def reducer_for_subclass(cls: type) -> BuiltinReducer | None:
    """The reducer that adds what a class's inherited hook would lose, if that can be anything."""
    if issubclass(cls, getattr(sys.modules.get("numpy"), "ndarray", ())):
        return inherited.wrap(cls, None)  # the reducer for arrays also changes their flags
    reducer = reducer_for(cls)
    is_live = holds_of(reducer) in (Holds.RESOURCE, Holds.VIEW)
    return None if is_live or reducer in instances.DEFAULT_REDUCERS else reducer


def may_hold_resource(reducer: BuiltinReducer | None) -> bool:
    """Whether a built-in reducer is for an object that can own a lock, file or connection."""
    return holds_of(reducer) not in (Holds.DATA, Holds.VALUE)


def shares_parts(reducer: BuiltinReducer | None) -> str | None:
    """The file of a built-in reducer whose objects may be views of one thing, such as a tree."""
    return reducer.__module__ if holds_of(reducer) is Holds.VIEW else None


def takes_whole(reducer: BuiltinReducer | None) -> bool:
    """Whether a reducer is built in, and may leave out a part on which pickle's own way fails."""
    return holds_of(reducer) is not Holds.DATA


def _reduce_with_cloudpickle(obj: Any, context: Context) -> Reduction:
    recipe: Recipe = CLOUDPICKLE_TABLE[type(obj)](obj)
    return recipe


def registered_with_dill(cls: type, save: Callable[..., None]) -> BuiltinReducer | None:
    """An entry of dill's table as a reducer, if a user put it there."""
    if getattr(save, "__module__", None) in ("dill._dill", "pickle"):
        return None
    if cls in _CODE_TYPES or dill_entries.wraps_dills_own(cls, save):
        return None
    return lambda obj, context: dill_entries.reduce_with_dill(save, context.protocol, obj)
