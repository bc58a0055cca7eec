"""Whose class an object gets, when its class came by value: the loader's, or the saved one.

By default a later run of the same script gets its own, as with pickle. Any other loader gets the
saved class, unless it has one that is the same in code and data. A copy is never changed by a later
load, so each snapshot of a class is a class of its own.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import itertools
import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

from safepickle.introspect.script_identity import Script, is_later_run, running_script
from safepickle.loading import class_warnings
from safepickle.loading.finder import Finder
from safepickle.loading.opcodes import Name
from safepickle.rebuild import classes, enums, functions, registrations, source, tracking
from safepickle.rebuild.classes import IN_ITS_MODULE
from safepickle.rebuild.definition import definition, functions_in
from safepickle.reducers.definitions.snapshots import UNNAMED, Describer, Digests, Snapshot

_MAKERS = classes.bare_class, classes.stated_class, enums.bare_enum
_FILLERS = (
    *(classes.attach, classes.fill_class, enums.fill_enum, registrations.fill_and_register),
    *(source.fill_dataclass, source.fill_named_tuple),
)
# The copies that this process has made, by their class's key and their snapshot's digest.
_copies: weakref.WeakValueDictionary[tuple[str, bytes], type] = weakref.WeakValueDictionary()
# The globals of each copy as its load left them.
_arrived: weakref.WeakKeyDictionary[type, Digests] = weakref.WeakKeyDictionary()


class ClassChooser:
    """Stands between a payload and the functions that make and fill its classes."""

    def __init__(self, choice: str, finder: Finder | None) -> None:
        self._classes = choice
        self._finder = finder
        self._replacements: dict[int, type] = {}
        self._describer = Describer()
        self._made: list[tuple[type, str, Snapshot]] = []  # the copies that later loads may use
        self._alike: dict[int, Digests] = {}  # the variables of each class that needed no copy
        self._shared: list[tuple[dict[str, Any], dict[str, Any], Digests]] = []
        self._other_variables: dict[str, None] = {}  # that the loader's classes see otherwise
        self._resumed: dict[int, tuple[type, dict[str, Any]]] = {}  # with their saved attributes
        self._namesakes: list[tuple[type, type]] = []  # the payload's class, and the loader's
        self._unread: list[tuple[type, dict[str, Any]]] = []  # saved attributes, for `_methods`
        # By address, each method of a class that was replaced, with the new class and its name.
        self._methods: dict[int, tuple[object, type, str]] = {}

    def intercept(self, found: Any) -> Any:
        """What the payload gets in place of a function of rebuild/."""
        if found is functions.method:
            return self._bind
        if found in _MAKERS:
            return functools.partial(self._make, found)
        return functools.partial(self._fill, found) if found in _FILLERS else found

    def _make(self, make: Callable[..., type], *arguments: Any) -> type:
        meta, _, bases, body, key, digest, *_ = arguments
        name = Name(str(body.get("__module__")), body["__qualname__"])
        chosen = self._renamed(name)
        own = _own_class(name, may_import=False)
        if id(own) in map(id, bases):  # as `sessionmaker` makes: it is no older form of its base
            own = None
        elif chosen is None and self._classes == "current":
            chosen = _own_class(name, may_import=True)
        snapshot = Snapshot(*digest) if isinstance(digest, tuple) else None
        if chosen is None and snapshot is not None:
            chosen = self._standing_for(snapshot, key.partition("/")[0], bases, own)
        if chosen is not None:
            self._replacements[id(chosen)] = chosen
            return chosen
        if digest in (None, IN_ITS_MODULE) or (snapshot is None and self._classes != "saved"):
            return self._without_snapshot(make(*arguments), digest, own)
        key = key.partition("/")[0]
        is_private = self._classes == "saved" and (snapshot is None or bool(snapshot.variables))
        own_key = f"{key}/{os.urandom(8).hex()}" if is_private or tracking.find(key) else key
        made = make(meta, arguments[1], bases, body, own_key, None, *arguments[6:])
        if snapshot is not None and not is_private:
            self._made.append((made, key, snapshot))
        if own is not None and self._classes == "warn" and _may_have_moved(snapshot):
            self._namesakes.append((made, own))
        return made

    def _standing_for(
        self, saved: Snapshot, key: str, bases: tuple[type, ...], own: type | None
    ) -> type | None:
        """A class of this process that the saved objects are to have, if there is one."""
        tracked = tracking.find(key)
        if self._classes == "saved" and saved.variables:  # the loader's may change at any time
            return None
        if self._classes != "saved":
            # A class that has the payload's key is from the same run, as in a forked child.
            script = Script(*saved.script) if saved.script and own is not tracked else None
            if own is not None and script and is_later_run(script):
                self._resumed.setdefault(id(own), (own, {}))
                return self._compared(own, saved)
            if tracked is not None and not tracking.copy_record(tracked):  # it has come home
                return self._compared(tracked, saved)
        alike = self._alike_class(saved, key, bases, (own, tracked))
        if alike is not None and saved.variables:
            self._alike[id(alike)] = saved.variables
        return alike

    def _alike_class(
        self, saved: Snapshot, key: str, bases: tuple[type, ...], others: tuple[type | None, ...]
    ) -> type | None:
        """One of `others`, or an earlier copy, that is the saved class in code and data."""
        copy = _copies.get((key, saved.whole))
        for cls in others:
            if cls is not None and cls is not copy and self._is_same(cls, bases, saved):
                return cls
        if copy is not None and copy.__bases__ == bases:
            return copy if self._globals_of(copy, saved) == _arrived.get(copy, {}) else None
        return None

    def _is_same(self, cls: type, bases: tuple[type, ...], saved: Snapshot) -> bool:
        if cls.__bases__ != bases:
            return False
        own = self._describer.snapshot_of(cls, lambda name, _: name in saved.variables)
        return own.whole == saved.whole

    def _globals_of(self, copy: type, saved: Snapshot) -> Digests:
        """Class attributes are left out: what a process does to those stays, as with pickle."""
        names = {name for name in saved.variables if "." not in name}
        return self._describer.reach(copy, lambda name, _: name in names).variables if names else {}

    def _compared(self, cls: type, saved: Snapshot) -> type:
        """`cls`, once the saved variables that are otherwise here have been noted."""
        if not saved.variables:
            return cls
        variables = getattr(sys.modules.get(cls.__module__), "__dict__", {})
        reached = self._describer.reach(cls, lambda name, _: name in saved.variables).variables
        for name, digest in saved.variables.items():
            own = reached.get(name)
            if own is None and name in variables:  # the mended code has no more use for it
                own = self._describer.read(variables[name]).digest
            if own != digest and name != UNNAMED:
                self._other_variables[name] = None
        return cls

    def _without_snapshot(self, made: type, digest: bytes | None, own: type | None) -> type:
        """A class from a host's pickler or from release 0.1, which does not say whose it is."""
        if own is None or own is made or self._classes != "warn" or digest == IN_ITS_MODULE:
            return made
        is_alike = type(own) is type(made) and own.__bases__ == made.__bases__
        if is_alike and digest and definition(own) == digest:
            self._replacements[id(own)] = own  # its statement was run again, in this process
            return own
        self._namesakes.append((made, own))
        return made

    def _fill(self, fill: Callable[..., None], cls: type, state: Any, *more: Any) -> None:
        if id(cls) not in self._replacements:
            return fill(cls, state, *more)
        attributes = _attributes_in(state)
        self._unread.append((cls, attributes))
        if id(cls) in self._resumed:
            self._resumed[id(cls)][1].update(attributes)
        if names := self._alike.get(id(cls)):
            for name, value in attributes.items():
                pairs = zip(functions_in(value), functions_in(vars(cls).get(name)), strict=False)
                self._shared += (
                    (saved.__globals__, own.__globals__, names) for saved, own in pairs
                )

    def _bind(self, func: Any, instance: Any) -> object:
        """Bind a method. That of a replaced class is taken from the new class, as by pickle."""
        for cls, attributes in self._unread:  # few payloads have a bound method
            for name, value in attributes.items():
                method = value.__func__ if isinstance(value, classmethod) else value
                self._methods.setdefault(id(method), (method, cls, name))
        self._unread.clear()
        if id(func) not in self._methods:
            return functions.method(func, instance)
        _, cls, name = self._methods[id(func)]
        getattr(cls, name)  # for its error, if the method is gone
        found = inspect.getattr_static(cls, name)
        is_of_class = isinstance(found, classmethod) and isinstance(instance, type)
        bind = getattr(type(found), "__get__", None)
        if bind is None:
            return found
        return bind(found, None, instance) if is_of_class else bind(found, instance, type(instance))

    def _renamed(self, name: Name) -> type | None:
        if self._finder is None:
            return None
        new = self._finder.renamed(name)
        if self._finder.renames_exactly(name):  # perhaps to the loader's class of the same name
            return self._finder.look_up(new)  # type: ignore[no-any-return]
        return None if new == name else _own_class(new, may_import=True, finder=self._finder)

    def finish(self) -> None:
        """Offer the new copies, which are now whole, to later loads, and warn of what differs."""
        # A global that the payload's other code shared with a class's methods is still shared.
        while self._shared:
            saved_globals, own_globals, names = self._shared.pop()
            saved_globals.update({n: own_globals[n] for n in names if n in own_globals})
        made, self._made = self._made, []
        if made:
            self._describer = Describer()  # the load may have changed what it has read
        for copy, key, saved in made:
            if variables := self._globals_of(copy, saved):
                _arrived[copy] = variables
            _copies[key, saved.whole] = copy
        self._describer = Describer()  # and the program may, before this unpickler's next load
        differing, self._other_variables = self._other_variables, {}
        pairs, self._namesakes = self._namesakes, []
        if self._resumed:
            differing.update(dict.fromkeys(class_warnings.other_settings(self._resumed.values())))
            self._resumed = {}
        if differing:
            class_warnings.warn_of_values(differing)
        if pairs:
            class_warnings.warn_of_code(pairs)


def _may_have_moved(snapshot: Snapshot | None) -> bool:
    """Whether a class is from a script of this one's name in another folder, perhaps this one."""
    if snapshot is None or snapshot.script is None:
        return False
    saved, own = Script(*snapshot.script), running_script()
    return saved.name == own.name and saved.path != own.path


def _attributes_in(state: object) -> dict[str, Any]:
    """The class attributes in a filler's state. They come first, perhaps in a nested state."""
    while isinstance(state, tuple):
        state = next(itertools.filterfalse(callable, state), None)
    return state if isinstance(state, dict) else {}


def _own_class(name: Name, may_import: bool, finder: Finder | None = None) -> type | None:
    found: Any = finder.objects.get(name.module) if finder else None
    found = found or sys.modules.get(name.module)
    if found is None and may_import:
        try:
            found = importlib.import_module(name.module)
        except ModuleNotFoundError as error:
            if not f"{name.module}.".startswith(f"{error.name}."):
                raise
    for part in name.qualname.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None
