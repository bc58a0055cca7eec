"""Instances restored without running their class's constructor or item hooks."""

from __future__ import annotations

import contextlib
import gc
import itertools
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from types import BuiltinFunctionType, MemberDescriptorType
from typing import Any

from safepickle.errors import (
    LoadError,
    attempt,
    raised_by_signal_handler,
    reraise_if_signalled,
    type_name,
)
from safepickle.rebuild.constants import IMMUTABLE_TYPE

__all__ = [
    "blank",
    "constructed",
    "derived",
    "fill",
    "fill_container",
    "fill_raw",
    "fill_remade",
    "fill_remade_container",
    "interned",
    "made_by",
    "new_or_blank",
    "refill_container",
    "remade",
    "value_or_blank",
]

# How a constructor fails when it is given arguments that were meant for its base's.
_WRONG_ARGUMENTS = (TypeError, AttributeError, ValueError, LookupError, AssertionError)
_MOST_PARTS = 1000  # searched for references back to their owner


def native_base(cls: type) -> Any:
    """The nearest base whose `__new__` is written in C."""
    base: Any = cls
    while type(base.__dict__.get("__new__")) is not BuiltinFunctionType:
        base = base.__base__
    return base


def slots_of(cls: type) -> dict[str, MemberDescriptorType]:
    """The slots that classes written in Python declare."""
    return {
        name: member
        for base in reversed(cls.__mro__)
        if "__slots__" in vars(base)
        for name, member in vars(base).copy().items()
        if type(member) is MemberDescriptorType
    }


def blank(cls: type, *arguments: Any) -> Any:
    return native_base(cls).__new__(cls, *arguments)


def derived(cls: type, base: Any, arguments: tuple[Any, ...]) -> Any:
    """An instance of `cls`, made as its base makes its own."""
    obj = base.__new__(cls, *arguments)
    if base.__init__ is not object.__init__:
        base.__init__(obj, *arguments)
    return obj


def constructed(cls: type, arguments: tuple[Any, ...], bare: tuple[Any, ...]) -> Any:
    """Call the class as pickle would. If it takes other arguments, `bare` is a call without it."""
    try:
        return cls(*arguments)
    except _WRONG_ARGUMENTS as error:
        reraise_if_signalled(error)
        make, *rest = bare
        return make(*rest)


def is_held_elsewhere(only_holder: list[Any]) -> bool:
    """Whether anything but this list and its own parts refers to its item, as a cache would."""
    control = [object()]
    alone = sys.getrefcount(control[0])
    unexplained = sys.getrefcount(only_holder[0]) - alone
    # Its own parts are those that nothing else has, such as a bound method in an attribute.
    owners = only_holder.copy()
    for owner in itertools.islice(owners, _MOST_PARTS if unexplained else 0):
        parts = list(filter(gc.is_tracked, gc.get_referents(owner)))
        for index in range(len(parts)):
            if parts[index] is only_holder[0]:
                unexplained -= 1
            elif sys.getrefcount(parts[index]) == alone + 1:
                owners.append(parts[index])
    return unexplained > 0


def new_or_blank(cls: Any) -> Any:
    """Call `__new__` with no arguments, as pickle would, unless that gives some other object."""
    try:
        made = [cls.__new__(cls)]
        is_new = type(made[0]) is cls and not is_held_elsewhere(made)
        # A weak cache gives it again, and a weak list of all instances does not.
        if is_new and not (weakref.getweakrefcount(made[0]) and cls.__new__(cls) is made[0]):
            return made[0]
    except _WRONG_ARGUMENTS as error:
        reraise_if_signalled(error)
    return blank(cls)


def value_or_blank(cls: Any, arguments: tuple[Any, ...], may_share: bool, *value: Any) -> Any:
    """A string, number or tuple from its class's `__new__`, unless that would change its value.

    `may_share` says that an equal instance from the class's cache is the right one.
    """
    # It was written for other arguments than the finished value, and may reject that in any way.
    made = [attempt(cls.__new__, cls, *arguments)[0]]
    base = native_base(cls)
    is_equal = type(made[0]) is cls and _is_same_value(base.__getnewargs__(made[0]), value)
    if is_equal and (may_share or not is_held_elsewhere(made)):
        return made[0]
    return blank(cls, *value)


def _is_same_value(made: tuple[Any, ...], saved: tuple[Any, ...]) -> bool:
    """Equal, and 0.0 is not -0.0."""
    return made == saved and (type(saved[0]) not in (float, complex) or repr(made) == repr(saved))


def interned(cls: Any, attributes: dict[str, Any]) -> Any:
    """The instance that `__new__` keeps for these values, which it must store unchanged."""
    obj = cls.__new__(cls, *attributes.values())
    for name, value in attributes.items():
        try:
            stored = object.__getattribute__(obj, name)
        except AttributeError:  # it is left to `__init__`, and comes with the state
            continue
        if stored != value:
            raise LoadError(
                f"the __new__ of {type_name(cls)} changes its argument for {name}, so the "
                "instance cannot be found again; define __getnewargs__ in the class"
            )
    return obj


def made_by(
    cls: type, base: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], initialize: bool
) -> Any:
    """An instance of `cls` from the constructor of a base, for which the arguments were meant."""
    if base.__new__ is object.__new__:
        obj = blank(cls)
    else:
        obj = base.__new__(cls, *arguments, **keywords)
    if initialize and base.__init__ is not object.__init__:
        base.__init__(obj, *arguments, **keywords)
    return obj


def remade(cls: type, ways: list[tuple[Any, ...]], shared: list[bool]) -> Any:
    """An instance of `cls`, from the first of these calls that takes its arguments.

    A call may find an object instead of making one. That is noted in `shared`, for `fill_remade`.
    """
    for way in ways:
        make, *arguments = way
        try:
            made = [make(*arguments)]
            break
        except _WRONG_ARGUMENTS as error:
            reraise_if_signalled(error)
            if way is ways[-1]:
                raise
    always_new = make is made_by or (make is cls and type(cls).__call__ is type.__call__)
    always_new = always_new and type(cls.__new__) is BuiltinFunctionType
    found = not always_new and is_held_elsewhere(made)
    obj = made[0]
    if type(obj) is not cls and type(obj) in cls.__mro__[:-1]:
        # An object that refers to itself also seems to be held, but comes back new each time.
        found = found and make(*arguments) is obj
        if not found and not type(obj).__flags__ & IMMUTABLE_TYPE:
            obj = _as_subclass(obj, cls)
    shared[:] = found, type(obj) is cls
    return obj


def _as_subclass(obj: Any, cls: type) -> Any:
    with contextlib.suppress(TypeError):  # the subclass has more slots
        vars(object)["__class__"].__set__(obj, cls)
        return obj
    new = _with_native_value(obj, cls)
    slots = slots_of(type(obj)).items()
    filled = {name: slot.__get__(obj) for name, slot in slots if _is_filled(obj, slot)}
    fill_raw(new, (getattr(obj, "__dict__", None), filled))
    return new


def _with_native_value(obj: Any, cls: type) -> Any:
    """An instance of `cls` that holds what the built-in base of `obj` does."""
    base: Any = next(c for c in cls.__mro__ if c.__flags__ & IMMUTABLE_TYPE)
    if base is object:
        return blank(cls)
    if base in (dict, list):
        return derived(cls, base, (base.copy(obj),))
    if hasattr(base, "__getnewargs__"):
        return blank(cls, *base.__getnewargs__(obj))
    reduction = () if base.__reduce__ is object.__reduce__ else base.__reduce__(obj)
    padded: Any = (*reduction, None, None, None, None, None)
    make, arguments, _, items, pairs = padded[:5]
    if make is not type(obj):
        raise LoadError(
            f"the __reduce__ that {type_name(cls)} inherits gives a {type_name(type(obj))}, "
            "which cannot be converted; define __reduce__ in the subclass"
        )
    new = derived(cls, base, arguments)
    if items or pairs:
        fill_container(new, (base, items or pairs, None))
    return new


def _is_filled(obj: Any, slot: MemberDescriptorType) -> bool:
    try:
        slot.__get__(obj)
    except AttributeError:
        return False
    return True


def fill_remade(obj: Any, state: tuple[Any, ...]) -> None:
    """The hook's own state, then the attributes that it left out.

    An object that was found belongs to this process, and only gains those that it lacks.
    Any object keeps what its constructor gave to the attributes named at the end of the state.
    """
    own_state, own_setter, added, (found, is_the_class), *kept = state
    if own_state is not None:
        (own_setter or getattr(type(obj), "__setstate__", fill_raw))(obj, own_state)
    slots = slots_of(type(obj))
    for name, value in added.items() if is_the_class else ():
        keeps = found or name in kept
        if name in slots:
            if not (keeps and _is_filled(obj, slots[name])):
                slots[name].__set__(obj, value)
        else:
            variables = object.__getattribute__(obj, "__dict__")
            if not (keeps and name in variables):
                variables[name] = value


def fill_remade_container(obj: Any, state: tuple[Any, Any, list[Any]]) -> None:
    """As `fill_remade`, and then the original's items replace those that the hooks stored."""
    remade_state, base, items = state
    fill_remade(obj, remade_state)
    found, is_the_class = remade_state[3]
    if is_the_class and not found:
        base.clear(obj)
        fill_container(obj, (base, items, None))


def fill(obj: Any, state: Any) -> None:
    """What pickle does with a state, but with no attribute looked up on the empty instance."""
    hook = _python_setstate(type(obj))
    if hook is not None:
        if state is not None:
            hook(obj, state)
    else:
        fill_raw(obj, state)


def fill_raw(obj: Any, state: Any) -> None:
    """Set attributes, or a pair of attributes and slots, past any `__setstate__`."""
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    if attributes is obj:  # a dict that is its own __dict__
        object.__setattr__(obj, "__dict__", obj)
    elif attributes:
        object.__getattribute__(obj, "__dict__").update(attributes)
    for name, value in (slots or {}).items():
        object.__setattr__(obj, name, value)


def fill_container(obj: Any, state: tuple[Any, Any, Any]) -> None:
    """Put items straight into a subclass of a container: they have been through its hooks once."""
    base, items, attributes = state
    if base in (dict, OrderedDict, defaultdict):
        for key, value in items:
            base.__setitem__(obj, key, value)
    else:
        (base.update if base is set else base.extend)(obj, items)
    fill(obj, attributes)


def refill_container(obj: Any, state: tuple[Any, Any, Any]) -> None:
    """Fill a container that its constructor made, through its hooks, which may keep an index.

    They may also change or evict items, so the original's items then replace what they stored.
    """
    base, items, _ = state
    for count, item in enumerate(items if base in (OrderedDict, defaultdict, deque) else ()):
        try:
            if base is deque:
                obj.append(item)
            else:
                obj[item[0]] = item[1]
        except Exception as error:
            # A read-only container takes no item. Another may need what only the state brings.
            if raised_by_signal_handler(error) or (count and not isinstance(error, AttributeError)):
                raise
            break
    base.clear(obj)
    fill_container(obj, state)


def _python_setstate(cls: type) -> Any:
    hook = getattr(cls, "__setstate__", None)
    return hook if hasattr(hook, "__code__") else None
