"""A worker's owners and the values of their slots. A pool's payloads call the functions here."""

from __future__ import annotations

import abc
import functools
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any, NoReturn

from safepickle.rebuild import script, tracking
from safepickle.rebuild.classes import native_method
from safepickle.script import own_parts
from safepickle.script.in_step import user_modules
from safepickle.script.in_step.done_flags import setups_in
from safepickle.script.in_step.owners import CLASS_FIELDS, MISSING, VIRTUAL_SUBCLASSES
from safepickle.script.own_parts import Steps

Address = tuple[int, str]  # a slot, by its owner's key


class Slots:
    """The owners that this worker has, by the parent's keys."""

    def __init__(self) -> None:
        self.owners: dict[int, Any] = {}
        self.routes: dict[int, tuple[Any, ...]] = {}  # to the owners of the present plan
        self.load: Callable[[int], object] = lambda serial: None  # an edition, by its serial
        self.on_value: Callable[[Address, object], None] = lambda address, value: None
        self._originals: dict[Address, object] = {}

    def owner(self, key: int) -> Any:
        if key not in self.owners:
            way, *where = self.routes[key]
            if way == "sent":
                self.load(where[0])
            elif way == "script":
                self.owners[key] = script.namespace()
            elif way == "module":
                files = dict(route[1:] for route in self.routes.values() if route[0] == "module")
                self.owners[key] = user_modules.import_from(where[0], files)
            else:
                self.owners[key] = _present(self.original((where[0], where[1])), where[1])
        return self.owners[key]

    def read(self, address: Address) -> Any:
        holder, name = self.owner(address[0]), address[1]
        if type(holder) is FunctionType or (isinstance(holder, type) and name in CLASS_FIELDS):
            return getattr(holder, name)
        return (holder if type(holder) is dict else vars(holder)).get(name, MISSING)

    def original(self, address: Address) -> Any:
        """What a slot held before any edition did."""
        return self._originals[address] if address in self._originals else self.read(address)

    def write(self, address: Address, value: Any) -> None:
        self._originals[address] = self.original(address)
        if self.read(address) is not value:  # some, such as `_fields_`, can be set only once
            _write(self.owner(address[0]), address[1], value)

    def values(self) -> dict[Address, object]:
        """What the namespaces and classes that this worker has hold now."""
        holders = {k: v for k, v in self.owners.items() if type(v) is not FunctionType}
        tables = {k: v if type(v) is dict else vars(v) for k, v in holders.items()}
        return {(k, name): v for k, table in tables.items() for name, v in table.copy().items()}

    def forget(self, key: int) -> None:
        self.owners.pop(key, None)
        self._originals = {at: value for at, value in self._originals.items() if at[0] != key}


current = Slots()


def _write(holder: Any, name: str, value: Any) -> None:
    if type(holder) is FunctionType:
        setattr(holder, name, value)
    elif not isinstance(holder, type):
        variables = vars(holder) if type(holder) is ModuleType else holder
        variables.pop(name, None) if value is MISSING else variables.__setitem__(name, value)
    elif name == VIRTUAL_SUBCLASSES:
        for subclass in () if value is MISSING else value:
            abc.ABCMeta.register(holder, subclass)  # type: ignore[arg-type]
    elif value is not MISSING:
        native_method(type(holder), "__setattr__")(holder, name, value)
    elif name in vars(holder):
        native_method(type(holder), "__delattr__")(holder, name)


def _present(value: Any, name: str) -> Any:
    if value is MISSING:
        raise AttributeError(f"{name!r} is not there once this worker has imported its module")
    return value


def owner(key: int) -> Any:
    return current.owner(key)


def namespace(key: int) -> dict[str, Any]:
    holder = current.owner(key)
    return holder if type(holder) is dict else vars(holder)


def read(key: int, name: str) -> Any:
    return _present(current.read((key, name)), name)


def introduce(key: int, cls: type) -> None:
    current.owners[key] = cls


def fill_class(cls: type, filling: script.Filling) -> None:
    """Give a class all that it holds in the parent, even if an older form of it is still here."""
    record = tracking.copy_record(cls)
    if record and record.received:
        record.received = dict.fromkeys(record.received)
    script.fill_bound(cls, filling)


def receive(key: int, name: str, *value: object) -> None:
    """Called from within the load, since the next slot's `__setstate__` may use this one."""
    current.on_value((key, name), value[0] if value else MISSING)


def own_part(key: int, name: str, steps: Steps, refusal: Unavailable | None = None) -> Any:
    """This worker's own object in the place of one that cannot be copied.

    With a `refusal`, the parent has put another there, which the worker's must not pass for.
    """
    root = current.original((key, name))
    try:
        found = own_parts.follow(root, steps)
    except (LookupError, TypeError):
        return MISSING
    return found if refusal is None or found is None or found is MISSING else refusal


def own_part_or(key: int, name: str, steps: Steps, otherwise: object) -> Any:
    found = own_part(key, name, steps)
    return otherwise if found is MISSING else found


def beside_own_parts(value: object, key: int, name: str, places: list[Steps]) -> object:
    """A copy that has this worker's own parts at these places, made fit for use.

    A worker that has no such object at all is left to make its own, as on first use.
    """
    own = current.original((key, name))
    if own is None or own is MISSING:
        return own
    for steps in filter(None, places):
        if own_parts.follow(value, steps) is MISSING:
            own_parts.remove(value, steps)
        holder, own_holder = own_parts.follow(value, steps[:-1]), own_part(key, name, steps[:-1])
        if type(own_holder) is type(holder) and hasattr(holder, "__dict__"):
            flags = setups_in(type(holder).__mro__[:-1]).keys() & vars(own_holder).keys()
            vars(holder).update({f: v for f in flags if type(v := vars(own_holder)[f]) is bool})
    return value


class Unavailable:
    """Stands for what the parent could not send. Any use of it raises the parent's error."""

    def __init__(self, error: Exception) -> None:
        vars(self)["error"] = error

    def refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise vars(self)["error"]

    __getattr__ = __setattr__ = __call__ = __bool__ = __enter__ = __exit__ = refuse
    __iter__ = __next__ = __len__ = __getitem__ = __setitem__ = __reduce_ex__ = refuse


_copies: set[int] = set()


def never_finalized(make: Callable[..., object], arguments: tuple[Any, ...]) -> object:
    """A copy whose `__del__` would release what the original still uses. It is freed without."""
    copy = make(*arguments)
    cls = next(base for base in type(copy).__mro__ if "__del__" in vars(base))
    finalizer = vars(cls)["__del__"]
    if getattr(finalizer, "__code__", None) is not _SKIPS_COPIES:
        type.__setattr__(cls, "__del__", _skipping_copies(finalizer))
    _copies.add(id(copy))
    return copy


def _skipping_copies(finalizer: Callable[[Any], object]) -> Callable[[Any], None]:
    copies = _copies  # the module may be gone at the interpreter's end

    @functools.wraps(finalizer)
    def finalize(self: object) -> None:
        if id(self) in copies:
            copies.remove(id(self))
        else:
            finalizer(self)

    return finalize


_SKIPS_COPIES = _skipping_copies(id).__code__
