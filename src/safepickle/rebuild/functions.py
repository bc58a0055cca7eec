"""Code, cells, functions and modules sent by value."""

from __future__ import annotations

import builtins
import contextlib
import functools
import importlib
import marshal
import sys
from importlib.util import MAGIC_NUMBER
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from safepickle.errors import LoadError

__all__ = [
    "blank_module",
    "cached",
    "cell",
    "code",
    "fill_function",
    "fill_module",
    "fill_single_dispatch",
    "fill_unless_own",
    "function",
    "home",
    "if_loaded_from",
    "import_present",
    "importer",
    "method",
    "own_or_copy",
    "same",
    "single_dispatch",
    "supply",
]

# Such as "cpython 3.11 (bytecode 3495)".
PYTHON = "{} {}.{} (bytecode {})".format(
    sys.implementation.name, *sys.version_info[:2], int.from_bytes(MAGIC_NUMBER[:2], "little")
)
_BUILTINS = vars(builtins)


def code(python: str, data: bytes, constants: tuple[Any, ...] | None = None) -> CodeType:
    """Marshalled code. `constants` travel beside it where marshal cannot hold them."""
    if python != PYTHON:
        raise LoadError(
            f"this payload carries code for {python}, and this is {PYTHON}. "
            "Load it with that Python, or dump it with portable=True"
        )
    loaded: CodeType = marshal.loads(data)
    return loaded if constants is None else loaded.replace(co_consts=constants)


def cell(*contents: Any) -> CellType:
    return CellType(*contents)


def function(
    code: CodeType, namespace: dict[str, Any], closure: tuple[CellType, ...] | None
) -> FunctionType:
    namespace.setdefault("__builtins__", _BUILTINS)
    return FunctionType(code, namespace, None, None, closure)


def fill_function(
    func: FunctionType, state: tuple[dict[str, Any], dict[str, Any], tuple[Any, ...]]
) -> None:
    """The state's last part is what the function needs loaded, such as submodules."""
    variables, attributes, _ = state
    func.__globals__.update(variables)
    for name in attributes:
        # Before 3.12 a function has no type parameters, and this lands in its __dict__.
        setattr(func, name, attributes[name])


def import_present(modules: list[str]) -> None:
    """Import modules that code may look up by a string. It fails by itself if it needs one more."""
    for name in modules:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)


def if_loaded_from(module: str, file: str, value: Any) -> Any:
    """`value` if this process has the module's package from that file, and otherwise None."""
    package = sys.modules.get(module.partition(".")[0])
    return value if getattr(package, "__file__", None) == file else None


def own_definition(module: str | None, qualname: str) -> Any:
    """What this process has under the name, or None if it has no such module or attribute."""
    if module is None:
        return None
    try:
        found: Any = importlib.import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):  # the module is here, and is broken
            raise
        return None
    for name in filter(None, qualname.split(".")):
        found = getattr(found, name, None)
    return found


def own_or_copy(module: str, qualname: str, make: Any, arguments: tuple[Any, ...]) -> Any:
    """For a module that `import` would not find, which this process may have all the same."""
    own = own_definition(module, qualname)
    return make(*arguments) if own is None else own


def fill_unless_own(obj: Any, state: tuple[str, str, Any, Any]) -> None:
    module, qualname, fill, own_state = state
    if obj is not own_definition(module, qualname):
        fill(obj, own_state)


def home(module: str, otherwise: dict[str, Any]) -> dict[str, Any]:
    """The globals of a module, if this process can import it."""
    own = own_definition(module, "")
    return otherwise if own is None else vars(own)


def supply(namespace: dict[str, Any], variables: dict[str, Any]) -> None:
    for name, value in variables.items():
        namespace.setdefault(name, value)


def method(func: Any, instance: Any) -> MethodType:
    return MethodType(func, instance)


def same(obj: Any) -> Any:
    return obj


class Importer:
    """The `__import__` of code whose modules came with it. `sys.modules` is left alone."""

    def __init__(self) -> None:
        self.modules: dict[str, ModuleType] = {}

    def __call__(
        self,
        name: str,
        globals: dict[str, Any] | None = None,
        locals: dict[str, Any] | None = None,
        fromlist: tuple[str, ...] | None = (),
        level: int = 0,
    ) -> ModuleType:
        full_name = absolute_name(name, level, globals or {})
        if full_name not in self.modules:
            return builtins.__import__(name, globals, locals, fromlist, level)
        for link, module in self.modules.items():
            # A package that was written before its submodule was imported lacks that attribute.
            parent, _, attribute = link.rpartition(".")
            if parent in self.modules:
                vars(self.modules[parent]).setdefault(attribute, module)
        return self.modules[full_name if fromlist else full_name.partition(".")[0]]


def absolute_name(name: str, level: int, namespace: dict[str, Any]) -> str:
    if not level:
        return name
    package = (namespace.get("__package__") or "").rsplit(".", level - 1)[0]
    return f"{package}.{name}" if name else package


def importer(namespace: dict[str, Any]) -> dict[str, ModuleType]:
    """Give functions made next in `namespace` an Importer, and return its table of modules."""
    own = namespace.get("__builtins__", _BUILTINS)
    if not isinstance(own, dict) or not isinstance(own.get("__import__"), Importer):
        own = namespace["__builtins__"] = {**_BUILTINS, "__import__": Importer()}
    modules: dict[str, ModuleType] = own["__import__"].modules
    return modules


def blank_module(cls: type[ModuleType], identity: dict[str, Any]) -> ModuleType:
    module = ModuleType.__new__(cls)
    ModuleType.__init__(module, identity["__name__"])
    vars(module).update(identity, __builtins__=_BUILTINS)
    return module


def fill_module(module: ModuleType, variables: dict[str, Any]) -> None:
    vars(module).update(variables)


def cached(func: Any, maxsize: int | None, typed: bool) -> Any:
    return functools.lru_cache(maxsize, typed)(func)


def single_dispatch(default: Any) -> Any:
    return functools.singledispatch(default)


def fill_single_dispatch(func: Any, state: tuple[dict[type, Any], dict[str, Any]]) -> None:
    implementations, attributes = state
    for cls, implementation in implementations.items():
        func.register(cls, implementation)
    for name, value in attributes.items():
        setattr(func, name, value)
