"""Classes, enums and the descriptors in their bodies."""

from __future__ import annotations

import abc
import collections
import enum
import functools
import operator
import sys
import weakref
from collections.abc import Callable
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType
from typing import TYPE_CHECKING, Any

from safepickle.errors import UnpicklableError, type_name
from safepickle.imports import lazy_module
from safepickle.introspect import origins
from safepickle.introspect.classes import MEMBER_MACHINERY, is_native
from safepickle.introspect.decorators import is_planted
from safepickle.introspect.hooks import NEW_ARGUMENT_HOOKS, REDUCE_HOOKS
from safepickle.rebuild import classes as rebuild
from safepickle.rebuild import enums, instances, names, registrations, tracking
from safepickle.rebuild.constants import CLASS_MACHINERY, IMMUTABLE_TYPE, is_constant
from safepickle.rebuild.definition import is_behaviour, is_dunder
from safepickle.reducers import code_names
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.by_name import places
from safepickle.reducers.calls import LEFT_TO_PICKLE, Call, Reduction, two_phase, value_after
from safepickle.reducers.context import Context
from safepickle.reducers.definitions import data_classes, data_digests, registries
from safepickle.reducers.definitions.functions import (
    by_real_name,
    if_not_shadowed,
    lacks_module,
    lazy_annotations,
)
from safepickle.reducers.instances import attributes_of

if TYPE_CHECKING:
    from safepickle.reducers.definitions import class_hooks, portable_classes
    from safepickle.reducers.libraries import pytrees
else:
    portable_classes = lazy_module("reducers.definitions.portable_classes")
    class_hooks = lazy_module("reducers.definitions.class_hooks")
    pytrees = lazy_module("reducers.libraries.pytrees")

builtin = Family(Holds.VALUE)

# Takes a class and its body, and gives the namespace and keywords for its metaclass, if any.
Statement = Callable[[Any, dict[str, Any], Context], tuple[Any, Any] | None]
_CAN_BE_MADE: weakref.WeakSet[type] = weakref.WeakSet()

_INTERPRETER_TYPES = {cls: name for name, cls in names.INTERPRETER_TYPES.items()}
# Only the class statement can set these.
_CREATION_ONLY = frozenset(
    {"__slots__", "__dict__", "__class__", "__name__", "__bases__", "__mro__", "__weakref__"}
)
# An instance in the class's own body needs these while the class is still loading.
_LOAD_HOOKS = ("__setstate__", "__hash__", "__eq__", "__reduce__", "__reduce_ex__")
_CALLERS_OF_NEW = frozenset({*NEW_ARGUMENT_HOOKS, *REDUCE_HOOKS})
_ENUM_HOOKS = ("_missing_", "_generate_next_value_", "_numeric_repr_")
_MADE_WITH_MEMBER = ("_value_", "_name_", *MEMBER_MACHINERY)


@builtin(type, over_hooks=True)
def reduce_class(
    cls: type, context: Context, statement: Statement | None = None, **changes: Any
) -> Reduction:
    """If the class goes by value, `changes` replace attributes.

    `statement` is for a library's metaclass that needs more, or less, than the source tells.
    """
    if context.by_name(cls):
        is_fixed = cls.__flags__ & IMMUTABLE_TYPE  # the quickest sign of a class written in C
        if is_fixed or not _loader_may_lack(cls, context) or is_native(cls):
            return by_real_name(cls, context)
    elif is_native(cls):
        return _reduce_native_class(cls, context)
    elif (elsewhere := _reduce_by_other_name(cls, context)) is not None:
        return elsewhere
    if isinstance(cls, enum.EnumMeta):
        return _reduce_enum(cls, context)
    attributes = {**_attributes(cls, context), **changes}
    body = _body(cls, attributes)
    arguments = (
        _metaclass(cls, context),
        cls.__name__,
        cls.__bases__,
        body,
        *_identity(cls, context),
    )
    hooks = _imported_hooks(cls, context)
    stated = None
    if statement is not None:
        stated = statement(cls, body, context)
    elif type(cls) is not type and rebuild.has_native_new(type(cls)):
        _check_native_metaclass(cls, body)
    elif hooks:
        stated = class_hooks.statement_of(cls, body, hooks, context)
    fill, state = _filling(cls, attributes, context)
    if steps := _registrations(cls, bool(hooks), context):
        fill, state = registrations.fill_and_register, (fill, state, steps)
    if stated is None:
        return two_phase(rebuild.bare_class, arguments, fill, state)
    holder = class_hooks.holder_of(cls, context)
    if late := class_hooks.late_steps(cls, context):
        state = value_after(late, state)
    return two_phase(rebuild.stated_class, (*arguments, *stated, holder), fill, state)


def _loader_may_lack(cls: type, context: Context) -> bool:
    """Whether a copy goes along with a class's name."""
    return lacks_module(cls.__module__, context) or registries.may_be_added_later(cls)


def _registrations(cls: type, has_hooks: bool, context: Context) -> list[Any]:
    in_use = "jax" in sys.modules or "torch" in sys.modules
    # A pytree's entry has a twin in C, which only its library can make.
    steps = list(pytrees.registrations(cls, has_hooks)) if in_use else []
    return steps or registries.entries(cls, context)


def _filling(cls: type, attributes: dict[str, Any], context: Context) -> tuple[Any, Any]:
    if context.portable and (found := portable_classes.take_recipe(cls, attributes)):
        fill, recipe = found
        return fill, (_class_state(cls, attributes, context), recipe)
    if "__dataclass_fields__" in attributes:
        data_classes.shorten(attributes)
    return rebuild.fill_class, _class_state(cls, attributes, context)


def _imported_hooks(cls: type, context: Context) -> list[FunctionType]:
    """The `__init_subclass__` and metaclass methods that run when the class is made again.

    The standard library's are left out, since they work on an empty class.
    """
    meta: type = type(cls)
    bases = cls.__mro__[1:-1]
    is_standard = meta is type or meta is abc.ABCMeta
    if is_standard and not (bases and any("__init_subclass__" in vars(base) for base in bases)):
        return []
    owners = [(base, ["__init_subclass__"]) for base in bases]
    owners += [(base, ["__new__", "__init__"]) for base in meta.__mro__[:-2]]
    return [
        hook
        for owner, hook_names in owners
        for hook in code_names.methods([owner], hook_names)
        if context.by_name(owner) and not origins.is_standard(owner.__module__)
    ]


def _check_native_metaclass(cls: type, body: dict[str, Any]) -> None:
    """A metaclass in C may keep what it read from the class statement where no copy can reach."""
    meta = type(cls)
    native = next(base for base in meta.__mro__ if base.__flags__ & IMMUTABLE_TYPE or base is type)
    if native is type or origins.is_standard(native.__module__) or cls in _CAN_BE_MADE:
        return
    try:
        rebuild.create_without_hooks(meta, cls.__name__, cls.__bases__, body)
    except Exception as error:
        raise UnpicklableError(
            f"its metaclass {type_name(native)} is written in C, and cannot make it again "
            f"({error}); define it in an importable module"
        ) from error
    _CAN_BE_MADE.add(cls)


def _reduce_native_class(cls: type, context: Context) -> Reduction:
    if cls in (type(None), type(...), type(NotImplemented)):
        return LEFT_TO_PICKLE
    if cls in _INTERPRETER_TYPES:
        return names.interpreter_type, (_INTERPRETER_TYPES[cls],)
    if place := places.place_of(cls, context):
        return places.by_place(cls, place)
    if cls.__module__ not in sys.modules:
        return LEFT_TO_PICKLE  # pickle imports the module that the class names, and looks there
    raise UnpicklableError("a class written in C, which no module offers; send what makes it")


def _reduce_by_other_name(cls: type, context: Context) -> Reduction:
    """A class that is importable after all: bound to another name, or older than a reload."""
    module_name = cls.__module__
    if module_name == "__main__" or "<" in cls.__qualname__ or module_name not in sys.modules:
        return None
    if not context.has_places_in(module_name) or tracking.copy_record(cls) or is_planted(cls):
        return None
    current = origins.resolve(module_name, cls.__qualname__)
    reloaded = isinstance(current, type) and _lineage(current) == _lineage(cls)
    if reloaded and origins.is_standard(module_name):
        return places.by_place(cls, places.Place(module_name, cls.__qualname__))
    if lacks_module(module_name, context):
        return None
    variables = list(getattr(sys.modules[module_name], "__dict__", {}).items())
    name = next((name for name, value in variables if value is cls and "." not in name), None)
    return places.by_place(cls, places.Place(module_name, name)) if name else None


def _lineage(cls: type) -> list[str]:
    return [base.__qualname__ for base in cls.__mro__]


def _metaclass(cls: type, context: Context) -> Any:
    """Some that are written in C, such as those of ctypes, can be reached only through a base."""
    meta = type(cls)
    if meta is not type and meta.__flags__ & IMMUTABLE_TYPE and not context.by_name(meta):
        return next((Call(type, base) for base in cls.__bases__ if type(base) is meta), meta)
    return meta


def _identity(cls: type, context: Context) -> tuple[str, Any]:
    if context.by_name(cls):
        if not lacks_module(cls.__module__, context):  # a factory has put it into its module
            described = cls.__module__, cls.__qualname__, rebuild.constants_of(cls)
            return tracking.key_of(cls), Call(rebuild.if_alike, *described)
        return tracking.key_of(cls), if_not_shadowed(cls.__module__, rebuild.IN_ITS_MODULE)
    return tracking.key_of(cls), context.class_digest(cls)


def _attributes(cls: type, context: Context) -> dict[str, Any]:
    # These two come first in a copy, and a copy must dump as its origin does.
    body = vars(cls).copy()
    attributes: dict[str, Any] = {key: None for key in ("__module__", "__doc__") if key in body}
    for name in CLASS_MACHINERY.intersection(body):
        del body[name]
    if type(annotations := body.get("__annotations__")) is dict and not annotations:
        del body["__annotations__"]
    for name, value in body.items():
        kind = type(value)
        if kind is GetSetDescriptorType or kind is MemberDescriptorType:
            if value.__objclass__ is cls or name in _CREATION_ONLY:
                continue
        elif kind is not FunctionType and kind.__name__ == "CField":
            continue  # ctypes makes these from _fields_
        attributes[_fresh(name)] = value
    if "__module__" in attributes:
        attributes["__module__"] = _fresh(attributes["__module__"])
    if sys.version_info >= (3, 14) and "__annotations__" not in attributes:
        attributes.update(lazy_annotations(cls, context.portable))
    return attributes


def _fresh(name: Any) -> Any:
    """A new string, since whether two names are one object would change the payload's bytes."""
    return (name + " ")[:-1] if type(name) is str else name


def _body(cls: type, attributes: dict[str, Any]) -> dict[str, Any]:
    """What the class is created with: what must be, and the constants that hooks may read."""
    body: dict[str, Any] = {"__qualname__": _fresh(cls.__qualname__)}
    for name, value in list(attributes.items()):
        if name in _CREATION_ONLY:
            body[name] = attributes.pop(name)
        elif name in ("__orig_bases__", "_type_") or (
            type(value) is not FunctionType and is_constant(value) and name != "__hash__"
        ):
            body[name] = value
    if "__slots__" in body:
        slots = body["__slots__"]
        body = {k: v for k, v in body.items() if type(slots) is str or k not in slots}
        if not isinstance(slots, (str, tuple, list, dict, set, frozenset)):  # a used iterator
            body["__slots__"] = tuple(instances.slots_of(cls).keys() & vars(cls).keys())
    return body


def _class_state(cls: type, attributes: dict[str, Any], context: Context) -> Any:
    stamps = {
        name: digest
        for name, value in attributes.items()
        if type(value) is not FunctionType
        and not (is_dunder(name) or is_constant(value) or is_behaviour(value))
        and (digest := data_digests.stamp(value, context))
    }
    if (record := tracking.copy_record(cls)) and record.is_inherited:
        stamps[rebuild.SENDER] = tracking.process_token
    virtual: tuple[type, ...] = ()
    if isinstance(cls, abc.ABCMeta):
        references = abc._get_dump(cls)[0]  # type: ignore[attr-defined]
        virtual = tuple(sorted(filter(None, (ref() for ref in references)), key=repr))
    state = attributes, stamps, virtual
    context.references[id(cls)] = state
    hooks = [name for name in _LOAD_HOOKS if attributes.get(name) is not None]
    if "__new__" in attributes and not _CALLERS_OF_NEW.isdisjoint(attributes):
        hooks.insert(0, "__new__")  # otherwise the base's serves, and needs no data of the class
    if hooks in ([], ["__eq__"]):
        return state
    methods = {name: value for name, value in attributes.items() if type(value) is FunctionType}
    early = [Call(rebuild.attach, cls, {name: attributes[name]}) for name in hooks]
    return value_after([*early, Call(rebuild.attach, cls, methods)], state)


def _reduce_enum(cls: Any, context: Context) -> Reduction:
    members = cls._member_map_
    attributes = _attributes(cls, context)
    for name, value in list(attributes.items()):
        sunder = name[0] == "_" == name[-1] and not is_dunder(name)
        inherited = name in ("__new__", *_ENUM_HOOKS) or is_dunder(name)
        if name in members or (sunder and name not in _ENUM_HOOKS):
            del attributes[name]
        elif inherited and _is_enums_own(value):
            del attributes[name]  # the loader's metaclass puts its own there
    body = {"__qualname__": _fresh(cls.__qualname__), "__module__": cls.__module__}
    if getattr(cls, "_boundary_", None) is not None:
        body["_boundary_"] = cls._boundary_.value
    made = [(name, m._value_, _member_arguments(m)) for name, m in members.items()]
    meta = None if type(cls) is enum.EnumMeta else type(cls)
    arguments = meta, cls.__name__, cls.__bases__, body, *_identity(cls, context)
    own = {
        name: {k: v for k, v in vars(member).items() if k not in _MADE_WITH_MEMBER}
        for name, member in members.items()
    }
    aliases = [
        (value, member._name_)
        for value, member in cls._value2member_map_.items()
        if members.get(member._name_) is member and value != member._value_
    ]
    state = _class_state(cls, attributes, context), own, aliases
    filling: tuple[Any, Any] = enums.fill_enum, state
    if steps := registries.entries(cls, context):
        filling = registrations.fill_and_register, (*filling, steps)
    return two_phase(enums.bare_enum, (*arguments, cls._member_type_, made), *filling)


def _is_enums_own(value: Any) -> bool:
    return getattr(getattr(value, "__func__", value), "__module__", None) == "enum"


def _member_arguments(member: Any) -> tuple[Any, ...]:
    mixed_in = type(member)._member_type_
    native = instances.native_base(mixed_in)
    if native is object:
        return ()
    if hasattr(native, "__getnewargs__"):
        return native.__getnewargs__(member)  # type: ignore[no-any-return]
    if native in (list, dict):
        return (native.copy(member),)
    return native.__reduce__(member)[1]  # type: ignore[no-any-return]


@builtin("enum.Enum")
def reduce_member(member: enum.Enum, context: Context) -> Reduction:
    """By name where its value might not find it again."""
    cls = type(member)
    if context.by_name(cls) and is_constant(member._value_):
        return LEFT_TO_PICKLE
    if cls._member_map_.get(member._name_) is member:
        return enums.member, (cls, member._name_)
    return cls, (member._value_,)  # a combination of flags


@builtin(property)
def reduce_property(prop: Any, context: Context) -> Reduction:
    cls = type(prop)
    parts = [vars(property)[name].__get__(prop) for name in ("fget", "fset", "fdel")]
    if cls is property:
        return property, (*parts, prop.__doc__)
    return two_phase(
        instances.derived, (cls, property, tuple(parts)), instances.fill, attributes_of(prop)
    )


@builtin("functools.cached_property")
def reduce_cached_property(prop: Any, context: Context) -> Reduction:
    """Before 3.12 it needs a lock and after it has none, so the loader's constructor makes it."""
    state = {name: value for name, value in vars(prop).items() if name != "lock"}
    return instances.derived, (type(prop), functools.cached_property, (prop.func,)), state


@builtin(GetSetDescriptorType, MemberDescriptorType)
def reduce_descriptor(descriptor: Any, context: Context) -> Reduction:
    """Some, such as `__dict__` and those of `type`, give a value when they are read by getattr."""
    owner, name = descriptor.__objclass__, descriptor.__name__
    if getattr(owner, name, None) is descriptor:
        return getattr, (owner, name)
    if name not in vars(owner):  # since 3.15 all classes share one `__dict__` descriptor
        owner = collections.UserDict
    return operator.getitem, (Call(vars, owner), name)
