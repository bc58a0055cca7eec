"""Exceptions of any signature, with their causes, notes and tracebacks."""

from __future__ import annotations

import builtins
import traceback
from types import FunctionType, MemberDescriptorType, TracebackType
from typing import Any

from safepickle.rebuild import exceptions as rebuild
from safepickle.rebuild import instances
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import Recipe, Reduction, two_phase
from safepickle.reducers.context import Context
from safepickle.reducers.instances import attributes_of, inherited, needs_constructor

builtin = Family(Holds.VALUE)

_GROUP: Any = getattr(builtins, "BaseExceptionGroup", ())
_NO_LINKS = (None, None, False, None, None)
# AttributeError.obj is whatever lacked the attribute, and a group's parts are read-only.
_NOT_FIELDS = ("__suppress_context__", "obj", "message", "exceptions", "__weakref__")
_ARGS = vars(BaseException)["args"]


@builtin(BaseException, over_hooks=True)
def reduce_exception(error: BaseException, context: Context) -> Reduction:
    return with_links(error, _links(error, context), context)


def linked(reduction: Reduction, links: rebuild.Links) -> Reduction:
    """What a hook made of an error, with the cause, context and traceback added."""
    if links == _NO_LINKS or not isinstance(reduction, tuple):
        return reduction
    make, arguments, state, items, pairs, setter = (*reduction, None, None, None, None)[:6]
    return make, arguments, (state, setter, links), items, pairs, rebuild.link_exception


def with_links(error: BaseException, links: rebuild.Links, context: Context) -> Reduction:
    cls = type(error)
    own = _own_reduction(error, context)
    if own is not None:
        return linked(own, links)
    args, fields = _ARGS.__get__(error), _fields(error)
    attributes = attributes_of(error)
    if cls.__module__ == "builtins" and not fields and not attributes and links == _NO_LINKS:
        parses_arguments = issubclass(cls, (OSError, SyntaxError, UnicodeError))
        if not parses_arguments and all(part is not error for part in args):
            return cls, args  # this loads where safepickle is not installed
    parts = (error.message, error.exceptions) if isinstance(error, _GROUP) else ()
    state = args, fields, attributes, links
    if needs_constructor(error, attributes):
        given = OSError.__reduce__(error)[1] if isinstance(error, OSError) else args
        made = cls, given, (instances.blank, cls, *parts)
        reduction = two_phase(instances.constructed, made, rebuild.fill_exception, state)
    else:
        reduction = two_phase(instances.blank, (cls, *parts), rebuild.fill_exception, state)
    if type(getattr(cls, "__getstate__", None)) is FunctionType:
        return inherited.repair_error(error, reduction, context, own_too=False)
    return reduction


def _own_reduction(error: BaseException, context: Context) -> Reduction:
    """What the class's own hook says, unless it calls a constructor that has since changed."""
    cls = type(error)
    constructor_changed = False
    for base in cls.__mro__:
        if base.__module__ == "builtins":
            continue
        if "__reduce__" in vars(base) or "__reduce_ex__" in vars(base):
            reduction = error.__reduce_ex__(context.protocol)
            if constructor_changed and reduction[0] is cls:
                return None
            return inherited.repair_error(error, reduction, context, own_too=True)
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
