"""The data that a module shares with the modules that it imports: finding it, and restoring it.

Nothing records what an import made, so all such data is saved, whether it was changed or not.
"""

from __future__ import annotations

import dataclasses
import enum
import functools
import importlib
import platform
import random
import sys
import threading
from collections.abc import Iterable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from safepickle import hashing
from safepickle.files.archive import layout
from safepickle.files.saved_modules.imports import defined_by, importable_variables, is_wrapper
from safepickle.introspect import collector, module_source, origins
from safepickle.introspect.hooks import hashes_by_identity
from safepickle.loading.forgiving import is_objects_fault
from safepickle.rebuild.constants import ATOMS
from safepickle.rebuild.definition import is_dunder
from safepickle.rebuild.imported_data import ABSENT, Restoration, is_reusable
from safepickle.reducers import catalog
from safepickle.reducers.builtin import Holds, builtin_registry, holds_of
from safepickle.reducers.by_name import settings
from safepickle.reducers.context import Context, Variables
from safepickle.reducers.instances import raw_attributes

_CODE = (type, FunctionType, ModuleType, enum.Enum)
_WAITED_ON = ("queue", "_queue", "threading", "asyncio", "multiprocessing", "concurrent")


class Datum(NamedTuple):
    """A global of an importable module, or an attribute of one of its classes."""

    module: str
    attribute: str
    value: Any
    is_setting: bool = False
    """Whether the name is just bound again, since the object has no place to keep."""

    @property
    def name(self) -> str:
        return f"{self.module}.{self.attribute}"


def in_packages(module: ModuleType, variables: Variables, context: Context) -> list[Datum]:
    """The globals of installed packages that the variables are."""
    held = {id(value) for value in variables.values() if is_data(value)}
    found: dict[int, Datum] = {}
    for name in sorted(sys.modules.copy(), key=lambda name: ("._" in f".{name}", len(name))):
        offered = importable_variables(name)
        if not offered or offered is vars(module) or context.module_by_value(name):
            continue
        # What the standard library keeps, such as `sys.path`, belongs to the process.
        if origins.is_standard(name) or origins.package_of(name) == "safepickle":
            continue
        if origins.is_local(name) or held.isdisjoint(map(id, tuple(offered.values()))):
            continue
        wanted = {
            attribute: value
            for attribute, value in offered.copy().items()
            if id(value) in held and type(attribute) is str
            if not is_dunder(attribute) and is_reusable(type(value))
        }
        made = defined_by(offered) or () if wanted else ()
        for attribute in filter(made.__contains__, wanted):
            found.setdefault(id(wanted[attribute]), Datum(name, attribute, wanted[attribute]))
    return list(found.values())


def is_data(value: Any) -> bool:
    """Whether an object has a state that can change, and is no code, service or resource."""
    parts, seen = [value], {id(value)}
    for part in parts:  # it grows by what frozen objects hold, which may be deep or a cycle
        held: list[Any] = []
        if _is_data_itself(part, held):
            return True
        parts += (inner for inner in held if id(inner) not in seen)
        seen.update(map(id, held))
    return False


def _is_data_itself(value: Any, held: list[Any]) -> bool:
    """Whether an object is data, whatever it holds. A frozen one adds its parts to `held`."""
    cls = type(value)
    if cls in ATOMS or cls is object or issubclass(cls, _CODE) or is_wrapper(value):
        return False
    if issubclass(cls, tuple):
        held += tuple.__iter__(value)
        return False
    if cls.__module__ in ("builtins", "typing", "__future__") and cls.__hash__ is not None:
        return False
    if is_live(cls):
        return False
    if settings.named(value) and not issubclass(cls, dict):
        return False
    if dataclasses.is_dataclass(cls) and cls.__dataclass_params__.frozen:  # type: ignore[attr-defined]
        held += (part for parts in raw_attributes(value) for part in parts.values())
        return False
    hook: Any = cls.__hash__
    # A library's class that hashes by value, such as a path or a date, promises not to change.
    return (
        hook in (None, object.__hash__)
        or origins.is_users(cls)
        or (type(hook) is FunctionType and hashes_by_identity(hook))
    )


def is_live(cls: type) -> bool:
    """Whether a type is for a resource or a service, of which the loader needs its own."""
    if _is_waited_on(cls):
        return True
    reducer = builtin_registry.lookup(cls)
    is_record = holds_of(reducer) is Holds.VIEW and origins.is_users(cls)  # such as msgspec's
    return catalog.may_hold_resource(reducer) and not (is_record or issubclass(cls, random.Random))


def _is_waited_on(cls: type) -> bool:
    return any(origins.package_defining(base) in _WAITED_ON for base in cls.__mro__)


def _has_waiting_thread(own: object) -> bool:
    """Whether a thread was started on this object, or on its queue, and would miss a new queue."""
    parts = [part for group in raw_attributes(own) for part in group.values()]
    queues = {id(part) for part in parts if _is_waited_on(type(part))}
    given = [part for thread in threading.enumerate() for part in vars(thread).values()]
    given += collector.referents(*(part for part in given if type(part) in (tuple, MethodType)))
    return bool(queues) and not {id(own), *queues}.isdisjoint(map(id, given))


def changeable_parts(roots: Iterable[object]) -> Iterator[int]:
    """The addresses of these objects, and of all the data in them."""
    verdicts: dict[type, bool] = {tuple: False}  # by type, since there may be millions of parts
    for part in collector.reachable(roots, enters=functools.cache(lambda cls: not is_live(cls))):
        if type(part) not in verdicts:
            verdicts[type(part)] = is_data(part)
        if verdicts[type(part)]:
            yield id(part)


def fingerprint_if_any(value: object) -> str | None:
    try:
        return hashing.fingerprint(value)
    except Exception as error:  # it may go by reference, and need have no readable state
        if not is_objects_fault(error):
            raise
        return None


def describe(data: Iterable[Datum]) -> dict[str, dict[str, Any]]:
    """The manifest's record of each saved object, by which `plan` tells what its import made."""
    source_of = functools.cache(module_source.read)
    records = {}
    for datum in data:
        source = source_of(datum.module)
        record: dict[str, Any] = {"source": source.digest}
        if origins.is_local(datum.module):
            record["is_as_written"] = source.has_literal(datum.attribute, datum.value)
            record["attribute"] = datum.attribute
            if datum.is_setting:
                record["setting"] = "changed" if source.is_literal(datum.attribute) else "computed"
        else:
            record["fingerprint"] = fingerprint_if_any(datum.value)
        records[datum.name] = record
    return records


def has_comparable_fingerprints(manifest: layout.Manifest) -> bool:
    """Fingerprints can be compared only within one release and one version of Python."""
    here = sys.modules["safepickle"].__version__, platform.python_version().split(".")[:2]
    return (manifest["safepickle"], manifest["python"].split(".")[:2]) == here


class Plan(NamedTuple):
    """What a load does with the saved data. All that is not in `objects` loads as a copy."""

    objects: dict[str, object]
    """The loader's own objects, by their dotted names."""
    unchanged: list[str]
    """Those that were saved as their import made them, and so stay as this one has."""
    doubts: dict[str, str]
    """What the user must be told of the others."""
    owners: dict[str, object]
    """The module or class that has each of the objects."""
    settings: dict[str, bool]
    """For each setting, whether the loader's value holds if the two differ."""


def plan(records: dict[str, dict[str, Any]], is_comparable: bool) -> Plan:
    result, source_of = Plan({}, [], {}, {}, {}), functools.cache(module_source.read)
    for name, record in records.items():
        path = record.get("attribute", name.rpartition(".")[2])
        module, (*classes, attribute) = name.removesuffix(f".{path}"), path.split(".")
        try:
            owner = functools.reduce(getattr, classes, importlib.import_module(module))
            own = vars(owner).get(attribute, ABSENT) if "attribute" in record else vars(owner)[path]
        except Exception as error:
            if not is_objects_fault(error):
                raise
            result.doubts[name] = f"cannot be imported ({error!r}), so a copy was restored"
            continue
        is_edited = source_of(module).digest != record["source"]
        result.owners[name] = owner
        if "setting" in record and not record["is_as_written"]:
            is_computed = record["setting"] == "computed" and own is not ABSENT
            result.objects[name], result.settings[name] = own, is_computed and is_edited
            if result.settings[name]:
                result.doubts[name] = "has what the edited module makes, and not its saved value"
            elif is_computed:
                result.doubts[name] = "has its saved value, and not what its import makes"
            continue
        if "fingerprint" not in record:
            if is_edited and record["is_as_written"]:
                result.unchanged.append(name)
            elif is_edited:
                result.doubts[name] = "has its saved state, and not what the edited module makes"
        elif is_comparable and record["fingerprint"] == (fingerprint_if_any(own) or ""):
            result.unchanged.append(name)
        elif is_edited or not is_comparable:  # another version may not work with the saved state
            result.doubts[name] = "may be of another version, so a copy was restored"
            continue
        if name not in result.unchanged and _has_waiting_thread(own):
            result.doubts[name] = "is in use by a thread, so a copy was restored"
        else:
            result.objects[name] = own
    return result


def settle(plan: Plan, restoration: Restoration) -> None:
    """After the payload, give back to the import what it has the last word on."""
    restoration.owners, restoration.settings = plan.owners, set(plan.settings)
    for name in plan.unchanged:
        restoration.undo(name)
    for name, own_holds in plan.settings.items():
        own = plan.objects[name]
        saved = restoration.copies.get(name, own)
        is_same = saved is own or fingerprint_if_any(saved) == (fingerprint_if_any(own) or "")
        if is_same:
            plan.doubts.pop(name, None)
        if is_same or own_holds:
            restoration.undo(name)
