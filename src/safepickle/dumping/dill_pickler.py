"""safepickle's reducers on dill's pure-Python pickler."""

from __future__ import annotations

import copyreg
import pickle
from types import FunctionType
from typing import Any

from safepickle.dumping import standalone as carrying
from safepickle.dumping.buffers import Frames
from safepickle.dumping.context import ByValue, DumpContext
from safepickle.dumping.destination import ANYWHERE
from safepickle.dumping.driver import DEFAULT_PROTOCOL, buffer_log, checked_protocol
from safepickle.dumping.fast import Writable, persistent_id_of, try_dump_with
from safepickle.dumping.recovery import Recovery
from safepickle.dumping.reductions import Reductions
from safepickle.imports import import_quietly, public
from safepickle.reducers.calls import Reduction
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
class DillPickler(dill.Pickler):  # type: ignore[misc,name-defined]
    """A `dill.Pickler` that is right or refuses. dill's own settings are accepted, and ignored."""

    dispatch = _WRITERS  # what users register with dill reaches us through the context
    save = _Stock.save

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
        context: DumpContext | None = None,  # ours to give, in place of the last four
        **settings: Any,
    ) -> None:
        if not hasattr(file, "write"):
            raise TypeError("file must have a 'write' attribute")
        protocol = checked_protocol(DEFAULT_PROTOCOL if protocol is None else protocol)
        destination = carrying.STANDALONE if standalone else ANYWHERE
        self.dump_context = context or DumpContext(
            protocol, registry, by_value, portable, destination=destination
        )
        self._write = file.write
        self._chunks = Frames()
        self._buffers = buffer_log(None if type(buffer_callback) is bool else buffer_callback)
        super().__init__(
            self._chunks,
            protocol,
            fix_imports=fix_imports,
            buffer_callback=self._buffers,
            **settings,
        )

    def reducer_override(self, obj: Any) -> Reduction:
        return NotImplemented if self._has_writer(type(obj)) else self.dump_context.reduce(obj)

    def _has_writer(self, cls: type) -> bool:
        """Whether a type is plain data, or one that a subclass has its own way with."""
        if cls in _WRITERS and cls not in (FunctionType, type):
            return True
        return self.dispatch is not _WRITERS and self.dispatch.get(cls) not in (
            None,
            _WRITERS.get(cls),
        )

    def clear_memo(self) -> None:
        super().clear_memo()
        self.dump_context.forget()

    def dump(self, obj: Any) -> None:
        context, chunks, earlier = self.dump_context, self._chunks, len(self.memo)
        context.table = getattr(self, "dispatch_table", copyreg.dispatch_table)
        context.begin()
        if self._buffers:
            self._buffers.restart()
        hook = self.reducer_override
        is_ours = getattr(hook, "__func__", None) is _our_override
        answers = Reductions(context, obj, chunks, None if is_ours else hook)
        answers.borrowed.log = self._buffers

        def reduce(obj: object) -> Reduction:
            return hook(obj) if self._has_writer(type(obj)) else answers.reduce(obj)

        try:
            error = try_dump_with(reduce, self, obj, _Stock.dump)
            if error is not None or answers.may_hash_in_a_cycle():
                self._rewind(earlier)
                written = Recovery(
                    obj,
                    answers,
                    log=self._buffers,
                    memo=self.memo,
                    persistent_id=persistent_id_of(self),
                    fix_imports=self.fix_imports,
                ).finish(error)
                memo = written.pickler.memo.copy()
                self.memo.update(sorted(memo.items(), key=lambda entry: entry[1][0]))
                chunks[:] = written.chunks
            for chunk in chunks:
                self._write(chunk)
        except BaseException:  # Ctrl-C too: the next dump must not refer to what was never written
            self._rewind(earlier)
            raise
        finally:
            chunks.clear()

    def _rewind(self, size: int) -> None:
        self.framer.current_frame = None
        while len(self.memo) > size:
            self.memo.popitem()


_our_override = DillPickler.reducer_override
