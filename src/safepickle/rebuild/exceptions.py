"""Exceptions, rebuilt without their constructors, and their tracebacks."""

from __future__ import annotations

from types import FunctionType, TracebackType
from typing import Any

from safepickle.rebuild.instances import fill

__all__ = ["ErrorLog", "LogEntry", "fill_exception", "link_exception", "stand_in", "traceback"]

# Cause, context, whether the context is hidden, traceback and notes.
Links = tuple[Any, Any, bool, TracebackType | None, list[str] | None]


def fill_exception(error: BaseException, state: tuple[Any, dict[str, Any], Any, Links]) -> None:
    """`fields` are those that C keeps, such as `errno`; a subclass may hide them by a property."""
    args, fields, attributes, links = state
    vars(BaseException)["args"].__set__(error, args)
    for base in type(error).__mro__:
        if base.__module__ == "builtins":
            for name in fields.keys() & vars(base).keys():
                vars(base)[name].__set__(error, fields[name])
    fill(error, attributes)
    _link(error, links)


def link_exception(error: BaseException, state: tuple[Any, Any, Links]) -> None:
    """Finish an exception that its class's own `__reduce__` made."""
    own_state, own_setter, links = state
    if own_state is not None:
        (own_setter or type(error).__setstate__)(error, own_state)
    _link(error, links)


def _link(error: BaseException, links: Links) -> None:
    *values, notes = links
    names = "__cause__", "__context__", "__suppress_context__", "__traceback__"
    for name, value in zip(names, values, strict=True):
        vars(BaseException)[name].__set__(error, value)  # a frozen dataclass refuses setattr
    if notes is not None:
        vars(error)["__notes__"] = notes


def stand_in(module: str, qualname: str, message: str) -> Exception:
    """Prints as an exception that could not be copied."""
    body = {"__module__": module, "__qualname__": qualname}
    error: Exception = type(qualname.rpartition(".")[2], (Exception,), body)(message)
    return error


def traceback(frames: list[tuple[str, str, int, Any]]) -> TracebackType | None:
    """A traceback from each frame's file, function, line and module name, outermost first."""
    chain = None
    for filename, function, line, module in reversed(frames):
        # A generator that has not started has a frame, with no line of its own and no caller.
        code = (lambda: (yield)).__code__.replace(
            co_filename=filename, co_name=function, co_firstlineno=max(line or 0, 0)
        )
        frame = FunctionType(code, {"__name__": module, "__file__": filename})().gi_frame
        chain = TracebackType(chain, frame, 0, code.co_firstlineno)
    return chain


class LogEntry:
    """Stands for an entry of lxml's error log, and has the same attributes."""

    def __init__(self, text: str, fields: dict[str, Any]) -> None:
        vars(self).update(fields, _text=text)

    def __repr__(self) -> str:
        return str(vars(self)["_text"])


class ErrorLog(list[Any]):
    """Stands for lxml's error log, which only its parser can make."""

    @property
    def last_error(self) -> Any:
        errors = self.filter_from_errors()
        return errors[-1] if errors else None

    def filter_from_level(self, level: int) -> ErrorLog:
        return ErrorLog(entry for entry in self if entry.level >= level)

    def filter_from_errors(self) -> ErrorLog:
        return self.filter_from_level(2)  # lxml.etree.ErrorLevels.ERROR

    def __repr__(self) -> str:
        return "\n".join(map(repr, self))
