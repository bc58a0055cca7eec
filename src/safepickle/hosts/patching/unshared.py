"""What a task would write to in vain, since another process gets only a copy of it.

The host refuses these. We let them travel, for the sake of the object that holds one, and make
the copy raise when it is written to.
"""

from __future__ import annotations

import io
import logging
import os
import queue
import socket
import sys
import threading
from typing import Any

from safepickle.hosts.patching.corrections import FILES, standard_streams
from safepickle.pool.worker.daemons import starters
from safepickle.rebuild import unshared as rebuild
from safepickle.reducers.calls import Recipe, Reduction, two_phase
from safepickle.reducers.context import Context
from safepickle.reducers.stdlib import threads

_COPY = "this {0} is a copy, and the process that sent it would never see the change; "
_MANAGED = _COPY + "use multiprocessing.Manager().{0}()"
APPEND_INSTEAD = (
    "a copy of a file that is open for writing and its original would "
    "overwrite each other; open it in append mode, or return the text"
)
# Each kind, with the methods that need the original, and what to do.
_KINDS: list[tuple[Any, tuple[str, ...], str]] = [
    (queue.Queue, ("put", "get", "_put", "_get", "join", "task_done"), _MANAGED.format("Queue")),
    (queue.SimpleQueue, ("put", "get"), _MANAGED.format("Queue")),
    (threading.Event, ("set", "clear", "wait"), _MANAGED.format("Event")),
    (threading.Barrier, ("wait",), _MANAGED.format("Barrier")),
    (io.IOBase, ("write", "writelines", "truncate", "fileno"), APPEND_INSTEAD),
]
_BY_THREADS = tuple(kind for kind, _, _ in _KINDS[:-1])


def may_be_written_to(cls: type) -> bool:
    return issubclass(cls, (*_BY_THREADS, io.IOBase, logging.StreamHandler))


def for_task(obj: Any, reduction: Reduction, context: Context) -> Reduction:
    """What is sent in the place of `reduction`, which is NotImplemented for pickle's default."""
    if issubclass(type(obj), logging.StreamHandler):
        _share_log(obj.stream, context)
    if not is_written_to(obj, context):
        return reduction
    if reduction is NotImplemented:
        reduction = obj.__reduce_ex__(max(context.protocol, 2))
    return _guarded(obj, reduction) if isinstance(reduction, tuple) else reduction


def is_written_to(obj: Any, context: Context) -> bool:
    cls = type(obj)
    if threads.is_made_for_copy(obj, context) or issubclass(cls, (io.StringIO, io.BytesIO)):
        return False
    if not issubclass(cls, FILES):
        return issubclass(cls, _BY_THREADS)
    if obj.closed or not obj.writable() or "a" in str(getattr(obj, "mode", "")):
        return False
    is_standard = any(obj is s or obj is getattr(s, "buffer", None) for s in standard_streams())
    raw = _layers(obj)[-1]
    is_null = isinstance(raw, io.FileIO) and os.path.samestat(
        os.fstat(raw.fileno()), os.stat(os.devnull)
    )
    return not is_standard and not is_null


def _layers(file: Any) -> list[Any]:
    buffer = getattr(file, "buffer", file)
    return [file, buffer, getattr(buffer, "raw", buffer)]


def _guarded(obj: Any, reduction: Recipe) -> Recipe:
    """`reduction`, with methods that raise unless the copy has come home."""
    methods, advice = next(row[1:] for row in _KINDS if isinstance(obj, row[0]))
    if type(obj) is queue.SimpleQueue:  # it takes no attributes, so a Queue stands for it
        reduction = queue.Queue, (), reduction[2], None, None, reduction[5]
    padded: Any = (*reduction, None, None, None, None)
    make, arguments, state, _, _, setter = padded[:6]
    homes = getattr(obj, rebuild.HOMES, None)
    if homes is None or not issubclass(type(obj), io.IOBase):
        # As a worker's result it is the only one left, but for a file that came from the parent.
        homes = [(socket.gethostname(), pid) for pid in starters()]
    if issubclass(type(obj), threading.Event) and obj.is_set():
        methods = ("clear",)
    return two_phase(make, arguments, rebuild.fill_guarded, (setter, state, methods, advice, homes))


def _share_log(stream: Any, context: Context) -> None:
    """Make a log's file append, as its copies do. A log never seeks, so nothing else changes."""
    if sys.platform == "win32" or not is_written_to(stream, context):
        return
    if isinstance(_layers(stream)[-1], io.FileIO) and stream.seekable():
        import fcntl

        stream.flush()
        fcntl.fcntl(stream, fcntl.F_SETFL, fcntl.fcntl(stream, fcntl.F_GETFL) | os.O_APPEND)
        for layer in _layers(stream):
            threads.made_for_copy(layer, context)
