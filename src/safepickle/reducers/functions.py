"""Functions, their code and cells, methods and modules."""

from __future__ import annotations

import builtins
import functools
import importlib
import importlib.util
import sys
from collections.abc import Iterable
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any

from safepickle.errors import UnpicklableError
from safepickle.imports import importing, lazy_module
from safepickle.rebuild import functions as rebuild
from safepickle.rebuild import names
from safepickle.rebuild.bytecode import Facts, closure_variables, facts_of, marshal_code
from safepickle.rebuild.constants import ATOMS
from safepickle.rebuild.instances import derived
from safepickle.reducers.calls import Call, Reduction, after, filled
from safepickle.reducers.context import Context, Variables

if TYPE_CHECKING:
    from safepickle.reducers import source
else:
    source = lazy_module("reducers.source")

_BUILTINS = vars(builtins)
_DISPATCHER_CODE = functools.singledispatch(len).__code__  # type: ignore[attr-defined]
_DISPATCHER_PARTS = ("register", "dispatch", "registry", "_clear_cache")
_LAZY_ANNOTATIONS = sys.version_info >= (3, 14)
_IDENTITY = ("__name__", "__package__", "__path__", "__file__")
_IMPORT_MACHINERY = ("__builtins__", "__loader__", "__spec__")


def reduce_function(func: FunctionType, context: Context) -> Reduction:
    if func.__globals__.get("__package__") == "safepickle.rebuild" or context.by_name(func):
        return NotImplemented
    code = func.__code__
    if code is _DISPATCHER_CODE:
        return _reduce_single_dispatch(func)
    facts = facts_of(code)
    namespace, variables, steps = context.globals_of(func)
    needs = list(steps)
    closure = func.__closure__
    if func.__defaults__:
        needs += submodules_used(func, func.__defaults__)
    if closure:
        captured = closure_variables(func)
        needs += submodules_used(func, captured.values())
        if "__classdict__" in captured:
            closure = _without_class_body(func, captured["__classdict__"], facts)
    own_builtins = func.__builtins__  # type: ignore[attr-defined,unused-ignore]
    if own_builtins is not _BUILTINS:
        variables = {**_custom_builtins(func, own_builtins, facts), **variables}
    if facts.imports and (modules := _modules_imported(func, facts, context)):
        table = Call(rebuild.importer, namespace)
        # The importer must be in place before the function is made, and its modules after.
        namespace = after([table], namespace)
        needs.append(Call(dict.update, table, modules))
    attributes = _attributes(func, code, facts, context.portable)
    state = variables, attributes, tuple(needs)
    context.references[id(func)] = state, closure
    if context.portable:
        with importing:  # in 3.11, two threads in ast.parse at once raise SystemError
            made = source.function_from_source(func, namespace, context)
        return filled(*made, rebuild.fill_function, state)
    return rebuild.function, (code, namespace, closure), state, None, None, rebuild.fill_function


def _attributes(func: Any, code: CodeType, facts: Facts, portable: bool) -> dict[str, Any]:
    """Those that a new function made from the code would lack."""
    attributes: dict[str, Any] = {}
    if portable or func.__name__ != code.co_name:
        attributes["__name__"] = func.__name__
    if portable or func.__qualname__ != getattr(code, "co_qualname", code.co_name):
        attributes["__qualname__"] = func.__qualname__
    if func.__module__ != func.__globals__.get("__name__"):
        attributes["__module__"] = func.__module__
    if portable or func.__doc__ is not facts.doc:
        attributes["__doc__"] = func.__doc__
    if func.__defaults__:
        attributes["__defaults__"] = func.__defaults__
    if func.__kwdefaults__:
        attributes["__kwdefaults__"] = func.__kwdefaults__
    if func.__dict__:
        attributes["__dict__"] = func.__dict__
    if sys.version_info >= (3, 12) and func.__type_params__:
        attributes["__type_params__"] = func.__type_params__
    if _LAZY_ANNOTATIONS:
        attributes.update(lazy_annotations(func, portable))
    elif func.__annotations__:
        attributes["__annotations__"] = func.__annotations__
    return attributes


def lazy_annotations(owner: Any, portable: bool) -> dict[str, Any]:
    """Since 3.14: annotations by value, or the function behind them if they cannot be read yet."""
    try:
        annotations = owner.__annotations__
    except Exception:  # such as a name imported only for type checkers; they stay lazy
        if not portable:
            return {"__annotate__": owner.__annotate__}
        library = importlib.import_module("annotationlib")
        annotations = library.get_annotations(owner, format=library.Format.STRING)
    return {"__annotations__": annotations} if annotations else {}


def _without_class_body(
    func: FunctionType, body: dict[str, Any], facts: Facts
) -> tuple[CellType, ...]:
    """Annotations in a class close over its whole body. Keep the names that they read."""
    used = CellType({name: body[name] for name in facts.names if name in body})
    cells = zip(func.__code__.co_freevars, func.__closure__ or (), strict=True)
    return tuple(used if name == "__classdict__" else cell for name, cell in cells)


def submodules_used(func: FunctionType, values: Iterable[object]) -> list[ModuleType]:
    """The submodules that a function may reach through the packages among `values`."""
    found: list[ModuleType] = []
    for value in values:
        if issubclass(type(value), ModuleType):
            found += _submodules(value, facts_of(func.__code__).names)  # type: ignore[arg-type]
    return found


def module_identity(variables: Variables) -> Variables:
    """Those of a module's globals that say which module it is."""
    return {name: variables[name] for name in _IDENTITY if name in variables}


def _submodules(package: ModuleType, attribute_names: Iterable[str]) -> list[ModuleType]:
    """The imported submodules that code may reach as attributes. The loader must import them."""
    found = []
    prefix = package.__name__ + "."
    for name in attribute_names:
        submodule = sys.modules.get(prefix + name)
        if isinstance(submodule, ModuleType):
            found.append(submodule)
            if submodule.__name__.startswith(prefix):
                found += _submodules(submodule, attribute_names)
    return found


def _custom_builtins(func: FunctionType, own: dict[str, Any], facts: Facts) -> dict[str, Any]:
    return {
        name: own[name]
        for name in facts.global_names
        if name in own and own[name] is not _BUILTINS.get(name) and name not in func.__globals__
    }


def _modules_imported(func: Any, facts: Facts, context: Context) -> dict[str, ModuleType]:
    """The modules that the function imports as it runs, and that go by value."""
    importer = func.__builtins__.get("__import__")
    if isinstance(importer, rebuild.Importer):  # a copy passes on what it came with
        return importer.modules
    modules = {}
    for statement in facts.imports if context.sends_modules else ():
        name = rebuild.absolute_name(statement.name, statement.level, func.__globals__)
        parts = name.split(".")
        chain = [".".join(parts[: length + 1]) for length in range(len(parts))]
        if not context.module_by_value(name) or not all(map(_exists, chain)):
            continue
        if hasattr(importlib.import_module(name), "__path__"):
            chain += filter(_exists, (f"{name}.{item}" for item in statement.names))
        modules.update({link: importlib.import_module(link) for link in chain})
    return modules


def _exists(name: str) -> bool:
    return name in sys.modules or importlib.util.find_spec(name) is not None


def reduce_code(code: CodeType, context: Context) -> Reduction:
    if context.portable:
        raise UnpicklableError("bare code cannot move to another Python; send a function")
    data = facts_of(code).marshalled
    if data is not None:
        return rebuild.code, (rebuild.PYTHON, data)
    return rebuild.code, (rebuild.PYTHON, marshal_code(code.replace(co_consts=())), code.co_consts)


def reduce_cell(cell: CellType, context: Context) -> Reduction:
    try:
        value = cell.cell_contents
    except ValueError:
        return rebuild.cell, ()
    if type(value) in ATOMS:
        return rebuild.cell, (value,)
    return rebuild.cell, (), (None, {"cell_contents": value})  # the value may lead back here


def reduce_method(method: MethodType, context: Context) -> Reduction:
    """By attribute only where that finds the same function: `super().f` and `self.__f` do not."""
    func, instance = method.__func__, method.__self__
    cls = instance if isinstance(instance, type) else type(instance)
    name = getattr(func, "__name__", "")
    if context.by_name(cls):
        owner = getattr(func, "__qualname__", "").rpartition(".")[0].rpartition(".")[2]
        for attribute in (name, f"_{owner.lstrip('_')}{name}"):
            found = next((vars(c)[attribute] for c in cls.__mro__ if attribute in vars(c)), None)
            if cls is instance:
                if type(found) is classmethod and found.__func__ is func:
                    return getattr, (instance, attribute)
            elif found is func:
                plain = type(cls.__getattribute__) is not FunctionType
                if plain and attribute not in getattr(instance, "__dict__", ()):
                    return getattr, (instance, attribute)
                return rebuild.method, (Call(getattr, cls, attribute), instance)
    return rebuild.method, (func, instance)


def reduce_module(module: ModuleType, context: Context) -> Reduction:
    name = module.__name__
    if name in sys.modules and not context.module_by_value(name) and not _is_copy(module):
        return names.module, (name,)
    variables = vars(module)
    state = {key: value for key, value in variables.items() if key not in _IMPORT_MACHINERY}
    if "__path__" in state:  # a namespace package's path object is tied to the import system
        state["__path__"] = list(state["__path__"])
    blank = context.blank_module(variables, type(module))
    return filled(rebuild.same, (blank,), rebuild.fill_module, state)


def _is_copy(module: ModuleType) -> bool:
    """Whether a module was made by hand or by a load, under a name that another one has."""
    other = sys.modules[module.__name__]
    made_by_hand = type(module) is ModuleType and module.__spec__ is None
    return made_by_hand and other is not module and type(other) is ModuleType


def reduce_cached(wrapper: Any, context: Context) -> Reduction:
    """An `lru_cache` keeps its settings and drops its contents."""
    if hasattr(wrapper, "__qualname__") and context.by_name(wrapper):
        return NotImplemented
    settings = wrapper.cache_parameters()
    state = {name: value for name, value in vars(wrapper).items() if name != "cache_parameters"}
    state.pop("__annotate__", None)
    return rebuild.cached, (wrapper.__wrapped__, settings["maxsize"], settings["typed"]), state


def _reduce_single_dispatch(func: Any) -> Reduction:
    attributes = {k: v for k, v in vars(func).items() if k not in _DISPATCHER_PARTS}
    for name in ("__module__", "__name__", "__qualname__", "__doc__"):
        attributes[name] = getattr(func, name)
    state = dict(func.registry), attributes
    return filled(rebuild.single_dispatch, (func.__wrapped__,), rebuild.fill_single_dispatch, state)


def reduce_wrapper(wrapper: Any, context: Context) -> Reduction:
    """A `classmethod` or `staticmethod`, with the attributes that were set on it."""
    cls = type(wrapper)
    base = classmethod if isinstance(wrapper, classmethod) else staticmethod
    state = {k: v for k, v in vars(wrapper).items() if k not in _COPIED_BY_WRAPPERS} or None
    if cls is base:
        return cls, (wrapper.__func__,), state
    return derived, (cls, base, (wrapper.__func__,)), state


_COPIED_BY_WRAPPERS = frozenset({*functools.WRAPPER_ASSIGNMENTS, "__annotations__"})
