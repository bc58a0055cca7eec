"""What `Pickler` and `DillPickler` share: a dump reaches the file whole, or leaves no trace."""

from __future__ import annotations

import copyreg
import functools
import operator
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from safepickle.dumping import driver
from safepickle.dumping.fast import Memo, Writable, persistent_id_of, truncate, try_dump_with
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
# A memo with more entries costs more to copy than a small record costs the walker.
LARGE_MEMO = 256
_ONE_WRITE = 1 << 20  # bytes; a smaller record cannot be cut between two writes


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
        self._mixins_override = _later_override(type(self))
        self._start_stream()

    def _start_stream(self) -> None:
        self._has_dumped = False
        self._mark: Mark | None = None  # of a dump that has not been settled
        self._unwritten: Iterator[Any] | None = None  # its chunks, once it starts to write them
        self._returned: list[object] = []  # what each write has returned
        self._in_doubt = range(0)  # memo indices of a record that the file may or may not have
        self._is_cut = False  # whether the file may end in the middle of a record
        self._chunks.clear()

    def reducer_override(self, obj: Any) -> Any:
        if self._mixins_override is not None:
            answer = self._mixins_override.__get__(self, type(self))(obj)
            if answer is not NotImplemented:
                return answer
        return self.dump_context.reduce(obj)

    def clear_memo(self) -> None:
        super().clear_memo()  # type: ignore[misc]
        self.dump_context.forget()
        self._start_stream()

    def dump(self, obj: Any) -> None:
        if "_chunks" not in vars(self):
            raise pickle.PicklingError(f"{type(self).__name__} did not call Pickler.__init__()")
        if self._mark is not None:  # a signal broke off the last dump's own settling
            self._settle()
        if self._is_cut:
            raise pickle.PicklingError(
                "an earlier dump was broken off while it wrote, so the file may end in part of a "
                "record, after which nothing would load. Go on in a new file, with a new pickler"
            )
        self.dump_context.table = getattr(self, "dispatch_table", copyreg.dispatch_table)
        self.dump_context.begin()
        if self._buffers:
            self._buffers.restart()
        self._unwritten = None
        self._chunks.clear()
        try:
            self._mark_memo(obj)
            self._start_of_record = len(self._chunks)
            self._fill_chunks(obj)
            self._write_chunks()
        finally:
            self.dump_answers = None
            if self._mark is not None:
                self._settle()

    def _fill_chunks(self, obj: object) -> None:
        hook = self.reducer_override
        is_ours = getattr(hook, "__func__", None) is self._our_override
        override = None if is_ours and self._mixins_override is None else hook
        answers = hook_answers.HookAnswers(
            self.dump_context, obj, self._chunks, self._buffers, override
        )
        self.dump_answers = answers
        self.dump_context.is_overridden = bool(override or persistent_id_of(self))
        if written := self._run_passes(obj, answers):
            self._go_on_from(written.pickler.memo)
            self._chunks += written.chunks

    def _run_passes(
        self, obj: object, answers: hook_answers.HookAnswers
    ) -> recovery.Written | None:
        """What the later passes wrote, or None if the first has filled the chunks."""
        attempt = functools.partial(
            try_dump_with, self._first_pass_reducer(answers), dump=self._stock_dump
        )
        later_passes = driver.first_pass(self, obj, attempt)
        return None if later_passes is None else self._finish(later_passes)

    def _finish(self, later_passes: recovery.Recovery) -> recovery.Written:
        return later_passes.finish()

    def undo_first_pass(self, obj: object, error: Exception | None) -> recovery.Recovery:
        assert self.dump_answers is not None
        del self._chunks[self._start_of_record :]
        memo = self._take_memo()
        truncate(memo, self._size_before(memo, with_marker=True))
        return recovery.Recovery(
            obj,
            self.dump_answers,
            error,
            memo=memo,
            persistent_id=persistent_id_of(self),
            fix_imports=self._fix_imports,
        )

    def _write_chunks(self) -> None:
        chunks = self._chunks
        if self._in_doubt:
            chunks.insert(0, _filling(self._in_doubt, self.dump_context.protocol))
        is_bytes = len(chunks) > 1 and {bytes}.issuperset(map(type, chunks))
        if is_bytes and sum(map(len, chunks)) < _ONE_WRITE:
            chunks[:] = [b"".join(chunks)]
        self._returned = []
        self._unwritten = iter(chunks)
        # A loop in Python would let a signal in between a write and the note that it was done.
        self._returned.extend(map(self._write, self._unwritten))

    def _settle(self) -> None:
        """Leave the memo as the file's reader will have it, however the dump has ended."""
        count, unwritten = len(self._chunks), self._unwritten
        begun = 0 if unwritten is None else count - operator.length_hint(unwritten)
        if begun and len(self._returned) == count:
            self._has_dumped, self._in_doubt = True, range(0)
        else:
            memo = self._take_memo()
            start, end = self._size_before(memo, with_marker=False), len(memo)
            if begun:  # a write raised, and may have done its work first
                self._is_cut = count > 1
                self._in_doubt = range(self._in_doubt.start if self._in_doubt else start, end)
            truncate(memo, start)
            unused = [object() for _ in range(start, self._in_doubt.stop)]
            memo.update((id(obj), (index, obj)) for index, obj in enumerate(unused, start))
            self._go_on_from(memo)
        self._mark = None
        self._chunks.clear()

    def _first_pass_reducer(
        self, answers: hook_answers.HookAnswers
    ) -> Callable[[object], Reduction]:
        """What stands for `reducer_override` in the first pass."""
        return answers.reduce

    def _size_before(self, memo: Memo, with_marker: bool) -> int:
        """How many of the memo's entries are older than this dump."""
        mark = self._mark
        if isinstance(mark, int):
            return mark
        return memo[id(mark)][0] + with_marker if id(mark) in memo else len(memo)

    def _mark_memo(self, obj: object) -> None:
        """Note in `_mark` where the memo's part for `obj` starts, so that it can be undone."""
        raise NotImplementedError

    def _take_memo(self) -> Memo:
        """The memo as a dict, to be changed and then given to `_go_on_from`."""
        raise NotImplementedError

    def _go_on_from(self, memo: Any) -> None:
        """Make this the memo of the next dump, after a pass that may have been broken off."""
        raise NotImplementedError


def _later_override(cls: type) -> Any:
    """The `reducer_override` of a mixin that stands after our pickler among the bases."""
    ours = next(base for base in cls.__mro__ if "_our_override" in vars(base))
    if cls is ours:
        return None
    later = (base for base in cls.__mro__[cls.__mro__.index(ours) :] if base not in ours.__mro__)
    return next((vars(b)["reducer_override"] for b in later if "reducer_override" in vars(b)), None)


def _filling(indices: range, protocol: int) -> bytes:
    """Opcodes that put None at these places of the reader's memo, whether they are taken or not.

    From protocol 4 on, a record numbers its objects by the size of that memo.
    """
    header = pickle.PROTO + bytes([protocol]) if protocol >= 2 else b""
    puts = b"".join(b"%b%d\n" % (pickle.PUT, index) for index in indices)
    return header + pickle.NONE + puts + pickle.POP
