"""What Ray and Spark share: a cloudpickle of their own, and workers that we do not start.

Both send a task's code before its data. So the code's payload gets a preamble, which patches the
process that loads it. That needs no hook or setting of the host's, and reaches late workers too.

    driver                                  worker
    preamble(Settings) + code  ---------->  start.start: imports safepickle, or unpacks it
    safepickle, as a zip  --- the host -->     '--> arrive: patches, and registers the reducers
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import importlib
import inspect
import itertools
import os
import pickle
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, NoReturn, cast

from safepickle.dumping.context import ByValue
from safepickle.errors import UnpicklableError, attempt
from safepickle.hosts import activation
from safepickle.hosts.changes import Changes
from safepickle.hosts.cloudpickle import CloudpickleHost
from safepickle.hosts.cloudpickle_loads import mend_loads
from safepickle.hosts.clusters import packing, start
from safepickle.hosts.patching.destinations import WithModules
from safepickle.hosts.patching.picklers import preface, watch_class
from safepickle.introspect.origins import Choice, is_within
from safepickle.registry import Entry, Purpose, Target, default_registry

_is_hosts_own = contextvars.ContextVar("is_hosts_own", default=False)
_THIS_PROGRAM = os.urandom(8)


class Settings(NamedTuple):
    """What a driver tells its workers. A worker that sends code passes them on."""

    driver: bytes
    job: str | None
    serial: int  # a worker may load the driver's payloads in any order
    archive: str | None  # the name under which the host has safepickle
    # Each registered reducer, less its target and function, and the payload of the whole entry.
    reducers: list[tuple[tuple[str, bool, Purpose, bool], bytes]]


class Cluster:
    """The patch of one such host, in a driver or a worker.

    `packages` are the host's own. `is_running` tells whether the program has started it, and
    `too_late` says what the patch then cannot reach. `job` names this process's job, in a host
    whose jobs can load one another's code.
    """

    def __init__(
        self,
        packages: tuple[str, ...],
        is_running: Callable[[], bool],
        too_late: str,
        job: Callable[[], str | None] = lambda: None,
    ) -> None:
        self.name, self.packages = packages[0], packages
        self.by_value: Choice | None = None
        self._is_running, self._too_late, self._job = is_running, too_late, job
        self._serials = itertools.count()
        self._received: Settings | None = None
        self._registered: list[Entry] = []

    def prepare(self, by_value: ByValue) -> None:
        """What `patch` does before it turns the host on."""
        choice = self.by_value if by_value is None else Choice(by_value)
        if self.name not in activation.hosts_on() and self._is_running():
            warnings.warn(self._too_late, RuntimeWarning, stacklevel=3)
        self.by_value = choice

    def take_over(self, changes: Changes) -> None:
        """Patch the host's own cloudpickle."""
        package = importlib.import_module(f"{self.name}.cloudpickle")
        self.dumps: Callable[[object], bytes] = package.dumps
        host = _ClusterHost(package.CloudPickler, self)
        watch_class(package.CloudPickler, changes, host)
        mend_loads(host.peer, changes)

    def sends(self, module: str) -> bool:
        """Whether `patch` was told to send a module with the tasks."""
        # spark-submit imports Spark from its own folder, which looks like one of the user's.
        chosen = self.by_value
        return chosen is not None and not is_within(module, self.packages) and module in chosen

    def preamble(self, send: Callable[[str, bytes], None] | None) -> bytes:
        """Opcodes to put before a payload. `send` gives the host safepickle, under a file name."""
        reducers = [(_outline(entry), self._dump_entry(entry)) for entry in default_registry]
        if self._received is not None:
            settings = self._received._replace(reducers=reducers)
        else:
            name = None
            if send is not None:
                name, archive = packing.archive()
                send(name, archive)
            settings = Settings(_THIS_PROGRAM, self._job(), next(self._serials), name, reducers)
        return preface(_Start(self.name, settings))

    def arrive(self, *values: Any) -> None:
        """What a preamble runs. A driver loads its own broadcasts, and any job another's actors."""
        settings, last = Settings(*values), self._received
        if settings.driver == _THIS_PROGRAM or settings.job != self._job():
            return
        if last is not None and last.driver == settings.driver and last.serial > settings.serial:
            return
        activation.turn_on(self.name)
        if last is None or last.reducers != settings.reducers:
            self._register([_load_entry(*reducer) for reducer in settings.reducers])
        self._received = settings

    def _register(self, entries: list[Entry]) -> None:
        for entry in self._registered:
            if entry in list(default_registry):
                default_registry.unregister(entry.target, purpose=entry.purpose)
        for entry in entries:
            default_registry.register(**entry._asdict())
        self._registered = entries

    def _dump_entry(self, entry: Entry) -> bytes:
        payload, error = attempt(self.dumps, entry)
        return (
            self.dumps(_refusing(_outline(entry), error))
            if error is not None
            else cast(bytes, payload)
        )


@contextlib.contextmanager
def unpatched() -> Iterator[None]:
    """Within this, the hosts' picklers write for a reader that knows nothing of ours."""
    token = _is_hosts_own.set(True)
    try:
        yield
    finally:
        _is_hosts_own.reset(token)


class _ClusterHost(CloudpickleHost):
    """Also sends the modules that `patch` was told to send."""

    takes_all_buffers = True

    def __init__(self, cls: type, cluster: Cluster) -> None:
        self._cluster = cluster
        super().__init__(cls, to_process=True)

    @property
    def by_value(self) -> ByValue:  # type: ignore[override]
        return None if self._cluster.by_value is None else ()  # the destination has the choice

    def stands_back(self) -> bool:
        return _is_hosts_own.get()

    def destination(self, pickler: object) -> WithModules:
        cluster = self._cluster
        return WithModules(self.peer, None if cluster.by_value is None else cluster.sends)


class _Start:
    """Loads as a call of `start.start`, and names nothing of ours."""

    def __init__(self, host: str, settings: Settings) -> None:
        self.arguments = host, settings.archive, tuple(settings)

    def __reduce__(self) -> tuple[Any, ...]:
        return exec, (_start_source(), {"__name__": __name__, "arguments": self.arguments})


@functools.cache
def _start_source() -> str:
    return f"{inspect.getsource(start)}\nstart(*arguments)"


def _outline(entry: Entry) -> tuple[str, bool, Purpose, bool]:
    target: Target = entry.target
    name = target if isinstance(target, str) else f"{target.__module__}.{target.__qualname__}"
    return name, entry.subclasses, entry.purpose, entry.over_hooks


def _load_entry(outline: tuple[str, bool, Purpose, bool], payload: bytes) -> Entry:
    entry, error = attempt(pickle.loads, payload)
    return cast(Entry, entry) if error is None else _refusing(outline, error)


def _refusing(outline: tuple[str, bool, Purpose, bool], error: Exception) -> Entry:
    """Stands for a reducer that cannot travel, so that only the tasks that need it hear of that."""
    reason = f"the reducer registered for it could not be sent to this worker: {error!r}"
    return Entry(outline[0], functools.partial(_refuse, reason), *outline[1:])


def _refuse(reason: str, obj: object) -> NoReturn:
    raise UnpicklableError(reason)
