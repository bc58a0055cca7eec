"""Functions that users registered with `dill.register`, which write instead of returning."""

from __future__ import annotations

import io
import pickle
from collections.abc import Callable
from types import FunctionType
from typing import Any

import dill

from safepickle.introspect import origins
from safepickle.rebuild.bytecode import closure_variables
from safepickle.reducers.calls import Reduction


class _Recorder(dill.Pickler):  # type: ignore[misc]
    """Takes the arguments of the one `save_reduce` call that most such functions make."""

    def __init__(self, protocol: int) -> None:
        super().__init__(io.BytesIO(), protocol)
        self.reductions: list[Reduction] = []
        self.wrote_directly = False
        self.write = self.save = self._note_writing

    def _note_writing(self, *_: Any, **__: Any) -> None:
        self.wrote_directly = True

    def save_reduce(
        self,
        func: Any,
        args: Any,
        state: Any = None,
        listitems: Any = None,
        dictitems: Any = None,
        state_setter: Any = None,
        obj: Any = None,
    ) -> None:
        self.reductions.append((func, args, state, listitems, dictitems, state_setter))


def wraps_dills_own(cls: type, save: Callable[..., None]) -> bool:
    """Whether an entry closes over dill's own, as those do that Apache Beam adds on import.

    It adjusts dill's way with the type, which we do not take.
    """
    if type(save) is not FunctionType or not origins.is_standard(cls.__module__):
        return False
    inner = [value for value in closure_variables(save).values() if type(value) is FunctionType]
    return any(function.__module__ == "dill._dill" for function in inner)


def reduce_with_dill(save: Callable[[Any, Any], None], protocol: int, obj: Any) -> Reduction:
    recorder = _Recorder(protocol)
    save(recorder, obj)
    if len(recorder.reductions) == 1 and not recorder.wrote_directly:
        return recorder.reductions[0]
    # It writes opcodes itself, so dill writes this object as a payload within ours.
    file = io.BytesIO()
    pickler = dill.Pickler(file, protocol)
    pickler.reducer_override = lambda _: NotImplemented  # a patched dill would come back here
    pickle._Pickler.dump(pickler, obj)
    return pickle.loads, (file.getvalue(),)
