"""Turning calls into tasks: a payload for each, and a header of what the worker needs first."""

from __future__ import annotations

import collections
import contextlib
import functools
import marshal
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from cloudpickle import list_registry_pickle_by_value

from safepickle.pool import log_forwarding
from safepickle.pool.copies import warn_of_copies
from safepickle.pool.handles import SharingSession
from safepickle.pool.heirs import MainSnapshot
from safepickle.pool.payloads import Payload, is_tiny, pack_plain
from safepickle.pool.remote_errors import rerooted
from safepickle.pool.script_globals import Publisher, Version, update_list
from safepickle.pool.sessions import HostSession, TaskSession, is_being_imported
from safepickle.pool.tasks import CALL, ONE, SharedPayload, Task, TaskHeader, name_of
from safepickle.reducers import origins
from safepickle.registry import default_registry


class PoolEncoder:
    """What the jobs of one pool have in common. Only a host's pool has an `heir`."""

    def __init__(self, forked: bool, heir: MainSnapshot | None) -> None:
        self.dropped: collections.deque[int] = collections.deque()
        self.share = functools.partial(SharedPayload, self.dropped)
        self.is_hosts = heir is not None
        self.new_session: Callable[[], SharingSession] = TaskSession
        if heir is not None:
            self.new_session = functools.partial(HostSession, heirs=[heir])
        self.publisher = Publisher(self.share, forked)
        self.classes: dict[str, type] = {}  # kept, since workers send back only their keys
        self._bare_header: TaskHeader | None = None
        self._level_watch = log_forwarding.LevelWatch()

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
        """A short cut for an importable function with numbers and strings, if that is the call."""
        if kwargs or type(args) is not tuple or not all(map(is_tiny, args)) or not _is_named(func):
            return False
        task.payload, task.header = pack_plain((func, args, {})), self.bare_header()
        return True

    def close(self) -> None:
        self.publisher.close()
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
        context = self._pool.new_session()
        with _paths_from(name_of(self._func)):
            payload = context.pack(self._reference(context))
        self._absorb(context)
        warn_of_copies(self._func, context)
        self._function, self._proxies = self._pool.share(payload), context.proxies
        self._is_single_use = context.has_handles
        self._header = None

    def look_ahead(self) -> None:
        """For a call that is packed later: take its function's globals now."""
        context = self._pool.new_session()
        if self._reference(context) is not self._func:
            self._absorb(context)

    def pack_call(self, task: Task, args: Any, kwargs: Any) -> None:
        context = self._pool.new_session()
        try:
            payload = context.pack((self._reference(context), args, kwargs))
        except Exception as error:
            name = name_of(self._func)
            rerooted(error, f"the call of {name}", "", {"[0]": name, "[1]": "args", "[2]": "kwds"})
            raise
        warn_of_copies((self._func, args, kwargs), context)
        self._absorb(context)
        self._fill(task, payload, context.proxies)

    def pack_items(self, task: Task, items: list[Any]) -> None:
        content = items[0] if self._mode == ONE else items
        if self._function is None:
            self.pack_function()
        proxies = self._proxies
        if is_tiny(content):
            payload = pack_plain(content)
        else:
            context = self._pool.new_session()
            try:
                payload = context.pack(content)
            except Exception as error:
                steps = {f"[{at}]": f"items[{task.index + at}]" for at in range(len(items))}
                root = f"items[{task.index}]" if self._mode == ONE else "the items"
                rerooted(error, root, "", {} if self._mode == ONE else steps)
                raise
            warn_of_copies(content, context)
            self._absorb(context)
            proxies += context.proxies
        self._fill(task, payload, proxies)
        if self._is_single_use:
            self._function = None

    def start_header(self, context: SharingSession) -> TaskHeader:
        """The header for the initializer, which `context` has pickled."""
        self._absorb(context, initializing=True)
        return self._make_header()

    def _reference(self, context: SharingSession) -> Any:
        return context.reference(self._func) if isinstance(context, TaskSession) else self._func

    def _absorb(self, context: SharingSession, initializing: bool = False) -> None:
        if not isinstance(context, TaskSession):
            return
        if not self._versions.keys() >= context.needs.keys():
            self._versions |= self._pool.publisher.publish(context, self._versions, initializing)
            self._header = None
        if not self._keys.issuperset(context.classes):
            self._pool.classes.update(context.classes)
            self._keys.update(context.classes)
            self._header = None

    def _fill(self, task: Task, payload: Payload, keep: Any) -> None:
        if self._header is None:
            self._header = self._make_header()
        task.payload, task.header, task.keep = payload, self._header, keep

    def _make_header(self) -> TaskHeader:
        shared = {version.edition for version in self._versions.values() if version}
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
        and not is_being_imported(func.__module__)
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
