"""Saying why a load failed. An error from the payload's own code keeps its type."""

from __future__ import annotations

import io
import pickle
import re
import sys
import traceback
from collections.abc import Iterable

from safepickle.errors import LoadError, add_note
from safepickle.loading import opcodes, other_formats
from safepickle.loading.forgiving import is_objects_fault
from safepickle.loading.readers import BufferReader, WatchedFile

_ADVICE = (
    "If it has moved, load with rename={'old.name': 'new.name'}. If this process lacks it, "
    "install it, or dump with by_value='local'"
)
_PYTHON_2 = (
    "This is a string from Python 2. Load with encoding='latin1', which numpy's arrays and dates "
    "need. Text that was UTF-8 comes out right only with encoding='utf-8'"
)
_SKLEARN_VERSION = re.compile(
    rb"_sklearn_version.{1,16}?(\d+\.\d+(?:\.\d+|\.?[a-z]{2,4}\d)*)", re.S
)
_PIECE = 1 << 16
_PLACEHOLDERS = 'To get the rest, load with missing="placeholder"'
# The modules between a call of `load` or `loads` and its error.
_LOADERS = ("safepickle.loading.", "safepickle.files.loading", "safepickle.files.joblib_files")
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
        if _has_crlf(error, source):
            raise other_formats.OtherFormatError(other_formats.CRLF) from None
        damage = _damage(error, source, is_missing)
        if damage is not None:
            raise _compatible(damage, error, source) from None
    advise(error)
    advise_placeholders(error)
    if is_from_sklearn(error):
        with source.replay() as file:
            name_sklearn(error, iter(lambda: file.read(_PIECE), b"") if file else ())


def advise_placeholders(error: Exception) -> None:
    """Name `missing=`, unless the load was our own, as a pool's is, and so takes no options."""
    frames = traceback.walk_stack(sys._getframe())
    modules = (str(frame.f_globals.get("__name__")) for frame, _ in frames)
    caller = next((module for module in modules if not module.startswith(_LOADERS)), "")
    if caller.startswith("safepickle.") or isinstance(error, pickle.UnpicklingError):
        return
    if _is_missing_name(error):
        if _PLACEHOLDERS not in str(error):
            _extend(error, _PLACEHOLDERS)
        return
    is_noted = _PLACEHOLDERS in getattr(error, "__notes__", ())
    has_notes = sys.version_info >= (3, 11)  # or a note would change the error's arguments
    if has_notes and is_damage(error) and is_objects_fault(error) and not is_noted:
        add_note(error, _PLACEHOLDERS)


def advise(error: Exception) -> None:
    """Tell the reader of an error about a missing name or an old string what to do."""
    if type(error) is UnicodeDecodeError and error.encoding == "ascii":
        if (
            packages_in(error) <= {"safepickle", "pickle", "joblib"}
            and _PYTHON_2 not in error.reason
        ):
            error.reason += f". {_PYTHON_2}"
        return
    if _is_missing_name(error) and _ADVICE not in str(error):
        _extend(error, _ADVICE)


def _extend(error: Exception, sentence: str) -> None:
    error.args = (f"{error}. {sentence}",)
    if isinstance(error, ImportError):
        error.msg = error.args[0]


def packages_in(error: Exception) -> set[str]:
    """The packages whose code an error has passed through."""
    frames = traceback.walk_tb(error.__traceback__)
    return {str(frame.f_globals.get("__name__")).partition(".")[0] for frame, _ in frames}


def is_from_sklearn(error: Exception) -> bool:
    """Whether the installed scikit-learn lacks a name, or rejects a state."""
    is_missing = _is_missing_name(error) and "'sklearn." in str(error)
    is_bad_state = type(error) in (ValueError, TypeError, KeyError, AttributeError)
    is_rejected = is_bad_state and "sklearn" in packages_in(error)
    return "sklearn" in sys.modules and (is_missing or is_rejected)


def name_sklearn(error: Exception, pieces: Iterable[bytes]) -> None:
    """Add to an error which scikit-learn wrote a pickle, if its `pieces` can be read again."""
    if "scikit-learn here is" in str(error):
        return
    here, saved, data = sys.modules["sklearn"].__version__, None, b""
    for piece in pieces:
        data = data[-64:] + piece
        if match := _SKLEARN_VERSION.search(data):
            saved = match[1].decode()
            if match.end() < len(data) - 8:  # or the next piece may have the rest of it
                break
    if saved == here:
        return
    cause = f"scikit-learn {saved} wrote" if saved else "Another scikit-learn may have written"
    fix = f"pip install scikit-learn=={saved}" if saved else "the version that wrote it"
    advice = f"{cause} this, and scikit-learn here is {here}. Load it in an environment with {fix}"
    _extend(error, advice)


def _has_crlf(error: Exception, source: BufferReader | WatchedFile) -> bool:
    """Whether every line end is CRLF, and the payload is sound only once they are changed back."""
    with source.replay() as file:
        if file is None:
            return _is_missing_name(error) and "\\r'" in str(error)
        data = bytearray()
        while len(data) < _PIECE << 10 and (piece := file.read(_PIECE)):
            data += piece
            if data.count(b"\n", -len(piece)) != data.count(b"\r\n", -len(piece) - 1):
                return False
    if b"\n" not in data or _names(data.replace(b"\r\n", b"\n")) is None:
        return False
    names = _names(data)
    return names is None or any(name.module.endswith("\r") for name in names)


def _names(data: bytearray) -> set[opcodes.Name] | None:
    """What a payload imports, or None if it is malformed."""
    try:
        return opcodes.survey(io.BytesIO(data)).names
    except LoadError:
        return None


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
        head = file.read(512)
        if described := other_formats.described(head):
            return described
        if is_missing and head.startswith(pickle.PROTO):
            return None
    with source.replay() as file:
        try:
            survey = opcodes.survey_to_load(file)
        except other_formats.OtherFormatError:
            return None  # the error came before joblib's first array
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
