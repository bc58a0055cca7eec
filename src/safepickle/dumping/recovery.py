"""Finishing a dump whose first pass failed, or may load wrongly. The cheapest way comes first.

1. After a failure, the walker finds the culprits. If each can be done without or has a place in a
   module, the C pickler starts again.
2. What is too deep for it is written flat, if it is made of plain instances.
3. So that they can be hashed in a cycle, simple keys get their constants early.
4. The walker writes the rest, and hands wide containers back to the C pickler.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from safepickle.dumping import culprits
from safepickle.dumping.fast import Chunks, CPickler, Memo, NeedsWalker, ran_out_of_stack, try_dump
from safepickle.dumping.flat import FlatWriter
from safepickle.dumping.hook_answers import HookAnswers
from safepickle.dumping.simple_keys import SimpleKeys
from safepickle.dumping.walker import CONTAINERS, Walker


class Written(NamedTuple):
    """A payload, and the pickler that has its memo."""

    chunks: list[Any]
    pickler: CPickler | Walker


class Recovery:
    """The later passes of one dump. `memo` is what the pickler's earlier dumps have written.

    `error` ended the first pass. Without one, that pass found keys or a `__setstate__` in a cycle.
    """

    def __init__(
        self,
        root: object,
        answers: HookAnswers,
        error: Exception | None,
        *,
        memo: Memo | None = None,
        persistent_id: Callable[[Any], Any] | None = None,
        fix_imports: bool = True,
    ) -> None:
        self._root = root
        self._answers = answers
        self._error = error
        self._log = answers.borrowed.log
        self._memo = memo or {}
        self._persistent_id = persistent_id
        self._fix_imports = fix_imports
        self._walker = Walker(answers, persistent_id, memo, self._log, fix_imports)

    def finish(self) -> Written:
        """The payload, or the error that names the culprits."""
        error, self._error = self._error, None
        walker, optional = self._walker, self._answers.context.optional
        # Optional parts are often to blame, and are small beside the rest.
        suspects = tuple(optional.values())
        is_deep = False
        while error is not None:
            walker.errors_to_meet.append(error)
            is_deep = ran_out_of_stack(error)
            if not (
                is_deep
                or (suspects and walker.find_failures(suspects))
                or walker.find_failures(self._root)
            ):
                if walker.failures:
                    self._raise_any(walker.failures)
                break
            suspects = ()
            if not self._suits_c_pickler(is_deep):
                break
            written, error = (
                self._write_flat() if is_deep else self._write_fast(self._answers.replayer())
            )
            if error is None and not self._answers.may_load_too_early():
                self._raise_any([])
                return written
            del written
            if is_deep and error is not None:
                walker.errors_to_meet.append(error)
                break
        has_only_keys = error is None and not (is_deep or self._answers.may_set_state_in_a_cycle())
        if has_only_keys and self._suits_c_pickler(flat=False):
            written, error = self._write_fast(SimpleKeys(self._answers).reduce)
            if error is None:
                self._raise_any([])
                return written
            del written
            walker.errors_to_meet.append(error)
        return self.walk()

    def walk(self) -> Written:
        self._raise_any(self._walker.run(self._root))
        return Written(self._walker.chunks, self._walker)

    def walk_on(self) -> Written:
        """As `finish`, but by the walker alone, which adds to `memo` where the others copy it."""
        error, self._error = self._error, None
        if error is not None:
            self._walker.errors_to_meet.append(error)
        self._walker.extends_memo = True
        return self.walk()

    def rehearse(self) -> tuple[list[Any], list[culprits.Failure]]:
        """The walker's payload with the failures left out, and those."""
        self._error = None  # its frames lead back here, and hold the dumped objects
        failures = self._walker.run(self._root)
        return self._walker.chunks, failures

    def _suits_c_pickler(self, flat: bool) -> bool:
        if self._log and self._log.out_of_band:  # it would hand these to the caller again
            return False
        if flat and (self._persistent_id or self._answers.context.protocol < 2):
            return False
        # It asks no reducer about a list or a dict.
        return not any(type(obj) in CONTAINERS for obj, _ in self._answers.replaced.values())

    def _pickler(self, chunks: Chunks, reduce: Callable[[object], Any]) -> CPickler:
        protocol = self._answers.context.protocol
        pickler = CPickler(chunks, protocol, reduce, self._log, self._fix_imports)
        pickler.memo = self._memo
        if self._persistent_id:
            pickler.persistent_id = self._persistent_id  # type: ignore[method-assign]
        self._answers.borrowed.watch(chunks)
        return pickler

    def _write_fast(self, reduce: Callable[[object], Any]) -> tuple[Written, Exception | None]:
        chunks = Chunks()
        pickler = self._pickler(chunks, reduce)
        return Written(chunks, pickler), try_dump(pickler, self._root)

    def _write_flat(self) -> tuple[Written, Exception | None]:
        chunks, writer = Chunks(), FlatWriter(self._answers, self._memo)
        pickler = self._pickler(chunks, writer.reduce)
        return Written(chunks, pickler), writer.write(self._root, pickler, chunks)

    def _raise_any(self, failures: list[culprits.Failure]) -> None:
        """Raise an error that a pass ended with and no walk met again, or else the refusal."""
        for error in self._walker.errors_to_meet:
            if type(error) not in self._walker.errors_met and not _is_picklers_own(error):
                raise error
        if failures:
            raise culprits.error_for(failures, culprits.root_name(self._root))
        for error in self._walker.errors_to_meet:
            error.__traceback__ = None  # its frames lead back here, and hold the dumped objects


def _is_picklers_own(error: Exception) -> bool:
    """A limit of the C pickler's, or a complaint that the walker words in its own way."""
    return type(error) is NeedsWalker or ran_out_of_stack(error) or culprits.is_complaint(error)
