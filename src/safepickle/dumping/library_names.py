"""The classes and functions of libraries that pickle can write by name without our help.

Finding that out takes a dozen questions. The answers hold for as long as the same module has the
definition under the same name, and that is checked each time.
"""

from __future__ import annotations

import sys
from types import FunctionType, ModuleType
from typing import Any

from safepickle.rebuild.constants import IMMUTABLE_TYPE
from safepickle.reducers.definitions.unimportable import is_known_library

# By a definition's id: itself, its module's name, its own name, its module, and that one's spec.
LibraryNames = dict[int, tuple[Any, str, str, ModuleType, object]]


def note(names: LibraryNames, definition: Any) -> None:
    """Keep a class or function that a default dump has left to pickle, if it is a library's."""
    name = definition.__qualname__
    home: object = getattr(definition, "__module__", None)
    module = sys.modules.get(home) if type(home) is str else None
    if type(home) is not str or type(module) is not ModuleType:
        return
    if not (is_known_library(home) or home.startswith("safepickle.") or _is_compiled(definition)):
        return
    variables = module.__dict__
    if getattr(module.__spec__, "name", None) != home:  # an alias, whose meaning may change
        return
    # A wrapper from another module may be the user's, which must be free to be collected.
    is_wrapper = type(definition) is FunctionType and definition.__globals__ is not variables
    if variables.get(name) is definition and not is_wrapper:
        names[id(definition)] = definition, home, name, module, module.__spec__


def _is_compiled(definition: Any) -> bool:
    if issubclass(type(definition), type):
        return bool(definition.__flags__ & IMMUTABLE_TYPE)
    return type(definition) is not FunctionType  # Cython's


def still_holds(names: LibraryNames, definition: Any) -> bool:
    """Whether a definition that `note` has kept is where it was."""
    kept, home, name, module, spec = names[id(definition)]
    return (
        sys.modules.get(home) is module
        and module.__dict__.get(name) is kept
        and module.__spec__ is spec
        and definition.__module__ == home
        and definition.__qualname__ == name
    )
