"""`dumps` and `Pickler`."""

from __future__ import annotations

import collections
import copyreg
import pickle
import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import cloudpickle

from safepickle.dumping import driver
from safepickle.dumping.driver import DEFAULT_PROTOCOL, checked_protocol
from safepickle.dumping.fast import (
    LIMIT_GUARDS_STACK,
    SAFE_DEPTH,
    Chunks,
    Memo,
    Writable,
    persistent_id_of,
    try_dump_with,
)
from safepickle.errors import raised_by_signal_handler
from safepickle.imports import lazy_module, public

if TYPE_CHECKING:
    from pickle import Pickler as _CloudPickler  # cloudpickle's has no types

    from safepickle.dumping import context as contexts
    from safepickle.dumping import destination as destinations
    from safepickle.dumping import dill_pickler, recovery, reductions
    from safepickle.dumping import standalone as carrying
    from safepickle.reducers import instances
    from safepickle.reducers.calls import Reduction
    from safepickle.registry import Registry
else:
    _CloudPickler = cloudpickle.Pickler
    contexts = lazy_module("dumping.context")
    dill_pickler = lazy_module("dumping.dill_pickler")
    destinations = lazy_module("dumping.destination")
    carrying = lazy_module("dumping.standalone")
    instances = lazy_module("reducers.instances")
    recovery = lazy_module("dumping.recovery")
    reductions = lazy_module("dumping.reductions")

_StockPickler = pickle.Pickler
_stock_dump = pickle.Pickler.dump
_UNKNOWN: Any = object()
_NO_REDUCERS: dict[type, Any] = {}
_NEW = copyreg.__newobj__  # type: ignore[attr-defined]
_recursion_limit = sys.getrecursionlimit


class _Quick(pickle.Pickler):
    """The pickler behind `dumps`. Plain data never reaches Python, so it gets no context."""

    # Slots, since a pickler's dict is slow to read.
    __slots__ = (
        "answers",
        "chunks",
        "context",
        "ordinary",
        "protocol",
        "reducers",
        "root",
        "wrappers",
    )

    context: contexts.DumpContext
    ordinary: object  # the reducer of instances that are no more than their dict
    root: object
    wrappers: Sequence[contexts.Wrapper]

    def __init__(self, protocol: int) -> None:
        self.protocol, self.chunks = protocol, Chunks()
        self.answers: reductions.Reductions | None = None
        self.reducers: Any = _NO_REDUCERS
        _StockPickler.__init__(self, self.chunks, protocol)

    def reducer_override(self, obj: Any) -> Reduction:
        reducer = self.reducers.get(type(obj), _UNKNOWN)
        if reducer is None:
            return NotImplemented
        if reducer is _UNKNOWN:
            if self.answers is None:
                return self.start().reduce(obj)
            reducer = self.answers.reducer_for(type(obj))
            return NotImplemented if reducer is None else reducer(obj, self.context)
        if reducer is self.ordinary:
            # pickle's own answer, without its search for hooks that the class is known to lack.
            state = obj.__dict__
            if state and "__getstate__" not in state and "__reduce_ex__" not in state:
                return _NEW, (type(obj),), state
        return reducer(obj, self.context)

    def start(self) -> reductions.Reductions:
        table = Pickler.dispatch_table
        if table is _STOCK_TABLE and not table.maps[0]:
            table = None
        self.context = contexts.DumpContext(self.protocol, wrappers=self.wrappers, table=table)
        answers = self.answers = reductions.Reductions(self.context, self.root, self.chunks)
        self.reducers = answers.reducers
        self.ordinary = instances.reduce_ordinary if self.protocol >= 2 else None
        return answers


# Making a pickler is half the cost of a small message, so those that wrote little are kept.
_idle: dict[int, list[_Quick]] = {n: [] for n in range(DEFAULT_PROTOCOL + 1)}
_SMALL = 2048


def quick_chunks(
    obj: object, protocol: int | None, wrappers: Sequence[contexts.Wrapper]
) -> list[Any]:
    """The payload of a dump without options, as a list of bytes-like pieces."""
    if protocol is None:
        protocol = DEFAULT_PROTOCOL
    idle = _idle.get(protocol)
    if idle is None or (LIMIT_GUARDS_STACK and _recursion_limit() > SAFE_DEPTH):
        protocol, table = checked_protocol(protocol), Pickler.dispatch_table
        context = contexts.DumpContext(protocol, wrappers=wrappers, table=table)
        return driver.dump_chunks(obj, context)
    try:
        pickler = idle.pop()
    except IndexError:
        pickler = _Quick(protocol)
    pickler.root, pickler.wrappers, chunks = obj, wrappers, pickler.chunks
    try:
        pickler.dump(obj)
    except Exception as error:
        if raised_by_signal_handler(error):
            raise
        failure: Exception | None = error
    else:
        answers, failure = pickler.answers, None
        if answers is None or not (answers.hashed and answers.may_hash_in_a_cycle()):
            if len(chunks) > 1 or len(chunks[0]) >= _SMALL:
                return chunks
            if answers is not None:
                pickler.answers, pickler.reducers = None, _NO_REDUCERS
                del pickler.context
            pickler.clear_memo()
            pickler.root, pickler.wrappers, payload = None, (), [chunks.pop()]
            idle.append(pickler)
            return payload
    answers = pickler.answers or pickler.start()
    chunks.clear()
    del pickler
    return recovery.Recovery(obj, answers).finish(failure).chunks


@public
def dumps(
    obj: Any,
    protocol: int | None = None,
    buffer_callback: Any = None,
    fmode: int | None = None,
    recurse: bool | None = None,
    *,
    fix_imports: bool = True,
    byref: bool | None = None,
    registry: Registry | None = None,
    by_value: contexts.ByValue = None,
    portable: bool = False,
    standalone: bool = False,
    backend: str = "cloudpickle",
) -> bytes:
    """Return the pickle of `obj`, or raise an error with the path to each obstacle.

    `registry` adds reducers for this call. `by_value` sends modules along: "local" for the user's
    own, or a list. `portable` sends code as source, for another Python version. `standalone`
    makes a payload that loads without safepickle. dill's `byref`, `fmode` and `recurse` are
    accepted, and have no effect.
    """
    if (
        buffer_callback is not None
        or registry is not None
        or by_value is not None
        or portable
        or standalone
        or backend != "cloudpickle"
        or not fix_imports
    ):
        file: Any = Chunks()
        options: Any = {"registry": registry, "by_value": by_value, "portable": portable}
        options["standalone"] = standalone
        pickler_class(backend)(
            file, protocol, buffer_callback=buffer_callback, fix_imports=fix_imports, **options
        ).dump(obj)
        return b"".join(file)
    return b"".join(quick_chunks(obj, protocol, ()))


@public
class Pickler(_CloudPickler):
    """A cloudpickle pickler with safepickle's reducers.

    A subclass's `dispatch_table`, `reducer_override` and `persistent_id` come before them.
    """

    dispatch_table: Any = collections.ChainMap({}, copyreg.dispatch_table)  # noqa: RUF012
    memo: Any

    def __init__(
        self,
        file: Writable,
        protocol: int | None = None,
        buffer_callback: Any = None,
        fix_imports: Any = True,
        recurse: bool | None = None,
        *,
        byref: bool | None = None,
        fmode: int | None = None,
        registry: Registry | None = None,
        by_value: contexts.ByValue = None,
        portable: bool = False,
        standalone: bool = False,
        context: contexts.DumpContext | None = None,  # ours to give, in place of the last four
    ) -> None:
        if not hasattr(file, "write"):
            raise TypeError("file must have a 'write' attribute")
        if type(buffer_callback) is bool:  # pickle has fix_imports here, and dill has byref
            buffer_callback = fix_imports if callable(fix_imports) else None
        self.proto = checked_protocol(DEFAULT_PROTOCOL if protocol is None else protocol)
        destination = carrying.STANDALONE if standalone else destinations.ANYWHERE
        self.dump_context = context or contexts.DumpContext(
            self.proto, registry, by_value, portable, destination=destination
        )
        self.globals_ref: dict[int, Any] = {}  # cloudpickle's own reducers keep theirs here
        self._write = file.write
        self._chunks = Chunks()  # held back until the dump has succeeded
        self._buffers = driver.buffer_log(buffer_callback)
        self._has_dumped = False
        self._fix_imports = bool(fix_imports)
        _StockPickler.__init__(self, self._chunks, self.proto, self._fix_imports, self._buffers)
        # The context consults the table once for each type; C would do so for each object.
        vars(_StockPickler)["dispatch_table"].__set__(self, copyreg.dispatch_table)

    def reducer_override(self, obj: Any) -> Reduction:
        return self.dump_context.reduce(obj)

    def clear_memo(self) -> None:
        super().clear_memo()
        self.dump_context.forget()
        self.globals_ref.clear()
        self._has_dumped = False

    def dump(self, obj: Any) -> None:
        if "_chunks" not in vars(self):
            raise pickle.PicklingError(f"{type(self).__name__} did not call Pickler.__init__()")
        context, chunks = self.dump_context, self._chunks
        context.table = self.dispatch_table
        context.begin()
        if self._buffers:
            self._buffers.restart()
        earlier = None
        try:
            earlier = self._mark_memo()
            self._fill_chunks(obj, earlier)
            for chunk in chunks:
                self._write(chunk)
            self._has_dumped = True
        except BaseException:  # Ctrl-C too: the next dump must not refer to what was never written
            if earlier is not None:
                self.memo = self._memo_before(earlier, with_marker=False)
            raise
        finally:
            chunks.clear()

    def _fill_chunks(self, obj: object, earlier: int | list[Any]) -> None:
        chunks, kept = self._chunks, len(self._chunks)
        hook = self.reducer_override
        is_ours = getattr(hook, "__func__", None) is _our_override
        answers = reductions.Reductions(self.dump_context, obj, chunks, None if is_ours else hook)
        answers.borrowed.log = self._buffers
        error = try_dump_with(answers.reduce, self, obj)
        if error is None and not answers.may_hash_in_a_cycle():
            return
        del chunks[kept:]
        written = recovery.Recovery(
            obj,
            answers,
            log=self._buffers,
            memo=self._memo_before(earlier, with_marker=True),
            persistent_id=persistent_id_of(self),
            fix_imports=self._fix_imports,
        ).finish(error)
        self.memo = written.pickler.memo
        chunks += written.chunks

    def _mark_memo(self) -> int | list[Any]:
        """Note where this dump's part of the memo starts, so that a failure can be undone."""
        if not self._has_dumped:
            return len(self.memo.copy())
        # Only a copy tells the memo's size, and a copy for each dump would be quadratic.
        marker: list[Any] = []
        named = getattr(self, "persistent_id", None)
        if named is not None and named(marker) is not None:
            return len(self.memo.copy())
        try:
            _stock_dump(self, marker)
        except BaseException:
            self.memo = {key: kept for key, kept in self.memo.copy().items() if key != id(marker)}
            raise
        self._chunks[-1] = self._chunks[-1][:-1] + pickle.POP  # in place of STOP
        return marker

    def _memo_before(self, earlier: int | list[Any], with_marker: bool) -> Memo:
        memo = self.memo.copy()
        size = earlier if isinstance(earlier, int) else memo[id(earlier)][0] + with_marker
        return {address: kept for address, kept in memo.items() if kept[0] < size}


CloudPickler = Pickler
_our_override = Pickler.reducer_override
_STOCK_TABLE = Pickler.dispatch_table


def pickler_class(name: str) -> Any:
    if name == "cloudpickle":
        return Pickler
    if name != "dill":
        raise ValueError(f"backend must be 'cloudpickle' or 'dill', not {name!r}")
    return dill_pickler.DillPickler
