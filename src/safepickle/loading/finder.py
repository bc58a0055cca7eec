"""Finding what a payload names, where `rename=` says that it has moved."""

from __future__ import annotations

import functools
import importlib
import operator
import pkgutil
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from safepickle.errors import LoadError
from safepickle.imports import import_quietly
from safepickle.introspect.origins import package_of
from safepickle.loading.opcodes import IMPORTERS, Name

_PLACED = "safepickle.rebuild.names.placed"
RESOLVER = ("pkgutil", "resolve_name")  # how a dumped placeholder names what was missing


class Finder:
    def __init__(self, rename: Mapping[str, Any] | None) -> None:
        if rename is not None and not isinstance(rename, Mapping):
            raise TypeError(f"rename takes a dict from old names to new ones, not {rename!r}")
        self.objects: dict[str, Any] = {}  # those that the caller gave, by their names
        self._moves = {_checked(old): self._target(new) for old, new in (rename or {}).items()}
        self._depth = max((old.count(".") + 1 for old in self._moves), default=0)

    def _target(self, new: Any) -> str:
        if isinstance(new, str):
            return _checked(new)
        name = name_of(new)
        if name is None:
            raise TypeError(f"rename takes a name, module, class or function, not {new!r}")
        self.objects[name] = new
        return name

    def renamed(self, name: Name) -> Name:
        """The longest old name that `name` starts with decides. Renames do not chain."""
        text = str(name)
        parts = text.split(".", self._depth)[: self._depth]
        while parts and ".".join(parts) not in self._moves:
            parts.pop()
        if not parts:
            return name
        old = ".".join(parts)
        new = self._moves[old]
        if len(old) <= len(name.module):
            return Name(new + name.module[len(old) :], name.qualname)
        owner, _, last = new.rpartition(".")
        if not owner:
            raise LoadError(f"{old} is in a module, so its new name must be 'module.{new}'")
        return Name(owner, last + text[len(old) :])

    def renames_exactly(self, name: Name) -> bool:
        """Whether `rename=` has this very name, and not only its module or an outer class."""
        return str(name) in self._moves

    def decides(self, module: str, qualname: str) -> bool:
        """Whether this name needs more than pickle's own lookup."""
        name = Name(module, qualname)
        return str(name) in IMPORTERS or self.renamed(name) != name

    def find(self, module: str, qualname: str) -> Any:
        name = self.admit(Name(module, qualname))
        found = self.look_up(name)
        if str(name) in IMPORTERS:
            return functools.wraps(found)(lambda *arguments: self._import(found, name, arguments))
        return found

    def admit(self, name: Name) -> Name:
        """The name to look up in place of one that the payload gives."""
        return self.renamed(name)

    def look_up(self, name: Name) -> Any:
        if str(name) in self.objects:
            return self.objects[str(name)]
        owner = self.objects.get(name.module) or _owner(name.module)
        return operator.attrgetter(name.qualname)(owner) if name.qualname else owner

    def _import(self, importer: Callable[..., Any], via: Name, arguments: tuple[Any, ...]) -> Any:
        """Call a function that takes a name as strings, and treat that name as any other."""
        count = IMPORTERS[str(via)]
        if len(arguments) < count or any(type(part) is not str for part in arguments[:count]):
            raise LoadError(f"the pickle is damaged: it gives {via} no name")
        old, rest = Name(*arguments[:count]), arguments[count:]
        new = self.admit(old)
        if new != old and str(via) == _PLACED:  # the type that it checks for may have moved too
            return self.look_up(new)
        return importer(*new[:count], *rest)


def resolving(find: Callable[[str, str], Any]) -> Callable[[str], Any]:
    """`pkgutil.resolve_name`, with `find` for the names of the form "module:qualname"."""

    def resolve_name(name: str) -> Any:
        module, _, qualname = name.partition(":")
        if not qualname:
            return pkgutil.resolve_name(name)
        outer, *inner = qualname.split(".")  # protocols below 4 have no dotted names
        return functools.reduce(getattr, inner, find(module, outer))

    return resolve_name


def name_of(obj: Any) -> str | None:
    """The name by which pickle would know a module, class or function."""
    if isinstance(obj, ModuleType):
        return obj.__name__
    module, qualname = getattr(obj, "__module__", None), getattr(obj, "__qualname__", None)
    return f"{module}.{qualname}" if type(module) is str and type(qualname) is str else None


def _checked(name: Any) -> str:
    if not isinstance(name, str):
        raise TypeError(f"rename takes old names as strings, not {name!r}")
    if not all(name.split(".")):
        raise ValueError(f"rename takes 'module' or 'module.Class', not {name!r}")
    return name


def _owner(path: str) -> Any:
    """The module or class at a dotted path. A class may have moved into another class."""
    parent, _, last = path.rpartition(".")
    try:
        return import_quietly(path) if package_of(path) == "dill" else importlib.import_module(path)
    except ModuleNotFoundError as error:
        is_own_fault = parent and f"{path}.".startswith(f"{error.name}.")
        found = getattr(_owner(parent), last, None) if is_own_fault else None
        if not isinstance(found, type):
            raise
        return found
