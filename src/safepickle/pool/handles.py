"""Objects that two processes share rather than copy: connections, locks, tensors, proxies."""

from __future__ import annotations

import contextlib
import functools
import mmap
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from safepickle.dumping.context import DumpContext
from safepickle.errors import UnpicklableError
from safepickle.pool.descriptors import Descriptor
from safepickle.pool.inherited import SplitContext
from safepickle.pool.libraries import LIBRARIES, multiprocess
from safepickle.pool.payloads import Payload, pack
from safepickle.reducers.calls import Reduction
from safepickle.reducers.context import BuiltinReducer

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
_NOT_IN_TASKS = "processes share it only from their start; pass it in initargs, or use a Manager"
_MADE_FOR_FORK = (
    "it was made for fork; pass context='fork' to the pool, or make it with get_context('spawn')"
)
_VIEW = "it views shared memory, which a copy would not; pass context='fork' to the pool"


class SharingSession(SplitContext):
    """Lets the reducers of both ForkingPicklers win, and notes what the payload depends on."""

    has_handles = False  # if so, the payload can be loaded only once
    needs_fork = False
    refuses_views = False
    proxies: tuple[Any, ...] = ()  # their referents last only while these do

    def pack(self, obj: Any) -> Payload:
        return pack(obj, self)

    def reducer_for(self, cls: type) -> BuiltinReducer | None:
        plan = super().reducer_for(cls)
        rule = _rule_for(cls)
        reducer = _TABLES[0].get(cls) or _TABLES[1].get(cls)
        if reducer is not None and cls.__module__ not in _SUPERSEDED:
            rule = functools.partial(_reduce_registered, reducer)
        if rule is not None:
            plan = self.reducers[cls] = functools.partial(rule, plan or _by_default)
        return plan


def _by_default(obj: Any, context: DumpContext) -> Reduction:
    return NotImplemented


def _rule_for(cls: type) -> Callable[..., Reduction] | None:
    if cls.__module__ == "builtins":
        return None
    names = {f"{base.__module__}.{base.__name__}" for base in cls.__mro__}
    if names & _INHERITED_ONLY:
        return _reduce_inherited
    if names & _PROXIES:
        return _note_proxy
    return _reduce_array if "numpy.ndarray" in names else None


def _note_proxy(plan: BuiltinReducer, obj: Any, context: SharingSession) -> Reduction:
    context.proxies += (obj,)
    return plan(obj, context)


def _reduce_inherited(plan: BuiltinReducer, obj: Any, context: SharingSession) -> Reduction:
    if multiprocess.context.get_spawning_popen() is None:
        raise UnpicklableError(_NOT_IN_TASKS)
    if hasattr(obj, "_semlock") and obj._semlock.name is None:
        context.needs_fork = True
        raise UnpicklableError(_MADE_FOR_FORK)
    return NotImplemented


def _reduce_array(plan: BuiltinReducer, array: Any, context: SharingSession) -> Reduction:
    if context.refuses_views and array.flags.writeable and _views_shared_memory(array):
        context.needs_fork = True
        raise UnpicklableError(_VIEW)
    return plan(array, context)


def _views_shared_memory(array: Any) -> bool:
    numpy = sys.modules["numpy"]
    owner = array
    while isinstance(owner, (numpy.ndarray, memoryview)):
        if isinstance(owner, numpy.memmap):  # it has a file, and a reducer
            return False
        owner = owner.obj if isinstance(owner, memoryview) else owner.base
    return type(owner) is mmap.mmap or hasattr(owner, "_wrapper")  # the mark of a RawArray


def _reduce_registered(
    reducer: Callable[[Any], Reduction], plan: BuiltinReducer, obj: Any, context: SharingSession
) -> Reduction:
    if _is_private(obj, reducer):
        return plan(obj, context)
    context.has_handles = True
    return reducer(obj)


def _is_private(obj: Any, reducer: Any) -> bool:
    """Given what is not shared, torch's reducers would share it, and that for ctypes refuse it."""
    module = str(getattr(reducer, "__module__", ""))
    if module.endswith(".sharedctypes"):
        return not hasattr(obj, "_wrapper")
    if not module.startswith("torch.") or not hasattr(obj, "is_shared"):
        return False
    if hasattr(obj, "layout") and str(obj.layout) != "torch.strided":
        return True
    memory = getattr(obj, "_untyped_storage", obj)
    return memory.device.type != "cpu" or not memory.is_shared()


class Handover:
    """Passes for a process that is being started, so that locks, queues and pipes will pickle."""

    received: list[Descriptor] = []  # noqa: RUF012 - in a worker, for `DupFd` to find

    def __init__(self) -> None:
        self.descriptors: list[Descriptor] = []

    def duplicate_for_child(self, fd: int) -> int:
        self.descriptors.append(Descriptor(os.dup(fd)))
        return len(self.descriptors) - 1

    class DupFd:
        def __init__(self, index: int) -> None:
            self.index = index

        def detach(self) -> int:
            return Handover.received[self.index].detach()

    @contextlib.contextmanager
    def spawning(self) -> Iterator[None]:
        for library in LIBRARIES:
            library.context.set_spawning_popen(self)
        try:
            yield
        finally:
            for library in LIBRARIES:
                library.context.set_spawning_popen(None)
