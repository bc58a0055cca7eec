"""Pickling a call as it is submitted, if it takes globals of the parent's along.

A pool pickles its tasks later, in a thread. By then a loop may have changed those globals.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from safepickle.errors import attempt
from safepickle.hosts.changes import Changes
from safepickle.hosts.children import family, needs
from safepickle.hosts.children.family import Route
from safepickle.hosts.children.pipes import Packed, PipeHost, may_lack


def packed_call(host: PipeHost, route: Route, func: Any, args: Any, kwargs: Any) -> Packed | None:
    """What loads as the whole call, or None if that can wait for the pool's thread."""
    if not _takes_globals(host, route, func):
        return None
    return _packed(host, route, functools.partial(func, *args, **kwargs))


def run_map(host: PipeHost, route: Route, stock: Callable[..., Any], func: Any) -> Any:
    """`stock(func)`, which starts a map. Its items are pickled later, as they are unpatched."""
    if not _takes_globals(host, route, func):
        return stock(func)
    job = Packed()
    result = stock(_packed(host, route._replace(job=job), func))
    result._safepickle_job = job  # a large offer's file lasts as long as this
    return result


def _takes_globals(host: PipeHost, route: Route, func: Any) -> bool:
    reach = needs.Reach([(func, False)], needs.any_names)
    names = [function.__qualname__ for function in needs.functions_called(func)]
    if not reach.functions and not names:
        return False
    if host.sends_code:
        return may_lack(route, reach.variables)
    tops = [name.partition(".")[0] for name in names]
    return any("<" in name for name in names) or may_lack(route, [*reach.variables, *tops])


def _packed(host: PipeHost, route: Route, obj: object) -> Packed:
    packed = Packed()
    # An error is the task's outcome, as it is when the pool's thread meets it.
    dumped, packed.error = attempt(host.dump_task, obj, route)
    if dumped is not None:
        packed.payload, packed.is_ours = dumped
    packed.loads = host.loads
    return packed


def watch_pool(host: PipeHost, pool: Any, changes: Changes) -> None:
    cls = pool.Pool  # ThreadPool pickles nothing, and another subclass may have its own pickler

    def route(self: Any) -> Route:
        return Route(family.receivers_among(self._pool), is_task=True)

    def apply_async(
        stock: Callable[..., Any],
        self: Any,
        func: Any,
        args: Any = (),
        kwds: Any = {},  # noqa: B006  (the pool's own default)
        *more: Any,
        **named: Any,
    ) -> Any:
        call = packed_call(host, route(self), func, args, kwds) if type(self) is cls else None
        return stock(self, *((call, (), {}) if call else (func, args, kwds)), *more, **named)

    def map_async(stock: Callable[..., Any], self: Any, func: Any, *args: Any, **named: Any) -> Any:
        if type(self) is not cls:
            return stock(self, func, *args, **named)
        return run_map(host, route(self), lambda sent: stock(self, sent, *args, **named), func)

    changes.wrap(cls, "apply_async", apply_async)
    changes.wrap(cls, "map_async", map_async)
    changes.wrap(cls, "starmap_async", map_async)


def watch_executor(host: PipeHost, process: Any, changes: Changes) -> None:
    def submit(stock: Callable[..., Any], self: Any, fn: Any, /, *args: Any, **kwargs: Any) -> Any:
        receivers = family.receivers_among(list((self._processes or {}).values()))
        if not self._processes:  # this call starts the first
            method = self._mp_context.get_start_method()
            receivers = [family.Receiver(host.library, method, self._initializer)]
        call = packed_call(host, Route(receivers, is_task=True), fn, args, kwargs)
        return stock(self, call) if call else stock(self, fn, *args, **kwargs)

    changes.wrap(process.ProcessPoolExecutor, "submit", submit)
