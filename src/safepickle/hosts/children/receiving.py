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
from typing import TYPE_CHECKING, Any, NamedTuple

from safepickle.errors import raised_by_signal_handler
from safepickle.hosts.children import needs
from safepickle.hosts.children.needs import Place
from safepickle.imports import lazy_module
from safepickle.rebuild import script

if TYPE_CHECKING:
    from safepickle.hosts.children import initializers
    from safepickle.rebuild import bytecode
    from safepickle.script import namespace
else:
    initializers = lazy_module("hosts.children.initializers")
    bytecode = lazy_module("rebuild.bytecode")
    namespace = lazy_module("script.namespace")

_ABSENT: Any = object()
_EDITIONS_KEPT = 4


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
        self.at_start: dict[str, int] = {}  # the id of each global
        self.set_by_initializer: set[Place] | None = None  # in a pool's worker
        self.lent: set[str] = set()  # globals that came in offers, where it had none
        self.displaced: dict[Place, object] = {}
        self.editions: dict[tuple[object, ...], _Edition] = {}
        self.current: list[_Edition] = []


_child = _Child()
_loading: contextvars.ContextVar[_Edition] = contextvars.ContextVar("loading")


def start(library: str, ancestors: tuple[int, ...], is_forked: bool) -> None:
    """Called as the process starts. What came with the Process itself stays for good."""
    global _child
    earlier, _child = _child, _Child()
    _child.ancestors = ancestors
    _child.at_start = {k: id(v) for k, v in needs.script_globals(library).copy().items()}
    if not is_forked:
        _child.lent = earlier.lent
    _kept_from_finalizing.append(earlier.displaced)


_kept_from_finalizing: list[object] = []  # values that an offer has replaced for good


def initialize(library: str, initializer: Callable[..., object] | None, *args: object) -> None:
    """Run a worker's initializer. What it sets stays the worker's own, whatever is offered."""
    _kept_from_finalizing.append(_child.displaced)
    _child.displaced, _child.current, _child.set_by_initializer = {}, [], set()
    if initializer is not None:
        _child.set_by_initializer = initializers.run(library, initializer, args)
        _child.lent -= {name for _, name in _child.set_by_initializer}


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
    is_below = terms.is_start or terms.sender in (_child.ancestors or (os.getppid(),))
    replaces = is_below and (terms.is_ours or any(_lacks(terms.library, n) for n in terms.needed))
    if not replaces and not any(_lacks(terms.library, name) for name in terms.names):
        return
    if _child.set_by_initializer is None:  # in a pool's worker, `end_task` does this
        _note_changes()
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


def _take(edition: _Edition, place: Place, value: object) -> None:
    if edition.replaces:
        is_taken = not _is_childs_own(edition, place)
    else:
        is_taken = _lacks(*place) and place[1] not in edition.terms.withheld
    # A task may have two offers. That of its function was made first, when it was submitted.
    if is_taken and not any(place in earlier.values for earlier in _child.current):
        edition.values[place] = value
        _displace(place, value)
    else:
        edition.values.pop(place, None)


def definition(qualname: str, digest: object, make: Any, arguments: tuple[Any, ...]) -> Any:
    """This process's function or class of that name, if it will do. Otherwise the copy."""
    edition = _loading.get()
    first, *rest = qualname.split(".")
    library = edition.terms.library
    own = None if _lacks(library, first) else needs.script_globals(library)[first]
    for name in rest:
        own = getattr(own, name, None)
    if make is None:
        own = own or script.named(qualname)
    elif own is None or (edition.replaces and (digest is None or code_digest(own) != digest)):
        return make(*arguments)
    edition.own_definitions.add(id(own))
    return own


def fill_definition(obj: object, filling: tuple[Any, Any, list[object]]) -> None:
    fill, state, _ = filling  # the last has bound the globals, by being loaded
    if id(obj) not in _loading.get().own_definitions:
        fill(obj, state)


def code_digest(definition: object) -> object:
    """Equal for two classes with the same methods and members. None for anything else."""
    if not isinstance(definition, type):
        return None
    methods = [bytecode.facts_of(f.__code__).behaviour for f in script.functions_of(definition)]
    members = [repr(member) for member in vars(definition).get("_member_map_", {}).values()]
    return [base.__qualname__ for base in definition.__mro__], methods, members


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
    """Whether the initializer set a global. Outside a worker, whether anything did."""
    if _child.set_by_initializer is not None:
        return place in _child.set_by_initializer
    library, name = place
    if not isinstance(library, str) or edition.terms.is_start or _lacks(library, name):
        return False
    variables = needs.script_globals(library)
    if _child.ancestors is None:  # nobody saw it start
        return any(name in names for names in namespace.assignments(variables).values())
    return place not in _child.displaced and id(variables[name]) != _child.at_start.get(name)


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
