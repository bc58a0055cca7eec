"""filelock, whose locks hold a bare descriptor."""

from __future__ import annotations

import functools
import inspect
import os
from typing import Any

from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import Reduction
from safepickle.reducers.context import Context

builtin = Family(Holds.VIEW)


@builtin("filelock._api.BaseFileLock", "filelock._core._lock.BaseFileLock")
def reduce_lock(lock: Any, context: Context) -> Reduction:
    """A file lock arrives free. A held copy would close some other file when it ends."""
    cls: Any = type(lock)
    parameters = inspect.signature(cls.__init__).parameters
    options = {name: getattr(lock, name) for name in parameters if hasattr(lock, name)}
    options.update(lock_file=os.path.abspath(lock.lock_file), thread_local=lock.is_thread_local())
    if not getattr(lock, "has_explicit_mode", True):
        del options["mode"]
    return functools.partial(cls, **options), ()
