"""Instances whose pickling hook was written for a base class.

Such a hook runs as it does under pickle. It may know nothing of the subclass, so what it returns
is checked for three losses: the type, a constructor that takes other arguments, and attributes.
Where there is none, the payload is pickle's own.
"""

from __future__ import annotations

import copyreg
import enum
import functools
import inspect
import os
import sys
from collections.abc import Iterator
from types import FunctionType, MethodType
from typing import Any, NamedTuple

from safepickle.errors import UnpicklableError, type_name
from safepickle.introspect import origins
from safepickle.introspect.collector import OPAQUE
from safepickle.introspect.hooks import (
    CONSTRUCTORS,
    CONTENT_HOOKS,
    NEW_ARGUMENT_HOOKS,
    REDUCE_HOOKS,
    STATE_HOOKS,
)
from safepickle.introspect.instance_dict import hides_dict, variables_of
from safepickle.rebuild import instances as rebuild
from safepickle.rebuild.bytecode import facts_of
from safepickle.rebuild.constants import IMMUTABLE_TYPE, is_constant
from safepickle.rebuild.definition import functions_in, is_dunder
from safepickle.reducers import code_names
from safepickle.reducers.calls import Call, Reduction, value_after
from safepickle.reducers.class_cache import cached_for_libraries
from safepickle.reducers.context import BuiltinReducer, Context
from safepickle.reducers.instances import (
    container_items,
    own_new,
    past_dict_property,
    raw_attributes,
)

_SAVE_AND_RESTORE = (*REDUCE_HOOKS, *STATE_HOOKS)
# A hook that uses one of these sees the subclass's attributes, and so drops any on purpose.
_SEES_VARIABLES = frozenset({"__dict__", "vars", "dir"})
_SEES_SLOTS = frozenset({"__slots__", "_slotnames", "dir"})
_copyreg: Any = copyreg
_NEW, _NEW_WITH_KEYWORDS = _copyreg.__newobj__, _copyreg.__newobj_ex__

Construction = tuple[Any, ...]  # a function and its arguments


class _Hooks(NamedTuple):
    """What a class's hooks can know of it. Classes are given by their place in the MRO."""

    reduce_at: int | None
    new_arguments_at: int | None
    in_library: frozenset[int]  # those of the two that come from the class's own library
    constructors_fit: bool  # no subclass has replaced those that the hooks were written for
    constructors_at: dict[str, int]
    has_unused_new_arguments: bool
    may_change_items: bool
    blind_to_variables: bool
    blind_to_slots: bool
    known: frozenset[str] | None  # the attributes that the hooks' own class knows, if often needed
    # If the hooks come from the same library, only what these constructors set is carried.
    set_by_init: frozenset[str] | None
    new_takes_nothing: bool  # worked out only then too


def wrap(cls: type, inner: BuiltinReducer | None) -> BuiltinReducer | None:
    """`inner`, or pickle's default if it is None, with what inherited hooks lose added."""
    if len(cls.__mro__) <= 2 or cls.__flags__ & IMMUTABLE_TYPE:
        return inner
    hooks = _hooks_of(cls)
    if hooks is None:
        return inner
    known = hooks.known or frozenset()
    has_variables = hooks.blind_to_variables and cls.__dictoffset__
    may_be_whole = hooks.constructors_fit and not hooks.blind_to_slots
    # For most of a library's own classes, only the number of arguments to `__new__` decides.
    goes_by_count = hooks.set_by_init == frozenset() and not hooks.has_unused_new_arguments
    sound_counts: set[int] = set()

    def reduce(obj: Any, context: Context) -> Reduction:
        reduction = NotImplemented if inner is None else inner(obj, context)
        # Most instances have nothing that the hook's class lacks, and leave here.
        whole = may_be_whole and (not has_variables or known.issuperset(variables_of(obj)))
        if whole and not hooks.reduce_at:
            return reduction
        if reduction is NotImplemented:
            reduction = cls.__reduce_ex__(obj, context.protocol)  # type: ignore[call-arg]
        if type(reduction) is tuple and len(reduction) > 1 and type(reduction[1]) is tuple:
            make, arguments = reduction[0], reduction[1]
            if make is cls:
                if whole:
                    return reduction
            elif goes_by_count and make is _NEW and len(arguments) > 1 and arguments[0] is cls:
                if len(arguments) in sound_counts:
                    return reduction
                repaired = _repair(obj, reduction, hooks, context)
                if repaired is reduction:
                    sound_counts.add(len(arguments))
                return repaired
        return _repair(obj, reduction, hooks, context)

    return reduce


def wrap_container(cls: type, inner: BuiltinReducer) -> BuiltinReducer | None:
    """The standard containers and values have reducers, which obey an inherited `__getstate__`."""
    at = _defined_at(cls, ("__getstate__",))
    return wrap(cls, inner) if at and code_names.methods(cls.__mro__, ["__getstate__"]) else inner


def repair_error(
    error: BaseException, reduction: Reduction, context: Context, own_too: bool
) -> Reduction:
    """An error gains attributes on its way up the stack, so with `own_too` any hook is checked."""
    hooks = context.once_per_dump(_hooks_of_error if own_too else _hooks_of, type(error))
    return reduction if hooks is None else _repair(error, reduction, hooks, context)


def _defined_at(cls: type, names: tuple[str, ...]) -> int | None:
    bodies = map(vars, cls.__mro__[:-1])
    return next((at for at, body in enumerate(bodies) if any(n in body for n in names)), None)


def _in_one_library(cls: type, at: int) -> bool:
    """Whether the subclass comes from those who wrote the hook, who have thought of most things."""
    package = origins.package_defining(cls)
    if origins.is_standard(package):
        return True
    same = package == origins.package_defining(cls.__mro__[at]) and not package.startswith("__")
    return same and not origins.is_local(package)


def _read_hooks(cls: type, is_error: bool) -> _Hooks | None:
    mro = cls.__mro__
    reduce_at = _defined_at(cls, REDUCE_HOOKS)
    new_at = _defined_at(cls, NEW_ARGUMENT_HOOKS) if rebuild.native_base(cls) is object else None
    state_at = _defined_at(cls, _SAVE_AND_RESTORE)
    variables = slots = False
    known: frozenset[str] | None = frozenset()
    set_by_init, new_takes_nothing = None, False
    if state_at is not None and (state_at or is_error):
        variables, slots = (False, False) if _lists_its_state(cls, state_at) else _blind_spots(cls)
        slots = slots and bool(rebuild.slots_of(cls))
        if not is_error and _in_one_library(cls, state_at):
            set_by_init = code_names.assigned(code_names.methods(mro[:state_at], ["__init__"]))
            if not code_names.methods(
                mro[state_at:], _SAVE_AND_RESTORE
            ):  # C, whose code cannot be read
                return None
            new_takes_nothing = _new_takes_nothing(cls)
        if hides_dict(cls) and not variables:
            # The hooks mean to keep every attribute that they do not name, and see the property.
            variables, known = True, code_names.quoted(code_names.methods(mro, CONTENT_HOOKS))
        elif set_by_init == frozenset():  # seldom needed then, and whole classes are slow to read
            known = None
            variables, slots = variables and not new_takes_nothing, slots and not new_takes_nothing
        elif variables or slots:
            known = _known_to_hooks(cls)
            slots = slots and not known.issuperset(rebuild.slots_of(cls))
    unused = _has_unused_new_arguments(cls)
    if not (variables or slots or reduce_at or new_at or unused):
        return None
    library = frozenset(at for at in (reduce_at, new_at) if at and _in_one_library(cls, at))
    depths = _constructors_at(cls)
    fit = min(depths.values()) >= (reduce_at or 0) and depths["__new__"] >= (new_at or 0)
    refills = bool(
        reduce_at and reduce_at not in library and container_items.may_change(cls, reduce_at)
    )
    fit = fit and not (unused or refills)
    return _Hooks(
        reduce_at,
        new_at,
        library,
        fit,
        depths,
        unused,
        refills,
        variables,
        slots,
        known,
        set_by_init,
        new_takes_nothing,
    )


_hooks_of = cached_for_libraries(functools.partial(_read_hooks, is_error=False))
_hooks_of_error = cached_for_libraries(functools.partial(_read_hooks, is_error=True))


@cached_for_libraries
def _known_to_hooks(cls: type) -> frozenset[str]:
    owners = cls.__mro__[_defined_at(cls, _SAVE_AND_RESTORE) :]
    read = code_names.mentioned(code_names.methods(owners, _SAVE_AND_RESTORE))
    return read.union(*map(code_names.attributes_set_by, owners))


def _lists_its_state(cls: type, at: int) -> bool:
    """Whether a subclass tells the hook what to keep, in a list of names that the hook reads."""
    read = code_names.mentioned(code_names.methods(cls.__mro__[at:], _SAVE_AND_RESTORE))
    if "getattr" not in read:
        return False
    bodies = map(vars, cls.__mro__[:at])
    lists = [body[name] for body in bodies for name in read & body.keys() if not is_dunder(name)]
    return any(type(names) in (tuple, list, set, frozenset) for names in lists)


def _blind_spots(cls: Any) -> tuple[bool, bool]:
    """Whether the hooks never look at the instance's variables as a whole, and at its slots."""
    names: frozenset[str] = frozenset()
    for hook in CONTENT_HOOKS:
        for owner in (base for base in cls.__mro__[:-1] if hook in vars(base)):
            functions = code_names.methods([owner], [hook])
            if (
                not functions
                and hook in REDUCE_HOOKS
                and code_names.methods(cls.__mro__, ["__getstate__"])
            ):
                break  # the standard containers and errors are given their state by that
            own = code_names.mentioned(code_names.with_helpers(functions, cls))
            names |= own
            if own.isdisjoint(_SAVE_AND_RESTORE):  # it does not hand over to another hook
                return names.isdisjoint(_SEES_VARIABLES), names.isdisjoint(_SEES_SLOTS)
            if hook not in own:
                break
    return False, False  # it ends in pickle's default, which has everything


def _has_unused_new_arguments(cls: type) -> bool:
    """pickle prefers a base's `__getnewargs_ex__` to a subclass's `__getnewargs__`."""
    plain, keyed = _defined_at(cls, ("__getnewargs__",)), _defined_at(cls, ("__getnewargs_ex__",))
    return plain is not None and keyed is not None and plain < keyed


def _repair(obj: Any, reduction: Reduction, hooks: _Hooks, context: Context) -> Reduction:
    if type(reduction) is not tuple or len(reduction) < 2 or type(reduction[1]) is not tuple:
        return reduction
    cls = type(obj)
    padded: Any = (*reduction, None, None, None, None)
    make, arguments, state, items, pairs, setter = padded[:6]
    if hooks.has_unused_new_arguments and make in (_NEW, _NEW_WITH_KEYWORDS):
        make, arguments = _with_own_new_arguments(obj, make, arguments, context)
        reduction = make, arguments, *reduction[2:]
    if hooks.set_by_init is None:
        added = _added(obj, (state, arguments), hooks, context)
    else:
        added = _needed_in_library(obj, make, arguments, state, hooks, context)
    copyable = added and {k: value for k, value in added.items() if context.mark_optional(value)}
    pickles_call = (make, *arguments)
    constructions = _constructions(
        obj, pickles_call, hooks, copyable, len(copyable) == len(added), context
    )
    restored = None
    if hooks.may_change_items and hooks.reduce_at:
        listed = [None if part is None else list(part) for part in (items, pairs)]
        items, pairs = (None if part is None else iter(part) for part in listed)
        reduction = (make, arguments, state, items, pairs, setter)[: len(reduction)]
        restored = container_items.items_to_restore(
            obj, hooks.reduce_at, (arguments, state, *listed), context
        )
    if constructions is None and not copyable and restored is None:
        return reduction
    shared: list[bool] = []  # the load notes here whether it found the object or made it
    arguments = cls, constructions or [pickles_call], shared
    kept: list[str] = []
    if copyable and make not in (_NEW, _NEW_WITH_KEYWORDS):
        constructors = code_names.methods(cls.__mro__, ["__init__"])
        kept = _own_ids(obj, constructors, copyable)
        copyable = {**copyable, **_globals_among(copyable, constructors, context)}
    if copyable and hides_dict(cls):
        copyable, hidden = past_dict_property(cls, copyable, {})
        filling = Call(rebuild.fill_raw, obj, (None, hidden))
        state = value_after([filling], (state, setter, copyable, shared, *kept))
    else:
        state = state, setter, copyable, shared, *kept
    if restored is not None:
        state = state, container_items.mutable_base(cls), restored
        return rebuild.remade, arguments, state, items, pairs, rebuild.fill_remade_container
    return rebuild.remade, arguments, state, items, pairs, rebuild.fill_remade


def _own_ids(obj: Any, constructors: list[FunctionType], added: dict[str, Any]) -> list[str]:
    """The attributes that a constructor sets to the id of its process or object, and sets anew.

    If two have that value, nothing tells which is meant, and both travel.
    """
    names = []
    for function, value in (("getpid", os.getpid()), ("id", id(obj))):
        holders = [name for name, held in added.items() if type(held) is int and held == value]
        callers = [func for func in constructors if function in func.__code__.co_names]
        if len(holders) == 1 and holders[0] in code_names.assigned(callers):
            names += holders
    return names


def _globals_among(
    added: dict[str, Any], constructors: list[FunctionType], context: Context
) -> dict[str, Call]:
    """For each attribute that holds a global which an imported constructor names, that global."""
    places = {
        id(func.__globals__[name]): Call(getattr, sys.modules[func.__module__], name)
        for func in constructors
        if context.by_name(func) and func.__globals__.get("__name__") == func.__module__
        for name in facts_of(func.__code__).global_names
        if name in func.__globals__ and name not in code_names.assigned_globals(func)
    }
    return {
        name: places[id(value)]
        for name, value in added.items()
        if id(value) in places and not is_constant(value) and not _goes_by_name(value)
    }


def _goes_by_name(value: object) -> bool:
    """Whether a value loads as the loader's own anyway."""
    return issubclass(type(value), (*OPAQUE, enum.Enum))


def _with_own_new_arguments(
    obj: Any, make: Any, arguments: tuple[Any, ...], context: Context
) -> tuple[Any, Any]:
    """The subclass's positional arguments, and those of the base's keywords that still fit."""
    cls = type(obj)
    own = cls.__getnewargs__(obj)
    keywords = arguments[2] if make is _NEW_WITH_KEYWORDS else {}
    if keywords and _accepts(cls.__new__, own, keywords, context):
        return _NEW_WITH_KEYWORDS, (cls, own, keywords)
    return (_NEW, (cls, *own)) if _accepts(cls.__new__, own, {}, context) else (make, arguments)


def _added(obj: Any, returned: tuple[Any, ...], hooks: _Hooks, context: Context) -> dict[str, Any]:
    """The attributes that the hook's class has never heard of, and that it did not return."""
    if not (hooks.blind_to_slots or hooks.blind_to_variables):
        return {}
    known = (
        context.once_per_dump(_known_to_hooks, type(obj)) if hooks.known is None else hooks.known
    )
    if not hooks.blind_to_slots:
        variables = variables_of(obj)
        names = variables.keys() - known
        if not names:
            return {}
        found = {name: value for name, value in variables.items() if name in names}
    else:
        variables, slots = raw_attributes(obj)
        everything = {**variables, **slots} if hooks.blind_to_variables else slots
        found = {name: value for name, value in everything.items() if name not in known}
    if variables is obj or not found:
        return {}
    # What a hook returns under the same name would be loaded into the property's dict.
    tables = [] if hides_dict(type(obj)) else [p for p in _parts(returned) if type(p) is dict]
    return {
        name: value
        for name, value in found.items()
        if name != "__notes__"
        and not any(name in table for table in tables)
        and not _is_cached_hash(obj, name, value)
    }


def _parts(value: Any, depth: int = 3) -> Iterator[Any]:
    """What a hook returned, opened up as far as a class or a state is usually nested."""
    yield value
    if depth and type(value) in (tuple, list, dict) and len(value) <= 32:
        for part in value.values() if type(value) is dict else value:
            yield from _parts(part, depth - 1)


def _is_cached_hash(obj: Any, name: str, value: Any) -> bool:
    """Strings hash differently in each process, so the loader must work this one out again."""
    hook = type(obj).__hash__
    reads_it = type(hook) is FunctionType and name in hook.__code__.co_names
    if not reads_it or type(value) is not int or abs(value) >> 32 == 0 or hash(obj) != value:
        return False
    # A large serial number may serve as the hash too, but no code takes that from `hash`.
    functions = code_names.methods(type(obj).__mro__, (*CONSTRUCTORS, "__post_init__", "__hash__"))
    functions = code_names.with_helpers(functions, type(obj))
    hashing = [f for f in functions if not {"hash", "__hash__"}.isdisjoint(f.__code__.co_names)]
    return name in code_names.assigned(hashing)


def _needed_in_library(
    obj: Any, make: Any, arguments: Any, state: Any, hooks: _Hooks, context: Context
) -> dict[str, Any]:
    """What a library's own subclass cannot do without. The rest of what it drops are caches."""
    if make not in (_NEW, _NEW_WITH_KEYWORDS):
        return {}
    if len(arguments) == 1 and not hooks.new_takes_nothing:  # its `__new__` is told nothing
        return _added(obj, (state, arguments), hooks, context)
    if not hooks.set_by_init:
        return {}
    added = _added(obj, (state, arguments), hooks, context)
    return {name: value for name, value in added.items() if name in hooks.set_by_init}


def _new_takes_nothing(cls: type) -> bool:
    at = _defined_at(cls, NEW_ARGUMENT_HOOKS) or 0
    return not any(
        map(code_names.reads_arguments, code_names.methods(cls.__mro__[:at], ["__new__"]))
    )


def _constructions(
    obj: Any,
    call: Construction,
    hooks: _Hooks,
    added: dict[str, Any],
    whole: bool,
    context: Context,
) -> list[Construction] | None:
    """The calls to try in turn at the load, or None if pickle's own gives the right object.

    `whole` says that `added` has all that a skipped constructor would have set.
    """
    cls = type(obj)
    make, *arguments = call
    if make in (_NEW, _NEW_WITH_KEYWORDS) and arguments[0] is cls:
        given, keywords = (tuple(arguments[1:]), {}) if make is _NEW else arguments[1:]
        at = hooks.new_arguments_at
        if not at or not hooks.constructors_at["__new__"] < at:
            return None
        owner = cls.__mro__[at]
        return _choose(obj, call, owner, (given, keywords), "__new__", hooks, added, whole, context)
    at = hooks.reduce_at
    if not at:
        return None
    owner = cls.__mro__[at]
    if make is cls:
        depths = hooks.constructors_at
        changed = next((name for name in CONSTRUCTORS if depths[name] < at), None)
        if changed is None:
            return None
        passed: tuple[Any, Any] = tuple(arguments), {}
        return _choose(obj, call, owner, passed, changed, hooks, added, whole, context)
    if not hooks.constructors_fit and at not in hooks.in_library:
        stand_ins = context.once_per_dump(_bases_in_turn, cls)[at]
        if others := [way for base in stand_ins if (way := _for_base(call, cls, base))]:
            return [call, *others]
    if at in hooks.in_library or _names_class(cls, call) or not context.mark_optional(cls):
        return None
    # What a function returns shows only at the load, where `remade` corrects its type.
    bases: Construction = rebuild.made_by, cls, owner, tuple(arguments), {}, True
    return [bases, call] if make is owner else [call]


@cached_for_libraries
def _bases_in_turn(cls: type) -> dict[int, list[type]]:
    """For each hook's place in the MRO, the bases whose constructors may take its arguments.

    First come those that answer the hook, as by a `to_kwargs` that it calls, and so chose the
    arguments for their own constructor. Then the hook's own class, and then those in between.
    """
    turns = {}
    for hooks in (REDUCE_HOOKS, NEW_ARGUMENT_HOOKS):
        at = _defined_at(cls, hooks) or 0
        owner = cls.__mro__[at]
        read = _read_by_hook(cls, at, hooks)
        between = [base for base in cls.__mro__[1:at] if owner in base.__mro__]
        answering = [base for base in between if not read.isdisjoint(vars(base))]
        others = [base for base in between if not vars(base).keys().isdisjoint(CONSTRUCTORS)]
        turns[at] = [*answering, owner, *(base for base in others if base not in answering)]
    return turns


def _read_by_hook(cls: type, at: int, hooks: tuple[str, ...]) -> frozenset[str]:
    functions = code_names.with_helpers(code_names.methods([cls.__mro__[at]], hooks), cls)
    return frozenset(name for name in code_names.mentioned(functions) if not is_dunder(name))


def _for_base(call: Construction, cls: type, base: type) -> Construction | None:
    """The call of a factory that is given the class, for a base instead."""
    make, *arguments = call
    if type(make) is MethodType and make.__self__ is cls:
        of_base = getattr(base, make.__name__, None)
        return (of_base, *arguments) if type(of_base) is MethodType else None
    if type(make) is not FunctionType or not any(part is cls for part in arguments):
        return None
    if "__new__" in make.__code__.co_names or not code_names.methods(base.__mro__, CONSTRUCTORS):
        return None  # it does not call the class, or the base has no constructor to read
    return make, *(base if part is cls else part for part in arguments)


def _constructors_at(cls: type) -> dict[str, int]:
    """For each constructor, the first class of the MRO that defines it."""
    found = {name: _defined_at(cls, (name,)) for name in CONSTRUCTORS}
    return {name: len(cls.__mro__) if at is None else at for name, at in found.items()}


def _names_class(cls: type, call: Construction) -> bool:
    make = call[0]
    parts = [getattr(make, "__self__", None), getattr(make, "func", None), *_parts(call)]
    return any(part is cls for part in parts)


def _choose(
    obj: Any,
    call: Construction,
    owner: type,
    passed: tuple[tuple[Any, ...], dict[str, Any]],
    name: str,
    hooks: _Hooks,
    added: dict[str, Any],
    whole: bool,
    context: Context,
) -> list[Construction] | None:
    """Between the subclass's constructor `name` and those of its bases, down to the hook's.

    Signatures rule a constructor out, and none is run. One that they leave in may still reject
    the arguments, so the others follow it.
    """
    cls, (arguments, keywords) = type(obj), passed
    at, initialize = cls.__mro__.index(owner), call[0] is cls
    run = CONSTRUCTORS if initialize else ("__new__",)

    def fits(kind: type) -> bool:
        return all(_accepts(getattr(kind, method), arguments, keywords, context) for method in run)

    fitting = list(filter(fits, context.once_per_dump(_bases_in_turn, cls)[at]))
    if not fitting:
        _check_callable(obj, owner, run, passed)
        return None
    bases = [(rebuild.made_by, cls, base, arguments, keywords, initialize) for base in fitting]
    if initialize:  # a base's constructor may call a method that needs the subclass's attributes
        bases.append((fitting[0], *arguments))  # type: ignore[arg-type]
    if not fits(cls):
        return [*bases]
    ours, theirs = getattr(cls, name), getattr(fitting[0], name)
    in_library = at in hooks.in_library
    # The value has been through the subclass's `__new__`, which might change it once more.
    is_final = name == "__new__" and not in_library and container_items.is_own_value(obj, arguments)
    if is_final and whole and not own_new.is_kept(obj, context):
        return [*bases]
    if in_library and not added:
        return None
    if in_library or not _passes_own_attributes(cls, owner, name, context):
        is_proven = _parameters(ours) == _parameters(theirs) != []
        return None if is_proven and not added else [call, *bases]
    count = len(arguments)
    renamed = _parameters(ours)[:count] not in ([], _parameters(theirs)[:count])
    if renamed and whole:
        return [*bases]
    # The subclass's constructor may change the arguments once more as it passes them on.
    for attributes in raw_attributes(obj):
        added.update({k: v for k, v in attributes.items() if any(v is a for a in arguments)})
    return [call, *bases]


def _check_callable(obj: Any, owner: type, run: tuple[str, ...], passed: tuple[Any, Any]) -> None:
    """Refuse an instance whose own constructor is sure to reject the hook's arguments too."""
    cls = type(obj)
    if isinstance(obj, BaseException) or type(cls).__call__ is not type.__call__:
        return  # an error travels in any case, and a metaclass may change the arguments
    for method in (getattr(cls, name) for name in run):
        if type(method) is FunctionType:
            try:  # a decorator may supply what the function that it wraps requires
                inspect.signature(method, follow_wrapped=False).bind(None, *passed[0], **passed[1])
            except TypeError as error:
                raise UnpicklableError(
                    f"the hook that it inherits from {type_name(owner)} gives arguments that "
                    f"neither its constructor nor a base's takes ({error}); define __reduce__ in it"
                ) from None


def _passes_own_attributes(cls: type, owner: type, constructor: str, context: Context) -> bool:
    """Whether the hook reads what its own class's constructor stored, and asks no subclass."""
    return context.once_per_dump(_hooks_arguments, cls)[cls.__mro__.index(owner), constructor]


@cached_for_libraries
def _hooks_arguments(cls: type) -> dict[tuple[int, str], bool]:
    answers = {}
    for hooks in (REDUCE_HOOKS, NEW_ARGUMENT_HOOKS):
        at = _defined_at(cls, hooks) or 0
        below, above = cls.__mro__[:at], cls.__mro__[at:]
        read = _read_by_hook(cls, at, hooks)
        constructors = code_names.methods(above, CONSTRUCTORS)
        stored = code_names.assigned(constructors) | code_names.quoted(constructors)
        overridden = {name for base in below for name in vars(base).copy() if not is_dunder(name)}
        overridden |= code_names.assigned(code_names.methods(below, CONSTRUCTORS))
        answer = not read.isdisjoint(stored) and read.isdisjoint(overridden)
        answers.update({(at, name): answer for name in CONSTRUCTORS})
    return answers


def _parameters(method: Any) -> list[str]:
    functions = functions_in(method)
    code = functions[-1].__code__ if functions else None
    return list(code.co_varnames[1 : code.co_argcount]) if code else []


def _accepts(
    method: Any, arguments: tuple[Any, ...], keywords: dict[str, Any], context: Context
) -> bool:
    """Whether a constructor's signature fits. One written in C is taken to."""
    if type(method) is not FunctionType:
        return True
    try:
        context.once_per_dump(inspect.signature, method).bind(None, *arguments, **keywords)
    except TypeError:
        return False
    return True
