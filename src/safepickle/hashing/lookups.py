"""What code finds by a name that it gets as data. All that the name could mean counts.

The name may be anywhere in the object, as a query in a field of a configuration is. So this looks
at a graph that has been read, and says what else each of its functions may reach.
"""

from __future__ import annotations

import builtins
import functools
import re
import sys
from collections import ChainMap
from collections.abc import Iterable, Iterator
from importlib import import_module
from types import FunctionType, ModuleType
from typing import Any

from safepickle.hashing.classes import variables_of
from safepickle.hashing.functions import DOTTED_NAME, Parts, named_globals, namespace, texts_at_hand
from safepickle.hashing.nodes import Form, Node, texts_in
from safepickle.hashing.reader import Reader
from safepickle.hashing.sources import Sources
from safepickle.introspect.origins import package_of
from safepickle.introspect.reading import reading_of
from safepickle.rebuild.bytecode import closure_variables, facts_of
from safepickle.rebuild.functions import absolute_name
from safepickle.reducers.context import Variables

# These find the variables that a text names in the frame of their caller.
_EVALUATING_PACKAGES = frozenset(
    {"duckdb", "formulaic", "numexpr", "pandasql", "patsy", "statsmodels"}
)
_EVALUATORS = (
    *(("pandas", "eval"), ("pandas", "read_hdf")),
    *(("polars", "sql"), ("polars", "SQLContext")),
)
_EVALUATING_BUILTINS = ("builtins.eval", "builtins.exec", "builtins.globals")
_MODULE_FINDERS = ("sys.modules", "importlib.import_module", "builtins.__import__")
_QUERY_METHODS = frozenset({"query", "eval"})  # pandas reads "@name" in these
_TABLE_NAMES = frozenset({"sys", "_sys", "modules"})  # by which instructions show `sys.modules`
_ANY_NAMESPACE = frozenset({"f_globals", "__globals__", "getmodule"})
_QUERY_VARIABLE = re.compile(rf"@\s*({DOTTED_NAME.pattern})")
_UNFINISHED_QUERY_VARIABLE = re.compile(r"@\w*[{%]|@$")


class Lookups:
    """One look at a graph. What it adds may look more up, so the graph asks until none does."""

    def __init__(self, graph: Reader, nodes: Iterable[Node], sources: Sources) -> None:
        self._graph = graph
        self._sources = sources
        self._nodes = list(nodes)
        self._texts: set[str] | None = None
        self._counted: set[str] = set()  # modules that another function of this look has been given
        self._has_counted_imported = False
        self._reached = {func: list(_reached(func)) for func in graph.own_functions}
        used_packages = {package_of(name) for name in graph.names}
        self._evaluates = not used_packages.isdisjoint(_EVALUATING_PACKAGES)
        self._evaluators = {name for package, name in _EVALUATORS if package in used_packages}
        # Any of the functions may be the one that takes these out and uses them.
        self._holds_eval = self._holds(_EVALUATING_BUILTINS, eval, exec, globals)
        self._holds_modules = self._holds(_MODULE_FINDERS, sys.modules, import_module, __import__)

    def _holds(self, names: Iterable[str], *values: object) -> bool:
        """Whether one of these is held as data, where no function's instructions show it."""
        if self._graph.names.isdisjoint(names):
            return False
        wanted = set(map(id, values))
        return any(
            type(part) is Node
            and id(part.obj) in wanted
            and not node.label(index).startswith((".<globals>", ".<imports>"))
            for node in self._nodes
            for index, part in enumerate(node.parts)
        )

    @property
    def code_count(self) -> int:
        """How many of the user's functions and classes the graph had at this look."""
        return len(self._reached) + len(self._own_classes())

    def parts(self, func: FunctionType) -> dict[str, Any]:
        """What a function of the user's may reach, beyond what its instructions name."""
        ways = (
            self._by_text,
            self._modules,
            self._held_modules,
            self._subclasses,
            self._pandas_extensions,
        )
        return dict(part for way in ways for part in way(func))

    def _all_texts(self) -> set[str]:
        if self._texts is None:
            self._texts = texts_in(self._nodes, str)
        return self._texts

    def _by_text(self, func: FunctionType) -> Parts:
        """Globals that a library finds in a query, a formula or an expression."""
        variables, names = func.__globals__, facts_of(func.__code__).names
        words: set[str] = set()
        if self._evaluates or (self._evaluators and self._calls_an_evaluator(func)):
            words.update(word for text in self._all_texts() for word in DOTTED_NAME.findall(text))
        if "get_type_hints" in names:
            words.update(word for text in texts_at_hand(func) for word in DOTTED_NAME.findall(text))
        if not _QUERY_METHODS.isdisjoint((*names, *reading_of(func.__code__).texts)):
            for text in (text for text in self._all_texts() if "@" in text):
                words.update(_QUERY_VARIABLE.findall(text))
            for text in texts_at_hand(func):
                if _UNFINISHED_QUERY_VARIABLE.search(text):
                    yield from _whole(variables)
        yield from named_globals(words, variables, self._graph)

    def _calls_an_evaluator(self, func: FunctionType) -> bool:
        own_names = (_name_of(value).rpartition(".")[2] for value in self._reached[func])
        return _calls(func, self._evaluators) or not self._evaluators.isdisjoint(own_names)

    def _pandas_extensions(self, func: FunctionType) -> Parts:
        """The user's accessors and methods on pandas' classes, for code that names one."""
        for kind in "DataFrame", "Series", "Index":
            cls = _follow(sys.modules.get("pandas"), [kind])
            for name in vars(cls).keys() & facts_of(func.__code__).names if cls else ():
                value = getattr(cls, name, None)
                is_code = issubclass(type(value), (type, FunctionType))
                if is_code and not self._graph.packages.release(str(value.__module__)):
                    yield f".<extensions>.{kind}.{name}", value

    def _modules(self, func: FunctionType) -> Parts:
        """Whole modules, for code that gets hold of one by other means than an import statement."""
        facts, reading = facts_of(func.__code__), reading_of(func.__code__)
        # Under another name, the instructions do not show what these are asked for.
        shows_table = "modules" in facts.names and not _TABLE_NAMES.isdisjoint(reading.chains)
        is_aliased = not reading.module_lookups and any(
            value is import_module or (value is sys.modules and not shows_table)
            for value in self._reached[func]
        )
        is_aliased = is_aliased or self._may_hold_modules(func)
        finds_modules = is_aliased or bool(reading.module_lookups)
        runs_text = self._runs_text(func)
        names_its_module = not {"__name__", "__spec__"}.isdisjoint(facts.names) or (
            is_aliased and func.__globals__.get("__name__") in texts_at_hand(func)
        )
        if not _ANY_NAMESPACE.isdisjoint(facts.names) or (
            finds_modules and "__module__" in facts.names
        ):
            for variables in self._namespaces():
                yield from _whole(variables, f".<modules>.{variables.get('__name__')}")
        elif runs_text or (finds_modules and names_its_module):
            yield from _whole(func.__globals__)
        if runs_text:
            yield from self._sources.parts(self._imported_in_text(func)).items()
        known = {"__name__", "__module__", *_text_globals(func)}
        if is_aliased or not reading.module_lookups <= {"", *known}:
            yield from self._sources.parts(self._uncounted(self._candidates(func))).items()

    def _runs_text(self, func: FunctionType) -> bool:
        facts = facts_of(func.__code__)
        names = {name for name in facts.global_names if name not in func.__globals__}
        if "__builtins__" in facts.names or self._reaches(func, builtins):
            names |= texts_at_hand(func)  # as in `getattr(builtins, "eval")`
        return (
            self._holds_eval
            or not names.isdisjoint(("eval", "exec"))
            or any(_name_of(value) in _EVALUATING_BUILTINS for value in self._reached[func])
        )

    def _reaches(self, func: FunctionType, value: object) -> bool:
        return any(found is value for found in self._reached[func])

    def _may_hold_modules(self, func: FunctionType) -> bool:
        return self._holds_modules or (
            self._reaches(func, sys) and "modules" in texts_at_hand(func)
        )

    def _held_modules(self, func: FunctionType) -> Parts:
        """The imported modules that any string names, if `sys.modules` may be at hand as data."""
        if not self._has_counted_imported and self._may_hold_modules(func):
            self._has_counted_imported = True
            for name in self._all_texts() & sys.modules.keys():
                if variables := getattr(sys.modules[name], "__dict__", None):
                    if self._graph.packages.release(name):
                        yield f".<modules>.{name}", self._graph.named(name)
                    else:
                        yield from _whole(variables, f".<modules>.{name}")

    def _imported_in_text(self, func: FunctionType) -> set[str]:
        """The modules that a text given to `exec` may import."""
        texts = (text for text in texts_at_hand(func) if "import" in text)
        words = (word for text in texts for word in DOTTED_NAME.findall(text))
        return {name for word in words for name in self._sources.named_by(word)}

    def _namespaces(self) -> list[Variables]:
        """The globals of all the user's functions and classes in the graph."""
        found = [func.__globals__ for func in self._graph.own_functions]
        found += map(variables_of, self._own_classes())
        own = {id(v): v for v in found if v and not self._graph.packages.is_packaged(v)}
        return list(own.values())

    def _candidates(self, func: FunctionType) -> set[str]:
        """The modules that a computed name may mean, going by the texts that may be part of it."""
        sources, variables = self._sources, func.__globals__
        package = variables.get("__package__") or ""
        found: set[str] = set()
        for text in texts_at_hand(func):
            level = len(text) - len(text.lstrip("."))
            start = re.split("[{%]", text[level:])[0]
            if level and package:
                found.update(
                    sources.starting_with(f"{absolute_name('', level, variables)}.{start}")
                )
            elif start and not level:
                found.update(sources.starting_with(f"{start}."))
                if "." in start or start.endswith("_"):
                    found.update(sources.starting_with(start))
        # With no beginning to go by, it may be any module beside the function's own.
        found = found or set(sources.modules_in(package))
        return found | self._named_in_texts

    @functools.cached_property
    def _named_in_texts(self) -> set[str]:
        return {name for text in self._all_texts() for name in self._sources.named_by(text)}

    def _uncounted(self, modules: set[str]) -> set[str]:
        """A module counts once, so that the work does not grow with functions times modules."""
        new = modules - self._counted
        self._counted |= new
        return new

    def _own_classes(self) -> list[type]:
        return [node.obj for node in self._nodes if node.kind == "class" and node.has_identity]

    def _subclasses(self, func: FunctionType) -> Parts:
        if "__subclasses__" not in facts_of(func.__code__).names:
            return
        reached = (value for values in self._reached.values() for value in values)
        bases: list[Any] = [
            *self._own_classes(),
            *(v for v in reached if issubclass(type(v), type)),
        ]
        families = {id(base): (base, *self._own_descendants(base)) for base in bases}
        found = [family for family in families.values() if len(family) > 1]
        yield ".<subclasses>", Node("set", found, Form.SET)

    def _own_descendants(self, base: type) -> Iterator[type]:
        """Which of a package's classes exist depends only on what has been imported."""
        subclasses: list[type] = type.__subclasses__(base)
        for cls in subclasses:
            if self._graph.packages.release(str(vars(cls).get("__module__", "builtins"))):
                yield from self._own_descendants(cls)
            else:
                yield cls


def _whole(variables: Variables, label: str = ".<globals>") -> Parts:
    return ((label + name, value) for name, value in namespace(variables).items())


def _calls(func: FunctionType, names: set[str]) -> bool:
    """Whether it uses one of these as a module's function. `model.eval()` is no `pd.eval`."""
    reading = reading_of(func.__code__)
    values = ChainMap(closure_variables(func), func.__globals__)
    imported = {binding.variable for binding in reading.bindings}
    return any(
        (chain[-1] in names and (name in imported or type(values.get(name)) is ModuleType))
        if chain
        else name in names
        for name, chains in reading.chains.items()
        for chain in chains
    )


def _text_globals(func: FunctionType) -> Iterator[str]:
    """The variables whose text is the same for every call."""
    names = facts_of(func.__code__).global_names
    values = {**{name: func.__globals__.get(name) for name in names}, **closure_variables(func)}
    return (name for name, value in values.items() if type(value) is str)


def _reached(func: FunctionType) -> Iterator[object]:
    """The values of the dotted names in a function, as far as they lead through modules."""
    reading = reading_of(func.__code__)
    global_names = facts_of(func.__code__).global_names
    starts = {name: func.__globals__[name] for name in global_names if name in func.__globals__}
    starts.update(closure_variables(func))
    for binding in reading.bindings:
        statement = binding.statement
        top = statement.name if statement.names else package_of(statement.name)
        if binding.variable and not statement.level:
            starts[binding.variable] = _follow(sys.modules.get(top), binding.chain)
    for name, chains in reading.chains.items():
        for chain in chains:
            if name in starts:
                yield _follow(starts[name], chain)
            elif chain[:1] == ("__subclasses__",):
                yield vars(builtins).get(name)


def _follow(value: object, chain: Iterable[str]) -> object:
    for name in chain:
        if type(value) is not ModuleType:
            break
        value = vars(value).get(name)
    return value


def _name_of(value: Any) -> str:
    is_function = type(value) in (FunctionType, type(len))
    return f"{value.__module__}.{value.__qualname__}" if is_function else ""
