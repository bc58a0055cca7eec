"""Classes: the user's own by their bodies, a package's by name."""

from __future__ import annotations

import abc
import enum
import sys
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import Any

from safepickle.hashing.functions import annotations_of, script_name
from safepickle.hashing.nodes import Form, Node, attributes, record
from safepickle.hashing.reader import Reader
from safepickle.introspect.classes import MEMBER_MACHINERY, is_native
from safepickle.rebuild.constants import CLASS_MACHINERY
from safepickle.rebuild.data_classes import GUARD
from safepickle.rebuild.definition import is_dunder
from safepickle.reducers.context import Variables

_REPR_GUARD = GUARD(repr).__code__
_METHODS = (FunctionType, classmethod, staticmethod, property)
# Positions, caches, and what Python or a library derives from the rest of the body.
_INCIDENTAL = (
    CLASS_MACHINERY
    | {"__firstlineno__", "__static_attributes__", "__module__", "__annotations__"}
    | {"__pydantic_core_schema__", "__pydantic_validator__", "__pydantic_serializer__"}
    | {"__pydantic_parent_namespace__", "__pydantic_setattr_handlers__", "__pydantic_complete__"}
    | {"_member_map_", "_member_names_", "_value2member_map_", "_hashable_values_"}
    | {"_unhashable_values_", "_unhashable_values_map_", "_new_member_", "_use_args_"}
)


def describe_class(cls: type, graph: Reader) -> Node:
    if is_native(cls) or graph.context.by_name(cls) or _is_packaged_under_another_name(cls, graph):
        return graph.named(str(cls.__module__), cls.__qualname__)
    parts = {
        ".__qualname__": cls.__qualname__,
        ".__name__": cls.__name__,
        ".__module__": script_name(cls.__module__),
        ".__class__": type(cls),
        ".__bases__": cls.__bases__,
        **annotations_of(cls, variables_of(cls), graph),
        **attributes(_body(cls)),
    }
    if isinstance(cls, enum.EnumMeta):
        parts.update(attributes(cls.__members__))
    if isinstance(cls, abc.ABCMeta):
        virtual = [ref() for ref in abc._get_dump(cls)[0]]  # type: ignore[attr-defined]
        parts[".<registered>"] = Node("set", list(filter(None, virtual)), Form.SET)
    return record("class", parts, has_identity=True)


def variables_of(cls: type) -> Variables:
    """The globals of the module that a class names as its own."""
    return getattr(sys.modules.get(cls.__module__), "__dict__", {})


def _is_packaged_under_another_name(cls: type, graph: Reader) -> bool:
    variables = variables_of(cls)
    return graph.packages.is_packaged(variables) and any(v is cls for v in list(variables.values()))


def _body(cls: type) -> dict[str, Any]:
    """Methods may move. The order of anything else may be a table's order of columns."""
    members = getattr(cls, "_member_map_", ()) if isinstance(cls, enum.EnumMeta) else ()
    body = {
        name: value
        for name, value in list(vars(cls).items())
        if name not in _INCIDENTAL and name not in members and not _is_derived(cls, name, value)
    }
    movable = {name for name, value in body.items() if type(value) in _METHODS or is_dunder(name)}
    order = [*(name for name in body if name not in movable), *sorted(movable)]
    return {name: _essence(name, body[name]) for name in order}


def _is_derived(cls: type, name: str, value: Any) -> bool:
    if type(value) in (GetSetDescriptorType, MemberDescriptorType):
        # A dataclass with slots may keep these two from the class that it replaced.
        return value.__objclass__ is cls or name in ("__dict__", "__weakref__")
    if name == "__doc__" and "__dataclass_fields__" in vars(cls):
        # The one that dataclasses writes has the defaults' reprs, addresses and all.
        return type(value) is not str or value.startswith(f"{cls.__name__}(")
    return name == "__signature__" and "__pydantic_fields__" in vars(cls)


def _essence(name: str, value: Any) -> Any:
    """What counts of an attribute that a library wrote."""
    if name == "__dataclass_fields__" and type(value) is dict:
        return tuple(value.items())
    if name == "__repr__" and type(value) is FunctionType and value.__code__ == _REPR_GUARD:
        return vars(value).get("__wrapped__", value)
    # attrs writes methods from the fields, which count anyway, and salts its `__hash__`.
    if type(value) is FunctionType and value.__code__.co_filename.startswith("<attrs generated"):
        return "written by attrs"
    return value


def describe_member(member: enum.Enum, graph: Reader) -> Node:
    cls = type(member)
    if graph.context.by_name(cls) and cls.__members__.get(member._name_) is member:
        return graph.named(cls.__module__, f"{cls.__qualname__}.{member._name_}")
    # A `__new__` of the user's may have set its own attributes before these two.
    variables = {"_value_": None, "_name_": None, **vars(member)}
    parts = {".__class__": cls, **attributes(variables, without=MEMBER_MACHINERY)}
    return record("enum member", parts)
