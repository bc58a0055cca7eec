"""Copies of queues, events and writers, which raise where only the original would do."""

from __future__ import annotations

import functools
import os
import pickle
import socket
from typing import Any, NoReturn

from safepickle.rebuild.instances import fill

__all__ = ["fill_guarded", "refuse"]

HOMES = "_safepickle_homes"


def fill_guarded(obj: Any, filling: tuple[Any, Any, tuple[str, ...], str, list[Any]]) -> None:
    """Fill a copy. Its `methods` raise, unless this process is one of its `homes`."""
    setter, state, methods, advice, homes = filling
    if state is not None:
        (setter or fill)(obj, state)
    for name in (*methods, HOMES):
        vars(obj).pop(name, None)
    if (socket.gethostname(), os.getpid()) not in homes:
        vars(obj).update(dict.fromkeys(methods, functools.partial(refuse, advice)))
        vars(obj)[HOMES] = homes


def refuse(advice: str, *args: Any, **kwargs: Any) -> NoReturn:
    raise pickle.PicklingError(advice)  # as the host would have at the dump
