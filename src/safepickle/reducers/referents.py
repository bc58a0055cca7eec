"""Reading what a C object holds through the garbage collector, whose order nobody promises."""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable
from typing import Any

from safepickle.errors import UnpicklableError


def parts_of(obj: object) -> list[Any]:
    """What the collector sees in an object, less the one reference to its own type."""
    parts = gc.get_referents(obj)
    is_own_type = [part is type(obj) for part in parts]
    if any(is_own_type):
        del parts[is_own_type.index(True)]
    return parts


def layout_check(advice: str) -> Callable[[Callable[[], bool]], Callable[[], None]]:
    """Turn a trial on a known sample into a check that refuses wherever the trial fails."""

    def decorate(trial: Callable[[], bool]) -> Callable[[], None]:
        @functools.cache
        def passes() -> bool:
            try:
                return trial()
            except (LookupError, TypeError, ValueError):  # other parts than the reader expects
                return False

        def check() -> None:
            if not passes():
                raise UnpicklableError(f"this build of Python hides its state; {advice}")

        return check

    return decorate
