"""Keeping the workers' `__main__` globals in step with the parent's.

At each call the parent pickles the globals that the task's code can reach, and compares digests.
Those that changed form a new edition, with any that hold them or that they hold, so that they still
share their parts. A worker takes a global only from an edition other than the one that it has, and
so keeps its own changes.
"""

from __future__ import annotations

import dis
import threading
from collections.abc import Callable, Iterator, Mapping
from types import CodeType
from typing import Any, NamedTuple

from safepickle.errors import UnpicklableError
from safepickle.pool.payloads import Payload, pack
from safepickle.pool.remote_errors import rerooted
from safepickle.pool.sessions import (
    TaskSession,
    Variables,
    main_variables,
    measure,
    parts_among_globals,
)
from safepickle.pool.tasks import SharedPayload
from safepickle.rebuild.constants import is_constant
from safepickle.reducers.calls import Call

# A forked worker keeps its own copy of a larger global: not copying it is why users ask for fork.
_LARGEST_RESENT = 8 << 20
_DELETED: Any = object()
_HAS_HANDLES = "it holds a connection or shared memory; pass it in initargs, or as an argument"

# Each edition's serial number, with the names to take from it. A name has a digest if the parent
# has not rebound it since the pool began.
UpdateList = list[tuple[int, dict[str, bytes | None]]]


class _Look(NamedTuple):
    value: Any
    digest: bytes
    parts: frozenset[str] = frozenset()  # the globals that it holds


class Version(NamedTuple):
    look: _Look
    edition: SharedPayload
    is_original: bool


class Publisher:
    """The parent's side."""

    def __init__(self, share: Callable[[Payload], SharedPayload], forked: bool) -> None:
        self._share = share
        self._forked = forked
        self._lock = threading.RLock()
        self._versions: dict[str, Version] = {}
        self._original_ids = {name: id(value) for name, value in list(main_variables().items())}
        self._pinned = list(main_variables().values()) if forked else []  # so ids are not reused
        self._inherited: set[str] = set()
        self._set_by_initializer: set[str] = set()

    def publish(
        self, context: TaskSession, known: Mapping[str, Any], initializing: bool = False
    ) -> dict[str, Version | None]:
        """The versions of what `context` needs beyond `known`, with what they need before them.

        The classes that they hold are added to the context's.
        """
        with self._lock:
            survey = _Survey(self, context, known)
            if initializing:
                for func in context.functions:
                    self._set_by_initializer.update(_stored_names(func.__code__))
            for name, error in survey.failures.items():
                if name not in self._set_by_initializer and not (initializing and self._forked):
                    raise rerooted(error, name, f"{name} is a global that the task's code uses")
            self._issue(self._news(survey.looks))
            versions = {name: self._versions[name] for name in survey.looks}
        return {**dict.fromkeys(survey.seen - versions.keys()), **versions}

    def look(self, name: str, variables: Variables, context: TaskSession) -> _Look | None:
        """None for a global that is not to be sent."""
        value = variables.get(name, _DELETED)
        version = self._versions.get(name)
        if value is _DELETED:
            return version and _Look(value, b"")
        if version is not None and version.look.value is value and is_constant(value):
            return version.look
        inherited = self._forked and version is None and self._is_original(name, value)
        if inherited and name in self._inherited:
            return None
        context.refuses_views = True
        try:
            digest, size = measure(value, context)
            if context.has_handles:
                raise UnpicklableError(f"cannot pickle {name}: {_HAS_HANDLES}")
            if not inherited or size <= _LARGEST_RESENT:
                return self._with_parts(version, _Look(value, digest), variables, context)
        except Exception:
            if not inherited:
                raise
        self._inherited.add(name)
        return None

    def _with_parts(
        self, version: Version | None, look: _Look, variables: Variables, context: TaskSession
    ) -> _Look:
        if version is not None and not _differ(version.look, look):
            look = version.look
        elif not is_constant(look.value):
            look = look._replace(parts=parts_among_globals(look.value, variables))
        context.needs.update(dict.fromkeys(sorted(look.parts), variables))
        return look

    def _is_original(self, name: str, value: Any) -> bool:
        return self._original_ids.get(name) == id(value)

    def _news(self, looks: dict[str, _Look]) -> dict[str, _Look]:
        old = self._versions
        names = [n for n, look in looks.items() if n not in old or _differ(old[n].look, look)]
        if not names:
            return {}
        known = {n: version.look for n, version in old.items() if n not in looks} | looks
        news = set(names)
        for name in names:  # it grows
            holders = {other for other, look in known.items() if name in look.parts}
            related = (holders | (known[name].parts & known.keys())) - news
            names += related
            news |= related
        return {name: look for name, look in known.items() if name in news}

    def _issue(self, looks: dict[str, _Look]) -> None:
        if not looks:
            return
        steps = [
            Call(assign, name) if look.value is _DELETED else Call(assign, name, look.value)
            for name, look in looks.items()
        ]
        edition = self._share(pack(steps, TaskSession()))
        for name, look in looks.items():
            is_original = name not in self._versions and self._is_original(name, look.value)
            self._versions[name] = Version(look, edition, is_original)

    def close(self) -> None:
        self._versions, self._pinned = {}, []


def _differ(old: _Look, new: _Look) -> bool:
    return old.value is not new.value or old.digest != new.digest


class _Survey:
    """Follows globals to the globals that they need."""

    def __init__(self, publisher: Publisher, root: TaskSession, known: Mapping[str, Any]) -> None:
        self.looks: dict[str, _Look] = {}
        self.failures: dict[str, Exception] = {}
        self.seen: set[str] = set()
        trail: list[tuple[str, _Look | None, Iterator[tuple[str, Variables]]]]
        trail = [("", None, iter(root.needs.items()))]
        while trail:
            for name, variables in trail[-1][2]:
                if name not in self.seen and name not in known:
                    trail.append(self._visit(publisher, name, variables, root))
                    break
            else:
                name, look, _ = trail.pop()
                if look is not None:
                    self.looks[name] = look

    def _visit(
        self, publisher: Publisher, name: str, variables: Variables, root: TaskSession
    ) -> tuple[str, _Look | None, Iterator[tuple[str, Variables]]]:
        self.seen.add(name)
        context, look = TaskSession(), None
        try:
            look = publisher.look(name, variables, context)
        except Exception as error:
            self.failures[name] = error
        root.functions += context.functions
        root.classes.update(context.classes)
        return name, look, iter(context.needs.items())


def _stored_names(code: CodeType) -> Iterator[str]:
    yield from (i.argval for i in dis.get_instructions(code) if i.opname == "STORE_GLOBAL")
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _stored_names(constant)


def update_list(versions: Mapping[str, Version | None]) -> UpdateList:
    """An edition takes the place of its last name, so that what it needs is loaded before it."""
    names: dict[int, dict[str, bytes | None]] = {}
    for name, version in versions.items():
        if version is not None:
            serial = version.edition.serial
            names[serial] = names.pop(serial, {})
            names[serial][name] = version.look.digest if version.is_original else None
    return list(names.items())


class Subscriber:
    """A worker's side."""

    wanted: Mapping[str, Any] = {}  # of the edition that is being loaded

    def __init__(self) -> None:
        self._editions: dict[str, int] = {}
        self.set_by_initializer: set[str] = set()

    def assume(self, editions: UpdateList) -> None:
        """These came with the fork."""
        self._editions.update({name: serial for serial, names in editions for name in names})

    def update(self, editions: UpdateList, payloads: Mapping[int, Payload]) -> None:
        for serial, names in editions:
            Subscriber.wanted = {
                name: digest
                for name, digest in names.items()
                if self._editions.get(name) != serial and not self._keeps_own(name, digest)
            }
            if Subscriber.wanted:
                payloads[serial].load(may_map=True)
            self._editions.update(dict.fromkeys(names, serial))

    def _keeps_own(self, name: str, digest: bytes | None) -> bool:
        """Whether a global that arrives for the first time brings no news."""
        if digest is None or name in self._editions or name not in main_variables():
            return False
        if name in self.set_by_initializer:
            return True
        try:
            return measure(main_variables()[name], TaskSession())[0] == digest
        except Exception:  # the parent's could be pickled, so a task has put this one here
            return True


def assign(name: str, *value: Any) -> None:
    """Called from within the load, since the next global's `__setstate__` may use this one."""
    if name in Subscriber.wanted:
        if value:
            main_variables()[name] = value[0]
        else:
            main_variables().pop(name, None)
