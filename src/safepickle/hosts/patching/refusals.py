"""Which errors of a host's dump are ours to handle, and the error that we end with."""

from __future__ import annotations

import functools
import pickle
import traceback
from typing import Any

from safepickle.dumping.fast import ran_out_of_stack
from safepickle.errors import UnpicklableError, raised_by_signal_handler
from safepickle.introspect import origins
from safepickle.rebuild.constants import SCRIPT_NAMES
from safepickle.reducers.calls import Reduction

# How picklers, and the libraries whose hooks are not recorded, say no.
_COMPLAINTS = (
    pickle.PicklingError,
    TypeError,
    AttributeError,
    ValueError,
    RuntimeError,
    ReferenceError,
)
_ALSO = (AttributeError, ValueError, RuntimeError, NotImplementedError, RecursionError)


def is_pickling_error(error: Exception, is_a_hooks: bool = False) -> bool:
    """Whether a pickler or a library's hook raised this, and not code of the user's own."""
    if raised_by_signal_handler(error):
        return False
    if ran_out_of_stack(error):
        return True
    if not is_a_hooks and not isinstance(error, _COMPLAINTS):
        return False
    frames = traceback.walk_tb(error.__traceback__)
    modules = {str(frame.f_globals.get("__name__")) for frame, _ in frames}
    return not any(name in SCRIPT_NAMES or origins.is_local(name) for name in modules)


def also(kind: type[Exception], refusal: UnpicklableError) -> UnpicklableError:
    """The refusal, as one that `except kind` catches too, since programs expect the host's type."""
    if isinstance(refusal, kind) or kind not in _ALSO:
        return refusal
    both = _refusal(kind, str(refusal), refusal.culprits, refusal.root)
    return both.with_traceback(refusal.__traceback__)


def _refusal(kind: Any, *arguments: Any) -> UnpicklableError:
    return _refusal_class(kind)(*arguments)


@functools.cache
def _refusal_class(kind: type[Exception]) -> type[UnpicklableError]:
    def reduce(error: UnpicklableError) -> Reduction:
        return _refusal, (kind, str(error), error.culprits, error.root)

    body = {"__module__": UnpicklableError.__module__, "__reduce__": reduce}
    return type(UnpicklableError.__name__, (UnpicklableError, kind), body)
