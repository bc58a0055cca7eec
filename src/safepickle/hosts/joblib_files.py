"""`joblib.dump`, and the hash by which `joblib.Memory` names a call's file.

joblib writes the bytes of each array into the middle of its pickle, where its loader can map them.
"""

from __future__ import annotations

import contextvars
import functools
import operator
import pickle
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from safepickle.dumping import writing_hooks
from safepickle.dumping.context import DumpContext
from safepickle.dumping.destination import ANYWHERE
from safepickle.dumping.driver import Chunks
from safepickle.dumping.pickler import Pickler
from safepickle.hosts import stores
from safepickle.hosts.changes import Changes, StandIn
from safepickle.imports import lazy_module
from safepickle.reducers.calls import Reduction
from safepickle.reducers.context import BuiltinReducer, Context
from safepickle.script.loader import LoadersMain

_HOOKS = frozenset({"persistent_id", "reducer_override", "dispatch_table", "dispatch", "save"})
_is_caching = contextvars.ContextVar("is_caching", default=False)


class _HeldBack(Chunks):
    """Takes the place of a pickler's file. An array is kept as the call that will write it."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._copied = 0

    def copy_arrays(self) -> None:
        """A hook is about to run, and may fill anew an array that joblib would have written."""
        for index, piece in enumerate(self[self._copied :], self._copied):
            if isinstance(piece, functools.partial):
                wrapper, array = piece.args
                self[index] = functools.partial(piece.func, wrapper, array.copy(wrapper.order))
            elif type(piece) is bytearray:
                self[index] = bytes(piece)
        self._copied = len(self)

    def tell(self) -> object:
        """joblib asks only to learn whether the file can tell."""
        return self._file.tell()


def patch_dump(numpy_pickle: ModuleType, changes: Changes) -> None:
    cls = numpy_pickle.NumpyPickler
    changes.wrap(cls, "dump", functools.partial(_dump, cls))
    changes.wrap(numpy_pickle.NumpyArrayWrapper, "write_array", _write_array)


def _dump(cls: Any, stock: Callable[[Any, object], None], pickler: Any, obj: object) -> None:
    if type(pickler) is not cls or pickler.memo or not _HOOKS.isdisjoint(vars(pickler)):
        return stock(pickler, obj)  # not the one of `joblib.dump`
    file = pickler.file_handle
    held = _HeldBack(file)
    trial = cls(held, pickler.proto)
    trial.buffered, trial.memo = pickler.buffered, pickler.memo
    trial.reducer_override = writing_hooks.calling_first(held.copy_arrays)
    if not stores.succeeds(lambda: stock(trial, obj)):
        held.clear()
        pickler.clear_memo()
        return _dump_with_ours(cls, obj, file, pickler.proto)
    for piece in held:
        if isinstance(piece, functools.partial):
            piece(pickler)
        else:
            file.write(piece)


def patch_store(store_backends: ModuleType, changes: Changes) -> None:
    changes.wrap(store_backends.StoreBackendMixin, "dump_item", _dump_item)


def _dump_item(stock: Callable[..., None], /, *args: object, **kwargs: object) -> None:
    """A lambda that `Memory` gives from its cache must use live globals, as a computed one does."""
    token = _is_caching.set(True)
    try:
        stock(*args, **kwargs)
    finally:
        _is_caching.reset(token)


def _write_array(stock: Callable[..., None], wrapper: object, array: Any, pickler: Any) -> None:
    """An array of objects is pickled, which may fail, so that is done at once."""
    if isinstance(pickler.file_handle, _HeldBack) and not array.dtype.hasobject:
        pickler.file_handle.append(functools.partial(stock, wrapper, array))
    else:
        stock(wrapper, array, pickler)


def _dump_with_ours(cls: Any, obj: object, file: Any, protocol: int) -> None:
    """joblib writes a list of all the arrays first. Our pickle follows, and takes them from it."""
    arrays = _Arrays()
    chunks: Any = Chunks()
    ours = Pickler(chunks, protocol)
    destination = LoadersMain() if _is_caching.get() else ANYWHERE
    ours.dump_context = DumpContext(protocol, destination=destination, wrappers=[arrays.wrap])
    ours.dump(arrays.placeholder)  # this puts it in the first place of the memo
    chunks.clear()
    ours.dump(obj)
    joblibs = cls(file, 3)  # the last protocol without frames
    joblibs.fast = True  # which leaves the loader's memo empty
    file.write(pickle.PROTO + b"\3")
    joblibs.save([array for _, array in arrays.by_id.values()])
    file.write(pickle.BINPUT + b"\0" + pickle.POP)
    for chunk in chunks:
        file.write(chunk if type(chunk) is bytes else pickle.PickleBuffer(chunk).raw())


class _Arrays:
    """Those arrays of a dump that joblib can map, each with its index in the list of them."""

    def __init__(self) -> None:
        self.placeholder: list[object] = []
        self.by_id: dict[int, tuple[int, object]] = {}

    def wrap(self, cls: type, inner: BuiltinReducer | None) -> BuiltinReducer | None:
        numpy = sys.modules.get("numpy")
        if numpy is None or cls not in (numpy.ndarray, numpy.matrix, numpy.memmap):
            return inner

        def reduce(array: Any, context: Context) -> Reduction:
            if array.dtype.hasobject or array.dtype.metadata or not array.itemsize:
                return NotImplemented if inner is None else inner(array, context)
            index, _ = self.by_id.setdefault(id(array), (len(self.by_id), array))
            return operator.getitem, (self.placeholder, index)

        return reduce


def patch_keys(memory: ModuleType, changes: Changes) -> None:
    key = functools.partial(_key, memory.hashing.hash)
    changes.replace(memory, "hashing", StandIn(memory.hashing, hash=key))


def _key(stock: Callable[..., str], arguments: object, **options: object) -> str:
    """Every hash that joblib can compute stays as it is, and so every cache stays valid."""
    found: list[str] = []
    if not stores.succeeds(lambda: found.append(stock(arguments, **options))):
        found.append(lazy_module("hashing").fingerprint(arguments))
    return found[0]
