"""safepickle's reducers on dill's pure-Python pickler."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from types import FunctionType
from typing import Any

from safepickle.dumping.buffers import Frames
from safepickle.dumping.context import ByValue, DumpContext
from safepickle.dumping.driver import checked_protocol
from safepickle.dumping.fast import Memo, Writable
from safepickle.dumping.file_pickler import LARGE_MEMO, FilePickler, context_for
from safepickle.dumping.hook_answers import HookAnswers
from safepickle.dumping.recovery import Recovery, Written
from safepickle.dumping.reductions import checked_parts
from safepickle.imports import import_quietly, public
from safepickle.reducers.calls import LEFT_TO_PICKLE, Reduction
from safepickle.registry import Registry

dill = import_quietly("dill")

_Stock: Any = pickle._Pickler
# dill would take a dict that looks like a module's for that module's own.
_WRITERS = {
    type(None): _Stock.save_none,
    bool: _Stock.save_bool,
    int: _Stock.save_long,
    float: _Stock.save_float,
    str: _Stock.save_str,
    bytes: _Stock.save_bytes,
    bytearray: _Stock.save_bytearray,
    tuple: _Stock.save_tuple,
    list: _Stock.save_list,
    dict: _Stock.save_dict,
    set: _Stock.save_set,
    frozenset: _Stock.save_frozenset,
    pickle.PickleBuffer: _Stock.save_picklebuffer,
    FunctionType: _Stock.save_global,
    type: _Stock.save_type,
}


@public
class DillPickler(FilePickler, dill.Pickler):  # type: ignore[misc,name-defined]
    """A `dill.Pickler` that is right or refuses. Of dill's settings, only `byref` counts."""

    dispatch = _WRITERS  # what users register with dill reaches us through the context
    save = _Stock.save
    _stock_dump = staticmethod(_Stock.dump)

    def __init__(
        self,
        file: Writable,
        protocol: int | None = None,
        *,
        fix_imports: bool = True,
        buffer_callback: Any = None,
        registry: Registry | None = None,
        by_value: ByValue = None,
        portable: bool = False,
        standalone: bool = False,
        context: DumpContext | None = None,  # ours to give, in place of our options
        **settings: Any,
    ) -> None:
        byref = settings.get("byref")
        context = context or context_for(protocol, registry, by_value, portable, standalone, byref)
        callback = None if type(buffer_callback) is bool else buffer_callback
        self._set_up_dumps(file, Frames(), context, callback, fix_imports)
        super().__init__(
            self._chunks,
            checked_protocol(protocol),
            fix_imports=fix_imports,
            buffer_callback=self._buffers,
            **settings,
        )

    def reducer_override(self, obj: Any) -> Reduction:
        if self._has_writer(type(obj)):
            return LEFT_TO_PICKLE
        return FilePickler.reducer_override(self, obj)  # type: ignore[no-any-return]

    _our_override = staticmethod(reducer_override)

    def _has_writer(self, cls: type) -> bool:
        """Whether a type is plain data, or one that a subclass has its own way with."""
        if cls in _WRITERS and cls not in (FunctionType, type):
            return True
        return self.dispatch is not _WRITERS and self.dispatch.get(cls) not in (
            None,
            _WRITERS.get(cls),
        )

    def _first_pass_reducer(self, answers: HookAnswers) -> Callable[[object], Reduction]:
        hook = self.reducer_override

        def reduce(obj: object) -> Reduction:
            reduction = hook(obj) if self._has_writer(type(obj)) else answers.reduce(obj)
            if isinstance(reduction, tuple):  # the pickler in Python writes some that cannot load
                checked_parts(obj, reduction, self.proto)
            return reduction

        return reduce

    def _finish(self, later_passes: Recovery) -> Written:
        return later_passes.walk_on() if len(self.memo) > LARGE_MEMO else later_passes.finish()

    def _mark_memo(self, obj: object) -> None:
        self._mark = len(self.memo)

    def _take_memo(self) -> Memo:
        return self.memo  # type: ignore[no-any-return]

    def _go_on_from(self, memo: Any) -> None:
        self.framer.current_frame = None
        if memo is not self.memo:
            self.memo.update(memo.copy())  # in place, since a caller may share the dict
