"""What each object of one dump was reduced to, so that a later pass runs no hook again.

Our own reducers and those written in C change nothing, and are simply asked again.
"""

from __future__ import annotations

import copyreg
from collections.abc import Callable, Container
from types import MethodType
from typing import Any, NamedTuple

from safepickle.dumping.buffers import Borrowed, memory_viewed
from safepickle.dumping.context import DumpContext, Plan
from safepickle.dumping.fast import Declined, ran_out_of_stack
from safepickle.introspect.hooks import only_reads, with_items
from safepickle.reducers import hash_cycles
from safepickle.reducers.calls import Reduction
from safepickle.reducers.context import BuiltinReducer

_UNKNOWN: Any = object()
_COPYREG_TABLE = copyreg.dispatch_table


class _Raised(NamedTuple):
    """The answer of a hook that raised."""

    error: Exception


class _Log:
    """What the reducers of one dump write down.

    They are bound to this and not to `Reductions`, whose cycle would keep the dumped objects alive.
    """

    __slots__ = ("answers", "askers", "borrowed", "hashed", "unchecked")

    def __init__(self, chunks: list[Any]) -> None:
        self.answers: dict[int, tuple[object, Reduction]] = {}
        self.askers: dict[int, list[int]] = {}  # by optional part, the answers that rest on it
        self.borrowed = Borrowed(chunks)
        self.hashed: list[object] = []  # instances whose hash reads their attributes
        self.unchecked: list[int] = []  # answers that may hold a view of a buffer


_Logging = Callable[[_Log, Any, Any], Reduction]


class Reductions:
    """The `reducer_override` of one dump. `reduce` serves its first pass, `replay` the others."""

    __slots__ = (
        "_log",
        "_override",
        "_viewers",
        "borrowed",
        "context",
        "hashed",
        "hashed_types",
        "reducers",
        "replaced",
    )

    def __init__(
        self,
        context: DumpContext,
        root: object,
        chunks: list[Any],
        override: Callable[[Any], Reduction] | None = None,
    ) -> None:
        """`override` is that of a pickler's subclass, which asks the context itself."""
        context.root = (root,)
        self.context = context
        log = self._log = _Log(chunks)
        self.borrowed, self.hashed = log.borrowed, log.hashed
        self.reducers = context.settled.copy() if override is None else {}
        self.hashed_types: set[type] = set()
        self.replaced: dict[int, tuple[object, Reduction]] = {}  # what goes by its place
        self._override = override
        self._viewers: dict[int, tuple[object, set[int]]] = {}

    def reduce(self, obj: object) -> Reduction:
        reducer = self.reducers.get(type(obj), _UNKNOWN)
        if reducer is _UNKNOWN:
            reducer = self.reducer_for(type(obj))
        return NotImplemented if reducer is None else reducer(obj, self.context)

    def reducer_for(self, cls: type) -> BuiltinReducer | None:
        """Add a type to `reducers`: the context's reducer, bound to this dump's log if need be."""
        plan = self.context.plan_for(cls)
        if plan.hash_reads_state:
            self.hashed_types.add(cls)
        logging = self._logging_for(cls, plan)
        reducer = plan.reducer if logging is None else MethodType(logging, self._log)
        self.reducers[cls] = reducer
        return reducer

    def _logging_for(self, cls: type, plan: Plan) -> _Logging | None:
        """What runs in place of the plan's reducer, if anything must be written down."""
        reducer, registered, has_hooks, may_write, is_hashed = plan
        if self._override is not None:
            return _recording(cls, _ignoring_context(self._override), has_hooks, True, is_hashed)
        if registered is not None:
            may_write = may_write or not only_reads(registered)
        if has_hooks or registered is not None:
            return _recording(cls, reducer, has_hooks, may_write, is_hashed)
        return _noting(reducer) if is_hashed else None

    def replay(self, obj: object) -> Reduction:
        """As `reduce`, for an object that this pass meets for the first time."""
        address = id(obj)
        if address in self.replaced:
            return self.replaced[address][1]
        answers = self._log.answers
        if address in answers and self._log.unchecked:
            self._forget_shared_memory()
        if address not in answers:
            return self.reduce(obj)
        answer = answers[address][1]
        if type(answer) is _Raised:
            raise answer.error
        return with_items(answer, iter) if isinstance(answer, tuple) else answer

    def replayer(self, declined: Container[int] = ()) -> Callable[[object], Reduction]:
        """The `reducer_override` of one later pickler, which stops at the objects `declined`."""
        met: set[int] = set()

        def replay(obj: object) -> Reduction:
            if id(obj) in declined:
                raise Declined
            # Its own arguments lead back to it. The old ones are in the memo, but half filled.
            if id(obj) in met:
                return self.reduce(obj)
            met.add(id(obj))
            return self.replay(obj)

        return replay

    def drop(self, part: object) -> None:
        """Do without an optional part. The reducers that asked for it will be asked again."""
        self.context.dropped.add(id(part))
        for address in self._log.askers.pop(id(part), ()):
            self._log.answers.pop(address, None)

    def _forget_shared_memory(self) -> None:
        """Hooks that answer with views of one buffer may each fill it, so they must run again."""
        answers, unchecked = self._log.answers, self._log.unchecked
        for address in unchecked:
            for owner in memory_viewed(answers.get(address, (None, None))[1]):
                viewers = self._viewers.setdefault(id(owner), (owner, set()))[1]
                viewers.add(address)
                if len(viewers) > 1:
                    for viewer in viewers if len(viewers) == 2 else (address,):
                        answers.pop(viewer, None)
        unchecked.clear()

    def may_hash_in_a_cycle(
        self, among: list[object] | None = None, cleared: dict[int, object] | None = None
    ) -> bool:
        """Whether what the C pickler wrote might hash a key at the load before that is whole."""
        hashed = self.hashed if among is None else among
        return bool(hashed) and hash_cycles.may_hash_in_a_cycle(
            hashed, self.context.references, self._log.answers, cleared
        )


def _ignoring_context(override: Callable[[Any], Reduction]) -> BuiltinReducer:
    return lambda obj, _: override(obj)


def _recording(
    cls: type, inner: BuiltinReducer | None, has_hooks: bool, may_write: bool, is_hashed: bool
) -> _Logging:
    """`inner`, then pickle's own way where that runs a hook, with the answer written down."""

    def reduce(log: _Log, obj: Any, context: DumpContext) -> Reduction:
        if is_hashed:
            log.hashed.append(obj)
        if may_write:
            log.borrowed.copy()
            log.unchecked.append(id(obj))
        before = len(context.asked)
        try:
            answer = NotImplemented if inner is None else inner(obj, context)
            if answer is NotImplemented and (has_hooks or cls in _COPYREG_TABLE):
                default = _COPYREG_TABLE.get(cls)
                answer = default(obj) if default else obj.__reduce_ex__(context.protocol)
                if answer is NotImplemented:  # the pickler would take it for ours
                    answer = None
            kept = answer
            size = len(answer) if isinstance(answer, tuple) else 0
            if size > 3 and (answer[3] is not None or (size > 4 and answer[4] is not None)):
                kept = with_items(answer, list)
                answer = with_items(kept, iter)
        except Exception as error:
            if not ran_out_of_stack(error):  # which the walker, with its own, may not
                log.answers[id(obj)] = obj, _Raised(error)
            raise
        log.answers[id(obj)] = obj, kept
        if may_write and log.borrowed.log is not None:
            log.borrowed.log.note_views(kept)
        if len(context.asked) != before:
            for part in context.asked[before:]:
                log.askers.setdefault(part, []).append(id(obj))
        return answer

    return reduce


def _noting(inner: BuiltinReducer | None) -> _Logging:
    def reduce(log: _Log, obj: object, context: DumpContext) -> Reduction:
        log.hashed.append(obj)
        return NotImplemented if inner is None else inner(obj, context)

    return reduce
