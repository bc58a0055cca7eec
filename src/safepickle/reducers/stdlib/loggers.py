"""Loggers and handlers. Types are matched by name, since `reload(logging)` replaces them."""

from __future__ import annotations

import logging
from typing import Any

from safepickle.rebuild import instances
from safepickle.rebuild import loggers as rebuild
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.by_name import places
from safepickle.reducers.calls import Reduction, two_phase
from safepickle.reducers.context import Context
from safepickle.reducers.instances import attributes_of, from_state, with_changes

builtin = Family(Holds.RESOURCE)


def is_registered(logger: Any) -> bool:
    return logger is logging.root or logging.root.manager.loggerDict.get(logger.name) is logger


@builtin("logging.Logger", "logging.RootLogger")
def reduce_logger(logger: Any, context: Context) -> Reduction:
    if is_registered(logger):
        return logging.getLogger, () if logger is logging.root else (logger.name,)
    if hasattr(getattr(type(logger), "__getstate__", None), "__code__"):
        return two_phase(instances.blank, (type(logger),), instances.fill, attributes_of(logger))
    # The manager holds every other logger; the class supplies the loader's own.
    return from_state(logger, with_changes(logger, ("manager",), _cache={}))


@builtin("logging.Handler")
def reduce_handler(handler: Any, context: Context) -> Reduction:
    if handler is vars(logging).get("_defaultLastResort") and context.is_sending:
        return places.by_place(handler, places.Place("logging", "_defaultLastResort"))
    return _reduce(handler)


@builtin("logging.FileHandler")
def reduce_file_handler(handler: Any, context: Context) -> Reduction:
    """The copy opens its file at its first record, and appends."""
    mode = handler.mode.replace("w", "a").replace("x", "a")
    return _reduce(handler, stream=None, mode=mode)


@builtin("logging.handlers.SocketHandler", "logging.handlers.SysLogHandler")
def reduce_socket_handler(handler: Any, context: Context) -> Reduction:
    """A socket handler's copy connects at its next record, as after any lost connection."""
    return _reduce(handler, sock=None, socket=None)


def _reduce(handler: Any, **changes: Any) -> Reduction:
    own_lock = ("lock",) if vars(handler).get("lock") is not None else ()
    state = with_changes(handler, own_lock, **changes)
    return two_phase(rebuild.handler, (type(handler),), instances.fill, state)
