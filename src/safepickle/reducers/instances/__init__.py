"""Instances with no reducer of their own, and subclasses of the standard containers and values."""

from __future__ import annotations

import collections
import copyreg
import operator
import sys
from types import FunctionType, SimpleNamespace, WrapperDescriptorType
from typing import Any

from safepickle.errors import UnpicklableError
from safepickle.introspect.hooks import CONSTRUCTORS, REDUCE_HOOKS, STATE_HOOKS, answers_when_empty
from safepickle.introspect.instance_dict import hides_dict, variables_of
from safepickle.introspect.origins import package_defining
from safepickle.rebuild import instances as rebuild
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.by_name.places import reduce_stateless
from safepickle.reducers.calls import LEFT_TO_PICKLE, Reduction, two_phase
from safepickle.reducers.context import BuiltinReducer, Context
from safepickle.reducers.instances import own_new

builtin = Family(Holds.DATA)

_OBJECT_GETSTATE = getattr(object, "__getstate__", None)
_ITEM_HOOKS = ("__setitem__", "append", "extend", "__iter__", "items")
_HOOKS = frozenset(
    {
        "__new__",
        "__getattr__",
        "__getattribute__",
        "__setattr__",
        "__getstate__",
        "__getnewargs__",
        "__getnewargs_ex__",
    }
)
_VALUES = (tuple, str, bytes, int, float, complex)
_CONTAINERS = (collections.OrderedDict, collections.defaultdict, dict, list, set, collections.deque)


def attributes_of(obj: Any) -> Any:
    """The state that `rebuild.instances.fill` takes. A `__getstate__` in Python is obeyed."""
    hook = getattr(type(obj), "__getstate__", None)
    if type(hook) is FunctionType:
        return hook(obj)
    variables, slots = raw_attributes(obj)
    if type(getattr(type(obj), "__setstate__", None)) is not FunctionType:
        variables, slots = past_dict_property(type(obj), variables, slots)
    state = variables if variables is obj or variables else None
    return (state, slots) if slots else state


def past_dict_property(
    cls: type, variables: dict[str, Any], slots: dict[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """If `__dict__` is a property, move the variables among the slots, which are set one by one.

    A name that a descriptor would catch stays. It got there, so the property gives the real dict.
    """
    if not variables or not hides_dict(cls):
        return variables, slots
    caught = {k for c in cls.__mro__ for k, v in vars(c).items() if hasattr(type(v), "__set__")}
    moved = {k: v for k, v in variables.items() if type(k) is str and k not in caught}
    return {k: v for k, v in variables.items() if k not in moved}, {**moved, **slots}


def needs_constructor(obj: Any, state: Any) -> bool:
    """Whether the class's own state hooks may count on its constructor, which pickle would call."""
    cls = type(obj)
    if type(getattr(cls, "__setstate__", None)) is FunctionType:
        return True
    if type(getattr(cls, "__getstate__", None)) is not FunctionType:
        return False
    parts = state if type(state) is tuple else (state,)
    kept = {name for part in parts if isinstance(part, dict) for name in part}
    return not all(kept.issuperset(held) for held in raw_attributes(obj))


def raw_attributes(obj: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """An instance's `__dict__` and filled slots, read without any hook of its class."""
    cls = type(obj)
    slots = {}
    for name, slot in rebuild.slots_of(cls).items():
        try:
            slots[name] = slot.__get__(obj)
        except AttributeError:  # an empty slot
            continue
    return variables_of(obj), slots


def with_changes(obj: Any, without: tuple[str, ...] = (), **changes: Any) -> Any:
    """An instance's state, less some attributes and with others replaced."""
    variables, slots = raw_attributes(obj)
    variables = {k: changes.get(k, v) for k, v in variables.items() if k not in without}
    slots = {k: changes.get(k, v) for k, v in slots.items() if k not in without}
    variables, slots = past_dict_property(type(obj), variables, slots)
    return (variables, slots) if slots else variables


def from_state(obj: Any, state: Any) -> Reduction:
    """Rebuild an instance from a state alone, without its constructor or its hooks."""
    return two_phase(rebuild.blank, (type(obj),), rebuild.fill_raw, state)


def with_attributes(obj: Any, make: Any, arguments: tuple[Any, ...], *native: Any) -> Reduction:
    """A subclass of a type in C, which `make` gives, with its attributes and slots.

    `native` is a state of the base's and the function that sets it, if there is one.
    """
    variables, slots = raw_attributes(obj)
    state = *(native or (None, None)), {**variables, **slots}, (False, True)
    return two_phase(make, arguments, rebuild.fill_remade, state)


def expect(obj: Any, *attributes: str) -> None:
    """Fail loudly if a library no longer has the private attributes that its reducer relies on."""
    if missing := [name for name in attributes if not hasattr(obj, name)]:
        package = package_defining(type(obj))
        version = getattr(sys.modules.get(package), "__version__", "")
        raise UnpicklableError(
            f"this version of {package} {version} has no {', '.join(missing)} there; "
            "send what it is made from, or register a reducer for it"
        )


def reducer_for_plain(cls: Any) -> BuiltinReducer | None:
    """What pickle's default gets wrong for a class that no reducer serves."""
    if cls.__reduce__ is not object.__reduce__ or cls.__reduce_ex__ is not object.__reduce_ex__:
        # pickle never asks the `__reduce__` of a bytearray's subclass.
        unasked = cls.__reduce_ex__ is bytearray.__reduce_ex__ and cls is not bytearray
        return reduce_value if unasked or _is_namespace_with_state_hooks(cls) else None
    simple = len(cls.__mro__) == 2 and cls.__new__ is object.__new__
    is_hidden = hides_dict(cls)
    if (
        simple and not is_hidden and _HOOKS.isdisjoint(vars(cls))
    ):  # most classes, for which the rest is too slow
        if getattr(cls, "__slots__", None):
            return None
        return _reducer_for_default(cls)
    if own_new.is_in_python(cls.__new__) and not _describes_its_new(cls):
        return _reduce_constructed
    is_intercepting = type(cls.__getattribute__) is FunctionType and not is_hidden
    if is_intercepting and rebuild.native_base(cls) is object:
        return _reduce_intercepting
    if _forwards(cls) and not is_hidden:
        return _reduce_forwarding
    if (is_hidden or _guards_slots(cls)) and rebuild.native_base(cls) in (object, *_VALUES):
        return _reduce_past_hooks
    if getattr(cls, "__getstate__", None) is not _OBJECT_GETSTATE or hasattr(cls, "__getnewargs__"):
        return None
    if rebuild.native_base(cls) is not object or hasattr(cls, "__getnewargs_ex__"):
        return None
    if hasattr(cls, "__slots__") and rebuild.slots_of(cls):
        return None
    return _reducer_for_default(cls)


class _Ordinary:
    """A class whose instances have a dict and weak references, and nothing else."""


def _reducer_for_default(cls: type) -> BuiltinReducer:
    if not cls.__dictoffset__:
        return reduce_stateless
    is_ordinary = _layout_of(cls) == _layout_of(_Ordinary)
    return reduce_ordinary if is_ordinary else _reduce_plain


_layout_of = operator.attrgetter("__basicsize__", "__dictoffset__", "__weakrefoffset__")


def reduce_ordinary(obj: Any, context: Context) -> Reduction:
    """For a class whose instances pickle makes by `__new__`, and fills from their dict alone."""
    return LEFT_TO_PICKLE if obj.__dict__ else reduce_stateless(obj, context)


def for_old_protocol(cls: Any, inner: BuiltinReducer | None) -> BuiltinReducer | None:
    """Below protocol 2 pickle refuses slots, though what it writes for protocol 2 loads there."""
    is_default = cls.__reduce__ is object.__reduce__ and cls.__reduce_ex__ is object.__reduce_ex__
    if not is_default or getattr(cls, "__getstate__", None) is not _OBJECT_GETSTATE:
        return inner
    if issubclass(cls, type) or not getattr(cls, "__slots__", None):
        return inner

    def reduce(obj: Any, context: Context) -> Reduction:
        reduction = NotImplemented if inner is None else inner(obj, context)
        return object.__reduce_ex__(obj, 2) if reduction is NotImplemented else reduction

    return reduce


def _is_namespace_with_state_hooks(cls: Any) -> bool:
    """A namespace's `__reduce__` would hand `__setstate__` a state that is not `__getstate__`'s."""
    if cls.__reduce__ is not SimpleNamespace.__reduce__ or _overrides(
        cls, object, ("__reduce_ex__",)
    ):
        return False
    return all(type(getattr(cls, hook, None)) is FunctionType for hook in STATE_HOOKS)


def _reduce_plain(obj: Any, context: Context) -> Reduction:
    """Does what `reduce_ordinary` does, but `dumps` takes no short cut for its classes."""
    return reduce_ordinary(obj, context)


# What these write is pickle's own answer, unless the instance is a sentinel.
DEFAULT_REDUCERS = (reduce_ordinary, _reduce_plain, reduce_stateless)


def _describes_its_new(cls: Any) -> bool:
    """Whether pickle's arguments were meant for the `__new__` that it will call."""
    for base in cls.__mro__:
        if "__getnewargs__" in vars(base) or "__getnewargs_ex__" in vars(base):
            return True
        if "__new__" in vars(base):
            break
    if hasattr(cls, "__getnewargs__") or hasattr(cls, "__getnewargs_ex__"):
        return rebuild.native_base(cls) is object
    return not own_new.requires_arguments(cls) and not own_new.reads_arguments(cls)


def _reduce_constructed(obj: Any, context: Context) -> Reduction:
    """An instance whose `__new__` has arguments of its own. Only the load may call that."""
    cls = type(obj)
    base = rebuild.native_base(cls)
    if base is object:
        return two_phase(*_maker(obj, context), rebuild.fill, attributes_of(obj))
    if base not in _VALUES:
        return LEFT_TO_PICKLE
    arguments, value = cls.__getnewargs__(obj), base.__getnewargs__(obj)
    made = cls, arguments, own_new.is_whole_call(obj, arguments, context), *value
    return two_phase(rebuild.value_or_blank, made, rebuild.fill, attributes_of(obj))


def _maker(obj: Any, context: Context) -> tuple[Any, tuple[Any, ...]]:
    """The call that gives the empty instance, for a `__new__` whose arguments are not known."""
    cls = type(obj)
    if call := own_new.cached_call(obj, context):
        # A class sent by value has no `__new__` yet, for an instance in its own body.
        ways = [(copyreg.__newobj_ex__, cls, *call), (rebuild.blank, cls)]  # type: ignore[attr-defined]
        return rebuild.remade, (cls, ways, [])
    attributes = own_new.interning_attributes(obj, context)
    if attributes is not None:
        return rebuild.interned, (cls, attributes)
    return rebuild.blank if own_new.requires_arguments(cls) else rebuild.new_or_blank, (cls,)


def _guards_slots(cls: Any) -> bool:
    """pickle fills slots through `__setattr__`, which an immutable class refuses."""
    guarded = type(cls.__setattr__) is FunctionType and not hasattr(cls, "__setstate__")
    return guarded and hasattr(cls, "__slots__") and bool(rebuild.slots_of(cls))


def _forwards(cls: Any) -> bool:
    hook = getattr(cls, "__getattr__", None)
    if hook is None or type(hook) is WrapperDescriptorType:
        return False
    asked_at_dump = sys.version_info < (3, 11) and not hasattr(cls, "__getstate__")
    return asked_at_dump or not hasattr(cls, "__setstate__")


def _reduce_forwarding(obj: Any, context: Context) -> Reduction:
    """pickle asks the empty instance for `__setstate__`, and `__getattr__` may need its state."""
    cls = type(obj)
    base = rebuild.native_base(cls)
    if base is not object and base not in _VALUES:  # only C knows what else it holds
        return LEFT_TO_PICKLE
    if base is object and context.once_per_dump(_answers_when_empty, cls):
        return LEFT_TO_PICKLE
    return _reduce_past_hooks(obj, context)


def _reduce_intercepting(obj: Any, context: Context) -> Reduction:
    """`__getattribute__` may hand pickle the hooks of whatever the object stands for."""
    if getattr(obj.__reduce_ex__, "__self__", None) is not obj:
        return _reduce_past_hooks(obj, context)
    return (
        NotImplemented if hasattr(type(obj), "__setstate__") else _reduce_forwarding(obj, context)
    )


def _answers_when_empty(cls: type) -> bool:
    return sys.version_info >= (3, 11) and not rebuild.slots_of(cls) and answers_when_empty(cls)


def _reduce_past_hooks(obj: Any, context: Context) -> Reduction:
    """Made as pickle would make it, but filled without `__getattr__` or `__setattr__`."""
    cls = type(obj)
    makers: Any = copyreg
    if hasattr(cls, "__getnewargs_ex__"):
        make, arguments = makers.__newobj_ex__, cls.__getnewargs_ex__(obj)
    else:
        make = makers.__newobj__
        arguments = cls.__getnewargs__(obj) if hasattr(cls, "__getnewargs__") else ()
    return two_phase(make, (cls, *arguments), rebuild.fill, attributes_of(obj))


def _overrides(cls: type, base: type, names: tuple[str, ...]) -> bool:
    """Whether a subclass from outside the base's own module defines one of these methods."""
    below = cls.__mro__[: cls.__mro__.index(base)]
    return any(name in vars(c) for c in below if c.__module__ != base.__module__ for name in names)


def _has_compiled_layer(cls: type, base: type) -> bool:
    """Whether a class in C or Cython extends the base. Only its constructor can fill its fields."""
    return rebuild.native_base(cls) is not rebuild.native_base(base)


@builtin(
    "builtins.dict",
    "builtins.list",
    "builtins.set",
    "collections.OrderedDict",
    "collections.defaultdict",
    "collections.Counter",
    "collections.deque",
)
def reduce_container(obj: Any, context: Context) -> Reduction:
    """A subclass of a mutable container. pickle would feed its items through its hooks again."""
    cls = type(obj)
    base: Any = next(base for base in _CONTAINERS if isinstance(obj, base))
    own_dict = cls.__dictoffset__ and raw_attributes(obj)[0] is obj
    calls_class = base not in (dict, list) or isinstance(obj, collections.Counter)
    if not calls_class:
        new_fits = not own_new.is_in_python(cls.__new__) or _describes_its_new(cls)
        forwards = _forwards(cls) and not context.once_per_dump(_answers_when_empty, cls)
        intact = new_fits and not (own_dict or forwards or _guards_slots(cls) or hides_dict(cls))
    else:  # some of these forget the attributes
        parent = collections.Counter if base is dict else base
        changed = _overrides(cls, parent, (*CONSTRUCTORS, "__getstate__"))
        intact = not changed and not any(raw_attributes(obj))
    if (intact and not _overrides(cls, base, _ITEM_HOOKS)) or _has_compiled_layer(cls, base):
        return LEFT_TO_PICKLE
    arguments: tuple[Any, ...] = ()
    if base is collections.defaultdict:
        arguments = (obj.default_factory,)
    elif base is collections.deque:
        arguments = (), obj.maxlen
    items = list(base.items(obj) if isinstance(obj, dict) else base.__iter__(obj))
    attributes = attributes_of(obj)
    state = base, items, attributes
    if calls_class and needs_constructor(obj, attributes):
        made = cls, _pickles_arguments(obj, base), (rebuild.derived, cls, base, arguments)
        return two_phase(rebuild.constructed, made, rebuild.refill_container, state)
    return two_phase(rebuild.derived, (cls, base, arguments), rebuild.fill_container, state)


def _pickles_arguments(obj: Any, base: Any) -> tuple[Any, ...]:
    """What the base's own `__reduce__` passes to the class. Asking it would run `__getstate__`."""
    if base is collections.defaultdict:
        return () if obj.default_factory is None else (obj.default_factory,)
    if base is collections.deque:
        return () if obj.maxlen is None else ((), obj.maxlen)
    if base is collections.OrderedDict:
        return ()
    return (list(obj) if base is set else dict(obj),)


@builtin(
    "builtins.frozenset",
    "builtins.bytearray",
    "decimal.Decimal",
    "datetime.date",
    "datetime.datetime",
    "datetime.time",
    "datetime.timedelta",
    "array.array",
    "fractions.Fraction",
    "pathlib.PurePath",
    "pathlib._local.PurePath",
)
def reduce_value(obj: Any, context: Context) -> Reduction:
    """A subclass of a value, such as a date, whose inherited reducer knows only the base."""
    cls = type(obj)
    base: Any = next(c for c in cls.__mro__ if any(hook in vars(c) for hook in REDUCE_HOOKS))
    base = bytearray if isinstance(obj, bytearray) else base
    variables, slots = raw_attributes(obj)
    added = variables or (slots and _overrides(cls, base, tuple(slots)))
    if not (added or _overrides(cls, base, CONSTRUCTORS)) or _has_compiled_layer(cls, base):
        return LEFT_TO_PICKLE
    if issubclass(base, (set, frozenset)):
        arguments: Any = (list(base.__iter__(obj)),)
    elif base.__module__ == "array":
        arguments = obj.typecode, obj.tolist()
    elif issubclass(base, bytearray):
        arguments = (bytes(obj),)
    else:
        arguments = base.__reduce_ex__(obj, max(context.protocol, 4))[1]
    state = attributes_of(obj)
    if _overrides(cls, base, STATE_HOOKS) and needs_constructor(obj, state):
        made = cls, arguments, (rebuild.derived, cls, base, arguments)
        return two_phase(rebuild.constructed, made, rebuild.fill, state)
    return two_phase(rebuild.derived, (cls, base, arguments), rebuild.fill, state)
