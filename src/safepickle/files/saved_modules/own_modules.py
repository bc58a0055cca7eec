"""The state of the user's own modules. All of it is saved for each one that the variables reach."""

from __future__ import annotations

import abc
import enum
import inspect
import io
import queue
import sys
from collections.abc import Collection, Iterable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

from safepickle.errors import Culprit
from safepickle.files.saved_modules.imported_data import Datum, changeable_parts, is_data, is_live
from safepickle.files.saved_modules.imports import importable_variables, is_wrapper
from safepickle.introspect import module_source, origins
from safepickle.rebuild.constants import ATOMS
from safepickle.rebuild.definition import is_dunder
from safepickle.reducers.context import Context, Variables


class OwnModules:
    """The user's imported modules. Each is handed out once, when something is seen to reach it."""

    def __init__(self, saved: ModuleType, context: Context) -> None:
        self._waiting = {
            name: _Module(name, variables)
            for name in sorted(sys.modules.copy(), key=len)
            if (variables := importable_variables(name)) and variables is not vars(saved)
            if origins.is_local(name) and not context.module_by_value(name)
        }

    def __bool__(self) -> bool:
        return bool(self._waiting)

    def state_reached(self, addresses: Collection[int]) -> list[Datum]:
        """The state of the modules that own one of these objects, and of those that they use."""
        found: list[Datum] = []
        while names := [n for n, m in self._waiting.items() if any(a in addresses for a in m.owns)]:
            modules = [self._waiting.pop(name) for name in names]
            found += (datum for module in modules for datum in module.state)
            addresses = addresses_of(v for module in modules for v in module.variables.values())
        return found


def addresses_of(values: Iterable[object]) -> set[int]:
    """The addresses of these objects and of their classes. A method stands for its object."""
    owners = (value.__self__ if type(value) is MethodType else value for value in values)
    return {id(obj) for value in owners for obj in (value, *type(value).__mro__)}


class _Module:
    """One module's state, and the addresses of its code and of the parts of its data."""

    def __init__(self, name: str, variables: Variables) -> None:
        self.name, self.variables = name, variables.copy()
        self._source = module_source.read(name)
        self.state = list(self._state_in("", self.variables))
        self.owns = {id(sys.modules[name])}
        self.owns.update(id(sys.modules[n]) for n in _parents(name) if n in sys.modules)
        self.owns.update(id(value) for value in self.variables.values() if self._defines(value))
        self.owns.update(id(d.value) for d in self.state if contents_lost(d.value))
        self.owns.update(changeable_parts(d.value for d in self.state if not d.is_setting))

    def _defines(self, value: object) -> bool:
        if type(value) is FunctionType:
            return self.name in (value.__module__, value.__globals__.get("__name__"))
        is_code = issubclass(type(value), type) or is_wrapper(value)
        return is_code and inspect.getattr_static(value, "__module__", None) == self.name

    def _state_in(self, prefix: str, variables: Variables) -> Iterator[Datum]:
        source = self._source
        for name, value in variables.items():
            if type(name) is not str or is_dunder(name):
                continue
            path, cls = prefix + name, type(value)
            if issubclass(cls, type) and self._defines(value) and value.__qualname__ == path:
                if not issubclass(value, enum.Enum):
                    yield from self._state_in(f"{path}.", self._attributes(value))
            elif not prefix and path not in source.assigned and self._is_borrowed(name, value):
                continue
            elif is_data(value):
                yield Datum(self.name, path, value)
            elif source.is_literal(path):
                if not source.has_literal(path, value):
                    yield Datum(self.name, path, value, is_setting=True)
            elif contents_lost(value) or (_is_plain_value(value) and not self._defines(value)):
                yield Datum(self.name, path, value, is_setting=True)

    def _attributes(self, cls: type) -> Variables:
        """A class's data, less what a metaclass or a base has put there for its own use."""
        is_plain = type(cls) in (type, abc.ABCMeta)
        return {
            name: value
            for name, value in vars(cls).items()
            if not hasattr(type(value), "__get__")
            if f"{cls.__qualname__}.{name}" in self._source.assigned
            or (is_plain and not name.startswith("_"))
        }

    def _is_borrowed(self, name: str, value: object) -> bool:
        """Whether importing this module again takes the same value from another."""
        package = self.variables.get("__package__")
        for home, original in self._source.origins_of(name, package):
            offered = importable_variables(home)
            if original not in offered:
                if original in self._source.imported:  # the module makes it on demand
                    return True
            elif offered[original] is value:
                # A setting is put back only after all imports, so its copies need their own.
                source = module_source.read(home if origins.is_local(home) else "")
                is_changed = source.is_literal(original) and not source.has_literal(original, value)
                return not is_changed
        return False


def _parents(name: str) -> Iterator[str]:
    while name := name.rpartition(".")[0]:
        yield name


def _is_plain_value(value: object) -> bool:
    """Whether an object that cannot change could be a setting, as a number, path or dtype can."""
    cls = type(value)
    if cls in ATOMS or cls in (tuple, frozenset, range):
        return True
    is_code = issubclass(cls, (FunctionType, ModuleType)) or is_wrapper(value)
    is_mark = cls.__module__ in ("builtins", "types", "typing", "typing_extensions", "__future__")
    return not (is_code or is_mark or is_live(cls))


def contents_lost(value: Any) -> list[Culprit]:
    """The culprit, if this is a buffer, queue or database whose contents are only in memory."""
    cls, sqlite = type(value), sys.modules.get("sqlite3")
    if issubclass(cls, (io.StringIO, io.BytesIO)):
        has_contents = not value.closed and bool(value.getvalue())
    elif issubclass(cls, (queue.Queue, queue.SimpleQueue)):
        has_contents = not value.empty()
    elif sqlite and issubclass(cls, sqlite.Connection):
        try:
            cursor = sqlite.Cursor(value)  # unlike `execute`, it has no row factory
            has_file = cursor.execute("pragma database_list").fetchall()[0][2]
            has_contents = not has_file and cursor.execute("pragma page_count").fetchall()[0][0]
        except sqlite.ProgrammingError as error:  # another thread's cannot be asked
            has_contents = "closed" not in str(error)
    else:
        return []
    reason = "importing it again does not bring back its contents; keep them in a variable"
    return [Culprit("", f"{cls.__module__}.{cls.__qualname__}", reason)] if has_contents else []
