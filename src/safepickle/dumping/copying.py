"""dill's `copy` and `pickles`."""

from __future__ import annotations

from typing import Any, TypeVar

from safepickle.dumping.pickler import dumps
from safepickle.imports import public
from safepickle.loading.unpickler import loads

T = TypeVar("T")


@public
def copy(obj: T, *args: Any, ignore: bool | None = None, **options: Any) -> T:
    """Copy an object through `dumps` and `loads`."""
    twin: T = loads(dumps(obj, *args, **options))
    return twin


@public
def pickles(obj: Any, exact: bool = False, safe: bool = False, **options: Any) -> bool:
    """Whether `obj` survives `copy`. If `exact`, the copy must also equal it."""
    try:
        twin = copy(obj, **options)
        if not exact:
            return True
        equal = twin == obj
        return bool(equal.all() if hasattr(equal, "all") else equal)
    except Exception:  # the failure is the answer; `explain` gives its cause
        return False
