"""Locks and what is built on them. They arrive free: nobody at the loader would release them."""

from __future__ import annotations

import collections
import contextvars
import sys
import threading
from typing import Any, TypeVar

from safepickle.errors import UnpicklableError
from safepickle.introspect import collector
from safepickle.rebuild import threads as rebuild
from safepickle.rebuild.instances import slots_of
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.by_name.places import reduce_placed
from safepickle.reducers.calls import Reduction, two_phase
from safepickle.reducers.context import Context
from safepickle.reducers.instances import attributes_of, from_state, with_changes

builtin = Family(Holds.RESOURCE)

T = TypeVar("T")
_ABSENT = object()


@builtin("_thread.lock")
def reduce_lock(lock: Any, context: Context) -> Reduction:
    return rebuild.lock, ()


@builtin("_thread.RLock", "threading._RLock")
def reduce_reentrant_lock(lock: Any, context: Context) -> Reduction:
    if hasattr(lock, "_block"):  # the one written in Python
        return from_state(lock, with_changes(lock, _owner=None, _count=0))
    return type(lock), (), attributes_of(lock)


@builtin("threading.Condition")
def reduce_condition(condition: Any, context: Context) -> Reduction:
    return from_state(condition, with_changes(condition, _waiters=collections.deque()))


@builtin("threading.BoundedSemaphore")
def reduce_bounded_semaphore(semaphore: Any, context: Context) -> Reduction:
    return from_state(semaphore, with_changes(semaphore, _value=semaphore._initial_value))


@builtin("threading.Barrier")
def reduce_barrier(barrier: Any, context: Context) -> Reduction:
    state = barrier._state if barrier.broken else 0
    return from_state(barrier, with_changes(barrier, _count=0, _state=state))


def made_for_copy(part: T, context: Context) -> T:
    """Mark a queue or file to which the copy of its holder can write without harm."""
    made: dict[int, object] = context.shared("made for copies", None, dict)
    made[id(part)] = part
    return part


def is_made_for_copy(part: object, context: Context) -> bool:
    return id(part) in context.shared("made for copies", None, dict)


@builtin("_queue.SimpleQueue")
def reduce_simple_queue(queue: Any, context: Context) -> Reduction:
    """A SimpleQueue has no way to look without taking, but the collector sees its items."""
    cls = type(queue)
    if cls.__base__ is not object:
        raise UnpicklableError("a subclass of SimpleQueue hides its items; use queue.Queue")
    _check_queue_layout()
    return two_phase(cls, (), rebuild.fill_queue, _items_of(queue))


def _items_of(queue: Any) -> list[Any]:
    held = collector.referents(queue)[:-1]  # the last is its type
    return held if sys.version_info >= (3, 13) else held[0][len(held[0]) - queue.qsize() :]


@collector.layout_check("use queue.Queue")
def _check_queue_layout() -> bool:
    sample: Any = sys.modules["_queue"].SimpleQueue()
    for number in range(11):  # enough to go round a ring buffer
        sample.put(number)
        if number > 4:
            sample.get()
    return _items_of(sample) == [6, 7, 8, 9, 10]


@builtin("_thread._local")
def reduce_local(local: Any, context: Context) -> Reduction:
    """The dumping thread's values go to the loading thread, but for those that cannot be copied."""
    cls = type(local)
    arguments: tuple[Any, ...] = ()
    keywords: dict[str, Any] = {}
    if cls.__init__ is not object.__init__:  # each new thread calls it with the same arguments
        _check_local_layout()
        arguments, keywords = _arguments_of(local)
    variables = vars(local)
    values = {name: value for name, value in variables.items() if context.mark_optional(value)}
    complete = len(values) == len(variables)
    slots = {name: getattr(local, name) for name in slots_of(cls) if hasattr(local, name)}
    state = values, slots
    return two_phase(rebuild.local, (cls, arguments, keywords, complete), rebuild.fill_local, state)


def _arguments_of(local: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    parts = collector.referents(local)
    at = max(index for index, part in enumerate(parts) if type(part) is tuple)
    return parts[at], next((p for p in parts[at + 1 : at + 2] if _has_names(p)), {})


@collector.layout_check("send its values")
def _check_local_layout() -> bool:
    class Sample(threading.local):
        """Has a value of its own, which must not be taken for an argument."""

        def __init__(self, *arguments: int, **keywords: int) -> None:
            self.value = (0,)

    return [*map(_arguments_of, (Sample(), Sample(1, b=2)))] == [((), {}), ((1,), {"b": 2})]


def _has_names(part: Any) -> bool:
    return type(part) is dict and all(type(key) is str for key in part)


@builtin("_contextvars.ContextVar")
def reduce_context_variable(variable: contextvars.ContextVar[Any], context: Context) -> Reduction:
    placed = reduce_placed(variable, context)
    if placed is not NotImplemented:
        return placed
    try:
        default: tuple[Any, ...] = (contextvars.Context().run(variable.get),)
    except LookupError:
        default = ()
    value = variable.get(_ABSENT)
    carried = value is not _ABSENT and context.mark_optional(value)
    arguments = variable.name, *default
    return two_phase(
        rebuild.variable, arguments, rebuild.set_variable, (value,) if carried else None
    )


@builtin("_contextvars.Context")
def reduce_context(variables: contextvars.Context, context: Context) -> Reduction:
    return two_phase(rebuild.context, (), rebuild.fill_context, list(variables.items()))


@builtin("concurrent.futures._base.Future")
def reduce_future(future: Any, context: Context) -> Reduction:
    if not future.done():
        raise UnpicklableError("only its executor can finish it; wait, and send its result")
    return from_state(future, with_changes(future, _waiters=[], _done_callbacks=[]))


@builtin("asyncio.mixins._LoopBoundMixin")
def reduce_loop_bound(primitive: Any, context: Context) -> Reduction:
    """An asyncio lock, event or queue binds itself to the first loop that waits on it."""
    waiting = {name: collections.deque[Any]() for name in ("_waiters", "_getters", "_putters")}
    return from_state(primitive, with_changes(primitive, ("_loop",), _locked=False, **waiting))
