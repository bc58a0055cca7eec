"""Keeping the `__main__` globals of a pool's workers in step with the parent's.

At each call the parent pickles the globals that the task's code can reach, and compares digests.
Those that changed form a new edition, with any that hold them or that they hold, so that they still
share their parts. A worker takes a global only from an edition other than the one that it has, and
so keeps its own changes. It never takes one that its initializer set or changed.

Code that holds no mutable data is not pickled again: a `CodeWatch` tells that it is the same.
"""

from __future__ import annotations

import collections
import hashlib
import logging
import operator
import pickle
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from types import BuiltinFunctionType, ModuleType, SimpleNamespace
from typing import Any, ClassVar, NamedTuple, Protocol

from safepickle.dumping.context import DumpContext
from safepickle.dumping.driver import dump_chunks
from safepickle.dumping.pickler import Pickler
from safepickle.errors import raised_by_signal_handler
from safepickle.rebuild.constants import is_constant
from safepickle.reducers.calls import Call
from safepickle.reducers.context import Variables
from safepickle.script.code_watch import CodeWatch
from safepickle.script.namespace import (
    assigned_globals,
    closure,
    is_definition,
    main_variables,
    script_functions,
)
from safepickle.script.pool_worker import ToWorker

# A forked worker keeps its own copy of a larger global: not copying it is why users ask for fork.
_LARGEST_RESENT = 8 << 20
_NOTABLE_SECONDS = 1.0
_DELETED: Any = object()

# Each edition's serial number, with the names to take from it. A name has a digest if a forked
# worker may have inherited that very value.
UpdateList = list[tuple[int, dict[str, bytes | None]]]
ContextFactory = Callable[[ToWorker], DumpContext]


class Edition(Protocol):
    """A payload that binds some globals, which the pool sends once to each worker."""

    serial: int


class GlobalRefused(Exception):
    """A global that a task needs cannot be pickled. The arguments are its name and the error."""


class _State(NamedTuple):
    """A global as the parent found it."""

    value: object
    digest: bytes
    parts: frozenset[str] = frozenset()  # the globals that it holds


class Version(NamedTuple):
    """A global as it was last sent."""

    state: _State
    edition: Edition
    is_inherited: bool


class _Unchanged(NamedTuple):
    """What pickling a global found, which holds for as long as its watch sees no change."""

    state: _State
    watch: CodeWatch
    seen: ToWorker
    packages: list[object]

    def holds(self) -> bool:
        packages = _packages_and_names(self.seen)
        return all(map(operator.is_, packages, self.packages)) and self.watch.is_unchanged()


class Publisher:
    """The parent's side. `issue` makes an edition of a list of calls.

    Without `syncs_data`, a change in place to data is not looked for.
    """

    def __init__(
        self,
        new_context: ContextFactory,
        issue: Callable[[object], Edition],
        forked: bool,
        syncs_data: bool,
    ) -> None:
        self._new_context, self._issue = new_context, issue
        self._forked, self._syncs_data = forked, syncs_data
        self._unchanged: dict[str, _Unchanged] = {}
        self._seconds: dict[str, float] | None = collections.defaultdict(float)
        self._first_look = 0.0
        self._edition_count = 0
        self.stand_in: Callable[[object], object] = lambda value: value  # what goes in its place
        self._lock = threading.RLock()
        self._versions: dict[str, Version] = {}
        self._inherited = main_variables().copy() if forked else {}
        self._never_sent: set[str] = set()
        self._set_by_initializer: set[str] = set()
        for value in self._inherited.values():
            if type(value) is object:  # the worker's own then stands for this sentinel
                new_context(ToWorker()).reduce(value)

    def publish(
        self, task: ToWorker, known: Mapping[str, object], initializing: bool = False
    ) -> dict[str, Version | None]:
        """The versions of what a task needs beyond `known`, each after what that one needs.

        The classes that they hold are added to the task's.
        """
        homes = dict(task.needs)
        states: dict[str, _State | None] = {}
        failures: dict[str, Exception] = {}

        def visit(name: str) -> Iterable[str]:
            if name in known:
                return ()
            kept, seen = self._unchanged.get(name), ToWorker()
            value = homes[name].get(name, _DELETED)
            try:
                if kept and kept.state.value is value and kept.holds():
                    states[name], seen = kept.state, kept.seen
                else:
                    states[name] = self._look(name, homes[name], seen)
            except Exception as error:
                if raised_by_signal_handler(error):
                    raise
                failures[name] = error
            task.functions += seen.functions
            task.classes.update(seen.classes)
            for needed, variables in seen.needs.items():
                homes.setdefault(needed, variables)
            return seen.needs

        with self._lock:
            names = [name for name in closure(task.needs, visit) if name not in known]
            for func in task.functions if initializing else ():
                self._set_by_initializer |= assigned_globals(func.__code__)
            for name, failure in failures.items():
                if name not in self._set_by_initializer and not (initializing and self._forked):
                    raise GlobalRefused(name, failure)
            found = {name: state for name in names if (state := states.get(name))}
            self._send(self._news(found))
            return {name: self._versions[name] if name in found else None for name in names}

    def watch(self, versions: Mapping[str, Version | None]) -> Callable[[], bool] | None:
        """A quick test that these versions are still the script's globals, if there can be one."""
        variables, names = main_variables(), list(versions)
        states, watches = [], []
        with self._lock:
            for name, version in versions.items():
                states.append(version.state.value if version else _DELETED)
                kept = self._unchanged.get(name)
                if kept and version and kept.state is version.state and kept.holds():
                    watches.append(kept.watch)
                elif states[-1] is not _DELETED or name in variables:
                    return None
            if any(self._versions.get(name) is not version for name, version in versions.items()):
                return None
            watch, count = CodeWatch.of_all(watches), self._edition_count
        absent = [_DELETED] * len(names)
        return lambda: (
            count == self._edition_count
            and all(map(operator.is_, map(variables.get, names, absent), states))
            and watch.is_unchanged()
        )

    def _look(self, name: str, variables: Variables, seen: ToWorker) -> _State | None:
        """None for a global that is not to be sent."""
        self._unchanged.pop(name, None)
        value = variables.get(name, _DELETED)
        version = self._versions.get(name)
        if value is _DELETED:
            return version and _State(value, b"")
        inherited = version is None and self._inherited.get(name, _DELETED) is value
        if inherited and name in self._never_sent:
            return None
        started, context = time.perf_counter(), self._new_context(seen)
        watch = CodeWatch.of(value, context, not self._syncs_data)  # first, so it misses nothing
        try:
            digest, size = measure(value, context)
        except Exception as error:
            if not inherited or raised_by_signal_handler(error):
                raise
            size = _LARGEST_RESENT + 1
        if inherited and size > _LARGEST_RESENT:
            self._never_sent.add(name)
            return None
        state = _State(value, digest)
        if version is not None and not _differ(version.state, state):
            state = version.state
        elif not is_constant(value):
            state = state._replace(parts=self._parts(value, variables))
        seen.needs.update(dict.fromkeys(sorted(state.parts), variables))
        if watch is not None:
            self._unchanged[name] = _Unchanged(state, watch, seen, _packages_and_names(seen))
        elif version is not None and state is version.state:
            self._note_wasted(name, started)
        return state

    def _note_wasted(self, name: str, started: float) -> None:
        """Say once if most of the time goes into finding that globals have not changed."""
        seconds, now = self._seconds, time.perf_counter()
        if seconds is None:
            return
        self._first_look = self._first_look or started
        seconds[name] += now - started
        if sum(seconds.values()) > max(_NOTABLE_SECONDS, (now - self._first_look) / 2):
            self._seconds = None
            logging.getLogger("safepickle.pool").warning(
                "most of this pool's time goes into checking whether the global %r has changed; "
                "pass sync_globals=False to send it only when it is rebound, or use map",
                max(seconds, key=seconds.__getitem__),
            )

    def _parts(self, value: object, variables: Variables) -> frozenset[str]:
        """The names of the mutable globals that a value's pickle holds, its own among them."""
        met: list[object] = []

        class Recorder(Pickler):
            persistent_id = staticmethod(met.append)  # C calls it for every object, at C's speed

        sink: Any = SimpleNamespace(write=id)
        recorder = Recorder(sink, 5, buffer_callback=lambda _: False)
        recorder.dump_context = self._new_context(ToWorker())
        recorder.dump(value)
        data = {name: id(value) for name, value in list(variables.items()) if _is_data(value)}
        found = set(data.values()).intersection(map(id, met))
        return frozenset(name for name, address in data.items() if address in found)

    def _news(self, states: dict[str, _State]) -> dict[str, _State]:
        old = self._versions
        names = [n for n, state in states.items() if n not in old or _differ(old[n].state, state)]
        if not names:
            return {}
        known = {n: version.state for n, version in old.items() if n not in states} | states
        news = set(names)
        for name in names:  # it grows
            holders = {other for other, state in known.items() if name in state.parts}
            related = (holders | (known[name].parts & known.keys())) - news
            names += related
            news |= related
        return {name: state for name, state in known.items() if name in news}

    def _send(self, states: dict[str, _State]) -> None:
        steps = [
            Call(assign, name)
            if state.value is _DELETED
            else Call(assign, name, self.stand_in(state.value))
            for name, state in states.items()
        ]
        edition: Any = steps and self._issue(steps)
        self._edition_count += bool(steps)
        for name, state in states.items():
            is_original = self._inherited.get(name, _DELETED) is state.value
            self._versions[name] = Version(
                state, edition, is_original and name not in self._versions
            )

    def close(self) -> None:
        self._versions, self._inherited, self._unchanged = {}, {}, {}


def _packages_and_names(seen: ToWorker) -> list[object]:
    """The globals that decide which submodules a function's pickle imports."""
    values = [variables.get(name) for name, variables in seen.needs.items()]
    return [value if issubclass(type(value), (ModuleType, str)) else None for value in values]


def _differ(old: _State, new: _State) -> bool:
    return old.value is not new.value or old.digest != new.digest


def _is_data(value: object) -> bool:
    is_code = is_definition(value) or issubclass(type(value), (BuiltinFunctionType, ModuleType))
    return not (is_code or is_constant(value))


def measure(value: object, context: DumpContext) -> tuple[bytes, int]:
    """The digest and size of a value's pickle. Arrays are read where they lie."""
    pieces: list[pickle.PickleBuffer] = []
    pieces += dump_chunks(value, context, pieces.append)
    views = [pickle.PickleBuffer(piece).raw() for piece in pieces]
    digest = hashlib.sha256()
    for view in views:
        digest.update(view)
    return digest.digest(), sum(map(len, views))


def update_list(versions: Mapping[str, Version | None]) -> UpdateList:
    """An edition takes the place of its last name, so that what it needs is loaded before it."""
    names: dict[int, dict[str, bytes | None]] = {}
    for name, version in versions.items():
        if version is not None:
            serial = version.edition.serial
            names[serial] = names.pop(serial, {})
            names[serial][name] = version.state.digest if version.is_inherited else None
    return list(names.items())


class Subscriber:
    """A worker's side."""

    wanted: frozenset[str] = frozenset()  # of the edition that is being loaded
    lent: ClassVar[list[str]] = []  # its other names, which are bound only while it loads

    def __init__(self, new_context: ContextFactory) -> None:
        self._new_context = new_context
        self._editions: dict[str, int] = {}
        self._own: set[str] = set()

    def assume(self, editions: UpdateList) -> None:
        """These came with the fork."""
        self._editions.update({name: serial for serial, names in editions for name in names})

    def initialize(self, initializer: Callable[..., object], arguments: Iterable[object]) -> None:
        """Run it, and note the globals that it sets or changes."""
        before = main_variables().copy()
        digests = {n: self._digest(n) for n in self._editions if _is_data(before.get(n))}
        initializer(*arguments)
        after = main_variables().copy()
        self._own = {
            n for n in before | after if before.get(n, _DELETED) is not after.get(n, _DELETED)
        }
        for func in script_functions(getattr(initializer, "func", initializer)):  # of a partial
            self._own |= assigned_globals(func.__code__) & after.keys()  # even to the same value
        self._own |= {n for n in digests.keys() - self._own if self._digest(n) != digests[n]}

    def update(self, editions: UpdateList, load: Callable[[int], object]) -> None:
        for serial, names in editions:
            Subscriber.wanted = frozenset(
                name for name, digest in names.items() if self._is_news(name, serial, digest)
            )
            if Subscriber.wanted:
                try:
                    load(serial)
                finally:
                    while Subscriber.lent:
                        main_variables().pop(Subscriber.lent.pop(), None)
            self._editions.update(dict.fromkeys(names, serial))

    def _is_news(self, name: str, serial: int, digest: bytes | None) -> bool:
        if name in self._own or self._editions.get(name) == serial:
            return False
        if digest is None or name in self._editions or name not in main_variables():
            return True
        # The parent's could be pickled. If this one cannot, a task has made it the worker's.
        return self._digest(name) not in (digest, None)

    def _digest(self, name: str) -> bytes | None:
        try:
            return measure(main_variables()[name], self._new_context(ToWorker()))[0]
        except Exception:  # such as a connection, which is an answer here and no fault
            return None


def assign(name: str, *value: object) -> None:
    """Called from within the load, since the next global's `__setstate__` may use this one."""
    if name in Subscriber.wanted:
        if value:
            main_variables()[name] = value[0]
        else:
            main_variables().pop(name, None)
    elif value and name not in main_variables():
        main_variables()[name] = value[0]
        Subscriber.lent.append(name)
