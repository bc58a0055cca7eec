"""Putting off signal handlers, for the few steps that an exception would leave half done."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import threading
from collections.abc import Iterator
from typing import Any

_displaced: dict[int, Any] = {}


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Python's handlers run at the block's end. They only ever run in the main thread."""
    if _displaced or threading.current_thread() is not threading.main_thread():
        yield
        return
    arrived: dict[int, object] = {}
    try:
        for number in range(1, _signal.NSIG):
            if callable(handler := _signal.getsignal(number)):
                _displaced[number] = handler
                _signal.signal(number, arrived.__setitem__)
        yield
    finally:
        handlers = _displaced.copy()
        try:
            restore()
        finally:
            restore()  # in case the first handler to be back has raised
        with contextlib.ExitStack() as calls:  # each of them, even if one raises
            for number, frame in reversed(arrived.items()):
                calls.callback(handlers[number], number, frame)


def restore() -> None:
    """Put the handlers back. A child that is forked meanwhile never reaches the block's end."""
    for number, handler in list(_displaced.items()):
        _signal.signal(number, handler)
        del _displaced[number]
