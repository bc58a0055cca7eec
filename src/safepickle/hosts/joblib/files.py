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
from typing import TYPE_CHECKING, Any

from safepickle.hosts.changes import Changes, StandIn
from safepickle.hosts.patching.host import Host
from safepickle.hosts.patching.output import HeldBack
from safepickle.hosts.patching.watching import WatchedDump
from safepickle.imports import lazy_module

if TYPE_CHECKING:
    from safepickle import hashing
    from safepickle.hosts.patching import destinations, refusals
    from safepickle.reducers.calls import Reduction
    from safepickle.reducers.context import BuiltinReducer, Context
else:
    destinations = lazy_module("hosts.patching.destinations")
    hashing = lazy_module("hashing")
    refusals = lazy_module("hosts.patching.refusals")

_HOOKS = frozenset({"persistent_id", "reducer_override", "dispatch_table", "dispatch", "save"})
_is_caching = contextvars.ContextVar("is_caching", default=False)


class _HeldBack(HeldBack):
    """Takes the place of a pickler's file. An array is kept as the call that will write it."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._copied = 0

    def copy_borrowed(self) -> None:
        """A hook is about to run, and may fill anew an array that joblib would have written."""
        for index, piece in enumerate(self[self._copied :], self._copied):
            if isinstance(piece, functools.partial):
                wrapper, array = piece.args
                self[index] = functools.partial(piece.func, wrapper, array.copy(wrapper.order))
            elif type(piece) is bytearray:
                self[index] = bytes(piece)
        self._copied = len(self)

    def restart(self) -> None:
        self.clear()
        self._copied = 0

    def tell(self) -> object:
        """joblib asks only to learn whether the file can tell."""
        return self._file.tell()


class _Host(Host):
    is_store = True

    def destination(self, pickler: object) -> destinations.HostDestination:
        if _is_caching.get():
            return destinations.LoadersGlobals(classes_by_name=True)
        return super().destination(pickler)

    def write_with(
        self, make_driver: Callable[..., Any], obj: object, pickler: Any, held: HeldBack
    ) -> None:
        """joblib writes a list of all the arrays first. Our pickle follows, and refers to it."""
        arrays, chunks = _Arrays(), HeldBack()
        ours = make_driver(chunks, None, arrays.wrap)
        ours.dump(arrays.placeholder)  # this puts it in the first place of the memo
        chunks.clear()
        ours.dump(obj)
        joblibs = type(pickler)(held, 3)  # the last protocol without frames
        joblibs.fast, joblibs.buffered = (
            True,
            pickler.buffered,
        )  # fast leaves the loader's memo empty
        held.write(pickle.PROTO + b"\3")
        joblibs.save([array for _, array in arrays.by_id.values()])
        held.write(pickle.BINPUT + b"\0" + pickle.POP)
        held += (c if type(c) is bytes else pickle.PickleBuffer(c).raw() for c in chunks)


_HOST = _Host()


def patch_dump(numpy_pickle: ModuleType, changes: Changes) -> None:
    cls = numpy_pickle.NumpyPickler
    changes.wrap(cls, "dump", functools.partial(_dump, cls))
    changes.wrap(numpy_pickle.NumpyArrayWrapper, "write_array", _write_array)


def _dump(cls: Any, stock: Callable[[Any, object], None], pickler: Any, obj: object) -> None:
    if type(pickler) is not cls or pickler.memo or not _HOOKS.isdisjoint(vars(pickler)):
        return stock(pickler, obj)  # not the one of `joblib.dump`
    file = pickler.file_handle
    held = _HeldBack(file)
    watched = cls(held, pickler.proto)
    watched.buffered, watched.memo = pickler.buffered, pickler.memo
    WatchedDump(_HOST, watched, pickler.proto, held).write(obj, stock)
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


class _Arrays:
    """The arrays of a dump that joblib can map, each with its index in the list of them."""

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
    try:
        return stock(arguments, **options)
    except Exception as error:
        if not refusals.is_pickling_error(error):
            raise
    return hashing.fingerprint(arguments)
