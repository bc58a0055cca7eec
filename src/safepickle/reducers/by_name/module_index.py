"""The imported modules, as places that keep objects. A module is read when it is first searched."""

from __future__ import annotations

import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import CodeType, ModuleType
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from safepickle.imports import lazy_module
from safepickle.introspect import origins
from safepickle.rebuild.constants import SCRIPT_NAMES

if TYPE_CHECKING:
    from safepickle.introspect import uses
else:
    uses = lazy_module("introspect.uses")

_variables_of = vars(ModuleType)["__dict__"].__get__  # vars() would wake a lazy module
_body_of = vars(type)["__dict__"].__get__

Namespace = Mapping[Any, Any]
Scope = Literal["home", "package", "all"]


class Place(NamedTuple):
    """A module's global, or an attribute of a class that it defines."""

    module: str
    path: str

    def holds(self, obj: object) -> bool:
        first, _, second = self.path.partition(".")
        module = sys.modules.get(self.module)
        found = _variables_of(module).get(first) if _is_module(module) else None
        if second:
            found = class_body(found).get(second) if issubclass(type(found), type) else None
        return found is obj


def _is_module(obj: object) -> bool:
    return issubclass(type(obj), ModuleType)


def class_body(cls: object) -> Namespace:
    return _body_of(cls) or {}  # None for a C type that was never used


class Module:
    """One imported module at one size. `Imported` replaces it when it grows or is reloaded."""

    def __init__(self, name: str, variables: dict[str, Any]) -> None:
        self.name = name
        self.variables = variables
        self.spec = variables.get("__spec__")
        self.is_importing = getattr(self.spec, "_initializing", False) is True
        self._size = len(variables)
        self._namespaces: dict[str, Namespace] | None = None
        self._types: set[int] | None = None
        self._made: frozenset[str] | None = None
        self._code: CodeType | None = None
        self._constants: dict[str, list[object]] | None = None

    def is_current(self, variables: dict[str, Any]) -> bool:
        same = variables is self.variables and variables.get("__spec__") is self.spec
        return same and len(variables) == self._size and not self.is_importing

    def namespaces(self) -> dict[str, Namespace]:
        """The globals and the bodies of the module's own classes, live, by their paths' start."""
        if self._namespaces is None or len(self.variables) != self._size:
            found: dict[str, Namespace] = {"": self.variables}
            for name, value in self.variables.copy().items():
                if issubclass(type(value), type):
                    body = class_body(value)
                    if body.get("__module__") == self.name and _is_plain_name(name):
                        found[f"{name}."] = body
            self._namespaces, self._size = found, len(self.variables)
        return self._namespaces

    def values(self) -> Iterator[Any]:
        return itertools.chain.from_iterable(map(_values, self.namespaces().values()))

    def has_instance_of(self, cls: type) -> bool:
        """Whether it had one when it was read, which is enough for what its import made."""
        if self._types is None:
            self._types = set(map(id, map(type, self.values())))
        return id(cls) in self._types

    def find(self, matches: Callable[[Any], bool]) -> list[tuple[Place, Any]]:
        return [
            (Place(self.name, start + name), value)
            for start, namespace in self.namespaces().items()
            for name, value in tuple(namespace.items())
            if matches(value) and _is_plain_name(name)
        ]

    def makes(self, name: str) -> bool:
        """Whether importing the module makes this global, and none of its functions rebinds it."""
        if self._made is None:
            self._made = names_made(self.code)
        return name in self._made

    @property
    def code(self) -> CodeType | None:
        if self._code is None:
            self._code = _code_of(self.spec)
        return self._code

    def has_rebound(self, name: str) -> bool:
        """Whether a global that the import sets to a constant has another value now."""
        if self._constants is None:
            self._constants = _constants_stored(self.code)
        now, first = self.variables.get(name), self._constants.get(name)
        return first is not None and not any(type(now) is type(v) and now == v for v in first)


def _values(namespace: Namespace) -> tuple[Any, ...]:
    return tuple(namespace.values())  # in one step, so that no other thread changes it halfway


def _is_plain_name(name: object) -> bool:
    return type(name) is str and not name.startswith("__") and "." not in name


def _code_of(spec: Any) -> CodeType | None:
    try:
        return spec.loader.get_code(spec.name)  # type: ignore[no-any-return]
    except (AttributeError, ImportError, OSError, SyntaxError):  # no loader, or its file changed
        return None


def names_made(code: CodeType | None) -> frozenset[str]:
    """The names that a module's code binds to what it computes, or to a module that it imports.

    A name that a function declares `global` is left out.
    """
    return uses.names_bound(code, "computed", "import") if code else frozenset()


def _constants_stored(code: CodeType | None) -> dict[str, list[object]]:
    constants: dict[str, list[object]] = {}
    for assignment in uses.assignments(code) if code else ():
        if assignment.source == "constant":
            constants.setdefault(assignment.name, []).append(assignment.constant)
    return constants


class Imported:
    """The modules at one moment, in the order that their imports ended: makers before importers."""

    def __init__(self, known: Mapping[str, Module]) -> None:
        self._entries = sys.modules.copy()
        self.edition = object()  # stands for this moment, and keeps no module alive
        self.count = len(self._entries)
        self.newest = next(reversed(self._entries.values()))
        self.known = {name: module for name, module in known.items() if name in self._entries}
        self._packages: dict[str, list[Module]] = {}
        self._groups: dict[bool, list[Module]] = {}
        self._instances: dict[tuple[int, Scope], dict[int, list[Place]]] = {}

    def named(self, names: Iterable[str]) -> list[Module]:
        modules = []
        for name in names:
            entry = self._entries.get(name)
            if name not in SCRIPT_NAMES and _is_module(entry):
                module, variables = self.known.get(name), _variables_of(entry)
                if module is None or not module.is_current(variables):
                    module = self.known[name] = Module(name, variables)
                modules.append(module)
        return modules

    def library(self, package: str) -> list[Module]:
        """The modules of one library. There are none if the package is the user's."""
        if package not in self._packages:
            start = f"{package}."
            names = self._entries if origins.is_library(package) else ()
            inside = (n for n in names if n == package or str(n).startswith(start))
            self._packages[package] = self.named(inside)
        return self._packages[package]

    def libraries(self) -> list[Module]:
        return self._group(True)

    def users(self) -> list[Module]:
        return self._group(False)

    def _group(self, of_libraries: bool) -> list[Module]:
        if of_libraries not in self._groups:
            is_library = functools.cache(origins.is_library)
            names = [name for name in self._entries if type(name) is str]
            chosen = (n for n in names if is_library(origins.package_of(n)) is of_libraries)
            self._groups[of_libraries] = self.named(chosen)
        return self._groups[of_libraries]

    def instances(self, cls: type, within: Scope) -> dict[int, list[Place]]:
        """Where libraries keep instances of a class, by their addresses.

        `within` is the class's own module, its package, or all libraries. They make these as they
        are imported, so the answer lasts until the next import.
        """
        found = self._instances.get((id(cls), within))
        if found is not None:
            return found
        package = origins.package_defining(cls)
        if within == "home":
            modules = self.named([cls.__module__] if origins.is_library(package) else [])
        else:
            modules = self.libraries() if within == "all" else self.library(package)
        found = {}
        for module in modules:
            if module.has_instance_of(cls):
                for place, value in module.find(lambda value: type(value) is cls):
                    found.setdefault(id(value), []).append(place)
        self._instances[id(cls), within] = found
        if any(module.is_importing for module in modules):
            self.count = -1  # so that the next question is asked afresh
        return found


_imported: Imported | None = None


def imported() -> Imported:
    global _imported
    last = _imported
    try:
        newest = next(reversed(sys.modules.values()))
    except RuntimeError:  # another thread is importing
        newest = None
    if last is None or last.count != len(sys.modules) or last.newest is not newest:
        last = _imported = Imported(last.known.copy() if last else {})
    return last


def addresses(modules: Iterable[Module]) -> set[int]:
    """The ids of every global in these modules, and of every attribute of their classes."""
    values: list[object] = []
    for module in modules:
        for namespace in module.namespaces().values():
            values += namespace.values()
    return set(map(id, values))


def global_addresses(modules: Iterable[Module]) -> set[int]:
    return {id(value) for module in modules for value in _values(module.variables)}


def places_in(modules: Iterable[Module], obj: object) -> Iterator[Place]:
    for module in modules:
        if id(obj) in map(id, module.values()):
            yield from (place for place, _ in module.find(lambda value: value is obj))
