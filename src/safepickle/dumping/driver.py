"""The way of every dump. Most end with the C pickler's first pass; `recovery` takes the others.

object --> first_pass -+---------------------------------------------------> chunks
             |  ^      | it failed, or a cycle may be read too early           ^
             v  |      v                                                       |
         HookAnswers <--- recovery: find failures, C again, flat, walker ------+
             |  ^         (each hook's answer is replayed)                     |
             v  |                                                              v
          DumpContext                                    the error that names the culprits
"""

from __future__ import annotations

import copyreg
import pickle
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Protocol

from safepickle.dumping.fast import BufferCallback, Memo, try_dump
from safepickle.dumping.fast import Chunks as Chunks
from safepickle.imports import lazy_module

if TYPE_CHECKING:
    from safepickle.dumping import buffers, hook_answers, library_names, recovery
    from safepickle.dumping.context import DumpContext, Plan
    from safepickle.reducers import instances
else:
    buffers, recovery, hook_answers = (
        lazy_module(f"dumping.{name}") for name in ("buffers", "recovery", "hook_answers")
    )
    library_names = lazy_module("dumping.library_names")
    instances = lazy_module("reducers.instances")

DEFAULT_PROTOCOL = pickle.HIGHEST_PROTOCOL
_StockPickler = pickle.Pickler
_NEW = copyreg.__newobj__  # type: ignore[attr-defined]
_NO_PLANS: dict[type, Plan] = {}


class Driven(Protocol):
    """What `first_pass` needs of a pickler."""

    dump_answers: hook_answers.HookAnswers | None  # None if no reducer has been asked

    def undo_first_pass(self, obj: object, error: Exception | None) -> recovery.Recovery:
        """Drop what the pass wrote, and give the later passes what they start from."""


def first_pass(
    pickler: Driven, obj: object, attempt: Callable[[Any, object], Exception | None] = try_dump
) -> recovery.Recovery | None:
    """Dump `obj`. Returns None if what the pickler wrote is the payload, else the later passes."""
    error = attempt(pickler, obj)
    if error is None:
        answers = pickler.dump_answers
        if answers is None or not (
            (answers.hashed or answers.restored) and answers.may_load_too_early()
        ):
            return None
    return pickler.undo_first_pass(obj, error)


class DefaultPickler(pickle.Pickler):
    """The pickler of a payload in memory. It asks for a context only once an object needs one."""

    # Slots, since a pickler's dict is slow to read.
    __slots__ = (
        "buffer_log",
        "chunks",
        "context",
        "dump_answers",
        "first_memo",
        "make_context",
        "ordinary",
        "plans",
        "root",
    )

    context: DumpContext
    ordinary: object  # the reducer of instances that are no more than their dict
    root: object  # the object being dumped

    def __init__(
        self,
        protocol: int,
        make_context: Callable[[], DumpContext],
        buffer_callback: BufferCallback | None = None,
        memo: Memo | None = None,
    ) -> None:
        self.chunks, self.buffer_log = Chunks(), buffer_log(buffer_callback)
        self.make_context, self.first_memo = make_context, memo
        self.dump_answers: hook_answers.HookAnswers | None = None
        self.plans = _NO_PLANS
        _StockPickler.__init__(self, self.chunks, protocol, buffer_callback=self.buffer_log)
        if memo:
            self.memo = memo

    def reducer_override(self, obj: Any) -> Any:
        plan = self.plans.get(type(obj))
        if plan is None or plan.is_definition:
            if self.dump_answers is None:
                self.start()
            names = self.context.library_names
            if names and id(obj) in names and library_names.still_holds(names, obj):
                return NotImplemented
            plan = plan or self.context.plan_for(type(obj))
            if plan.is_definition and names is not None:
                answer = plan.reducer(obj, self.context)  # type: ignore[misc]
                if answer is NotImplemented:
                    library_names.note(names, obj)
                return answer
        if plan.is_recorded:
            return self.dump_answers.reduce(obj)  # type: ignore[union-attr]
        reducer = plan.reducer
        if reducer is None:
            return NotImplemented
        if reducer is self.ordinary:
            # pickle's own answer, without its search for hooks that the class is known to lack.
            state = obj.__dict__
            if state and "__getstate__" not in state and "__reduce_ex__" not in state:
                return _NEW, (type(obj),), state
        return reducer(obj, self.context)

    def start(self) -> hook_answers.HookAnswers:
        context = self.context = self.make_context()
        self.plans = context.plans
        self.ordinary = instances.reduce_ordinary if context.protocol >= 2 else None
        self.dump_answers = hook_answers.HookAnswers(
            context, self.root, self.chunks, self.buffer_log
        )
        return self.dump_answers

    def drop_context(self) -> None:
        self.dump_answers, self.plans = None, _NO_PLANS
        del self.context

    def undo_first_pass(self, obj: object, error: Exception | None) -> recovery.Recovery:
        self.chunks.clear()
        self.clear_memo()
        return recovery.Recovery(
            obj, self.dump_answers or self.start(), error, memo=self.first_memo
        )


def pickler_for(
    obj: object,
    context: DumpContext,
    buffer_callback: BufferCallback | None = None,
    memo: Memo | None = None,
) -> DefaultPickler:
    """A pickler for one dump of `obj`, with a context of the caller's own."""
    pickler = DefaultPickler(context.protocol, lambda: context, buffer_callback, memo)
    pickler.root = obj
    pickler.start()
    return pickler


def dump_chunks(
    obj: object, context: DumpContext, buffer_callback: BufferCallback | None = None
) -> list[Any]:
    """The payload as a list of bytes-like pieces, decided by a context of the caller's own."""
    pickler = pickler_for(obj, context, buffer_callback)
    later_passes = first_pass(pickler, obj)
    return pickler.chunks if later_passes is None else later_passes.finish().chunks


def checked_protocol(protocol: int | None) -> int:
    if protocol is None:
        return DEFAULT_PROTOCOL
    if protocol > pickle.HIGHEST_PROTOCOL:
        raise ValueError(f"pickle protocol must be <= {pickle.HIGHEST_PROTOCOL}")
    return pickle.HIGHEST_PROTOCOL if protocol < 0 else int(protocol)


def buffer_log(callback: BufferCallback | None) -> buffers.BufferLog | None:
    return None if callback is None else buffers.BufferLog(callback)
