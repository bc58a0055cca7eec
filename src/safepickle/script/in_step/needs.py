"""Which slots a function or a class can reach, by the names in its code."""

from __future__ import annotations

import re
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from safepickle.introspect import uses
from safepickle.introspect.origins import package_of
from safepickle.rebuild.bytecode import facts_of
from safepickle.rebuild.functions import absolute_name
from safepickle.reducers.definitions.functions import lazy_annotations
from safepickle.script.in_step.owners import EVERY_MODULE, EVERY_SUBCLASS, Need, Owners
from safepickle.script.in_step.user_modules import is_namespace_package

_ANY_GLOBAL = frozenset({"globals", "eval", "exec"})
_IMPORTERS = frozenset({"import_module", "__import__"})
_WORD = re.compile(r"[^\W\d]\w*")
_QUERY_VARIABLE = re.compile(r"@([^\W\d]\w*)")  # as in pandas' `query`


def of_function(func: FunctionType, owners: Owners) -> Iterator[Need]:
    """What a function of the user's can reach. A library's function reaches no slot."""
    home, facts = owners.of_namespace(func.__globals__), facts_of(func.__code__)
    if home is None:
        return
    if home.is_script:
        yield from ((home, name) for name in facts.global_names)
        if not _ANY_GLOBAL.isdisjoint(facts.global_names):
            yield home, None
        if "query" in facts.names or "eval" in facts.names:
            yield from ((home, name) for name in _query_variables(func.__code__))
    elif uses_its_module(func):
        yield home, None
    for statement in facts.imports:
        module = absolute_name(statement.name, statement.level, func.__globals__)
        yield from ((None, name) for name in (module, package_of(module)))
        yield from ((None, f"{module}.{name}") for name in statement.names)
    finds_any = "resolve_name" in facts.names or {"sys", "modules"} <= set(facts.names)
    for importer in _IMPORTERS.intersection(facts.names):
        modules = uses.literal_arguments(func.__code__, importer)
        finds_any = finds_any or modules is None
        yield from ((None, n) for name in modules or () for n in (name, package_of(name)))
    if finds_any:
        yield EVERY_MODULE
        if home.is_script and ("__main__" in facts.quoted_names or "__name__" in facts.names):
            yield None, "__main__"
    if "__subclasses__" in facts.names:
        yield EVERY_SUBCLASS


def of_other_module(module: ModuleType, owners: Owners) -> Iterator[Need]:
    """What a module that is no owner leads to: it may be `__main__`, or only a folder."""
    if vars(module) is owners.script.table:
        yield owners.script, None
    elif is_namespace_package(module):
        yield None, module.__name__


def uses_its_module(func: Any) -> bool:
    """A function that names only built-ins spares a worker the import of its module."""
    names = facts_of(func.__code__).global_names
    is_plain = all(name in func.__builtins__ and name not in func.__globals__ for name in names)
    return not is_plain or not _ANY_GLOBAL.isdisjoint(names)


def of_annotations(definition: Any, owners: Owners) -> Iterator[Need]:
    """The script's globals that annotations name in strings, which `get_type_hints` looks up."""
    if sys.version_info >= (3, 14) or type(definition) is FunctionType:
        annotations = lazy_annotations(definition, portable=False).get("__annotations__")
    else:  # asking a class for them would add to it
        annotations = vars(definition).get("__annotations__")
    texts = annotations.values() if type(annotations) is dict else ()
    for text in texts:
        words = _WORD.findall(text if type(text) is str else _forward_references(text))
        yield from ((owners.script, word) for word in words if word in owners.script.table)


def _forward_references(hint: Any) -> str:
    if type(hint) is str:
        return hint
    if type(hint).__module__ not in ("typing", "types", "annotationlib"):
        return ""
    inner = map(_forward_references, getattr(hint, "__args__", ()))
    return " ".join([getattr(hint, "__forward_arg__", ""), *inner])


def _query_variables(code: CodeType) -> Iterator[str]:
    for constant in code.co_consts:
        if type(constant) is str:
            yield from _QUERY_VARIABLE.findall(constant)
        elif type(constant) is CodeType:
            yield from _query_variables(constant)
