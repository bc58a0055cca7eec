"""Saying why a load failed. An error from the payload's own code keeps its type."""

from __future__ import annotations

import pickle
import traceback

from safepickle.errors import LoadError
from safepickle.loading import opcodes
from safepickle.loading.readers import BufferReader, WatchedFile

_ADVICE = (
    "If it has moved, load with rename={'old.name': 'new.name'}. If this process lacks it, "
    "install it, or dump with by_value='local'"
)
# How pickle starts to say that a module lacks a name, which varies with the Python.
_NO_SUCH_NAME = ("Can't get attribute", "Can't resolve path", "module '")


class _CutShortError(LoadError, EOFError):
    """A truncated payload in `loads`, for callers who expect pickle's EOFError.

    A load from a file never raises it, since it would end the caller's loop quietly.
    """


class _UnreadableError(LoadError, ValueError):
    """A damaged payload, for callers who expect pickle's ValueError."""


def clarify(error: Exception, source: BufferReader | WatchedFile) -> None:
    """Raise a better error if the payload is at fault. Otherwise add any advice to `error`."""
    if isinstance(error, LoadError) or not source.has_started:
        return
    is_missing = _is_missing_name(error)
    from_pickle = sum(1 for _ in traceback.walk_tb(error.__traceback__)) == 1
    if from_pickle or is_missing:  # text that starts with "c" or "i" reads as an import
        damage = _damage(error, source, is_missing)
        if damage is not None:
            raise _compatible(damage, error, source) from None
    if is_missing:
        advise(error)


def advise(error: Exception) -> None:
    """Tell the reader of an error about a missing module or class what to do."""
    if _is_missing_name(error) and _ADVICE not in str(error):
        error.args = (f"{error}. {_ADVICE}",)
        if isinstance(error, ImportError):
            error.msg = error.args[0]


def _is_missing_name(error: Exception) -> bool:
    return type(error) is ModuleNotFoundError or (
        type(error) is AttributeError and str(error).startswith(_NO_SUCH_NAME)
    )


def _damage(error: Exception, source: BufferReader | WatchedFile, is_missing: bool) -> str | None:
    with source.replay() as file:
        if file is None:
            if type(error) is EOFError or str(error) == "pickle data was truncated":
                return "the pickle is truncated: the stream ends in the middle of it"
            if type(error) is pickle.UnpicklingError:
                return f"this is not a pickle, or it is damaged: {error}"
            return None
        if is_missing and file.read(1) == pickle.PROTO:
            return None
    with source.replay() as file:
        try:
            survey = opcodes.survey(file)
        except LoadError as damage:
            return str(damage)
    if isinstance(error, MemoryError) and survey.has_sparse_memo:
        return "the pickle is damaged: a memo index is out of range"
    # Plain data runs nothing that could have raised the error.
    return f"the pickle is damaged: {error}" if survey.is_plain and is_damage(error) else None


def is_damage(error: Exception) -> bool:
    """Whether an error from an opcode itself, and no code that it ran, is the payload's fault."""
    # A string from Python 2 that does not decode needs another `encoding`.
    return not isinstance(error, (LoadError, MemoryError, RecursionError, UnicodeDecodeError))


def damaged(error: Exception) -> LoadError:
    kind = _UnreadableError if isinstance(error, ValueError) else LoadError
    return kind(f"the pickle is damaged: {error}")


def _compatible(damage: str, error: Exception, source: BufferReader | WatchedFile) -> LoadError:
    if isinstance(error, EOFError) and isinstance(source, BufferReader):
        return _CutShortError(damage)
    return _UnreadableError(damage) if isinstance(error, ValueError) else LoadError(damage)
