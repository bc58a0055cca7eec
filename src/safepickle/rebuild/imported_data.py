"""What the payload of a saved module calls, to give another module's object its saved state."""

from __future__ import annotations

import contextlib
import contextvars
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

from safepickle.rebuild.constants import ATOMS, IMMUTABLE_TYPE
from safepickle.rebuild.instances import native_base, slots_of

__all__ = ["container", "instance", "refill", "replace"]

# Subclasses come before their bases, since an OrderedDict must not be emptied as a dict.
_CONTAINERS = (OrderedDict, dict, list, set, deque, bytearray)
_REUSABLE = (object, SimpleNamespace, defaultdict, *_CONTAINERS)
ABSENT = object()  # stands for a name that the import does not bind


class Restoration:
    """The objects that one load may change, by their dotted names, and how to undo that."""

    def __init__(self, objects: Mapping[str, object]) -> None:
        self.objects = objects
        self._before: dict[str, _State] = {}
        self.set_at_dump: dict[str, list[str]] = {}
        self.copies: dict[str, object] = {}
        self.owners: dict[str, object] = {}  # the module or class that has each name
        self.settings: set[str] = set()

    def take(self, name: str, cls: type) -> Any:
        """This process's object of that name, if it can take the state of a `cls`, or None."""
        own = self.objects.get(name)
        if type(own) is not cls:
            return None
        self._before.setdefault(name, _State(own))
        return own

    def undo(self, name: str) -> None:
        self.copies.pop(name, None)
        self.set_at_dump.pop(name, None)
        if before := self._before.pop(name, None):
            before.give_to(self.objects[name])

    def undo_all(self) -> None:
        for name in reversed(list(self.objects)):
            self.undo(name)

    def finish(self) -> None:
        for name, attributes in self.set_at_dump.items():
            # A hook may leave out a connection, and the module needs the one that it has made.
            now, before = _dict_of(self.objects[name]), self._before[name].attributes
            now.update({a: before[a] for a in attributes if a in before and now.get(a) is None})
        for name, copy in self.copies.items():
            owner, old, attribute = self.owners[name], self.objects[name], name.rpartition(".")[2]
            setattr(owner, attribute, copy)
            is_shared = name not in self.settings and old is not ABSENT and type(old) not in ATOMS
            if is_shared and type(owner) is ModuleType:
                _rebind(attribute, old, copy)


_restoration: contextvars.ContextVar[Restoration] = contextvars.ContextVar("restoration")


@contextlib.contextmanager
def restoring(objects: Mapping[str, object]) -> Iterator[Restoration]:
    """Surrounds a load that may change these objects. Any other load gets copies."""
    restoration = Restoration(objects)
    token = _restoration.set(restoration)
    try:
        yield restoration
    except BaseException:
        restoration.undo_all()
        raise
    finally:
        _restoration.reset(token)
    restoration.finish()


def _current() -> Restoration:
    return _restoration.get(None) or Restoration({})


def container(name: str, cls: type) -> Any:
    """The loader's own built-in container, or a new one. `refill` gives it its items."""
    own = _current().take(name, cls)
    return cls() if own is None else own


def refill(own: Any, items: Any) -> None:
    _set_items(own, _items_of(items))


def instance(name: str, new: Any, attributes: dict[str, bool]) -> Any:
    """The loader's own object, made like `new`, or else `new`. The payload fills it in next.

    `attributes` has the names that the saved object had, and whether each was other than None.
    Their present values stay for now, since the payload may ask for one by its place.
    """
    restoration, found = _current(), _current().objects.get(name)
    own = restoration.take(name, type(new)) if found is not new and _fits(found, new) else None
    if own is None:
        return new
    state = _State(new)
    present = _State(own)
    state.attributes = _only(present.attributes, attributes) | state.attributes
    state.slots = _only(present.slots, attributes) | state.slots
    state.give_to(own)
    restoration.set_at_dump[name] = [key for key, is_set in attributes.items() if is_set]
    return own


def replace(value: object, name: str) -> None:
    """Ends the restoring of one object. If it could not be done in place, `value` takes over."""
    restoration = _current()
    if restoration.objects.get(name, value) is not value:
        restoration.copies[name] = value


def is_reusable(cls: type) -> bool:
    """Whether one instance of this class can be given all the state of another."""
    return _is_array(cls) or next(c for c in cls.__mro__ if _is_native(c)) in _REUSABLE


def _is_native(cls: type) -> bool:
    return bool(cls.__flags__ & IMMUTABLE_TYPE) or native_base(cls) is cls


def _is_array(cls: type) -> bool:
    return cls is getattr(sys.modules.get("numpy"), "ndarray", None)


def _fits(own: Any, new: Any) -> bool:
    if type(own) is not type(new) or not is_reusable(type(own)):
        return False
    if _is_array(type(own)):
        owner = own.base if type(own.base) is type(own) else own
        # Memory that numpy does not own may be a file's, or another process's.
        is_free = own.flags.writeable and owner.flags.owndata
        return bool(is_free and (own.shape, own.dtype) == (new.shape, new.dtype))
    if issubclass(type(own), deque) and own.maxlen != new.maxlen:
        return False
    # An object with a finalizer would run it for `new`, and release what it has handed over.
    return not (hasattr(type(new), "__del__") and _dict_of(new))


class _State:
    """An object's attributes and items, one level deep. None of its class's code is run."""

    def __init__(self, obj: Any) -> None:
        self.attributes = dict.copy(_dict_of(obj))
        self.slots = {}
        for name, slot in _slots_of(type(obj)).items():
            with contextlib.suppress(AttributeError):  # an empty slot
                self.slots[name] = slot.__get__(obj)
        self._items = _items_of(obj)

    def give_to(self, obj: Any) -> None:
        dict.clear(_dict_of(obj))
        dict.update(_dict_of(obj), self.attributes)
        for name, slot in _slots_of(type(obj)).items():
            if name in self.slots:
                slot.__set__(obj, self.slots[name])
            else:
                with contextlib.suppress(AttributeError):  # it is empty already
                    slot.__delete__(obj)
        _set_items(obj, self._items)


def _only(values: dict[str, Any], names: Mapping[str, bool]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if name in names}


def _dict_of(obj: object) -> dict[str, Any]:
    return object.__getattribute__(obj, "__dict__") if type(obj).__dictoffset__ else {}


def _slots_of(cls: type) -> dict[str, Any]:
    native = ["default_factory"] if issubclass(cls, defaultdict) else []
    return slots_of(cls) | {name: vars(defaultdict)[name] for name in native}


def _base_of(obj: object) -> Any:
    return next((base for base in _CONTAINERS if issubclass(type(obj), base)), None)


def _items_of(obj: Any) -> Any:
    base = _base_of(obj)
    if base is None:
        return obj.copy() if _is_array(type(obj)) else None
    if base is bytearray:
        return bytes(memoryview(obj))
    return list(base.items(obj) if issubclass(base, dict) else base.__iter__(obj))


def _set_items(obj: Any, items: Any) -> None:
    base = _base_of(obj)
    if base is None:
        if items is not None:
            obj[...] = items
        return
    base.clear(obj)
    if base is OrderedDict:  # its `update` would call a subclass's `__setitem__`
        for key, value in items:
            base.__setitem__(obj, key, value)
    else:
        (base.update if base in (dict, set) else base.extend)(obj, items)


def _rebind(name: str, old: object, new: object) -> None:
    """Give `new` to the modules that imported `old`."""
    for module in list(sys.modules.values()):
        if type(module) is ModuleType and vars(module).get(name) is old:
            vars(module)[name] = new
