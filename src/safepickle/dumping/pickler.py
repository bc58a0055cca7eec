"""`dumps` and `Pickler`."""

from __future__ import annotations

import collections
import copyreg
import functools
import pickle
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import cloudpickle

from safepickle.dumping.driver import (
    DEFAULT_PROTOCOL,
    DefaultPickler,
    checked_protocol,
    first_pass,
)
from safepickle.dumping.fast import LIMIT_GUARDS_STACK, SAFE_DEPTH, Chunks, Memo, Writable
from safepickle.dumping.file_pickler import LARGE_MEMO, FilePickler, context_for
from safepickle.imports import lazy_module, public

if TYPE_CHECKING:
    from pickle import Pickler as _CloudPickler  # cloudpickle's has no types

    from safepickle.dumping import context as contexts
    from safepickle.dumping import dill_pickler
    from safepickle.dumping.hook_answers import HookAnswers
    from safepickle.dumping.recovery import Written
    from safepickle.introspect import collector
    from safepickle.registry import Registry
else:
    _CloudPickler = cloudpickle.Pickler
    collector = lazy_module("introspect.collector")
    contexts = lazy_module("dumping.context")
    dill_pickler = lazy_module("dumping.dill_pickler")

_StockPickler = pickle.Pickler
_C_MEMO: Any = _StockPickler.memo
_C_TABLE: Any = _StockPickler.dispatch_table
_recursion_limit = sys.getrecursionlimit

# Making a pickler is half the cost of a small message, so those that wrote little are kept.
_idle: dict[int, list[DefaultPickler]] = {n: [] for n in range(DEFAULT_PROTOCOL + 1)}
_SMALL = 2048
_RECORD_COST = 16  # the parts that the walker writes in the time that it takes to start


def default_context(
    protocol: int | None, wrappers: Sequence[contexts.Wrapper] = ()
) -> contexts.DumpContext:
    """The context of a dump without options. As in cloudpickle, it follows the class's table."""
    table = Pickler.dispatch_table
    if table is _STOCK_TABLE and not table.maps[0]:
        table = None
    return contexts.DumpContext(checked_protocol(protocol), wrappers=wrappers, table=table)


def quick_chunks(
    obj: object,
    protocol: int | None,
    kept: dict[int, list[DefaultPickler]] = _idle,
    wrappers: Sequence[contexts.Wrapper] = (),
    check: Callable[[object, list[Any], contexts.DumpContext], None] | None = None,
) -> list[Any]:
    """The payload of a dump without options, as a list of bytes-like pieces.

    `kept` has the idle picklers that were made with these `wrappers`. `check` may refuse a payload
    that is more than plain data.
    """
    if protocol is None:
        protocol = DEFAULT_PROTOCOL
    idle = kept.get(protocol)
    # A pickler whose stack had to be watched stays slow, so none that is kept may be used.
    if idle is None or (LIMIT_GUARDS_STACK and _recursion_limit() > SAFE_DEPTH):
        idle, protocol = [], checked_protocol(protocol)
    try:
        pickler = idle.pop()
    except IndexError:
        pickler = DefaultPickler(protocol, functools.partial(default_context, protocol, wrappers))
    pickler.root = obj
    later_passes = first_pass(pickler, obj)
    chunks = pickler.chunks if later_passes is None else later_passes.finish().chunks
    if check is not None and pickler.dump_answers is not None:
        check(obj, chunks, pickler.context)
    if later_passes is not None or len(chunks) > 1 or len(chunks[0]) >= _SMALL:
        return chunks
    if pickler.dump_answers is not None:
        pickler.drop_context()
    pickler.clear_memo()
    pickler.root, payload = None, [chunks.pop()]
    idle.append(pickler)
    return payload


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
    makes a payload that loads without safepickle. `byref` sends the script's classes and
    functions by name, as pickle does. dill's `fmode` and `recurse` have no effect.
    """
    if (
        buffer_callback is not None
        or registry is not None
        or by_value is not None
        or portable
        or standalone
        or byref
        or backend != "cloudpickle"
        or not fix_imports
    ):
        file: Any = Chunks()
        make = pickler_class(backend)
        byref = byref or buffer_callback is True  # where dill has it
        context = context_for(protocol, registry, by_value, portable, standalone, byref)
        make(
            file,
            protocol,
            buffer_callback=buffer_callback,
            fix_imports=fix_imports,
            context=context,
        ).dump(obj)
        return b"".join(file)
    return b"".join(quick_chunks(obj, protocol))


@public
class Pickler(FilePickler, _CloudPickler):
    """A cloudpickle pickler with safepickle's reducers.

    A subclass's `dispatch_table`, `reducer_override` and `persistent_id` come before them.
    """

    dispatch_table: Any = collections.ChainMap({}, copyreg.dispatch_table)  # noqa: RUF012
    _stock_dump = staticmethod(_StockPickler.dump)
    _our_override = staticmethod(FilePickler.reducer_override)
    # The C pickler's memo can be undone only by a copy of it all. So after trouble a large memo
    # stays out, and the walker writes the records until they have cost as much as that copy.
    _walkers_memo: Memo | None = None
    _parts_left = 0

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
        context: contexts.DumpContext | None = None,  # ours to give, in place of our options
    ) -> None:
        if type(buffer_callback) is bool:  # pickle has fix_imports here, and dill has byref
            buffer_callback = fix_imports if callable(fix_imports) else None
        self.proto = checked_protocol(protocol)
        context = context or context_for(protocol, registry, by_value, portable, standalone, byref)
        self._set_up_dumps(file, Chunks(), context, buffer_callback, bool(fix_imports))
        self.globals_ref: dict[int, Any] = {}  # cloudpickle's own reducers keep theirs here
        chunks: Any = self._chunks
        _StockPickler.__init__(self, chunks, self.proto, self._fix_imports, self._buffers)
        # The context consults the table once for each type; C would do so for each object.
        _C_TABLE.__set__(self, copyreg.dispatch_table)

    @property
    def memo(self) -> Any:
        self._return_memo()
        return _C_MEMO.__get__(self)

    @memo.setter
    def memo(self, memo: Any) -> None:
        _C_MEMO.__set__(self, memo)
        self._walkers_memo = None

    def _return_memo(self) -> None:
        if self._walkers_memo is not None:
            self.memo = self._walkers_memo

    def clear_memo(self) -> None:
        self._walkers_memo = None
        super().clear_memo()
        self.globals_ref.clear()

    def _mark_memo(self, obj: object) -> None:
        if (memo := self._walkers_memo) is not None:
            self._parts_left -= _RECORD_COST + collector.count_parts(obj, self._parts_left, memo)
            if self._parts_left > 0:
                self._mark = len(memo)
                return
            self._return_memo()
        marker: list[Any] = []
        named = getattr(self, "persistent_id", None)
        if not self._has_dumped or (named is not None and named(marker) is not None):
            self._mark = len(self.memo.copy())
            return
        # Only a copy tells the memo's size, and a copy for each dump would be quadratic.
        self._mark = marker
        self._stock_dump(self, marker)
        self._chunks[-1] = self._chunks[-1][:-1] + pickle.POP  # in place of STOP

    def _run_passes(self, obj: object, answers: HookAnswers) -> Written | None:
        if self._walkers_memo is None:
            return super()._run_passes(obj, answers)
        return self.undo_first_pass(obj, None).walk_on()

    def _take_memo(self) -> Memo:
        if self._walkers_memo is None:
            memo: Memo = self.memo.copy()
            earlier = self._size_before(memo, with_marker=False)
            self._parts_left = earlier // 4 if earlier > LARGE_MEMO else 0
            return memo
        return self._walkers_memo

    def _go_on_from(self, memo: Any) -> None:
        if self._parts_left > 0:
            self._walkers_memo = memo if type(memo) is dict else memo.copy()
        else:
            self.memo = memo


CloudPickler = Pickler
_STOCK_TABLE = Pickler.dispatch_table


def pickler_class(name: str) -> Any:
    if name == "cloudpickle":
        return Pickler
    if name != "dill":
        raise ValueError(f"backend must be 'cloudpickle' or 'dill', not {name!r}")
    return dill_pickler.DillPickler
