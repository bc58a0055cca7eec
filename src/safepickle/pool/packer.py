"""Turning calls into tasks: a parcel for each, and a brief of what the worker needs first."""

from __future__ import annotations

import collections
import contextlib
import functools
import marshal
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

from cloudpickle import list_registry_pickle_by_value

from safepickle.pool import logs
from safepickle.pool.copies import warn_of_copies
from safepickle.pool.faults import rerooted
from safepickle.pool.handles import SharingSession
from safepickle.pool.heirs import Heir
from safepickle.pool.parcels import Parcel, is_tiny, pack_plain
from safepickle.pool.script_globals import Publisher, Version, syllabus
from safepickle.pool.sessions import HostSession, TaskSession, is_being_imported
from safepickle.pool.tasks import CALL, ONE, Brief, Shared, Task, name_of
from safepickle.reducers import origins
from safepickle.registry import default_registry


class Packer:
    """What the jobs of one pool have in common. Only a host's pool has an `heir`."""

    def __init__(self, forked: bool, heir: Heir | None) -> None:
        self.dropped: collections.deque[int] = collections.deque()
        self.share = functools.partial(Shared, self.dropped)
        self.is_hosts = heir is not None
        self.new_session: Callable[[], SharingSession] = TaskSession
        if heir is not None:
            self.new_session = functools.partial(HostSession, heirs=[heir])
        self.publisher = Publisher(self.share, forked)
        self.classes: dict[str, type] = {}  # kept, since workers send back only their keys
        self._bare_brief: Brief | None = None
        self._level_watch = logs.LevelWatch()

    def bare_brief(self) -> Brief:
        """For a call that needs nothing but the parent's logging levels."""
        brief = self._bare_brief
        if self._level_watch.has_changed() or brief is None:
            levels = self.share(pack_plain(logs.levels()))
            brief = self._bare_brief = Brief(
                marshal.dumps((CALL, 0, levels.serial, [], [])), (levels,)
            )
        return brief

    def pack_plain_call(self, task: Task, func: Any, args: Any, kwargs: Any) -> bool:
        """A short cut for an importable function with numbers and strings, if that is the call."""
        if kwargs or type(args) is not tuple or not all(map(is_tiny, args)) or not _is_named(func):
            return False
        task.parcel, task.brief = pack_plain((func, args, {})), self.bare_brief()
        return True

    def close(self) -> None:
        self.publisher.close()
        self.classes, self._bare_brief = {}, None


class Order:
    """Packs the tasks of one job. They all see the globals as they were when it first met them."""

    def __init__(self, packer: Packer, mode: int, func: Any) -> None:
        self._packer = packer
        self._mode = mode
        self._func = func
        self._function: Shared | None = None
        self._is_single_use = False
        self._proxies: tuple[Any, ...] = ()
        self._levels = packer.bare_brief().shared[0]
        self._versions: dict[str, Version | None] = {}
        self._keys: set[str] = set()
        self._brief: Brief | None = None

    def pack_function(self) -> None:
        """For a map: the function is pickled once, and sent once to each worker."""
        session = self._packer.new_session()
        with _paths_from(name_of(self._func)):
            parcel = session.pack(self._reference(session))
        self._absorb(session)
        warn_of_copies(self._func, session)
        self._function, self._proxies = self._packer.share(parcel), session.proxies
        self._is_single_use = session.has_handles
        self._brief = None

    def look_ahead(self) -> None:
        """For a call that is packed later: take its function's globals now."""
        session = self._packer.new_session()
        if self._reference(session) is not self._func:
            self._absorb(session)

    def pack_call(self, task: Task, args: Any, kwargs: Any) -> None:
        session = self._packer.new_session()
        try:
            parcel = session.pack((self._reference(session), args, kwargs))
        except Exception as error:
            name = name_of(self._func)
            rerooted(error, f"the call of {name}", "", {"[0]": name, "[1]": "args", "[2]": "kwds"})
            raise
        warn_of_copies((self._func, args, kwargs), session)
        self._absorb(session)
        self._fill(task, parcel, session.proxies)

    def pack_items(self, task: Task, items: list[Any]) -> None:
        cargo = items[0] if self._mode == ONE else items
        if self._function is None:
            self.pack_function()
        proxies = self._proxies
        if is_tiny(cargo):
            parcel = pack_plain(cargo)
        else:
            session = self._packer.new_session()
            try:
                parcel = session.pack(cargo)
            except Exception as error:
                steps = {f"[{at}]": f"items[{task.index + at}]" for at in range(len(items))}
                root = f"items[{task.index}]" if self._mode == ONE else "the items"
                rerooted(error, root, "", {} if self._mode == ONE else steps)
                raise
            warn_of_copies(cargo, session)
            self._absorb(session)
            proxies += session.proxies
        self._fill(task, parcel, proxies)
        if self._is_single_use:
            self._function = None

    def start_brief(self, session: SharingSession) -> Brief:
        """The brief for the initializer, which `session` has pickled."""
        self._absorb(session, initializing=True)
        return self._make_brief()

    def _reference(self, session: SharingSession) -> Any:
        return session.reference(self._func) if isinstance(session, TaskSession) else self._func

    def _absorb(self, session: SharingSession, initializing: bool = False) -> None:
        if not isinstance(session, TaskSession):
            return
        if not self._versions.keys() >= session.needs.keys():
            self._versions |= self._packer.publisher.publish(session, self._versions, initializing)
            self._brief = None
        if not self._keys.issuperset(session.classes):
            self._packer.classes.update(session.classes)
            self._keys.update(session.classes)
            self._brief = None

    def _fill(self, task: Task, parcel: Parcel, keep: Any) -> None:
        if self._brief is None:
            self._brief = self._make_brief()
        task.parcel, task.brief, task.keep = parcel, self._brief, keep

    def _make_brief(self) -> Brief:
        shared = {version.edition for version in self._versions.values() if version}
        if self._function:
            shared.add(self._function)
        function = self._function.serial if self._function else 0
        editions = syllabus(self._versions) if self._versions else []
        meta = self._mode, function, self._levels.serial, editions, sorted(self._keys)
        return Brief(marshal.dumps(meta), (self._levels, *shared))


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
