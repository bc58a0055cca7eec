"""What decorators have done with a class: which ones it had, and which module now claims it."""

from __future__ import annotations

import ast
import functools
import linecache
import sys
import weakref
from collections.abc import Iterator
from types import FunctionType
from typing import Any

from safepickle.introspect import origins
from safepickle.introspect.statements import parsed
from safepickle.rebuild import tracking
from safepickle.rebuild.constants import IMMUTABLE_TYPE, SCRIPT_NAMES
from safepickle.rebuild.definition import functions_in

Dotted = tuple[str, ...]  # `models.register("a")` is ("models", "register")

# By address, since a metaclass may compare classes in its own way.
_AT_HOME: weakref.WeakValueDictionary[int, type] = weakref.WeakValueDictionary()


def is_planted(definition: Any) -> bool:
    """Whether a class or function is the user's, though its `__module__` names another's module."""
    if type(definition) is FunctionType:
        # A wrapper has the name of what it wraps, and stands for that.
        is_scripts = definition.__globals__.get("__name__") in SCRIPT_NAMES
        is_renamed = is_scripts and definition.__module__ not in SCRIPT_NAMES
        return is_renamed and "__wrapped__" not in vars(definition)
    if not issubclass(type(definition), type) or definition.__flags__ & IMMUTABLE_TYPE:
        return False
    if id(definition) in _AT_HOME:
        return False
    if _is_planted_class(definition):
        return True
    _AT_HOME[id(definition)] = definition
    return False


def maker_of(planted: Any) -> str:
    """The module that really defined a class or function for which `is_planted` holds."""
    methods = own_methods(planted) if isinstance(planted, type) else ()
    return next((str(func.__globals__.get("__name__")) for func in methods), "__main__")


def _is_planted_class(cls: type) -> bool:
    module = str(cls.__module__)
    if module in SCRIPT_NAMES or origins.is_standard(module):
        return False
    homes = {str(func.__globals__.get("__name__")) for func in own_methods(cls)}
    if any(origins.package_of(home) == origins.package_of(module) for home in homes):
        return False
    if not homes:
        script = getattr(sys.modules.get("__main__"), "__dict__", {})
        is_stated = script.get(cls.__name__) is cls and _in_module(script, cls)
        return bool(is_stated or tracking.copy_record(cls))
    is_installed = origins.is_library(origins.package_of(module))
    return all(
        home in SCRIPT_NAMES or (is_installed and home in sys.modules and origins.is_local(home))
        for home in homes
    )


def own_methods(cls: type) -> Iterator[FunctionType]:
    """The methods that the class's statement defined, without their wrappers."""
    for name, value in vars(cls).copy().items():
        for func in functions_in(value)[-1:]:
            # `functools.wraps` copies a function's name, and leaves its code's alone.
            qualname = getattr(func.__code__, "co_qualname", func.__qualname__)
            if qualname.split(".")[-2:] == [cls.__name__, name]:
                yield func


def decorators_of(cls: type, module: str) -> list[Dotted]:
    """The decorators of the statements in a module's source that have the class's name."""
    variables = getattr(sys.modules.get(module), "__dict__", {})
    if "__file__" in variables:
        return _in_module(variables, cls)
    cells = dict.fromkeys(func.__code__.co_filename for func in own_methods(cls))
    return [name for cell in cells for name in _in_file(cell).get(cls.__name__, ())]


def _in_module(variables: dict[str, Any], cls: type) -> list[Dotted]:
    file = variables.get("__file__")
    return _in_file(file).get(cls.__name__, []) if type(file) is str else []


@functools.lru_cache(maxsize=256)
def _in_file(file: str) -> dict[str, list[Dotted]]:
    lines = linecache.getlines(file)
    if not any(line.lstrip().startswith("@") for line in lines):
        return {}
    try:
        tree = parsed("".join(lines))
    except SyntaxError:  # the file has been edited
        return {}
    found: dict[str, list[Dotted]] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef) and node.decorator_list:
            found.setdefault(node.name, []).extend(filter(None, map(_dotted, node.decorator_list)))
    return found


def _dotted(node: ast.expr) -> Dotted:
    if isinstance(node, ast.Call):
        return _dotted(node.func)
    if isinstance(node, ast.Attribute) and (owner := _dotted(node.value)):
        return *owner, node.attr
    return (node.id,) if isinstance(node, ast.Name) else ()
