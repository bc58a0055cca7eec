"""multiprocessing, and what sends through it: concurrent.futures and torch's DataLoader."""

from __future__ import annotations

import copyreg
import functools
import pickle
import sys
from typing import Any

from safepickle.hosts.changes import Changes
from safepickle.hosts.children import submissions
from safepickle.hosts.children.family import Route
from safepickle.hosts.children.pipes import PipeHost, write_message
from safepickle.hosts.patching.output import HeldBack
from safepickle.hosts.patching.picklers import unwatched, watch_class
from safepickle.hosts.patching.watching import PlainPickler, WatchedDump


class _Host(PipeHost):
    def dump_task(self, obj: object, route: Route) -> tuple[bytes, bool]:
        held = HeldBack()
        pickler = unwatched(sys.modules["multiprocessing.reduction"].ForkingPickler)(held)
        dump = WatchedDump(self, pickler, None, held)
        write_message(dump, obj, _stock_dump, True, route)
        return b"".join(held), dump.has_failed


HOST = _Host(to_process=True)
_SMALL = 2048
_idle: list[WatchedDump] = []
_stock_dump = pickle.Pickler.dump


def _protocol_of(protocol: int | None = None, *args: object, **kwargs: object) -> int | None:
    return protocol


def _dumps(table: dict[type, Any], obj: object) -> bytes:
    """Nearly every message comes this way. Making a pickler is half the cost of a small one."""
    try:
        dump = _idle.pop()
    except IndexError:
        held = HeldBack()
        dump = WatchedDump(HOST, PlainPickler(held), None, held)
    dump.pickler.dispatch_table = table
    write_message(dump, obj, _stock_dump)
    payload = b"".join(dump.held)
    if len(payload) < _SMALL and dump.make_new():
        _idle.append(dump)
    return payload


def _patch_pickler(reduction: Any, changes: Changes) -> None:
    cls: Any = reduction.ForkingPickler
    stock_dumps, registered, body = vars(cls)["dumps"].__func__, cls._extra_reducers, vars(cls)

    def dumps(owner: Any, obj: object, protocol: int | None = None) -> Any:
        if owner is not cls or protocol is not None or "reducer_override" in body:
            return stock_dumps(owner, obj, protocol)
        return memoryview(_dumps(copyreg.dispatch_table | registered, obj))

    watch_class(cls, changes, HOST, _protocol_of, write_message)
    changes.add(cls, "dumps", classmethod(dumps))


SEAMS = {
    "multiprocessing.reduction": _patch_pickler,
    "multiprocessing.pool": functools.partial(submissions.watch_pool, HOST),
    "concurrent.futures.process": functools.partial(submissions.watch_executor, HOST),
}
