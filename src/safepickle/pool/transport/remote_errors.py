"""A task's exception, on its way home. Its message arrives even where the object cannot."""

from __future__ import annotations

import pickle
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple, cast

from safepickle.pool.errors import summary
from safepickle.pool.policy import Policy


class RemoteError(NamedTuple):
    """An exception's pickle, which is empty if it has none, and its printed traceback."""

    payload: bytes
    text: str

    @classmethod
    def of(cls, error: BaseException, dumps: Callable[[Any], bytes]) -> RemoteError:
        text = "".join(traceback.format_exception(error))
        try:
            return cls(dumps(error), text)
        except BaseException:  # even SystemExit; the text goes home in any case
            return cls(b"", text)

    def rebuild(self, policy: Policy) -> BaseException:
        """The exception, with the worker's frames. They are also its cause, if it has no other."""
        try:
            error = pickle.loads(self.payload)
            if not isinstance(error, BaseException):
                raise TypeError(f"it was loaded as a {type(error).__name__}")
        except BaseException as trouble:
            why = f"loaded ({summary(trouble)})" if self.payload else "pickled"
            last_line = self.text.rstrip().rpartition("\n")[2]
            error = RuntimeError(f"a worker's exception could not be {why}: {last_line}")
            text = self.text
        else:  # only this process has the source of a notebook's cells
            text = "".join(traceback.format_exception(error)) if error.__traceback__ else self.text
        if error.__cause__ is None or not policy.keeps_cause:
            remote = policy.traceback_class(f'\n"""\n{text}"""')
            remote.__cause__ = error.__cause__
            vars(BaseException)["__cause__"].__set__(error, remote)
        return cast(BaseException, error)


def catchable(error: BaseException, label: str, in_iteration: bool) -> BaseException:
    """Wrap what would end the caller, or pass for the end of its results."""
    if isinstance(error, Exception) and not (in_iteration and isinstance(error, StopIteration)):
        return error
    wrapper = RuntimeError(f"{label} raised {summary(error)}")
    wrapper.__cause__ = error
    return wrapper
