"""Classes sent by value. A bare class is made first, so that its body can refer to it."""

from __future__ import annotations

import abc
import contextlib
import sys
import weakref
from collections.abc import Iterator
from types import FunctionType, MemberDescriptorType, MethodType
from typing import Any, NamedTuple

from safepickle.errors import reraise_if_signalled
from safepickle.rebuild import tracking
from safepickle.rebuild.constants import is_constant
from safepickle.rebuild.definition import definition, is_dunder
from safepickle.rebuild.functions import own_definition

__all__ = ["attach", "bare_class", "fill_class", "forwarder", "if_alike", "stated_class"]

# In place of a digest: the class of that name in the loader's module, if it has the module.
IN_ITS_MODULE = b"by name"

# Among the stamps: the forked process that has dumped a class which it inherited.
SENDER = "<sender>"

# Attributes, the stamps of those that are data, and virtual subclasses.
ClassState = tuple[dict[str, Any], dict[str, bytes], tuple[type, ...]]


class Outline(NamedTuple):
    """What a class statement assigned and annotated, its keywords, and its literal values."""

    names: tuple[str, ...]
    annotated: tuple[str, ...]
    keywords: dict[str, Any]
    literals: dict[str, Any]


# Of each copy that `stated_class` made, which has no source to read if it is sent on.
OUTLINES: weakref.WeakKeyDictionary[type, Outline] = weakref.WeakKeyDictionary()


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


def stated_class(
    meta: type,
    name: str,
    bases: tuple[type, ...],
    body: dict[str, Any],
    key: str,
    digest: bytes | None,
    namespace: dict[str, Any],
    keywords: dict[str, Any],
    made: list[type],
) -> type:
    """As `bare_class`, but imported hooks see the `namespace` and `keywords` of its statement.

    The new class is put into `made`, where any `forwarder` in the namespace finds it.
    """
    known = known_class(meta, bases, body, key, digest)
    if known is not None:
        return known
    annotated = tuple(namespace.get("__annotations__", ()))
    literals = {k: v for k, v in namespace.items() if is_constant(v)}
    outline = Outline(tuple(namespace), annotated, keywords, literals)
    if has_native_new(meta):  # it lays the class out from the statement, and nothing else will do
        cls = _create_with_hooks(meta, name, bases, namespace, keywords)
    else:
        cls = _create(meta, name, bases, body, (namespace, keywords))
    OUTLINES[cls] = outline
    made.append(cls)
    return tracking.track_copy(cls, key)  # type: ignore[no-any-return]


def has_native_new(meta: type) -> bool:
    return native_method(meta, "__new__") is not type.__new__


def forwarder(made: list[type], name: str, marks: dict[str, Any]) -> Any:
    """Stands for a method that refers to its class while that is made. A hook may keep it."""

    def forward(*arguments: Any, **keywords: Any) -> Any:
        method = vars(made[-1])[name]
        return getattr(method, "__func__", method)(*arguments, **keywords)

    forward.__name__ = name
    vars(forward).update(marks)
    return forward


def known_class(
    meta: type, bases: tuple[type, ...], body: dict[str, Any], key: str, digest: Any
) -> type | None:
    tracked: type | None = tracking.find(key)
    if isinstance(digest, tuple):  # a snapshot, of which `load` and `loads` make more
        digest = digest[0]
    if digest is None or (tracked is not None and not tracking.copy_record(tracked)):
        return tracked
    if digest == IN_ITS_MODULE:
        own = own_definition(body["__module__"], body["__qualname__"])
        return own if isinstance(own, type) else tracked
    twin: Any = sys.modules.get("__main__")
    for name in body["__qualname__"].split("."):
        twin = getattr(twin, "__dict__", {}).get(name)
    found: type | None = twin if type(twin) is meta else None  # type: ignore[assignment]
    if found is not None and found.__bases__ == bases and not tracking.copy_record(found):
        return found if definition(found) == digest else tracked
    return tracked


def if_alike(module: str, qualname: str, constants: dict[str, Any]) -> bytes | None:
    """`IN_ITS_MODULE`, unless a factory has given the name to a class with other constants here."""
    own = own_definition(module, qualname)
    return IN_ITS_MODULE if isinstance(own, type) and constants_of(own) == constants else None


def constants_of(cls: type) -> dict[str, Any]:
    """The public constants in a class's body, or the values of an enum's members."""
    body = vars(cls).copy()
    body.update({name: member._value_ for name, member in body.get("_member_map_", {}).items()})
    return {k: v for k, v in body.items() if not k.startswith("_") and is_constant(v)}


def attach(cls: type, attributes: dict[str, Any]) -> None:
    """Give a new copy its methods ahead of its data, which may hold instances that need them."""
    record = tracking.copy_record(cls)
    if record and record.received is None:
        for name, value in attributes.items():
            native_method(type(cls), "__setattr__")(cls, name, value)


def fill_class(cls: type, state: ClassState) -> None:
    """Fill a new copy, or bring an older one up to date. An original is never touched."""
    record = tracking.copy_record(cls)
    if record is None or record.is_bound:
        return
    attributes, data_stamps, virtual_subclasses = state
    if data_stamps.get(SENDER) == tracking.process_token:  # a round trip, as for an original
        return
    stamps = {
        name: tracking.constant_stamp(value) if is_constant(value) else data_stamps.get(name)
        for name, value in attributes.items()
    }
    put, remove = native_method(type(cls), "__setattr__"), native_method(type(cls), "__delattr__")
    with tracking.lock:
        received = record.received
        # A new copy sheds what its bases' hooks added, and takes its attributes in their order.
        for name in list(vars(cls) if received is None else received.keys() - attributes):
            is_deleted_method = received is not None and _is_method(cls, name)
            if is_deleted_method or (name in vars(cls) and _is_removable(cls, name, attributes)):
                remove(cls, name)
        for name, value in attributes.items():
            # Data that the origin has not changed stays as this process left it.
            if stamps[name] is None or stamps[name] != (received or {}).get(name):
                put(cls, name, value)
        record.received = stamps
    for subclass in virtual_subclasses:
        abc.ABCMeta.register(cls, subclass)  # type: ignore[arg-type]


def _is_method(cls: type, name: Any) -> bool:
    """Special ones too, but not the function that Python keeps for a class's annotations."""
    is_method = type(vars(cls).get(name)) in (FunctionType, classmethod, staticmethod)
    return is_method and name not in ("__annotate__", "__annotate_func__")


def _is_removable(cls: type, name: Any, attributes: dict[str, Any]) -> bool:
    value = vars(cls)[name]
    if isinstance(value, MemberDescriptorType) or hasattr(type(cls), name):
        return False
    if hasattr(cls, "_member_map_"):  # an enum's members and tables were made with it
        return name in attributes
    return name in attributes or not (is_dunder(name) or name == "_abc_impl")


def native_method(meta: type, name: str) -> Any:
    """The metaclass's method as C defines it, below any guards written in Python."""
    methods = (vars(base)[name] for base in meta.__mro__ if name in vars(base))
    return next(m for m in methods if not isinstance(m, (FunctionType, staticmethod)))


def _create(
    meta: type, name: str, bases: tuple[type, ...], body: dict[str, Any], *statements: Any
) -> type:
    """Make the class, running only those hooks whose effects did not travel with it.

    An imported base or metaclass may keep a registry in its own module, so its hooks run. Those of
    a copy do not: what they did at the origin is in the payload.
    """
    # A hook may need keywords or attributes that no class remembers. It is then left out too.
    for namespace, keywords in (*statements, (body, {})):
        try:
            cls = _create_with_hooks(meta, name, bases, namespace, keywords)
            is_new = type(cls) is meta and cls.__bases__ == bases and not tracking.copy_record(cls)
            if is_new and (namespace is body or _has_slots_of(cls, body)):
                return cls
        except Exception as error:
            reraise_if_signalled(error)
    return create_without_hooks(meta, name, bases, body)


def _has_slots_of(cls: type, body: dict[str, Any]) -> bool:
    """A hook that works out the slots may have found others, from less than it once saw."""
    return bool(vars(cls).get("__slots__") == body.get("__slots__"))


def _create_with_hooks(
    meta: type, name: str, bases: tuple[type, ...], body: dict[str, Any], keywords: dict[str, Any]
) -> type:
    imported: Any = next(cls for cls in meta.__mro__ if not tracking.copy_record(cls))
    with hooks_skipped(filter(tracking.copy_record, _hooked(bases)), name):
        namespace = imported.__prepare__(name, bases, **keywords)
        for item in body.items():
            namespace.__setitem__(*item)
        cls: type = imported.__new__(meta, name, bases, namespace, **keywords)
        imported.__init__(cls, name, bases, namespace, **keywords)
    return cls


def create_without_hooks(
    meta: type, name: str, bases: tuple[type, ...], body: dict[str, Any]
) -> type:
    with hooks_skipped(_hooked(bases), name):
        bare: type = native_method(meta, "__new__")(meta, name, bases, dict(body))
    if isinstance(bare, abc.ABCMeta):
        abc._abc_init(bare)  # type: ignore[attr-defined]
    return bare


def _hooked(bases: tuple[type, ...]) -> list[type]:
    ancestors = {ancestor for base in bases for ancestor in base.__mro__}
    return [cls for cls in ancestors if "__init_subclass__" in vars(cls) and cls is not object]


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
            put = native_method(type(owner), "__setattr__")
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
