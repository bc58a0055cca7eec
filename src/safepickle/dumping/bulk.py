"""How the walker leaves the easy items of a container to the C pickler.

An attempt that fails is wasted, so the walker then goes on alone for about as long as it took.
However they fall, attempts cost no more than the walk that they might have saved.
"""

from __future__ import annotations

import pickle
import time
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from typing import Any, NoReturn

from safepickle.dumping.fast import Chunks, CPickler, Memo, NeedsWalker, try_dump
from safepickle.dumping.hook_answers import HookAnswers
from safepickle.reducers.calls import Reduction

_BATCH = 1024  # even, since a dict's keys and values are in one list
_FIRST_WALK = 0.0002  # seconds; the root is known to fail, and so may what is near it
WIDE = 64  # fewer items are not worth a copy of the memo
_STEPS_A_CHUNK = 256  # the walker's steps in the time that the C pickler takes for a frame


class TrialPickler:
    """Tells `Walker.find_failures` which items it can skip, by dumping them to nowhere."""

    def __init__(
        self,
        answers: HookAnswers,
        unfinished: Callable[[], Iterable[object]],
        errors: list[Exception],
    ) -> None:
        self._answers = answers
        self._unfinished = unfinished
        self._errors = errors
        self._chunks = Chunks()
        self._pickler: CPickler | None = None
        self._spent = 0.0
        self._resume_at = time.perf_counter() + _FIRST_WALK

    def unskipped(self, items: Sequence[object]) -> Iterator[object]:
        at = 0
        while at < len(items) and (at := self._skip(items, at)) < len(items):
            yield items[at]
            at += 1

    def _skip(self, items: Sequence[object], start: int) -> int:
        """The index of the first item from `start` that the walker must look at."""
        began = time.perf_counter()
        if began < self._resume_at:
            return start
        pickler = self._pickler = self._pickler or self._new_pickler()
        at, error = start, None
        while at < len(items) and error is None:
            batch = list(items[at : at + min(1 + (at - start) // 2, _BATCH)])
            error = try_dump(pickler, batch)
            self._chunks.clear()
            if error is None:
                at += len(batch)
        now = time.perf_counter()
        self._spent += now - began
        if error is not None:  # the memo now has objects that failed, so all of its work is lost
            self._errors.append(error)
            self._pickler, self._resume_at, self._spent = None, now + self._spent, 0.0
        return at

    def _new_pickler(self) -> CPickler:
        protocol = self._answers.context.protocol
        out_of_band = (lambda _: False) if protocol >= 5 else None
        pickler = CPickler(self._chunks, protocol, self._answers.replayer(), out_of_band)
        # A way back to what holds the culprit is no fault of the item's.
        objects = {id(obj): obj for obj in self._unfinished()}
        pickler.memo = {id(obj): (n, obj) for n, obj in enumerate(objects.values())}
        return pickler


class BulkWriter:
    """Adds the items of a wide list, dict or set to the walker's payload. Needs protocol 4."""

    def __init__(
        self,
        answers: HookAnswers,
        chunks: list[Any],
        being_reduced: Container[int],
        declines_buffers: bool,
        errors: list[Exception],
    ) -> None:
        self._answers = answers
        self._chunks = chunks
        self._being_reduced = being_reduced
        self._buffer_callback = _decline if declines_buffers else None
        self._errors = errors
        self._cleared: dict[int, object] = {}
        self.cost = 0  # of the last call, in the walker's steps

    def write(
        self,
        items: Sequence[object],
        start: int,
        memo: Memo,
        container: bytes,
        opcode: bytes,
        only_data: bool,
    ) -> tuple[int, Memo]:
        """Returns the index of the first item that is left, and the memo as it is then.

        `container` is the opcode that recalls it, and `opcode` adds marked items to it.
        `only_data` stops at any object that needs a reducer, whose load might run code.
        """
        answers, chunks = self._answers, self._chunks
        replay = answers.replayer(self._being_reduced)
        hashed: list[object] = []
        restored: list[object] = []

        def reduce(obj: object) -> Reduction:
            if only_data:
                raise NeedsWalker
            reduction = replay(obj)
            if type(obj) in answers.hashed_types:
                hashed.append(obj)
            if answers.restored and answers.context.plan_for(type(obj)).setstate_reads:
                restored.append(obj)
            return reduction

        pickler = CPickler(chunks, answers.context.protocol, reduce, self._buffer_callback)
        pickler.memo = memo
        at, last, wasted = start, None, 0
        while len(batch := tuple(items[at : at + _BATCH])) > 3:  # a shorter tuple has no mark
            kept = len(chunks)
            chunks.append(container)
            hashed.clear()
            restored.clear()
            error = try_dump(pickler, batch)
            if (
                error is not None
                or answers.may_hash_in_a_cycle(hashed, self._cleared)
                or answers.may_set_state_in_a_cycle(restored)
            ):
                self._errors.append(error or NeedsWalker())
                wasted = len(chunks) - kept
                del chunks[kept:]
                answers.borrowed.rewind(kept)
                break
            self._end_batch(opcode)
            at, last = at + len(batch), batch
        if last is not None:
            memo = pickler.memo.copy()
            if wasted:
                newest = memo[id(last)][0]
                memo = {address: kept for address, kept in memo.items() if kept[0] <= newest}
        self.cost = len(memo) // 8 + wasted * _STEPS_A_CHUNK
        return at, memo

    def _end_batch(self, opcode: bytes) -> None:
        """Turn the tuple's TUPLE, MEMOIZE and STOP into as many bytes that fill the container.

        The container is memoized in the tuple's place, so the later indices stay right.
        """
        ending = opcode + pickle.MEMOIZE + pickle.POP
        tail = self._chunks.pop()
        if len(tail) < len(ending):  # a frame ended just before STOP
            tail = self._chunks.pop() + tail
        self._chunks.append(tail[: -len(ending)] + ending)


def _decline(buffer: pickle.PickleBuffer) -> NoReturn:
    raise NeedsWalker  # only the walker knows which buffers the caller has been given
