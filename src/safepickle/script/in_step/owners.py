"""The parent's table of what holds names: the script, the user's modules, and their definitions."""

from __future__ import annotations

import abc
import enum
import itertools
import operator
import os
import sys
import weakref
from collections.abc import Iterator, Mapping
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, ModuleType
from typing import Any

from cloudpickle import list_registry_pickle_by_value

from safepickle.introspect import decorators, origins
from safepickle.rebuild import names, tracking
from safepickle.rebuild.constants import CLASS_MACHINERY, IMMUTABLE_TYPE, SCRIPT_NAMES
from safepickle.rebuild.definition import WRAPPED
from safepickle.reducers.context import Variables
from safepickle.script.in_step import user_modules
from safepickle.script.namespace import FUNCTION_TYPES, is_main, main_variables

MISSING: Any = type("Missing", (), {"__repr__": lambda _: "<missing>"})()
VIRTUAL_SUBCLASSES = "<registered>"  # stands among an abstract class's names for its registry
CLASS_FIELDS = ("__name__", "__qualname__", "__bases__")
_FUNCTION_FIELDS = ("__defaults__", "__kwdefaults__", "__dict__")
# Python sets these for itself, in each process.
_MACHINERY = CLASS_MACHINERY.union(
    {"__builtins__", "__cached__", "__loader__", "__path__", "__spec__", "__warningregistry__"},
    {"__conditional_annotations__", "__dict__", "__weakref__"},
)
# Made from a class statement, for Python's own use or a library's.
_BOOKKEEPING = (
    *("__attrs_", "__class_vars__", "__dataclass_", "__orig_bases__", "__parameters__"),
    *("__private_attributes__", "__pydantic_", "__signature__", "__slots__", "__type_params__"),
)
_CLASS_DICT = vars(type)["__dict__"].__get__
_CLASS_FACTORIES = ("abc", "types")  # they put their own name on the classes that they make
_REBOUND = object()
_next_key = itertools.count(1).__next__


class Source(enum.Enum):
    """How a worker comes by an owner."""

    INHERITED = enum.auto()  # through a fork, with all that it held then
    IMPORTED = enum.auto()  # by running the module, which may leave other values than the parent's
    SENT = enum.auto()  # by value, with all that it holds now


class Baseline:
    """What an owner held when the workers got it. Where it can, it keeps nothing alive."""

    def __init__(self, variables: Variables) -> None:
        self.names = dict.fromkeys(variables)
        self._weak = {k: weakref.ref(v) for k, v in variables.items() if type(v).__weakrefoffset__}
        self._strong = {k: v for k, v in variables.items() if k not in self._weak}

    def holds(self, name: str, value: object) -> bool:
        """Whether this is what the name had, or MISSING if it had nothing."""
        if name in self._weak:
            return value is not None and self._weak[name]() is value
        return self._strong.get(name, _REBOUND if name in self.names else MISSING) is value

    def let_go(self, name: str) -> None:
        self._strong.pop(name, None)

    def name_of(self, value: object) -> str | None:
        return next((name for name in self.names if self.holds(name, value)), None)


class Owner:
    """A namespace, class or function whose names are kept in step."""

    def __init__(self, obj: Any, source: Source, label: str, route: tuple[Any, ...]) -> None:
        self.key = _next_key()
        self.obj, self.source = obj, source
        self.label = label  # the same in any process, if it is imported
        self.route = route  # how a worker finds it, unless it is inherited or a sent class
        self.is_script = type(obj) is dict
        self.is_module = type(obj) is ModuleType
        self.is_class = issubclass(type(obj), type)
        # Whether a change in place to its data is looked for.
        self.checks_data = self.is_script or (self.is_class and not route)
        self.table: Mapping[str, Any] = obj if self.is_script else vars(obj)
        if type(obj) is FunctionType:
            self.table = {k: value for k in _FUNCTION_FIELDS if (value := getattr(obj, k))}
        self._virtual: tuple[type, ...] = ()
        is_empty = self.is_script and source is Source.SENT
        self.baseline = Baseline({} if is_empty else self.variables())
        self.spec = self.table.get("__spec__")  # a reload gives a module another

    def variables(self) -> Variables:
        found = {k: v for k, v in self.table.copy().items() if type(k) is str}  # type: ignore[attr-defined]
        for name in _MACHINERY.intersection(found):
            del found[name]
        if self.is_class:
            fields = (*CLASS_FIELDS, VIRTUAL_SUBCLASSES, "__annotations__")
            found = {k: v for k, v in found.items() if type(v) not in _LAYOUT}
            found |= {k: value for k in fields if (value := self.read(k)) is not MISSING}
        return found

    def read(self, name: str) -> Any:
        if self.is_class and name in CLASS_FIELDS:
            return vars(type)[name].__get__(self.obj)
        if name == VIRTUAL_SUBCLASSES and isinstance(self.obj, abc.ABCMeta):
            references = abc._get_dump(self.obj)[0]  # type: ignore[attr-defined]
            now = tuple(sorted(filter(None, (ref() for ref in references)), key=id))
            self._virtual = now if now != self._virtual else self._virtual
            return self._virtual or MISSING
        if name == "__annotations__" and self.checks_data and name not in self.table:
            return self.table.get("__annotations_cache__") or MISSING  # since 3.14
        return self.table.get(name, MISSING)

    def is_bookkeeping(self, name: str, value: object) -> bool:
        """Whether a class's attribute was made with the class, and is no use apart from it."""
        if not self.is_class or type(value) in FUNCTION_TYPES or type(value) in WRAPPED:
            return False
        if name in CLASS_FIELDS or name.startswith(_BOOKKEEPING):
            return True
        if isinstance(self.obj, enum.EnumMeta):
            return name[0] == "_" == name[-1] or name in self.obj.__members__
        makers = {_package_of(base) for base in type(self.obj).__mro__} - {"builtins"}
        return _package_of(type(value)) in makers or type(value).__name__ == "_tuplegetter"

    def path_of(self, name: str) -> str:
        """A slot's name in a message."""
        return name if self.is_script else f"{self.label.partition('#')[0]}.{name}"


_LAYOUT = (GetSetDescriptorType, MemberDescriptorType)
Slot = tuple[Owner, str]
# A slot, or with no name all of an owner's. With no owner, a module's name or a wildcard.
Need = tuple[Owner | None, str | None]
EVERY_MODULE: Need = (None, "*modules")
EVERY_SUBCLASS: Need = (None, "*subclasses")


class Owners:
    """The owners that one pool knows. For a fork it is made just before, and takes them all."""

    def __init__(self, is_forked: bool) -> None:
        self._by_id: dict[int, Owner] = {}
        self._source = Source.INHERITED if is_forked else Source.SENT
        self.script = self._add_script(main_variables())
        if is_forked:
            self._inherit()
        self._source = Source.SENT

    def __iter__(self) -> Iterator[Owner]:
        return iter(list(self._by_id.values()))

    def with_all_modules(self) -> Iterator[Owner]:
        """Every owner, with the user's modules that have been imported since the table was made."""
        for name in user_modules.files():
            self.of_module(name)
        return iter(self)

    def clear(self) -> None:
        self._by_id.clear()
        self.script.baseline = Baseline({})

    def forget(self, owner: Owner) -> None:
        del self._by_id[id(owner.obj)]

    def _inherit(self) -> None:
        frame: Any = sys._getframe()
        while frame := frame.f_back:
            if _is_scripts(frame.f_globals):
                self.of_namespace(frame.f_globals)
        modules = {name for name in user_modules.files() if self.of_module(name)}
        held = [v for o in self for v in o.variables().values() if issubclass(type(v), type)]
        planted = filter(decorators.is_planted, held)  # these name a library as their module
        for cls in (*_classes_of({*modules, *SCRIPT_NAMES, *_CLASS_FACTORIES}), *planted):
            if self.of(cls) and type(cls).__hash__ is not None:
                tracking.key_of(cls)  # by which it comes home in a result
        for owner in self:
            for value in owner.variables().values() if owner.checks_data else ():
                if type(value) is object and not self._is_in_a_module(value):
                    sentinel_key(value)

    def _is_in_a_module(self, value: object) -> bool:
        return any(o.baseline.name_of(value) for o in self if o.is_module)

    def _add_script(self, variables: Variables) -> Owner:
        owner = self._by_id[id(variables)] = Owner(variables, self._source, "__main__", ("script",))
        return owner

    def of_namespace(self, variables: Variables) -> Owner | None:
        """The owner of a function's globals. A function that has none carries copies."""
        if _is_scripts(variables):
            return self._by_id.get(id(variables)) or self._add_script(variables)
        name = variables.get("__name__")
        owner = self.of_module(name) if type(name) is str else None
        return owner if owner and owner.table is variables else None

    def of_module(self, name: str) -> Owner | None:
        if origins.is_within(name, list_registry_pickle_by_value()):
            return None
        module = sys.modules.get(name)
        owner = self._by_id.get(id(module))
        if owner is None and (file := user_modules.file_of(name)):
            source = Source.INHERITED if self._source is Source.INHERITED else Source.IMPORTED
            if source is Source.IMPORTED and (
                user_modules.cannot_be_imported(name) or not os.path.isfile(file)
            ):
                return None
            owner = Owner(module, source, name, ("module", name, file))
            owner = self._by_id.setdefault(id(module), owner)
        return owner

    def of(self, obj: Any) -> Owner | None:
        """The owner that a module, class or function is, if it is one."""
        kind = type(obj)
        if kind is ModuleType:
            owner = self.of_module(str(vars(obj).get("__name__")))
            return owner if owner and owner.obj is obj else None
        is_class = issubclass(kind, type)
        if is_class and id(obj) in self._by_id:
            return self._by_id[id(obj)]
        if not is_class and kind is not FunctionType:
            return None
        if (slot := self.slot_of(obj)) and _is_stated(obj, *slot):
            holder, name = slot
            known = self._by_id.get(id(obj))
            route = "inside", holder, name
            owner = known or Owner(obj, holder.source, f"{holder.label}.{name}", route)
        elif is_class and self._home_of(obj):
            owner = Owner(obj, self._source, f"{obj.__qualname__}#{id(obj)}", ())
        else:
            return None
        return self._by_id.setdefault(id(obj), owner)

    def slot_of(self, definition: Any) -> Slot | None:
        """The slot that holds a function or a class under its own name."""
        holder, qualname = self._home_of(definition), getattr(definition, "__qualname__", "<")
        if holder is None or "<" in qualname:
            return None
        *outer, name = qualname.split(".")
        for step in outer:
            cls = holder.read(step)
            is_outer = issubclass(type(cls), type) and cls is not definition
            if not is_outer or (holder := self.of(cls)) is None:
                return None
        return (holder, name) if holder.read(name) is definition else None

    def _home_of(self, definition: Any) -> Owner | None:
        is_class = issubclass(type(definition), type)
        module = vars(definition).get("__module__") if is_class else definition.__module__
        if decorators.is_planted(definition):
            module = decorators.maker_of(definition)
        if is_class and module in _CLASS_FACTORIES and not definition.__flags__ & IMMUTABLE_TYPE:
            is_theirs = origins.resolve(module, definition.__qualname__) is definition
            return None if is_theirs else self.script
        if module not in SCRIPT_NAMES:
            return self.of_module(module) if type(module) is str else None
        variables = getattr(definition, "__globals__", None) if not is_class else None
        return (variables is not None and self.of_namespace(variables)) or self.script

    def is_users(self, definition: Any) -> bool:
        return self._home_of(definition) is not None


def sentinel_key(obj: object) -> str:
    """A bare `object()` is only its identity, which must last from payload to payload."""
    key = names.KEY_BY_SENTINEL.setdefault(obj, os.urandom(16).hex())
    names.SENTINEL_BY_KEY[key] = obj
    return key


def _is_scripts(variables: Variables) -> bool:
    # Profilers and runpy give a script a namespace of its own. A loaded copy has no __cached__.
    is_run = "__cached__" in variables and variables.get("__name__") == "__main__"
    return is_run or is_main(variables)


def _is_stated(definition: Any, holder: Owner, name: str) -> bool:
    """Whether a module's own `def` or `class` statement made this, so that its import does too."""
    if holder.checks_data or not holder.baseline.holds(name, definition):
        return False
    if type(definition) is not FunctionType:
        return True
    is_at_home = definition.__globals__.get("__name__") == definition.__module__
    return is_at_home and definition.__code__.co_name == name  # not a decorator's wrapper


def _classes_of(modules: set[str]) -> list[type]:
    """Every class that names one of these as its module, even one that no name leads to."""
    found: dict[int, type] = {}
    level: list[type] = [object]
    while level:
        below: list[type] = list(itertools.chain.from_iterable(map(type.__subclasses__, level)))
        news = dict(zip(map(id, below), below, strict=True))
        level = [news[address] for address in news.keys() - found.keys()]
        found |= news
    homes = map(operator.methodcaller("get", "__module__"), map(_CLASS_DICT, found.values()))
    return [
        c for c, m in zip(found.values(), homes, strict=True) if type(m) is str and m in modules
    ]


def _package_of(cls: type) -> str:
    """The installed or standard package that defines a class, or else "builtins"."""
    package = origins.package_defining(cls)
    return package if package not in SCRIPT_NAMES and origins.is_library(package) else "builtins"
