"""How multiprocess dumps and loads a message under the patch."""

from __future__ import annotations

import copyreg
import functools
import io
import pickle
import sys
from collections.abc import Callable
from types import BuiltinFunctionType, FunctionType
from typing import TYPE_CHECKING, Any

from safepickle.hosts.children import family, needs
from safepickle.hosts.children.pipes import PipeHost, write_message
from safepickle.hosts.dill import DillHost
from safepickle.hosts.patching.output import HeldBack
from safepickle.hosts.patching.picklers import unwatched
from safepickle.hosts.patching.watching import WatchedDump, has_users_reducers
from safepickle.imports import lazy_module
from safepickle.rebuild.constants import IMMUTABLE_TYPE, SCRIPT_NAMES

if TYPE_CHECKING:
    from safepickle.rebuild import classes, definition
else:
    classes = lazy_module("rebuild.classes")
    definition = lazy_module("rebuild.definition")


class _Host(PipeHost, DillHost):
    library = "multiprocess"

    @property
    def loads(self) -> Callable[[bytes], Any]:  # type: ignore[override]
        return loads

    def dump_task(self, obj: object, route: family.Route) -> tuple[bytes, bool]:
        dump = _dump_with_dill(obj, None, route)
        return b"".join(dump.held), dump.has_failed


HOST = _Host(to_process=True)


def dumps(obj: object, protocol: int | None = None, route: family.Route | None = None) -> bytes:
    """What the patched pickler sends. It also serves where only datasets is patched."""
    held = HeldBack()
    try:
        if has_users_reducers():
            raise _NeedsDill
        _WithoutDill(held, protocol).dump(obj)
    except (_NeedsDill, RecursionError):
        held = _dump_with_dill(obj, protocol, route).held
    return b"".join(held)


def _dump_with_dill(obj: object, protocol: int | None, route: family.Route | None) -> WatchedDump:
    held = _Frames()
    pickler = unwatched(sys.modules["multiprocess.reduction"].ForkingPickler)(held, protocol)
    HOST.prepare(pickler, {})
    dump = WatchedDump(HOST, pickler, protocol, held)
    write_message(dump, obj, pickle._Pickler.dump, True, route)
    return dump


class _Frames(HeldBack):
    def write(self, data: Any) -> None:
        self.append(data if type(data) is bytes else pickle.PickleBuffer(data).raw().tobytes())


class _NeedsDill(Exception): ...


class _WithoutDill(pickle.Pickler):
    """The C pickler, for plain data, numpy's, built-in errors and importable functions.

    dill adds nothing to those, and no hook of the user's has run when this gives up.
    """

    _recorder: Any = None
    _answers: list[Any]

    def reducer_override(self, obj: Any) -> Any:
        cls = type(obj)
        if cls is FunctionType or cls is BuiltinFunctionType:
            if obj.__module__ not in SCRIPT_NAMES and _is_in_its_module(obj):
                return NotImplemented
        elif issubclass(cls, type):
            if obj.__flags__ & IMMUTABLE_TYPE and _is_in_its_module(obj):
                return self._reduce_class(obj)
        elif _is_plain(obj):
            return self._reduce_as_dill(obj) if cls.__name__ == "ndarray" else NotImplemented
        raise _NeedsDill

    def _reduce_class(self, cls: type) -> Any:
        if cls not in _CLASS_REDUCTIONS:
            _CLASS_REDUCTIONS[cls] = self._reduce_as_dill(cls)
        return _CLASS_REDUCTIONS[cls]

    def _reduce_as_dill(self, obj: object) -> Any:
        """The one reduction by which dill writes an array or a class, or else NotImplemented."""
        if self._recorder is None:
            answers = self._answers = []
            self._recorder = unwatched(sys.modules["dill._dill"].Pickler)(HeldBack(), 3)
            self._recorder.save_reduce = lambda *answer, obj: answers.append(answer)
        self._recorder.save(obj)
        return self._answers.pop() if self._answers else NotImplemented


_CLASS_REDUCTIONS: dict[type, Any] = {}


def _is_in_its_module(obj: Any) -> bool:
    return getattr(sys.modules.get(obj.__module__), obj.__qualname__, None) is obj


def _is_plain(obj: Any) -> bool:
    cls, pickler = type(obj), sys.modules["multiprocess.reduction"].ForkingPickler
    writer = dict.get(pickler.dispatch, cls)
    is_registered = cls in pickler._extra_reducers or cls in copyreg.dispatch_table
    if is_registered or (writer is not None and writer.__module__ != "dill._dill"):
        return False
    if cls.__module__ == "builtins":
        is_error = issubclass(cls, BaseException)
        return is_error and obj.__cause__ is None and obj.__context__ is None
    numpy: Any = sys.modules.get("numpy")
    is_numpys = cls.__module__ in ("numpy", "numpy.dtypes")
    return is_numpys and (cls is numpy.ndarray or issubclass(cls, (numpy.dtype, numpy.generic)))


def loads(payload: bytes, *args: Any, **kwargs: Any) -> Any:
    return _unpickler()(io.BytesIO(payload), *args, **kwargs).load()


@functools.cache
def _unpickler() -> Any:
    stock: Any = sys.modules["dill._dill"].Unpickler

    def find_class(self: Any, module: str, name: str) -> Any:
        found = stock.find_class(self, module, name)
        is_maker = name == "_create_type" and module == "dill._dill"
        return functools.partial(_own_class_or_copy, found) if is_maker else found

    return type(stock.__name__, (stock,), {"find_class": find_class})


def _own_class_or_copy(create: Callable[..., type], *arguments: Any) -> type:
    """dill makes a new class at each load. The loader's own serves where it is just the same."""
    meta, name, bases, body = arguments
    own: Any = needs.script_globals(HOST.library).get(name)
    if type(own) is not meta or own.__qualname__ != name or own.__bases__ != bases:
        return create(*arguments)
    if body.get("__module__") not in SCRIPT_NAMES or classes.has_native_new(meta):
        return create(*arguments)
    # No hook may see the class that is made only to be compared.
    if definition.is_same_body(own, classes.create_without_hooks(meta, name, bases, body)):
        return own  # type: ignore[no-any-return]
    return create(*arguments)
