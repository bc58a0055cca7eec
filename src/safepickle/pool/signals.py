"""Putting off signal handlers, for the few steps that an exception would leave half done."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

_displaced: dict[int, Any] = {}
_arrived: dict[int, object] = {}  # with the frame that each interrupted


@contextlib.contextmanager
def deferred() -> Iterator[None]:
    """Python's handlers run at the block's end. They only ever run in the main thread."""
    if _displaced or threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        for number in range(1, _signal.NSIG):
            if callable(handler := _signal.getsignal(number)):
                _displaced[number] = handler
                _signal.signal(number, _arrived.__setitem__)
        yield
    finally:
        handlers = _displaced.copy()
        try:
            _restore()
        finally:
            _restore()  # in case the first handler to be back has raised
            _run(handlers)


def run_arrived() -> None:
    """Within a long wait, at a point where an exception does no harm."""
    if threading.current_thread() is threading.main_thread():
        _run(_displaced)


def _run(handlers: dict[int, Any]) -> None:
    with contextlib.ExitStack() as calls:  # each of them, even if one raises
        while _arrived:
            number, frame = _arrived.popitem()
            calls.callback(handlers[number], number, frame)


def _restore() -> None:
    for number, handler in list(_displaced.items()):
        _signal.signal(number, handler)
        del _displaced[number]


def _in_forked_child() -> None:
    """Give a child its handlers back, since it never reaches the block's end."""
    _arrived.clear()
    _restore()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_forked_child)
