"""Turning calls into tasks: a payload for each, and a header of what the worker needs first."""

from __future__ import annotations

import collections
import contextlib
import functools
import marshal
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any, NamedTuple

from cloudpickle import list_registry_pickle_by_value

from safepickle.dumping.context import DumpContext
from safepickle.errors import rerooted
from safepickle.introspect import origins
from safepickle.pool import log_forwarding
from safepickle.pool.copy_warning import warn_of_copies
from safepickle.pool.handles import Handles, Role
from safepickle.pool.packer import Packer
from safepickle.pool.payloads import Payload, is_tiny, pack_plain
from safepickle.pool.policy import Policy
from safepickle.pool.tasks import CALL, ONE, SharedPayload, Task, TaskHeader, name_of
from safepickle.registry import default_registry
from safepickle.script.pool_globals import GlobalRefused, Publisher, Version, update_list
from safepickle.script.pool_worker import ToWorker, cannot_be_imported


def context_for_globals(destination: ToWorker) -> DumpContext:
    return Packer(destination, Handles("global")).context


class _LastCall(NamedTuple):
    """How a function of the script was last called, and a test that nothing has changed since."""

    func: object
    reference: object
    header: TaskHeader
    is_current: Callable[[], bool]


class PoolEncoder:
    """What the jobs of one pool have in common."""

    def __init__(self, forked: bool, policy: Policy) -> None:
        self.dropped: collections.deque[int] = collections.deque()
        self.share = share = functools.partial(SharedPayload, self.dropped)
        last_calls: dict[str, _LastCall] = {}  # by the name of the script's function

        def issue(steps: object) -> SharedPayload:
            last_calls.clear()  # they are out of date, and hold the old globals and editions
            return share(Packer(ToWorker(), Handles("global")).pack(steps))

        self.last_calls = last_calls
        self.publisher = Publisher(context_for_globals, issue, forked, policy.syncs_data)
        self.classes: dict[str, type] = {}  # kept, since workers send back only their keys
        self._bare_header: TaskHeader | None = None
        self._level_watch = log_forwarding.LevelWatch()

    def packer(self, role: Role = "argument") -> Packer:
        return Packer(ToWorker(), Handles(role))

    def for_job(self, mode: int, func: Any) -> JobEncoder:
        return JobEncoder(self, mode, func)

    def bare_header(self) -> TaskHeader:
        """For a call that needs nothing but the parent's logging levels."""
        header = self._bare_header
        if self._level_watch.has_changed() or header is None:
            levels = self.share(pack_plain(log_forwarding.levels()))
            header = self._bare_header = TaskHeader(
                marshal.dumps((CALL, 0, levels.serial, [], [])), (levels,)
            )
        return header

    def pack_plain_call(self, task: Task, func: Any, args: Any, kwargs: Any) -> bool:
        """A short cut for numbers and strings, given to a function that needs no look."""
        if kwargs or type(args) is not tuple or not all(map(is_tiny, args)):
            return False
        header, last = self.bare_header(), self.last_calls.get(name_of(func))
        if last and last.func is func and last.header.shared[0] is header.shared[0]:
            if not last.is_current():
                return False
            func, header = last.reference, last.header
        elif not _is_named(func):
            return False
        task.payload, task.header = pack_plain((func, args, {})), header
        return True

    def close(self) -> None:
        self.publisher.close()
        self.last_calls.clear()
        self.classes, self._bare_header = {}, None


class JobEncoder:
    """Packs the tasks of one job. They all see the globals as they were when it first met them."""

    def __init__(self, pool_encoder: PoolEncoder, mode: int, func: Any) -> None:
        self._pool = pool_encoder
        self._mode = mode
        self._func = func
        self._function: SharedPayload | None = None
        self._is_single_use = False
        self._proxies: tuple[Any, ...] = ()
        self._levels = pool_encoder.bare_header().shared[0]
        self._versions: dict[str, Version | None] = {}
        self._keys: set[str] = set()
        self._header: TaskHeader | None = None

    def pack_function(self) -> None:
        """For a map: the function is pickled once, and sent once to each worker."""
        packer = self._pool.packer()
        with _paths_from(name_of(self._func)):
            payload = packer.pack(self._reference(packer))
        self._absorb(packer)
        warn_of_copies(self._func, packer.context)
        self._function, self._proxies = self._pool.share(payload), packer.handles.proxies
        self._is_single_use = packer.handles.is_single_use
        self._header = None

    def look_ahead(self) -> None:
        """For a call that is packed later: take its function's globals now."""
        packer = self._pool.packer()
        if self._reference(packer) is not self._func:
            self._absorb(packer)

    def pack_call(self, task: Task, args: Any, kwargs: Any) -> None:
        packer, is_fresh = self._pool.packer(), not self._versions
        try:
            reference = self._reference(packer)
            payload = packer.pack((reference, args, kwargs))
        except Exception as error:
            name = name_of(self._func)
            rerooted(error, f"the call of {name}", "", {"[0]": name, "[1]": "args", "[2]": "kwds"})
            raise
        warn_of_copies((self._func, args, kwargs), packer.context)
        self._absorb(packer)
        self._fill(task, payload, packer.handles.proxies)
        name, pool = name_of(self._func), self._pool
        pool.last_calls.pop(name, None)
        # Not after `look_ahead`, whose versions may be older than what is watched.
        is_plain = type(args) is tuple and not kwargs and all(map(is_tiny, args))
        if reference is not self._func and is_plain and is_fresh:
            is_current = pool.publisher.watch(self._versions)
            if is_current is not None:
                pool.last_calls[name] = _LastCall(self._func, reference, task.header, is_current)

    def pack_items(self, task: Task, items: list[Any]) -> None:
        content = items[0] if self._mode == ONE else items
        if self._function is None:
            self.pack_function()
        proxies = self._proxies
        if is_tiny(content):
            payload = pack_plain(content)
        else:
            packer = self._pool.packer()
            try:
                payload = packer.pack(content)
            except Exception as error:
                steps = {f"[{at}]": f"items[{task.index + at}]" for at in range(len(items))}
                root = f"items[{task.index}]" if self._mode == ONE else "the items"
                rerooted(error, root, "", {} if self._mode == ONE else steps)
                raise
            warn_of_copies(content, packer.context)
            self._absorb(packer)
            proxies += packer.handles.proxies
        self._fill(task, payload, proxies)
        if self._is_single_use:
            self._function = None

    def start_header(self, packer: Packer) -> TaskHeader:
        """The header for the initializer, which `packer` has pickled."""
        self._absorb(packer, initializing=True)
        return self._make_header()

    def _reference(self, packer: Packer) -> Any:
        task = packer.destination
        return task.reference(self._func) if isinstance(task, ToWorker) else self._func

    def _absorb(self, packer: Packer, initializing: bool = False) -> None:
        """Add to the job's header the globals and classes that a dump has met."""
        task = packer.destination
        if not isinstance(task, ToWorker):
            return
        if not self._versions.keys() >= task.needs.keys():
            try:
                self._versions |= self._pool.publisher.publish(task, self._versions, initializing)
            except GlobalRefused as refused:
                name, error = refused.args
                rerooted(error, name, f"{name} is a global that the task's code uses")
                raise error from error.__cause__
            self._header = None
        if not self._keys.issuperset(task.classes):
            self._pool.classes.update(task.classes)
            self._keys.update(task.classes)
            self._header = None

    def _fill(self, task: Task, payload: Payload, keep: Any) -> None:
        if self._header is None:
            self._header = self._make_header()
        task.payload, task.header, task.keep = payload, self._header, keep

    def _make_header(self) -> TaskHeader:
        shared: set[Any] = {version.edition for version in self._versions.values() if version}
        if self._function:
            shared.add(self._function)
        function = self._function.serial if self._function else 0
        editions = update_list(self._versions) if self._versions else []
        meta = self._mode, function, self._levels.serial, editions, sorted(self._keys)
        return TaskHeader(marshal.dumps(meta), (self._levels, *shared))


def _is_named(func: Any) -> bool:
    return (
        type(func) is FunctionType
        and func.__module__ not in ("__main__", "__mp_main__")
        and origins.resolve(str(func.__module__), func.__qualname__) is func
        and not cannot_be_imported(func.__module__)
        and not list_registry_pickle_by_value()
        and default_registry.lookup(FunctionType) is None
    )


@contextlib.contextmanager
def _paths_from(root: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        rerooted(error, root)
        raise
