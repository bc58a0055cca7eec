"""Classes sent by value. A bare class is made first, so that its body can refer to it."""

from __future__ import annotations

import abc
import contextlib
import sys
from collections.abc import Iterator
from types import FunctionType, MemberDescriptorType, MethodType
from typing import Any

from safepickle.rebuild import tracking
from safepickle.rebuild.constants import is_constant
from safepickle.rebuild.definition import definition, is_dunder

__all__ = ["attach", "bare_class", "fill_class"]

# Attributes, the stamps of those that are data, and virtual subclasses.
ClassState = tuple[dict[str, Any], dict[str, bytes], tuple[type, ...]]


def bare_class(
    meta: type,
    name: str,
    bases: tuple[type, ...],
    body: dict[str, Any],
    key: str,
    digest: bytes | None,
) -> type:
    """The class that `key` stands for here, which is made if this process has none."""
    known = known_class(meta, bases, body, key, digest)
    if known is None:
        known = tracking.track_copy(_create(meta, name, bases, body), key)
    return known


def known_class(
    meta: type, bases: tuple[type, ...], body: dict[str, Any], key: str, digest: bytes | None
) -> type | None:
    tracked: type | None = tracking.find(key)
    if digest is None or (tracked is not None and not tracking.copy_record(tracked)):
        return tracked
    twin: Any = sys.modules.get("__main__")
    for name in body["__qualname__"].split("."):
        twin = getattr(twin, "__dict__", {}).get(name)
    found: type | None = twin if type(twin) is meta else None  # type: ignore[assignment]
    if found is not None and found.__bases__ == bases and not tracking.copy_record(found):
        return found if definition(found) == digest else tracked
    return tracked


def attach(cls: type, attributes: dict[str, Any]) -> None:
    """Give a new copy its methods ahead of its data, which may hold instances that need them."""
    record = tracking.copy_record(cls)
    if record and record.received is None:
        for name, value in attributes.items():
            _native(type(cls), "__setattr__")(cls, name, value)


def fill_class(cls: type, state: ClassState) -> None:
    """Fill a new copy, or bring an older one up to date. An original is never touched."""
    record = tracking.copy_record(cls)
    if record is None or record.is_bound:
        return
    attributes, data_stamps, virtual_subclasses = state
    stamps = {
        name: tracking.constant_stamp(value) if is_constant(value) else data_stamps.get(name)
        for name, value in attributes.items()
    }
    put, remove = _native(type(cls), "__setattr__"), _native(type(cls), "__delattr__")
    with tracking.lock:
        received = record.received
        # A new copy sheds what its bases' hooks added, and takes its attributes in their order.
        for name in list(vars(cls) if received is None else received.keys() - attributes):
            if name in vars(cls) and _is_removable(cls, name, attributes):
                remove(cls, name)
        for name, value in attributes.items():
            # Data that the origin has not changed stays as this process left it.
            if stamps[name] is None or stamps[name] != (received or {}).get(name):
                put(cls, name, value)
        record.received = stamps
    for subclass in virtual_subclasses:
        abc.ABCMeta.register(cls, subclass)  # type: ignore[arg-type]


def _is_removable(cls: type, name: Any, attributes: dict[str, Any]) -> bool:
    value = vars(cls)[name]
    if isinstance(value, MemberDescriptorType) or hasattr(type(cls), name):
        return False
    if hasattr(cls, "_member_map_"):  # an enum's members and tables were made with it
        return name in attributes
    return name in attributes or not (is_dunder(name) or name == "_abc_impl")


def _native(meta: type, name: str) -> Any:
    """The metaclass's method as C defines it, below any guards written in Python."""
    methods = (vars(base)[name] for base in meta.__mro__ if name in vars(base))
    return next(m for m in methods if not isinstance(m, (FunctionType, staticmethod)))


def _create(meta: type, name: str, bases: tuple[type, ...], body: dict[str, Any]) -> type:
    """Make the class, running only those hooks whose effects did not travel with it.

    An imported base or metaclass may keep a registry in its own module, so its hooks run. Those of
    a copy do not: what they did at the origin is in the payload.
    """
    ancestors = {ancestor for base in bases for ancestor in base.__mro__}
    hooked = [cls for cls in ancestors if "__init_subclass__" in vars(cls) and cls is not object]
    imported: Any = next(cls for cls in meta.__mro__ if not tracking.copy_record(cls))
    # A hook may need keywords or a class body that no class remembers. It is then left out too.
    with contextlib.suppress(Exception), hooks_skipped(filter(tracking.copy_record, hooked), name):
        namespace = imported.__prepare__(name, bases)
        for item in body.items():
            namespace.__setitem__(*item)
        cls: type = imported.__new__(meta, name, bases, namespace)
        imported.__init__(cls, name, bases, namespace)
        if type(cls) is meta and cls.__bases__ == bases and tracking.copy_record(cls) is None:
            return cls
    with hooks_skipped(hooked, name):
        bare: type = _native(meta, "__new__")(meta, name, bases, dict(body))
    if isinstance(bare, abc.ABCMeta):
        abc._abc_init(bare)  # type: ignore[attr-defined]
    return bare


@contextlib.contextmanager
def hooks_skipped(owners: Any, name: str) -> Iterator[None]:
    """Python has no way to make a class without `__init_subclass__`, so it is bypassed briefly."""
    owners = list(owners)
    if not owners:
        yield
        return
    with tracking.lock, contextlib.ExitStack() as restore:
        for owner in owners:
            hook = vars(owner)["__init_subclass__"]
            put = _native(type(owner), "__setattr__")
            put(owner, "__init_subclass__", _Bypass(owner, hook, name))
            restore.callback(put, owner, "__init_subclass__", hook)
        yield


class _Bypass:
    """Stands for a hook, and still runs it for any class that another thread defines meanwhile."""

    def __init__(self, owner: type, hook: Any, name: str) -> None:
        self.owner, self.hook, self.name = owner, hook, name

    def __get__(self, instance: None, cls: type) -> MethodType:
        if cls.__name__ == self.name:
            return super(self.owner, cls).__init_subclass__  # type: ignore[arg-type,no-any-return]
        return self.hook.__get__(instance, cls)  # type: ignore[no-any-return]
