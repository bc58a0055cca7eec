"""What each object of one dump was reduced to, so that a later pass runs no hook again.

Our own reducers and those written in C change nothing, and are simply asked again.
"""

from __future__ import annotations

import copyreg
from collections.abc import Callable, Container
from typing import Any, NamedTuple

from safepickle.dumping.buffers import Borrowed, BufferLog, memory_viewed
from safepickle.dumping.context import DumpContext
from safepickle.dumping.fast import NeedsWalker, ran_out_of_stack
from safepickle.dumping.reductions import checked_pairs, checked_parts
from safepickle.introspect.hooks import is_plain_class, with_items
from safepickle.reducers import hash_cycles
from safepickle.reducers.calls import Reduction

_COPYREG_TABLE = copyreg.dispatch_table
_MOST_RETRIES = 32


class _Raised(NamedTuple):
    """The answer of a hook that raised."""

    error: Exception


class HookAnswers:
    """The `reducer_override` of one dump. `reduce` serves its first pass, `replay` the others."""

    __slots__ = (
        "_answers",
        "_askers",
        "_override",
        "_retries",
        "_unchecked",
        "_viewers",
        "borrowed",
        "context",
        "hashed",
        "hashed_types",
        "replaced",
        "restored",
    )

    def __init__(
        self,
        context: DumpContext,
        root: object,
        chunks: list[Any],
        buffer_log: BufferLog | None = None,
        override: Callable[[Any], Reduction] | None = None,
    ) -> None:
        """`override` is that of a pickler's subclass, which asks the context itself."""
        context.root = (root,)
        self.context = context
        self.borrowed = Borrowed(chunks, buffer_log)
        self.hashed: list[object] = []  # instances whose hash reads their attributes
        self.hashed_types: set[type] = set()
        self.restored: list[object] = []  # instances whose `__setstate__` may read other objects
        self.replaced: dict[int, tuple[object, Reduction]] = {}  # what goes by its place
        self._override = override
        self._answers: dict[int, tuple[object, Any]] = {}  # a reduction, or `_Raised`
        context.answers = self._answers
        self._askers: dict[int, list[int]] = {}  # by optional part, the answers that rest on it
        self._retries: dict[int, int] = {}  # how often a drop has discarded an object's answer
        self._unchecked: list[int] = []  # answers that may hold a view of a buffer
        self._viewers: dict[int, tuple[object, set[int]]] = {}

    def reduce(self, obj: Any) -> Reduction:
        """Ask the reducer, then pickle's own way where that runs a hook. Keep a hook's answer."""
        context, cls = self.context, type(obj)
        plan = context.plans.get(cls) or context.plan_for(cls)
        if plan.hash_reads_state:
            self.hashed.append(obj)
            self.hashed_types.add(cls)
        if plan.setstate_reads:
            self.restored.append(obj)
        override, reducer = self._override, plan.reducer
        if not plan.runs_foreign_code and override is None:
            return NotImplemented if reducer is None else reducer(obj, context)
        may_write = plan.may_write or override is not None
        if may_write:
            self.borrowed.copy()
            self._unchecked.append(id(obj))
        asked = context.asked
        before = len(asked) if asked else 0
        answer: Any  # whatever a hook gives
        try:
            if override is not None:
                answer = override(obj)
            else:
                answer = NotImplemented if reducer is None else reducer(obj, context)
            if answer is NotImplemented and (plan.has_hooks or cls in _COPYREG_TABLE):
                default = _COPYREG_TABLE.get(cls)
                answer = default(obj) if default else obj.__reduce_ex__(context.protocol)
                if answer is NotImplemented:  # the pickler would take it for ours
                    answer = None
            kept = answer
            size = len(answer) if isinstance(answer, tuple) else 0
            if size > 3 and (answer[3] is not None or (size > 4 and answer[4] is not None)):
                checked_parts(obj, answer, context.protocol)  # as lists, any items would pass
                kept = with_items(answer, list)
                if size > 4 and kept[4]:
                    checked_pairs(kept[4])
                answer = with_items(kept, iter)
        except Exception as error:
            if not ran_out_of_stack(error):  # which the walker, with its own, may not
                self._answers[id(obj)] = obj, _Raised(error)
            raise
        self._answers[id(obj)] = obj, kept
        if may_write and self.borrowed.log is not None:
            self.borrowed.log.note_views(kept)
        if asked:
            for part in asked[before:]:
                self._askers.setdefault(part, []).append(id(obj))
        return answer  # type: ignore[no-any-return]

    def replay(self, obj: object) -> Reduction:
        """As `reduce`, for an object that this pass meets for the first time."""
        address = id(obj)
        if address in self.replaced:
            return self.replaced[address][1]
        answers = self._answers
        if address in answers and self._unchecked:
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
                raise NeedsWalker
            # Its own arguments lead back to it. The old ones are in the memo, but half filled.
            if id(obj) in met:
                return self.reduce(obj)
            met.add(id(obj))
            return self.replay(obj)

        return replay

    def drop(self, part: object) -> bool:
        """Do without an optional part. The reducers that asked for it will be asked again.

        False if one keeps answering with new parts that fail, which would never end.
        """
        askers = self._askers.get(id(part), ())
        if any(self._retries.get(address, 0) >= _MOST_RETRIES for address in askers):
            return False
        self.context.dropped.add(id(part))
        for address in self._askers.pop(id(part), ()):
            if self._answers.pop(address, None):
                self._retries[address] = self._retries.get(address, 0) + 1
        return True

    def _forget_shared_memory(self) -> None:
        """Hooks that answer with views of one buffer may each fill it, so they must run again."""
        answers, unchecked = self._answers, self._unchecked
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
        if among is None and self.hashed:
            among = hash_cycles.leading_elsewhere(self.hashed, self.hashed_types, self._payload())
        return hash_cycles.may_hash_in_a_cycle(among, self._payload(), cleared) if among else False

    def may_set_state_in_a_cycle(self, among: list[object] | None = None) -> bool:
        """Whether what the C pickler wrote might show a `__setstate__` an empty plain instance."""
        context, restored = self.context, self.restored if among is None else among
        if restored and context.root and restored[0] is context.root[0]:  # its state comes last
            restored = restored[1:]
        plain = set(filter(is_plain_class, context.plans if restored else ()))
        return bool(plain) and hash_cycles.may_set_state_in_a_cycle(
            restored, plain, self._payload()
        )

    def _payload(self) -> hash_cycles.Payload:
        return hash_cycles.Payload(self.context.references, self._answers, self.context.plans)

    def may_load_too_early(self) -> bool:
        """Whether code might meet an unfinished object in what the C pickler wrote."""
        return self.may_hash_in_a_cycle() or (
            bool(self.restored) and self.may_set_state_in_a_cycle()
        )
