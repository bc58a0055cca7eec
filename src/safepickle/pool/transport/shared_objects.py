"""Objects that two processes share rather than copy: connections, locks, tensors and files."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import socket
import stat
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Literal

from safepickle.errors import FinalRefusal, UnpicklableError
from safepickle.pool.backends import LIBRARIES, multiprocess
from safepickle.pool.starting import open_files
from safepickle.pool.transport import shared_arrays
from safepickle.pool.transport.descriptors import Descriptor
from safepickle.pool.transport.payloads import attached_file
from safepickle.reducers.calls import LEFT_TO_PICKLE, Call, Reduction
from safepickle.reducers.context import BuiltinReducer, Context, leave_to_pickle

if sys.platform == "win32":
    from safepickle.pool.transport import windows_handles

# What a payload holds. A global or an initializer's argument lasts as long as its worker.
Role = Literal["argument", "global", "start", "other"]

_TABLES = [library.reduction.ForkingPickler._extra_reducers for library in LIBRARIES]
_NAMES = [library.__name__ for library in LIBRARIES]
# The libraries' own reducers for methods and partials lose what ours keep.
_SUPERSEDED = ("builtins", "functools")
_INHERITED_ONLY = frozenset(
    f"{library}.{name}"
    for library in _NAMES
    for name in (
        *("synchronize.SemLock", "synchronize.Condition", "sharedctypes.SynchronizedBase"),
        *("queues.Queue", "queues.SimpleQueue"),
    )
)
_PROXIES = frozenset(f"{library}.managers.BaseProxy" for library in _NAMES)
_FORK = "pass context='fork' to the pool (mp_context to an executor)"
_ONLY_FORK_SHARES = "it views shared memory, which a copy would not; " + (
    _FORK if hasattr(os, "fork") else "Windows cannot fork, so pass its RawArray or SharedMemory"
)
_NOT_IN_TASKS = "processes share it only from their start; pass it in initargs, or use a Manager"
_NOT_A_GLOBAL = "a connection or shared memory is no global; pass it in initargs or as an argument"
_NO_SOCKET_AT_START = "Windows hands a socket to one process only; pass it as a task's argument"
# One duplicate of a file's descriptor serves all the payloads that wait with it.
_duplicates: weakref.WeakKeyDictionary[io.FileIO, weakref.ref[Descriptor]]
_duplicates = weakref.WeakKeyDictionary()


def _is_starting_a_worker() -> bool:
    return multiprocess.context.get_spawning_popen() is not None


class Handles:
    """A wrapper that lets the ForkingPicklers' reducers win, and notes what a payload needs."""

    def __init__(self, role: Role = "other", is_for_clean_worker: bool = False) -> None:
        self._role = role
        # Such a worker's import makes a lock or value of its own, which it shares with nobody.
        self._refusal = FinalRefusal if is_for_clean_worker else UnpicklableError
        self.is_single_use = False  # it hands something over, so it can be loaded only once
        self.needs_fork = False
        self.proxies: tuple[object, ...] = ()  # their referents last only while these do
        self.files: list[Descriptor] = []  # these travel beside the payload

    def wrap(self, cls: type, inner: BuiltinReducer | None) -> BuiltinReducer | None:
        reducer = _TABLES[0].get(cls) or _TABLES[1].get(cls)
        if reducer is not None and cls.__module__ not in _SUPERSEDED:
            return functools.partial(self._reduce_registered, reducer, inner or leave_to_pickle)
        rule = None if cls.__module__ == "builtins" else self._rule_for(cls)
        return inner if rule is None else functools.partial(rule, inner or leave_to_pickle)

    def _rule_for(self, cls: type) -> Callable[[BuiltinReducer, Any, Context], Reduction] | None:
        names = {f"{base.__module__}.{base.__name__}" for base in cls.__mro__}
        if names & _INHERITED_ONLY:
            return self._reduce_inherited
        if names & _PROXIES:
            return self._note_proxy
        if "numpy.ndarray" in names and self._role != "other":
            return self._reduce_array
        if self._role == "other":
            return None
        if issubclass(cls, open_files.BUFFERED):
            return self._reduce_buffered
        return self._reduce_file if issubclass(cls, io.FileIO) else None

    def _note_proxy(self, inner: BuiltinReducer, obj: object, context: Context) -> Reduction:
        self.proxies += (obj,)
        return inner(obj, context)

    def _reduce_inherited(self, inner: BuiltinReducer, obj: Any, context: Context) -> Reduction:
        if not _is_starting_a_worker():
            raise self._refusal(_NOT_IN_TASKS)
        if hasattr(os, "fork") and hasattr(obj, "_semlock") and obj._semlock.name is None:
            self.needs_fork = True
            raise UnpicklableError(f"it was made for fork; {_FORK}, or use get_context('spawn')")
        return LEFT_TO_PICKLE

    def _reduce_array(self, inner: BuiltinReducer, array: Any, context: Context) -> Reduction:
        owner = shared_arrays.shared_owner(array)
        if owner is None:
            return inner(array, context)
        if (reduction := shared_arrays.reduce_mapped(array, owner)) is None:
            if self._role == "argument":  # tasks often only read these, and a copy serves
                return inner(array, context)
            self.needs_fork = True
            raise UnpicklableError(_ONLY_FORK_SHARES)
        return reduction

    def _reduce_file(self, inner: BuiltinReducer, file: io.FileIO, context: Context) -> Reduction:
        """With one descriptor, and so one position, nobody writes over another's lines."""
        if not self._is_shared(file):
            return inner(file, context)
        descriptor = _duplicates.get(file, lambda: None)() or _Duplicate(file.fileno())
        _duplicates[file] = weakref.ref(descriptor)
        identity = id(file), os.fstat(descriptor.fd).st_ino  # so that a digest tells files apart
        return _open_shared, (self.attach(descriptor), file.name, file.mode, identity)

    def _reduce_buffered(self, inner: BuiltinReducer, file: Any, context: Context) -> Reduction:
        is_text = isinstance(file, io.TextIOWrapper)
        reduction = self._reduce_text(inner, file, context) if is_text else inner(file, context)
        if type(reduction) is not tuple or file.closed or not file.writable():
            return reduction
        return open_files.flushed_later, reduction[:2], *reduction[2:]

    def _reduce_text(self, inner: BuiltinReducer, file: Any, context: Context) -> Reduction:
        reduction = inner(file, context)
        raw = getattr(file.buffer, "raw", None) if not file.closed else None
        if type(reduction) is not tuple or len(reduction[1]) != 4 or not self._is_shared(raw):
            return reduction
        return reduction[0], (*reduction[1][:3], None), *reduction[2:]  # the copy must not seek

    def _is_shared(self, file: object) -> bool:
        """One that is also read keeps a position of its own, unless it is a global at its end."""
        if (
            not isinstance(file, io.FileIO)
            or file.closed
            or not file.writable()
            or "a" in file.mode
        ):
            return False
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            return False
        return not file.readable() or (self._role != "argument" and file.tell() >= status.st_size)

    def _reduce_registered(
        self, reducer: Callable[[Any], Reduction], inner: BuiltinReducer, obj: Any, context: Context
    ) -> Reduction:
        if shared_arrays.is_private(obj, reducer):
            return inner(obj, context)
        if self._role == "global":
            raise UnpicklableError(_NOT_A_GLOBAL)
        if shared_arrays.is_for_ctypes(reducer) and not _is_starting_a_worker():
            raise self._refusal(_NOT_IN_TASKS)
        if sys.platform == "win32" and self._role == "start":
            # The libraries hand these over once there, and every worker loads this payload.
            if type(obj).__name__ == "PipeConnection":
                handle = self.duplicate_for_child(obj.fileno())
                return type(obj), (handle, obj.readable, obj.writable)
            if isinstance(obj, socket.socket) or type(obj).__name__ == "Connection":
                raise UnpicklableError(_NO_SOCKET_AT_START)
        self.is_single_use = True
        return reducer(obj)

    def attach(self, descriptor: Descriptor) -> Call:
        """What loads as the receiver's own duplicate of a descriptor."""
        if descriptor not in self.files:
            self.files.append(descriptor)
        return Call(attached_file, self.files.index(descriptor))

    @contextlib.contextmanager
    def spawning(self) -> Iterator[None]:
        """Pass for a process that is being started, so that locks, queues and pipes will pickle."""
        for library in LIBRARIES:
            library.context.set_spawning_popen(self)
        try:
            yield
        finally:
            for library in LIBRARIES:
                library.context.set_spawning_popen(None)

    def duplicate_for_child(self, fd: int) -> Call:
        if sys.platform == "win32":  # where it is a handle
            self.files.append(windows_handles.hold(fd))
            return Call(windows_handles.attached_handle, len(self.files) - 1)
        return self.attach(Descriptor(os.dup(fd)))

    class DupFd:
        """What the libraries' reducers wrap a descriptor in."""

        def __init__(self, fd: int) -> None:
            self.fd = fd

        def detach(self) -> int:
            return self.fd


class _Duplicate(Descriptor):
    """Can be found by a weak reference. Its owner closes it, so none is found as it is closed."""

    def __init__(self, fd: int) -> None:
        self.owner = Descriptor(os.dup(fd))
        self.fd = self.owner.fd

    def __del__(self) -> None: ...  # type: ignore[override]


def _open_shared(fd: int, name: Any, mode: str, identity: object) -> io.FileIO:
    file = io.FileIO(fd, mode)
    file.name = name
    return file
