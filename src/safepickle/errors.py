"""The errors that safepickle raises."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` is slow to import
import pickle
import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")

# A message lists this many culprits; `UnpicklableError.culprits` has the rest.
CULPRITS_SHOWN = 50
_NOT_THE_CALLER = ("safepickle.", "contextlib")


class Culprit(NamedTuple):
    """An object that has no faithful copy: where it is, what it is, and what to do."""

    path: str
    type: str
    reason: str


class UnpicklableError(pickle.PicklingError, TypeError):
    """A refusal. A reducer raises it with a reason; `dumps` raises it with the culprits.

    `root` is the message's name for the dumped object, from which the culprits' paths lead.
    """

    def __init__(self, message: str = "", culprits: Sequence[Culprit] = (), root: str = "") -> None:
        super().__init__(message)
        self.culprits = list(culprits)
        self.root = root

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (str(self), [Culprit(*culprit) for culprit in self.culprits], self.root)


class FinalRefusal(UnpicklableError):
    """From a reducer: the loader's own object at the same place in a module would not do either."""


class CulpritsNote(str):
    """The note that a failed dump adds to the error of an object's own hook.

    That error is the user's, so the culprits are kept here rather than among its attributes.
    """

    culprits: list[Culprit]
    root: str

    def __reduce__(self) -> tuple[Any, ...]:
        # As plain text, so that the user's error loads without safepickle.
        return str, (str(self),)


class LoadError(pickle.UnpicklingError):
    """A payload that cannot be loaded faithfully in this process."""


class LoadWarning(UserWarning):
    """A file loads, but may not behave as it did where it was written."""


def warn_of_load(message: str) -> None:
    """A LoadWarning that points at the line that called into this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_NOT_THE_CALLER):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, LoadWarning, stacklevel=level)


def printable(text: str) -> str:
    """Escape control characters, so that users' text cannot drive a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def tabulate(culprits: Sequence[Culprit]) -> str:
    """One aligned line for each culprit."""
    rows = [[printable(text) for text in culprit] for culprit in culprits[:CULPRITS_SHOWN]]
    path_width, type_width = (min(60, max(len(row[i]) for row in rows)) for i in (0, 1))
    lines = [f"    {path:{path_width}}   {kind:{type_width}}   {why}" for path, kind, why in rows]
    if len(culprits) > len(rows):
        lines.append(f"    and {len(culprits) - len(rows):,} more")
    return "\n".join(lines)


def add_note(error: BaseException, note: str) -> None:
    """Add a line to what the traceback shows, keeping the error's type."""
    if sys.version_info >= (3, 11):
        BaseException.add_note(error, note)
    else:
        vars(error).setdefault("__notes__", []).append(note)
        if len(error.args) == 1 and isinstance(error.args[0], str):  # 3.10 prints no notes
            error.args = (f"{error.args[0]}\n{note}",)


def add_culprits_note(error: BaseException, refusal: UnpicklableError) -> None:
    """Add a refusal's message and culprits to the error of an object's own hook."""
    note = CulpritsNote(refusal)
    note.culprits, note.root = refusal.culprits, refusal.root
    add_note(error, note)


def noted_refusal(error: BaseException) -> UnpicklableError | None:
    """The refusal that `add_culprits_note` last added to an error, if any."""
    for note in reversed(getattr(error, "__notes__", ())):
        if isinstance(note, CulpritsNote):
            return UnpicklableError(str(note), note.culprits, note.root)
    return None


def rerooted(
    error: Exception, root: str, note: str = "", steps: Mapping[str, str] = {}
) -> Exception:
    """A refusal whose paths start at `root`, or at the name that `steps` gives their first step."""
    if type(error) is UnpicklableError and error.culprits:
        error.culprits = [
            Culprit(_renamed(path.removeprefix(error.root), root, steps), kind, reason)
            for path, kind, reason in error.culprits
        ]
        error.root = root
        error.args = (f"cannot pickle {root}:\n{tabulate(error.culprits)}",)
    if note:
        add_note(error, note)
    return error


def _renamed(path: str, root: str, steps: Mapping[str, str]) -> str:
    step = next((step for step in steps if path.startswith(step)), None)
    return root + path if step is None else steps[step] + path.removeprefix(step)


def type_name(cls: type) -> str:
    module = getattr(cls, "__module__", None)
    plain = module in ("builtins", "__main__") or not isinstance(module, str)
    return cls.__qualname__ if plain else f"{module}.{cls.__qualname__}"


def attempt(call: Callable[..., T], *arguments: Any) -> tuple[T, None] | tuple[None, Exception]:
    """A call's value, or its error. A signal's error says nothing of the call, and is raised."""
    try:
        return call(*arguments), None
    except Exception as error:
        if raised_by_signal_handler(error):
            raise
        return None, error


def reraise_if_signalled(error: BaseException) -> None:
    """The first line of an `except` that would drop or reword a signal's error with the others."""
    if raised_by_signal_handler(error):
        raise error
    # Before 3.12, Python wraps whatever is raised during a `__set_name__`.
    cause = error.__cause__ if type(error) is RuntimeError else None
    if cause is not None and raised_by_signal_handler(cause):
        raise cause


def raised_by_signal_handler(error: BaseException) -> bool:
    """Whether an error came from a signal, and so says nothing of the work that it interrupted."""
    handlers = set(map(id, _handler_codes()))
    link: TracebackType | None = error.__traceback__
    while link and link.tb_next:  # not the catching frame: a handler may itself dump
        caller, link = link.tb_frame, link.tb_next
        frame = link.tb_frame
        # One that has just uninstalled itself is still told by the frame that it was given.
        arguments = list(map(frame.f_locals.get, frame.f_code.co_varnames[:3]))
        arguments += [part for value in arguments if type(value) is tuple for part in value[:2]]
        if id(frame.f_code) in handlers or id(caller) in map(id, arguments):
            return True
    return False


def _handler_codes() -> list[object]:
    handlers = filter(callable, map(_signal.getsignal, range(1, _signal.NSIG)))
    functions: list[Any] = [getattr(handler, "func", handler) for handler in handlers]  # partials
    functions += [function.__call__ for function in functions]
    return [getattr(function, "__code__", None) for function in functions]
