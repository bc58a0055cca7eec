"""What `Pickler` and `DillPickler` share: a dump reaches the file whole, or leaves no trace."""

from __future__ import annotations

import copyreg
import functools
import pickle
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from safepickle.dumping import driver
from safepickle.dumping.fast import Memo, Writable, persistent_id_of, try_dump_with
from safepickle.imports import lazy_module

if TYPE_CHECKING:
    from safepickle.dumping import context as contexts
    from safepickle.dumping import destination as destinations
    from safepickle.dumping import hook_answers, recovery
    from safepickle.dumping import standalone as carrying
    from safepickle.reducers.calls import Reduction
    from safepickle.registry import Registry
else:
    contexts = lazy_module("dumping.context")
    destinations = lazy_module("dumping.destination")
    carrying = lazy_module("dumping.standalone")
    recovery = lazy_module("dumping.recovery")
    hook_answers = lazy_module("dumping.hook_answers")

# Where a dump's part of the memo starts: the memo's size then, or a list that was dumped first.
Mark = int | list[Any]


def context_for(
    protocol: int | None,
    registry: Registry | None,
    by_value: contexts.ByValue,
    portable: bool,
    standalone: bool,
    byref: bool | None,
    wrappers: Sequence[contexts.Wrapper] = (),
) -> contexts.DumpContext:
    """The context that the options of `dumps` ask for."""
    destination = destinations.ANYWHERE
    if standalone or byref:
        destination = (carrying.Standalone if standalone else destinations.Stored)(bool(byref))
    protocol = driver.checked_protocol(protocol)
    return contexts.DumpContext(
        protocol, registry, by_value, portable, destination=destination, wrappers=wrappers
    )


class FilePickler:
    """A mixin for a peer's pickler, which is made to write to `_chunks` and `_buffers`."""

    memo: Any
    # The peer's `dump`, and our `reducer_override`, which a subclass may have replaced.
    _stock_dump: Callable[[Any, object], None]
    _our_override: Callable[[Any, object], Reduction]

    def _set_up_dumps(
        self,
        file: Writable,
        chunks: list[Any],
        context: contexts.DumpContext,
        buffer_callback: Any,
        fix_imports: bool,
    ) -> None:
        if not hasattr(file, "write"):
            raise TypeError("file must have a 'write' attribute")
        self.dump_context = context
        self.dump_answers: hook_answers.HookAnswers | None = None  # only during a dump
        self._write = file.write
        self._chunks = chunks  # held back until the dump has succeeded
        self._buffers = driver.buffer_log(buffer_callback)
        self._fix_imports = fix_imports
        self._has_dumped = False

    def reducer_override(self, obj: Any) -> Any:
        return self.dump_context.reduce(obj)

    def clear_memo(self) -> None:
        super().clear_memo()  # type: ignore[misc]
        self.dump_context.forget()
        self._has_dumped = False

    def dump(self, obj: Any) -> None:
        if "_chunks" not in vars(self):
            raise pickle.PicklingError(f"{type(self).__name__} did not call Pickler.__init__()")
        self.dump_context.table = getattr(self, "dispatch_table", copyreg.dispatch_table)
        self.dump_context.begin()
        if self._buffers:
            self._buffers.restart()
        mark = None
        try:
            mark = self._mark_memo()
            self._start_of_dump = mark, len(self._chunks)
            self._fill_chunks(obj)
            for chunk in self._chunks:
                self._write(chunk)
            self._has_dumped = True
        except BaseException:  # Ctrl-C too: the next dump must not refer to what was never written
            if mark is not None:
                self._go_on_from(self._memo_before(mark, with_marker=False))
            raise
        finally:
            self._chunks.clear()
            self.dump_answers = None

    def _fill_chunks(self, obj: object) -> None:
        hook = self.reducer_override
        override = None if getattr(hook, "__func__", None) is self._our_override else hook
        answers = hook_answers.HookAnswers(
            self.dump_context, obj, self._chunks, self._buffers, override
        )
        self.dump_answers = answers
        attempt = functools.partial(
            try_dump_with, self._first_pass_reducer(answers), dump=self._stock_dump
        )
        if later_passes := driver.first_pass(self, obj, attempt):
            written = later_passes.finish()
            self._go_on_from(written.pickler.memo)
            self._chunks += written.chunks

    def undo_first_pass(self, obj: object, error: Exception | None) -> recovery.Recovery:
        assert self.dump_answers is not None
        mark, chunk_count = self._start_of_dump
        del self._chunks[chunk_count:]
        return recovery.Recovery(
            obj,
            self.dump_answers,
            error,
            memo=self._memo_before(mark, with_marker=True),
            persistent_id=persistent_id_of(self),
            fix_imports=self._fix_imports,
        )

    def _first_pass_reducer(
        self, answers: hook_answers.HookAnswers
    ) -> Callable[[object], Reduction]:
        """What stands for `reducer_override` in the first pass."""
        return answers.reduce

    def _mark_memo(self) -> Mark:
        """Note where this dump's part of the memo starts, so that a failure can be undone."""
        return len(self.memo)

    def _memo_before(self, mark: Mark, with_marker: bool) -> Memo:
        memo = self.memo.copy()
        size = mark if isinstance(mark, int) else memo[id(mark)][0] + with_marker
        return {address: kept for address, kept in memo.items() if kept[0] < size}

    def _go_on_from(self, memo: Any) -> None:
        """Make this the memo of the next dump, after a pass that may have been broken off."""
        self.memo = memo
