"""Exceptions of any signature, with their causes, notes and tracebacks."""

from __future__ import annotations

import builtins
import traceback
from types import MemberDescriptorType, TracebackType
from typing import TYPE_CHECKING, Any

from safepickle.rebuild import exceptions as rebuild
from safepickle.rebuild import instances
from safepickle.reducers.calls import Reduction, filled
from safepickle.reducers.instances import attributes_of

if TYPE_CHECKING:
    from safepickle.reducers.session import Session

_GROUP: Any = getattr(builtins, "BaseExceptionGroup", ())
_NO_LINKS = (None, None, False, None, None)
# AttributeError.obj is whatever lacked the attribute, and a group's parts are read-only.
_NOT_FIELDS = ("__suppress_context__", "obj", "message", "exceptions", "__weakref__")
_ARGS = vars(BaseException)["args"]


def reduce_exception(error: BaseException, session: Session) -> Reduction:
    cls = type(error)
    links = _links(error, session)
    own = _own_reduction(error, session)
    if own is not None:
        if links == _NO_LINKS or isinstance(own, str):
            return own
        make, arguments, state, items, pairs, setter = (*own, None, None, None, None)[:6]
        return make, arguments, (state, setter, links), items, pairs, rebuild.link_exception
    args, fields = _ARGS.__get__(error), _fields(error)
    attributes = attributes_of(error)
    if cls.__module__ == "builtins" and not fields and not attributes and links == _NO_LINKS:
        parses_arguments = issubclass(cls, (OSError, SyntaxError, UnicodeError))
        if not parses_arguments and all(part is not error for part in args):
            return cls, args  # this loads where safepickle is not installed
    parts = (error.message, error.exceptions) if isinstance(error, _GROUP) else ()
    state = args, fields, attributes, links
    return filled(instances.blank, (cls, *parts), rebuild.fill_exception, state)


def _own_reduction(error: BaseException, session: Session) -> Reduction:
    """What the class's own hook says, unless it calls a constructor that has since changed."""
    cls = type(error)
    constructor_changed = False
    for base in cls.__mro__:
        if base.__module__ == "builtins":
            continue
        if "__reduce__" in vars(base) or "__reduce_ex__" in vars(base):
            reduction = error.__reduce_ex__(session.protocol)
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


def _links(error: BaseException, session: Session) -> rebuild.Links:
    return (
        _or_stand_in(error.__cause__, session),
        _or_stand_in(error.__context__, session),
        error.__suppress_context__,
        error.__traceback__,
        vars(error).get("__notes__"),
    )


def _or_stand_in(error: BaseException | None, session: Session) -> Any:
    if error is None or session.can_copy(error):
        return error
    return session.shared(("stand-in", id(error)), error, lambda: _StandIn(error, session))


class _StandIn:
    def __init__(self, error: BaseException, session: Session) -> None:
        self.error, self.session = error, session

    def __reduce__(self) -> Reduction:
        cls = type(self.error)
        try:
            message = str(self.error)
        except Exception:
            message = "<exception str() failed>"  # as the interpreter prints it
        state = None, None, _links(self.error, self.session)
        arguments = cls.__module__, cls.__qualname__, message
        return filled(rebuild.stand_in, arguments, rebuild.link_exception, state)


def reduce_traceback(tb: TracebackType, session: Session) -> Reduction:
    frames = [
        (frame.f_code.co_filename, frame.f_code.co_name, line or 0, frame.f_globals.get("__name__"))
        for frame, line in traceback.walk_tb(tb)
    ]
    return rebuild.traceback, (frames,)
