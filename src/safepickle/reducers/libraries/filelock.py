"""filelock, whose locks hold a bare descriptor."""

from __future__ import annotations

import functools
import inspect
import os
from typing import Any

from safepickle.errors import UnpicklableError
from safepickle.rebuild import instances as rebuild
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import Reduction, two_phase
from safepickle.reducers.context import Context
from safepickle.reducers.instances import expect, raw_attributes

builtin = Family(Holds.VIEW)


@builtin("filelock._api.BaseFileLock", "filelock._core._lock.BaseFileLock")
def reduce_lock(lock: Any, context: Context) -> Reduction:
    """A file lock arrives free. A held copy would close some other file when it ends."""
    cls: Any = type(lock)
    base: Any = next(c for c in cls.__mro__ if c.__module__.partition(".")[0] == "filelock")
    options = _options(lock, base)
    fresh = base(**{**options, **({"is_singleton": False} if "is_singleton" in options else {})})
    if cls.__init__ is base.__init__:
        way: tuple[Any, ...] = (functools.partial(cls, **options),)
    elif options.get("is_singleton"):
        raise UnpicklableError("only its own constructor can find this singleton; send its path")
    else:  # the subclass's constructor takes other arguments, and what it set is carried
        way = rebuild.made_by, cls, base, (), options, True
    variables, slots = raw_attributes(lock)
    own = {*vars(fresh), *dir(base)}
    added = {name: value for name, value in {**variables, **slots}.items() if name not in own}
    if not added:
        return way[0], way[1:]
    shared: list[bool] = []
    state = None, None, added, shared
    return two_phase(rebuild.remade, (cls, [way], shared), rebuild.fill_remade, state)


def _options(lock: Any, base: type) -> dict[str, Any]:
    """Every argument that filelock's own constructors take, as the lock has it today."""
    options = {"lock_file": os.path.abspath(lock.lock_file), "thread_local": lock.is_thread_local()}
    for cls in base.__mro__:
        parameters = list(inspect.signature(cls.__init__).parameters.values())[1:]  # type: ignore[misc]
        for name in (p.name for p in parameters if p.kind is not p.VAR_KEYWORD):
            if name not in options:
                attribute = name if hasattr(lock, name) else f"_{name}"
                expect(lock, attribute)
                options[name] = getattr(lock, attribute)
        if all(p.kind is not p.VAR_KEYWORD for p in parameters):  # it passes no others on
            break
    if not getattr(lock, "has_explicit_mode", True):
        options.pop("mode", None)
    return options
