"""In a child: taking the globals that a message offers, and putting the child's own back.

They are bound in the script's real globals, so a task and all that it calls see the same values.
A pool's worker gets its own back before its next task. Any other process keeps them.
"""

from __future__ import annotations

import contextvars
import os
import pickle
import sys
from collections.abc import Callable
from types import GetSetDescriptorType, MemberDescriptorType
from typing import TYPE_CHECKING, Any, NamedTuple

from safepickle.errors import LoadError, raised_by_signal_handler
from safepickle.hosts.children import needs, own_globals
from safepickle.hosts.children.needs import Place
from safepickle.imports import lazy_module
from safepickle.pool.worker.daemons import starters
from safepickle.rebuild import script
from safepickle.rebuild.constants import CLASS_MACHINERY

if TYPE_CHECKING:
    from safepickle.rebuild import definition as definitions
    from safepickle.script import namespace, own_parts
else:
    own_parts = lazy_module("script.own_parts")
    definitions = lazy_module("rebuild.definition")
    namespace = lazy_module("script.namespace")

_ABSENT: Any = object()
_EDITIONS_KEPT = 4
_LAYOUT = (GetSetDescriptorType, MemberDescriptorType)
_BOOKKEEPING = CLASS_MACHINERY.union(
    {"__module__", "__doc__", "__slots__", "__orig_bases__", "__parameters__", "__annotations__"}
)


class Terms(NamedTuple):
    """What the sender says of an offer."""

    library: str
    sender: int
    is_ours: bool  # the host could not have sent the message
    is_start: bool
    needed: tuple[str, ...]  # the message is ours too if one of these is missing here
    withheld: tuple[str, ...]  # these must stay missing, unless it is ours
    names: tuple[str, ...]


class _Edition:
    """An offer that was loaded. It serves again, with what tasks did to it, until it changes."""

    def __init__(self, terms: Terms, digest: bytes, replaces: bool) -> None:
        self.terms, self.digest = terms, digest
        self.replaces = replaces  # this process's own values too, and not only missing ones
        self.values: dict[Place, object] = {}
        self.own_definitions: set[int] = set()
        self.never_finalized: list[object] = []

    def release(self) -> None:
        """What can never be freed gives up what it holds."""
        for copy in self.never_finalized:
            getattr(copy, "__dict__", {}).clear()


class _Child:
    """What this process knows of itself."""

    def __init__(self) -> None:
        self.ancestors: tuple[int, ...] | None = None  # unknown, if it started before the patch
        self.is_worker = False  # of a pool
        self.own: set[Place] = set()  # what its initializer has set, or else its own code
        self.watch: own_globals.Watch | None = None  # unless it is a worker
        self.lent: set[str] = set()  # globals that came in offers, where it had none
        self.displaced: dict[Place, object] = {}
        self.editions: dict[tuple[object, ...], _Edition] = {}
        self.current: list[_Edition] = []


_child = _Child()
_loading: contextvars.ContextVar[_Edition] = contextvars.ContextVar("loading")


def start(ancestors: tuple[int, ...], is_forked: bool) -> None:
    """Called as the process starts. What came with the Process itself stays for good."""
    global _child
    earlier, _child = _child, _Child()
    _child.ancestors = ancestors
    if not is_forked:
        _child.lent = earlier.lent
    _kept_from_finalizing.append(earlier.displaced)


_kept_from_finalizing: list[object] = []  # values that an offer has replaced for good


def watch_process(library: str, code: list[object]) -> None:
    """In a process that is no pool's worker: what `code` sets stays, whatever is offered."""
    _child.watch = own_globals.Watch(library, code)


def initialize(library: str, initializer: Callable[..., object] | None, *args: object) -> None:
    """Run a worker's initializer. What it sets stays the worker's own, whatever is offered."""
    _kept_from_finalizing.append(_child.displaced)
    _child.displaced, _child.current, _child.watch, _child.is_worker = {}, [], None, True
    if initializer is not None:
        assigned, _ = needs.assigned_by(initializer)
        watch = own_globals.Watch(library, [initializer], unwatched=assigned)
        initializer(*args)
        _child.own = watch.changed() | {(library, name) for name in assigned}
        _child.lent -= {name for owner, name in _child.own if owner == library}


def end_task() -> None:
    """In a pool's worker: the next task must find the worker as the host would have left it."""
    if not _child.current:
        return
    # A function that a task of ours has left behind still needs what only the parent had.
    stays = {place for edition in _child.current if edition.replaces for place in edition.values}
    _note_changes()
    for place, value in _child.displaced.items():
        is_lent = value is _ABSENT and isinstance(place[0], str)
        if not (is_lent and place in stays):
            _put(place, value)
            if is_lent:
                _child.lent.discard(place[1])
    _child.displaced = {}


def accept(fields: tuple[Any, ...], digest: bytes, source: bytes | str) -> None:
    """What an offer's opcodes call. `source` is its payload, or the path of that."""
    terms = Terms(*fields)
    above = _child.ancestors or (os.getppid(), *starters())  # its parent may be only a fork server
    is_below = terms.is_start or terms.sender in above
    replaces = is_below and (terms.is_ours or any(_lacks(terms.library, n) for n in terms.needed))
    if not replaces and not any(_lacks(terms.library, name) for name in terms.names):
        return
    if not _child.is_worker:  # there `end_task` does this
        _note_changes()
    if _child.watch:
        _child.own |= _child.watch.changed()
    key = replaces, terms.library, terms.names
    edition = _child.editions.pop(key, None)
    if edition is not None and edition.digest == digest:
        for place, value in list(edition.values.items()):
            _take(edition, place, value)
    else:
        if edition is not None:
            edition.release()
        edition = _Edition(terms, digest, replaces)
        _load(edition, source)
    _child.editions[key] = edition
    if len(_child.editions) > _EDITIONS_KEPT:
        _child.editions.pop(next(iter(_child.editions))).release()
    _child.current.append(edition)
    if _child.watch:
        _child.watch.reset()


def _load(edition: _Edition, source: bytes | str) -> None:
    """An error here would end a standard pool's worker, and its caller would wait for ever."""
    token = _loading.set(edition)
    try:
        if isinstance(source, str):
            with open(source, "rb") as file:
                source = file.read()
        pickle.loads(source)
    except Exception as error:
        if raised_by_signal_handler(error):
            raise
        import logging

        logging.getLogger("safepickle").exception("the globals of a task could not be loaded")
        variables = needs.script_globals(edition.terms.library)
        for name in edition.terms.names:  # a NameError is better than the child's older value
            is_data = not namespace.is_from_script(variables.get(name))
            if is_data and (edition.terms.library, name) not in edition.values:
                _take(edition, (edition.terms.library, name), _ABSENT)
    finally:
        _loading.reset(token)


def bind(name: str, value: object) -> None:
    edition = _loading.get()
    _take(edition, (edition.terms.library, name), value)


def bind_attribute(cls: type, name: str, value: object) -> None:
    edition = _loading.get()
    if edition.replaces and id(cls) in edition.own_definitions:
        _take(edition, (cls, name), value)


def drop_attributes(cls: type, but: tuple[str, ...]) -> None:
    """Remove the attributes that the parent's class does not have."""
    for name, _ in list(filter(is_class_content, vars(cls).items())):
        if name not in but:
            bind_attribute(cls, name, _ABSENT)


def is_class_content(item: tuple[str, object]) -> bool:
    """Whether an attribute of a class is a method or data, and not what Python keeps there."""
    name, value = item
    return name not in _BOOKKEEPING and type(value) not in _LAYOUT


def own_part(name: str, steps: tuple[tuple[Any, bool], ...], kind: str) -> object:
    """What this process has at a place inside one of its globals."""
    place = _loading.get().terms.library, name
    found = own_parts.follow(_child.displaced.get(place, _get(place)), steps)
    if type(found).__qualname__ != kind:
        raise LoadError(f"{name} holds a {kind} that cannot be copied, and has none here")
    return found


def _take(edition: _Edition, place: Place, value: object) -> None:
    if edition.replaces:
        is_taken = not _is_childs_own(edition, place)
    else:
        is_taken = (
            _lacks(*place) and place not in _child.own and place[1] not in edition.terms.withheld
        )
    # A task may have two offers. That of its function was made first, when it was submitted.
    if is_taken and not any(place in earlier.values for earlier in _child.current):
        edition.values[place] = value
        _displace(place, value)
    else:
        edition.values.pop(place, None)


def definition(qualname: str, shape: object, make: Any, arguments: tuple[Any, ...]) -> Any:
    """This process's function or class of that name, if it will do. Otherwise the copy."""
    edition = _loading.get()
    first, *rest = qualname.split(".")
    library = edition.terms.library
    own = None if _lacks(library, first) else needs.script_globals(library)[first]
    for name in rest:
        own = getattr(own, name, None)
    if make is None:
        own = own or script.named(qualname)
    elif own is None or (edition.replaces and (shape is None or shape_of(own) != shape)):
        return make(*arguments)
    edition.own_definitions.add(id(own))
    return own


def fill_definition(obj: object, filling: tuple[Any, Any, list[object]]) -> None:
    fill, state, _ = filling  # the last has bound the globals, by being loaded
    if id(obj) not in _loading.get().own_definitions:
        fill(obj, state)


def shape_of(definition: Any) -> object:
    """Equal for two classes if the attributes of one, put on the other, make them alike.

    What a library's metaclass has made of a class cannot be replaced, so there the code counts too.
    None is for a function, of which the copy is always used.
    """
    if not isinstance(definition, type):
        return None
    lineage = [base.__qualname__ for base in definition.__mro__]
    slots = sorted(k for k, v in vars(definition).items() if type(v) is MemberDescriptorType)
    if has_plain_metaclass(definition):
        return lineage, slots
    return lineage, slots, definitions.attribute_digests(definition), _field_names(definition)


def _field_names(cls: type) -> list[str]:
    return list(vars(cls).get("__annotations__", ()))


def has_plain_metaclass(cls: type) -> bool:
    return type(cls).__module__ in ("builtins", "abc")


def never_finalized(make: Callable[..., object], arguments: tuple[Any, ...]) -> object:
    """A copy whose `__del__` would release what the original still uses. It is never freed."""
    import ctypes

    copy = make(*arguments)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(copy))
    _loading.get().never_finalized.append(copy)
    return copy


def _lacks(library: str, name: str) -> bool:
    return name in _child.lent or name not in needs.script_globals(library)


def _is_childs_own(edition: _Edition, place: Place) -> bool:
    library, name = place
    if _child.ancestors is not None or edition.terms.is_start or not isinstance(library, str):
        return place in _child.own
    # It started before the patch, so nobody saw what its initializer did.
    setters = namespace.assignments(needs.script_globals(library))
    return not _lacks(library, name) and any(name in names for names in setters.values())


def _note_changes() -> None:
    """A task may have bound an offered name anew, which the next task of its kind is to see."""
    while _child.current:
        edition = _child.current.pop()
        for place, value in list(edition.values.items()):
            if edition.replaces:
                edition.values[place] = _get(place)
            elif _get(place) is not value:  # as unpatched, the child has it from now on
                del edition.values[place]
                _child.displaced.pop(place, None)
                _child.lent.discard(place[1])


def _displace(place: Place, value: object) -> None:
    earlier = _child.displaced.setdefault(place, _get(place))
    if earlier is _ABSENT and isinstance(place[0], str):
        _child.lent.add(place[1])
    _put(place, value)


def _get(place: Place) -> object:
    owner, name = place
    variables = needs.script_globals(owner) if isinstance(owner, str) else vars(owner)
    return variables.get(name, _ABSENT)


def _put(place: Place, value: object) -> None:
    owner, name = place
    if not isinstance(owner, str):
        if value is not _ABSENT:
            type.__setattr__(owner, name, value)
        elif name in vars(owner):
            type.__delattr__(owner, name)
        return
    earlier = _get(place)
    for variables in (script.namespace(), vars(sys.modules["__main__"])):
        if variables.get(name, _ABSENT) is not earlier:  # under spawn, it has a value of its own
            continue
        if value is _ABSENT:
            variables.pop(name, None)
        else:
            variables[name] = value
