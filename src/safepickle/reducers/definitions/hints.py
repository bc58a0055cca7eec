"""Type variables, new types, aliases and forward references."""

from __future__ import annotations

import functools
import sys
import typing
from typing import Any

from safepickle.introspect import origins
from safepickle.rebuild import hints as rebuild
from safepickle.rebuild import tracking
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import Reduction, two_phase
from safepickle.reducers.context import Context

builtin = Family(Holds.VALUE)


def _importable(obj: Any, context: Context) -> Reduction:
    module, name = getattr(obj, "__module__", None), getattr(obj, "__qualname__", obj.__name__)
    if module in (None, "__main__") or context.module_by_value(str(module)):
        return None
    return name if origins.resolve(str(module), name) is obj else None


@builtin("typing.TypeVar", "typing.ParamSpec", "typing.TypeVarTuple")
def reduce_variable(variable: Any, context: Context) -> Reduction:
    if name := _importable(variable, context):
        return name
    key, module = tracking.key_of(variable), getattr(variable, "__module__", None)
    constraints = getattr(variable, "__constraints__", ())
    bound = getattr(variable, "__bound__", None)
    has_default = sys.version_info >= (3, 13) and variable.has_default()
    default = (variable.__default__,) if has_default else ()
    if type(variable) is typing.TypeVar and getattr(variable, "__infer_variance__", False):
        limits = constraints or (() if bound is None else (bound,))
        parts = {"limits": len(limits), "default": len(default)}
        return _lazy((key, variable.__name__, module, parts), (*limits, *default))
    flags = ("covariant", "contravariant", "infer_variance")
    options: dict[str, Any] = {f: True for f in flags if getattr(variable, f"__{f}__", False)}
    options.update({} if bound is None else {"bound": bound})
    options.update({"default": default[0]} if default else {})
    return rebuild.variable, (
        key,
        type(variable),
        module,
        (variable.__name__, *constraints),
        options,
    )


@builtin("typing.NewType")
def reduce_new_type(new_type: Any, context: Context) -> Reduction:
    arguments = new_type.__qualname__, new_type.__supertype__
    return _importable(new_type, context) or (
        rebuild.variable,
        (tracking.key_of(new_type), type(new_type), new_type.__module__, arguments, {}),
    )


@builtin("typing.TypeAliasType")
def reduce_alias(alias: Any, context: Context) -> Reduction:
    if name := _importable(alias, context):
        return name
    if alias.__type_params__:  # the syntax would make new parameters, so this one is eager
        options = {"type_params": alias.__type_params__}
        cls: Any = type(alias)
        return functools.partial(cls, **options), (alias.__name__, alias.__value__)
    return _lazy((None, alias.__name__, alias.__module__, {}), (alias.__value__,))


def _lazy(arguments: tuple[Any, ...], parts: tuple[Any, ...]) -> Reduction:
    values: list[Any] = []
    return two_phase(rebuild.lazy, (*arguments, values), rebuild.fill_lazy, (values, parts))


@builtin("typing.ForwardRef", "annotationlib.ForwardRef")
def reduce_forward_reference(reference: Any, context: Context) -> Reduction:
    """A forward reference goes as its text. Its code and cached value belong to this process."""
    options = {"module": reference.__forward_module__, "is_class": reference.__forward_is_class__}
    make = functools.partial(typing.ForwardRef, **options)
    return make, (reference.__forward_arg__,)
