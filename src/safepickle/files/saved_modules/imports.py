"""Which of a module's variables it imported, and so can import again."""

from __future__ import annotations

import importlib.machinery
import inspect
import sys
from collections.abc import Iterable
from types import FunctionType, ModuleType
from typing import Any

from safepickle.introspect import origins, uses
from safepickle.rebuild.constants import SCRIPT_NAMES, is_constant
from safepickle.reducers.context import Context, Variables

_variables_of = vars(ModuleType)["__dict__"].__get__  # vars() would wake a lazy module


def imported_names(module: ModuleType, variables: Variables, context: Context) -> dict[str, str]:
    """For each variable that another module offers under the same name, that module's name."""
    own = vars(module)
    is_script = own["__name__"] in SCRIPT_NAMES
    # Small numbers and strings are one object by chance. A float such as `nan` never is.
    wanted = {
        name
        for name, value in variables.items()
        if (type(value) is float or not is_constant(value))
        and not issubclass(type(value), ModuleType)
    } - (set() if is_script else defined_by(own) or set())
    found: dict[str, str] = {}
    for source in sorted(sys.modules.copy(), key=lambda name: ("._" in f".{name}", len(name))):
        offered = importable_variables(source)
        names = {name for name in wanted & offered.keys() if offered[name] is variables[name]}
        names = {name for name in names if not _has_code_from(own, variables[name])}
        if not names or offered is own or context.module_by_value(source):
            continue
        # Anyone can put an object into a module, and a new process would not find it there.
        is_local = origins.is_local(source)
        public = () if is_local else offered.get("__all__") or ()
        if is_local:
            names = {name for name in names if not _is_alias(name, variables[name], context)}
        unsure = names.difference(public)
        if unsure and (defined := defined_by(offered)) is not None:
            names -= unsure - defined
        found.update(dict.fromkeys(names, source))
        wanted -= names
    return {name: found[name] for name in variables if name in found}


def _has_code_from(variables: Variables, value: object) -> bool:
    """Whether the module with these variables defined `value`, or its class.

    Another module can hold such a value only through a patch, such as `requests.get = get`.
    """
    if type(value) is FunctionType:
        return value.__globals__ is variables
    home = inspect.getattr_static(value, "__module__", None)
    return type(home) is str and home == variables["__name__"]


def _is_alias(name: str, value: Any, context: Context) -> bool:
    """Whether `name` is a second name for an importable function or class.

    Two modules may each say `dtype = float`, and an edit to one must not change the other's.
    """
    is_code = issubclass(type(value), (FunctionType, type))
    return is_code and value.__name__ != name and context.by_name(value)


def is_watched(source: str, value: object) -> bool:
    """Whether an imported object that goes by reference is one that the user may have changed."""
    if not origins.is_local(source):
        return type(value) in (dict, list, set)
    return not (is_wrapper(value) or issubclass(type(value), (FunctionType, type)))


def is_wrapper(value: object) -> bool:
    """Whether an object is a decorated function, such as one with a cache."""
    return inspect.getattr_static(value, "__wrapped__", None) is not None


def imported_submodules(values: Iterable[object]) -> list[str]:
    """The loaded submodules of the packages among `values`, such as `xml.dom` for `xml`."""
    modules = (value for value in values if issubclass(type(value), ModuleType))
    reached = {_variables_of(module).get("__name__") for module in modules}
    loaded = sys.modules.copy()
    found = set()
    for name in sorted(loaded):
        parent, _, last = name.rpartition(".")
        # Our own parts load on first use, and may move between releases.
        is_private = last.startswith("_") or (parent == "safepickle" and last != "auto")
        if parent not in reached or is_private or not importable_variables(name):
            continue
        if importable_variables(parent).get(last) is loaded[name]:
            reached.add(name)
            found.add(name)
    return [name for name in loaded if name in found]


def importable_variables(name: str) -> Variables:
    module = sys.modules.get(name)
    if name in (*SCRIPT_NAMES, "builtins") or not issubclass(type(module), ModuleType):
        return {}
    variables: Variables = _variables_of(module)
    return variables if getattr(variables.get("__spec__"), "name", None) == name else {}


def defined_by(variables: Variables) -> frozenset[str] | None:
    """The names that importing a module binds to objects of its own. None if it is compiled."""
    spec = variables.get("__spec__")
    loader = getattr(spec, "loader", None)
    if loader is importlib.machinery.BuiltinImporter or isinstance(
        loader, importlib.machinery.ExtensionFileLoader
    ):
        return None
    try:
        code = loader.get_code(spec.name)  # type: ignore[union-attr]
    except (AttributeError, ImportError, OSError, SyntaxError):  # unknown goes by value
        return frozenset()
    # A name that is bound to a constant is a placeholder. An imported one is another module's.
    return uses.names_bound(code, "computed") if code else frozenset()
