"""For stores that hold arrays back, and must copy them before a hook that may change them."""

from __future__ import annotations

import copyreg
import functools
from collections.abc import Callable
from typing import Any

from safepickle.dumping.reductions import _only_reads, _traits


def calling_first(copy: Callable[[], None]) -> Callable[[object], Any]:
    """A stock pickler's `reducer_override`, which only calls `copy` before each such hook."""
    writes: Callable[[Any], bool] = functools.cache(_may_write)

    def reducer_override(obj: object) -> Any:
        if writes(type(obj)):
            copy()
        return NotImplemented

    return reducer_override


def _may_write(cls: type) -> bool:
    registered = copyreg.dispatch_table.get(cls)
    return _traits(cls).may_write or not (registered is None or _only_reads(registered))
