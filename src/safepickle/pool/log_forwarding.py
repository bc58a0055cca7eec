"""Workers' log records, which reach each handler once.

A worker runs the handlers that it set up itself, by an import or an initializer, and forwards the
record with their signatures. The parent then runs those of its handlers that have no such twin.
"""

from __future__ import annotations

import contextlib
import copy
import logging
import os
import pickle
import queue
import sys
import threading
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, NamedTuple

from safepickle.dumping.copying import pickles
from safepickle.dumping.pickler import dumps
from safepickle.pool.transport.payloads import is_tiny

logger = logging.getLogger("safepickle.pool")

Levels = dict[str | None, int]  # by logger's name; None stands for `logging.disable`


def announce(text: str) -> None:
    """Log at INFO. Unless our logger has a level, not into the program's own output or log file."""
    if logger.isEnabledFor(logging.INFO):
        chain = list(_chain(logger, None))
        is_wanted = any(log.level for log in chain if log is not logging.root)
        outputs = [h for h in logging.root.handlers if _is_output(h) and not is_wanted]
        record = logger.makeRecord(logger.name, logging.INFO, __file__, 0, text, (), None)
        if logger.filter(record):
            _dispatch(logger, record, Handled(passed_over=tuple(map(id, outputs))))


def _is_output(handler: logging.Handler) -> bool:
    return hasattr(handler, "baseFilename") or getattr(handler, "stream", None) is sys.stdout


def _loggers() -> list[logging.Logger]:
    known = list(logging.root.manager.loggerDict.values())
    return [logging.root, *(item for item in known if isinstance(item, logging.Logger))]


def levels() -> Levels:
    known = list(logging.root.manager.loggerDict.items())  # by these names, even if renamed since
    found = {
        name: log.level for name, log in known if isinstance(log, logging.Logger) and log.level
    }
    return {"": logging.root.level, None: logging.root.manager.disable} | found


def follow_levels(old: Levels, new: Levels) -> None:
    """Only what the parent changed, so that an initializer's levels last."""
    for name in old.keys() | new.keys():
        if old.get(name) != new.get(name):
            if name is None:
                logging.disable(new[name])
            else:
                logging.getLogger(name).setLevel(new.get(name, logging.NOTSET))


class LevelWatch:
    """Any change of level empties the root logger's cache, and so takes our mark with it."""

    _MARK = -1  # a level that nobody logs at

    def __init__(self) -> None:
        self._seen: object = None

    def has_changed(self) -> bool:
        mark = vars(logging.root)["_cache"].setdefault(self._MARK, object())
        seen, self._seen = self._seen, mark
        return seen is not mark


class Handled(NamedTuple):
    """What has been done with a record so far."""

    signatures: tuple[Any, ...] = ()
    passed_over: tuple[int, ...] = ()  # the ids of inherited handlers that are not to see it
    top: str | None = None  # the logger beyond which it does not propagate
    is_filtered: bool = False
    queued_by: int | None = None  # the id of an inherited handler, whose queue alone is to get it


def _signature(owner: logging.Logger, handler: logging.Handler) -> tuple[Any, ...]:
    target = getattr(handler, "baseFilename", None) or getattr(
        getattr(handler, "stream", None), "name", None
    )
    if target in ("<stdout>", "<stderr>"):  # a notebook has put its own stream in their place
        target = None
    return owner.name, type(handler).__name__, target and str(target)


def _chain(log: logging.Logger, top: str | None) -> Iterator[logging.Logger]:
    yield log
    while log.propagate and log.parent and log.name != top:
        log = log.parent
        yield log


class _Placeholder(logging.NullHandler):
    """Stands for the parent's handlers, without which `logging.info` would call `basicConfig`."""


class _Forwarder:
    """A worker's way to its parent, and the handlers that it has from a fork."""

    def __init__(self, send: Callable[[bytes], None], forked: bool) -> None:
        self.send = send
        self.pid = os.getpid()
        handlers = [handler for log in _loggers() for handler in log.handlers] if forked else []
        self.inherited = {id(handler): (handler, handler.formatter) for handler in handlers}

    def is_parents(self, handler: logging.Handler) -> bool:
        """A filter may read this process's state, so its handler runs here, if it can."""
        known = self.inherited.get(id(handler))
        if known is None:
            return type(handler) is _Placeholder
        return known[1] is handler.formatter and not (handler.filters or _has_listener(handler))


def _feeds_thread(handler: logging.Handler) -> bool:
    """Whether a handler writes to a queue that only its own process can read."""
    kind: Any = getattr(sys.modules.get("logging.handlers"), "QueueHandler", ())
    return isinstance(handler, kind) and isinstance(
        vars(handler).get("queue"), (queue.Queue, queue.SimpleQueue)
    )


def _has_listener(handler: Any) -> bool:
    """Whether a `QueueListener` in this process reads a handler's queue."""
    if not _feeds_thread(handler):
        return False
    owners = (getattr(vars(t).get("_target"), "__self__", None) for t in threading.enumerate())
    kind = sys.modules["logging.handlers"].QueueListener
    return any(isinstance(owner, kind) and owner.queue is handler.queue for owner in owners)


def _with_live_queue(handler: Any, log: logging.Logger) -> Any:
    """The handler, or if nobody here reads its queue, a twin that feeds the parent's."""
    forwarder = _own_forwarder()
    is_inherited = forwarder is not None and id(handler) in forwarder.inherited
    if forwarder is None or not (is_inherited and _feeds_thread(handler)) or _has_listener(handler):
        return handler

    def put(record: logging.LogRecord, *_: object, **__: object) -> None:
        _send(forwarder, log, record, Handled(queued_by=id(handler)))

    twin = copy.copy(handler)
    twin.queue = SimpleNamespace(put=put, put_nowait=put)
    return twin


_forwarder: _Forwarder | None = None
_call_handlers = logging.Logger.callHandlers


def forward(send: Callable[[bytes], None], forked: bool, has_placeholder: bool) -> None:
    """In a new worker. A handler on the root logger would miss what does not propagate."""
    global _forwarder
    _forwarder = _Forwarder(send, forked)
    logging.Logger.callHandlers = _call_handlers_in_worker  # type: ignore[method-assign]
    if has_placeholder and not logging.root.handlers:
        logging.root.addHandler(_Placeholder())


def _own_forwarder() -> _Forwarder | None:
    """None in the script, and in a process that a worker has forked by itself."""
    return _forwarder if _forwarder and _forwarder.pid == os.getpid() else None


def _call_handlers_in_worker(self: logging.Logger, record: logging.LogRecord) -> None:
    is_known = self is logging.root or self.manager.loggerDict.get(self.name) is self
    if is_known and _own_forwarder():
        _dispatch(self, record, Handled(is_filtered=bool(self.filters)))
    else:
        _call_handlers(self, record)


def receive(payload: Any) -> None:
    """In the parent, which may itself be a worker."""
    try:
        _handle(*pickle.loads(payload))
    except Exception:
        logging.Handler().handleError(logging.makeLogRecord({"msg": "a worker's record"}))


def _handle(name: str, attributes: dict[str, Any], handled: Handled) -> None:
    record = logging.makeLogRecord(attributes)
    log = logging.getLogger(name)
    if handled.queued_by is not None:
        handlers = {id(h): h for owner in _loggers() for h in owner.handlers}
        if handler := handlers.get(handled.queued_by):
            _with_live_queue(handler, log).queue.put_nowait(record)
    elif not log.disabled and (verdict := handled.is_filtered or log.filter(record)):
        _dispatch(log, verdict if isinstance(verdict, logging.LogRecord) else record, handled)


def _dispatch(log: logging.Logger, record: logging.LogRecord, handled: Handled) -> None:
    forwarder = _own_forwarder()
    chain = list(_chain(log, handled.top))
    signatures, left_to_parent, is_relayed = list(handled.signatures), set(), False
    for owner in chain:
        for handler in owner.handlers:
            if id(handler) in handled.passed_over:
                continue
            if forwarder and forwarder.is_parents(handler):
                left_to_parent.add(id(handler))
            elif (signature := _signature(owner, handler)) not in handled.signatures:
                signatures.append(signature)
                is_relayed = is_relayed or _relays(handler)
                if record.levelno >= handler.level:
                    _with_live_queue(handler, log).handle(record)
    if forwarder is None:
        last_resort = logging.lastResort
        if not signatures and last_resort and record.levelno >= last_resort.level:
            last_resort.handle(record)
    elif not is_relayed or left_to_parent & forwarder.inherited.keys():
        passed_over = tuple(forwarder.inherited.keys() - left_to_parent)
        onward = Handled(tuple(signatures), passed_over, chain[-1].name, handled.is_filtered)
        _send(forwarder, log, record, onward)


def _relays(handler: logging.Handler) -> bool:
    """Whether the program has its own way to bring records home."""
    module = sys.modules.get("logging.handlers")
    return module is not None and isinstance(handler, (module.QueueHandler, module.SocketHandler))


def _send(
    forwarder: _Forwarder, log: logging.Logger, record: logging.LogRecord, handled: Handled
) -> None:
    try:
        attributes = dict(vars(record), msg=record.getMessage(), args=None, exc_info=None)
        if record.exc_info and not record.exc_text:
            attributes["exc_text"] = logging.Formatter().formatException(record.exc_info)
        if isinstance(record.msg, dict) and not record.args:  # structured, for a formatter to read
            attributes["msg"] = record.msg
        copies = {name: _or_repr(value) for name, value in attributes.items()}
        with contextlib.suppress(ConnectionError):  # the parent has gone, and this process follows
            forwarder.send(dumps((log.name, copies, handled)))
    except Exception:  # as from any handler: printed, never raised into the task
        logging.Handler().handleError(record)


def _or_repr(value: Any) -> Any:
    return value if is_tiny(value) or pickles(value) else repr(value)
