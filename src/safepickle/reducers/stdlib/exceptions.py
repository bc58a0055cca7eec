"""Exceptions of any signature, with their causes, notes and tracebacks.

An error travels without the parts that cannot be copied, and a note on the copy names them.
"""

from __future__ import annotations

import builtins
import operator
import traceback
from collections.abc import Callable
from types import FunctionType, MemberDescriptorType, TracebackType
from typing import Any

from safepickle.introspect.hooks import with_items
from safepickle.rebuild import exceptions as rebuild
from safepickle.rebuild import instances
from safepickle.rebuild.constants import ATOMS
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import Call, Recipe, Reduction, two_phase
from safepickle.reducers.context import Context
from safepickle.reducers.instances import (
    attributes_of,
    inherited,
    needs_constructor,
    raw_attributes,
)

builtin = Family(Holds.VALUE)

_GROUP: Any = getattr(builtins, "BaseExceptionGroup", ())
_NO_LINKS = (None, None, False, None, None)
# AttributeError.obj is whatever lacked the attribute, and a group's parts are read-only.
_NOT_FIELDS = ("__suppress_context__", "obj", "message", "exceptions", "__weakref__")
_LEFT_OUT = object()
_ARGS = vars(BaseException)["args"]


@builtin(BaseException, over_hooks=True)
def reduce_exception(error: BaseException, context: Context) -> Reduction:
    return with_links(error, _links(error, context), context)


def with_links(
    error: BaseException,
    links: rebuild.Links,
    context: Context,
    ask_host: Callable[[Any], Reduction] | None = None,
) -> Reduction:
    """`ask_host` gives a patched library's reduction, to use in place of the hook's."""
    parts = _Parts(error, links, context)

    def ask(error: BaseException) -> Reduction:
        answer = ask_host(error) if ask_host else _own_reduction(error, context)
        return with_items(answer, list) if isinstance(answer, tuple) else answer

    own: Reduction = _steady("reduction", ask, error, context)
    if own is None:
        reduction = _from_state(error, parts, context)
    elif not isinstance(own, tuple):
        return own
    elif (reduction := parts.of_reduction(with_items(own, iter))) is not None:
        if ask_host is None:
            reduction = inherited.repair_error(error, reduction, context, own_too=True)
        reduction = _linked(reduction, parts.links())
    return reduction or _past_hooks(error, _Parts(error, links, context))


def _steady(kind: str, ask: Callable[[Any], Any], error: BaseException, context: Context) -> Any:
    """A hook's answer. Parts are dropped by identity, so after a drop it must not be made anew."""
    answers = context.once_per_dump(_no_answers, error)
    if kind not in answers or not context.dropped:
        answers[kind] = ask(error)
    return answers[kind]


def _no_answers(error: BaseException) -> dict[str, Any]:
    return {}


class _Parts:
    """Sorts out what one error can take along, and remembers the names of the rest."""

    def __init__(self, error: BaseException, links: rebuild.Links, context: Context) -> None:
        self._error, self._links, self._context = error, links, context
        self._met: set[int] = set()
        self.lost: list[str] = []

    def kept(self, name: object, value: object) -> object:
        """The value, or what loads as it, or else `_LEFT_OUT`."""
        context = self._context
        self._met.add(id(value))
        if type(value) in ATOMS or context.mark_optional(value):
            return value
        # A dump drops an optional part before it looks for its place in a module. In a box, the
        # part gets that chance.
        box = context.shared(("box", id(value)), value, lambda: Call(operator.getitem, [value], 0))
        if context.mark_optional(box):
            return box
        self.lost.append(str(name))
        return _LEFT_OUT

    def of_arguments(self, values: tuple[Any, ...]) -> tuple[Any, ...]:
        """An argument that is left out keeps its position, as text."""
        if ATOMS.issuperset(map(type, values)):
            return values
        kept = (self.kept(f"args[{at}]", value) for at, value in enumerate(values))
        pairs = zip(kept, values, strict=True)
        return tuple(object.__repr__(old) if new is _LEFT_OUT else new for new, old in pairs)

    def of_dict(self, values: dict[Any, Any]) -> dict[Any, Any]:
        kept = {name: self.kept(name, value) for name, value in list(values.items())}
        return {name: value for name, value in kept.items() if value is not _LEFT_OUT}

    def of_state(self, state: Any) -> Any:
        """A state without what is left out. `_LEFT_OUT` if a `__setstate__` might miss that."""
        if type(getattr(type(self._error), "__setstate__", None)) is not FunctionType:
            if type(state) is dict:
                return self.of_dict(state)
            if type(state) is tuple:  # attributes and slots
                return tuple(self.of_dict(part) if type(part) is dict else part for part in state)
        return self.kept("its state", state)

    def of_reduction(self, reduction: Recipe) -> Recipe | None:
        """A hook's answer without what is left out, or None if the load would need that."""
        if len(reduction) < 2 or type(reduction[1]) is not tuple:
            return reduction
        if instances.native_base(type(self._error)).__module__ != "builtins":
            return reduction  # only the hook can read what a compiled class holds
        make, arguments, state, items, pairs, setter = (*reduction, None, None, None, None)[:6]
        arguments = tuple(self.kept("", part) for part in reduction[1])
        if any(part is _LEFT_OUT for part in arguments):
            return None
        state = self.of_state(state) if setter is None else self.kept("its state", state)
        if state is _LEFT_OUT:
            return None
        return (make, arguments, state, items, pairs, setter)[: len(reduction)]

    def links(self) -> rebuild.Links:
        """The error's links, with a note of what was left out, here or beside a hook's answer."""
        notes: Any = self._links[4]
        if type(notes) is list and not ATOMS.issuperset(map(type, notes)):
            kept = [self.kept(f"__notes__[{at}]", note) for at, note in enumerate(notes)]
            notes = [note for note in kept if note is not _LEFT_OUT]
        lost = self.lost
        if dropped := self._context.dropped and self._context.dropped - self._met:
            own = (item for part in raw_attributes(self._error) for item in part.items())
            lost = [*lost, *(name for name, value in own if id(value) in dropped)]
        if not lost:
            return *self._links[:4], notes
        lost = sorted(lost, key=lambda name: name.startswith("args["))  # attributes first
        note = f"left out of this copy, since they cannot be pickled: {', '.join(lost)}"
        return *self._links[:4], [*(notes or ()), note]


def _linked(reduction: Reduction, links: rebuild.Links) -> Reduction:
    """What a hook made of an error, with the cause, context and traceback added."""
    if links == _NO_LINKS or not isinstance(reduction, tuple):
        return reduction
    make, arguments, state, items, pairs, setter = (*reduction, None, None, None, None)[:6]
    return make, arguments, (state, setter, links), items, pairs, rebuild.link_exception


def _from_state(error: BaseException, parts: _Parts, context: Context) -> Reduction:
    """An error without a `__reduce__` of its own. None if its other hooks need what is left out."""
    cls = type(error)
    args, fields = parts.of_arguments(_ARGS.__get__(error)), parts.of_dict(_fields(error))
    lacks_arguments, whole = bool(parts.lost), _steady("state", attributes_of, error, context)
    attributes = parts.of_state(whole)
    is_constructed = needs_constructor(error, whole)
    if attributes is _LEFT_OUT or (is_constructed and lacks_arguments):
        return None
    links = parts.links()
    if cls.__module__ == "builtins" and not fields and not attributes and links == _NO_LINKS:
        parses_arguments = issubclass(cls, (OSError, SyntaxError, UnicodeError))
        if not parses_arguments and all(part is not error for part in args):
            return cls, args  # this loads where safepickle is not installed
    state, blank = (args, fields, attributes, links), _blank_arguments(error)
    if is_constructed:
        given = OSError.__reduce__(error)[1] if isinstance(error, OSError) else args
        made = cls, given, (instances.blank, *blank)
        reduction = two_phase(instances.constructed, made, rebuild.fill_exception, state)
    else:
        reduction = two_phase(instances.blank, blank, rebuild.fill_exception, state)
    if type(getattr(cls, "__getstate__", None)) is FunctionType:
        return inherited.repair_error(error, reduction, context, own_too=False)
    return reduction


def _past_hooks(error: BaseException, parts: _Parts) -> Reduction:
    """An error whose hooks need a part that cannot be copied, from its other attributes."""
    variables, slots = raw_attributes(error)
    args, fields = parts.of_arguments(_ARGS.__get__(error)), parts.of_dict(_fields(error))
    attributes = parts.of_dict({**variables, **slots})
    attributes.pop("__notes__", None)  # the links have them
    state = (args, fields, None, parts.links()), rebuild.fill_exception, attributes, (False, True)
    return two_phase(instances.blank, _blank_arguments(error), instances.fill_remade, state)


def _blank_arguments(error: BaseException) -> tuple[object, ...]:
    return type(error), *((error.message, error.exceptions) if isinstance(error, _GROUP) else ())


def _own_reduction(error: BaseException, context: Context) -> Reduction:
    """What the class's own hook says, unless it calls a constructor that has since changed."""
    cls = type(error)
    constructor_changed = False
    for base in cls.__mro__:
        if base.__module__ == "builtins":
            continue
        if "__reduce__" in vars(base) or "__reduce_ex__" in vars(base):
            reduction = error.__reduce_ex__(context.protocol)
            return None if constructor_changed and reduction[0] is cls else reduction
        constructor_changed = constructor_changed or "__init__" in vars(base)
    return None


def _fields(error: BaseException) -> dict[str, Any]:
    fields = {
        name: value
        for base in type(error).__mro__
        if base.__module__ == "builtins"
        for name, field in vars(base).items()
        if type(field) is MemberDescriptorType
        and name not in _NOT_FIELDS
        and (value := field.__get__(error)) is not None
    }
    if isinstance(error, OSError) and hasattr(error, "characters_written"):
        fields["characters_written"] = error.characters_written
    return fields


def _links(error: BaseException, context: Context) -> rebuild.Links:
    return (
        _or_stand_in(error.__cause__, context),
        _or_stand_in(error.__context__, context),
        error.__suppress_context__,
        error.__traceback__,
        vars(error).get("__notes__"),
    )


def _or_stand_in(error: BaseException | None, context: Context) -> Any:
    if error is None or context.mark_optional(error):
        return error
    return context.shared(("stand-in", id(error)), error, lambda: _StandIn(error, context))


class _StandIn:
    def __init__(self, error: BaseException, context: Context) -> None:
        self.error, self.context = error, context

    def __reduce__(self) -> Recipe:
        cls = type(self.error)
        try:
            message = str(self.error)
        except Exception:
            message = "<exception str() failed>"  # as the interpreter prints it
        state = None, None, _links(self.error, self.context)
        arguments = cls.__module__, cls.__qualname__, message
        return two_phase(rebuild.stand_in, arguments, rebuild.link_exception, state)


@builtin(TracebackType)
def reduce_traceback(tb: TracebackType, context: Context) -> Reduction:
    frames = [
        (frame.f_code.co_filename, frame.f_code.co_name, line or 0, frame.f_globals.get("__name__"))
        for frame, line in traceback.walk_tb(tb)
    ]
    return rebuild.traceback, (frames,)
