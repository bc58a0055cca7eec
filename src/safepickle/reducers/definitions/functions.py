"""Functions, their code and cells, methods and modules."""

from __future__ import annotations

import builtins
import functools
import importlib
import importlib.util
import itertools
import sys
from collections.abc import Iterable
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import TYPE_CHECKING, Any

from safepickle.errors import UnpicklableError, attempt
from safepickle.imports import lazy_module
from safepickle.introspect.classes import DISPATCHER_CODE
from safepickle.introspect.origins import is_library, is_standard, package_of, resolve
from safepickle.rebuild import functions as rebuild
from safepickle.rebuild import names
from safepickle.rebuild import source as from_source
from safepickle.rebuild.bytecode import Facts, closure_variables, facts_of, marshal_code
from safepickle.rebuild.constants import ATOMS, SCRIPT_NAMES
from safepickle.rebuild.instances import derived, fill_raw
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.by_name import settings
from safepickle.reducers.by_name.module_index import imported
from safepickle.reducers.calls import (
    LEFT_TO_PICKLE,
    Call,
    Recipe,
    Reduction,
    two_phase,
    value_after,
)
from safepickle.reducers.context import Context, Variables
from safepickle.reducers.definitions import submodules
from safepickle.reducers.definitions.unimportable import (
    is_known_library,
    is_unimportable,
    real_name,
    shadowing_file,
)

if TYPE_CHECKING:
    from safepickle.introspect import source
else:
    source = lazy_module("introspect.source")

builtin = Family(Holds.VALUE)

_BUILTINS = vars(builtins)
_DISPATCHER_PARTS = ("register", "dispatch", "registry", "_clear_cache")
_LAZY_ANNOTATIONS = sys.version_info >= (3, 14)
_LOOK_UP_BY_STRING = frozenset({"getattr", "attrgetter", "vars", "__dict__", "eval"})
_MOST_NAMES = 200  # a longer list, or string, is data
_IDENTITY = ("__name__", "__package__", "__path__", "__file__")
_IMPORT_MACHINERY = ("__builtins__", "__loader__", "__spec__")


@builtin(FunctionType)
def reduce_function(func: FunctionType, context: Context) -> Reduction:
    if func.__globals__.get("__package__") == "safepickle.rebuild":
        return LEFT_TO_PICKLE
    if not context.by_name(func):
        return _reduce_by_value(func, context)
    if not lacks_module(func.__module__, context):
        return by_real_name(func, context)
    return _own_or(func.__module__, func.__qualname__, _reduce_by_value(func, context))


def by_real_name(definition: Any, context: Context) -> Reduction:
    """A function or class by name. pickle writes it, unless its `__module__` is an alias."""
    alias, path = getattr(definition, "__module__", None), definition.__qualname__
    module = real_name(alias)
    while module is None and type(alias) is str and "." in alias:
        if getattr(sys.modules.get(alias), "__spec__", True) is not None:
            break
        alias, _, inner = alias.rpartition(".")  # a compiled module has made this submodule
        module, path = real_name(alias), f"{inner}.{path}"
    if module is None or resolve(module, path) is not definition:
        return LEFT_TO_PICKLE
    return names.placed, (module, path, type(definition).__qualname__)


def lacks_module(name: str, context: Context) -> bool:
    """Whether the loader may lack a module that would go by name. A copy then goes along."""
    return not is_known_library(name) and context.once_per_dump(is_unimportable, name)


def if_not_shadowed(module: str, value: object) -> Any:
    """`value`, which loads as None where the module's name stands for another file than here."""
    file = shadowing_file(module)
    return value if file is None else Call(rebuild.if_loaded_from, module, file, value)


def _own_or(module: str, qualname: str, copy: Recipe) -> Reduction:
    make, arguments, state, _, _, fill = copy
    name = if_not_shadowed(module, module)
    made, filling = (name, qualname, make, arguments), (name, qualname, fill, state)
    return two_phase(rebuild.own_or_copy, made, rebuild.fill_unless_own, filling)


def _is_hidden(func: FunctionType, context: Context) -> bool:
    """Whether importing a module makes this function, which has no name there to go by.

    It is a lambda, or a decorator has taken its name. What a class's hook makes counts as well,
    since that hook runs again in the loader's module.
    """
    module = func.__globals__.get("__name__")
    if type(module) is not str or module in SCRIPT_NAMES:
        return False
    if getattr(sys.modules.get(module), "__dict__", None) is not func.__globals__:
        return False
    code, qualname = func.__code__, func.__qualname__
    is_at_top = func.__module__ == module and "<locals>" not in qualname
    is_a_wrapper = code.co_name != qualname.rpartition(".")[2]
    is_evaluated = code.co_name == "<lambda>" and code.co_filename.startswith("<")
    if (not is_at_top or is_a_wrapper or is_evaluated) and func not in made_by_hooks(context):
        return False
    if context.module_by_value(module) or lacks_module(module, context):
        return False
    # A lambda that reads a setting which the program has changed takes it along, as in cloudpickle.
    read = facts_of(code).global_names if code.co_name == "<lambda>" else ()
    return not any(home.has_rebound(name) for name in read for home in imported().named([module]))


def made_by_hooks(context: Context) -> set[FunctionType]:
    """The wrappers that imported hooks put around the methods of this dump's classes."""
    return context.shared("made by hooks", None, set)


def _reduce_by_value(func: FunctionType, context: Context) -> Recipe:
    code = func.__code__
    if code is DISPATCHER_CODE:
        return _reduce_single_dispatch(func)
    if context.is_sending:
        check_not_registered(func, context)
    facts = facts_of(code)
    namespace, variables, steps = context.globals_of(func)
    variables, needs = settings.referred_in(variables, context), list(steps)
    if _is_hidden(func, context) and context.shares_module_globals:
        # It shares its module's globals. The copies serve where there is no such module.
        home = functools.partial(Call, rebuild.home, func.__globals__["__name__"], namespace)
        namespace = context.shared(("home of", id(func.__globals__)), func.__globals__, home)
        needs.append(Call(rebuild.supply, namespace, variables))
        variables = {}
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
    if facts.imports and (modules := modules_imported(func, facts, context)):
        table = Call(rebuild.importer, namespace)
        # The importer must be in place before the function is made, and its modules after.
        namespace = value_after([table], namespace)
        needs.append(Call(dict.update, table, modules))
    attributes = _attributes(func, code, facts, context.portable)
    if func.__defaults__:
        attributes["__defaults__"] = tuple(settings.referred(v, context) for v in func.__defaults__)
    if func.__kwdefaults__:
        attributes["__kwdefaults__"] = settings.referred_in(func.__kwdefaults__, context)
    state = variables, attributes, tuple(needs)
    context.references[id(func)] = state, closure
    if context.portable:
        arguments = _source_arguments(func, namespace, context)
        return two_phase(from_source.function, arguments, rebuild.fill_function, state)
    return rebuild.function, (code, namespace, closure), state, None, None, rebuild.fill_function


def check_not_registered(wrapper: FunctionType, context: Context) -> None:
    """Refuse a library's wrapper if the library keeps a record under the definition that it wraps.

    The wrapper would run against the loader's library, which has never heard of that definition.
    """
    if "__wrapped__" not in wrapper.__dict__:
        return
    module = str(wrapper.__globals__.get("__name__"))
    if is_standard(module) or not is_library(package_of(module)) or context.module_by_value(module):
        return
    held = [wrapper.__dict__["__wrapped__"], *closure_variables(wrapper).values()]
    definitions = [value for value in held if issubclass(type(value), (type, FunctionType))]
    sent = {id(value) for value in definitions if not context.by_name(value)}
    for name, table in wrapper.__globals__.copy().items() if sent else ():
        if type(table) is dict and not sent.isdisjoint(map(id, list(table))):
            raise UnpicklableError(
                f"a decorator has registered it in {module}.{name}, and the loader's "
                f"{package_of(module)} would know neither it nor its settings; define it in an "
                "importable module, and apply its settings in the process that loads it"
            )


def _source_arguments(func: FunctionType, namespace: Any, context: Context) -> tuple[Any, ...]:
    """For `portable=True`, the arguments that make a function from its source."""
    code = func.__code__
    text, depth = context.shared(("source", id(code)), code, lambda: _source_of(func, context))
    cells = dict(zip(code.co_freevars, func.__closure__ or (), strict=True))
    return text, depth, f"{code.co_filename}:{code.co_firstlineno}", namespace, cells


def _source_of(func: FunctionType, context: Context) -> tuple[str, int]:
    file = func.__code__.co_filename
    text = context.shared(("file", file), None, lambda: source.file_text(func))
    if not text:
        raise UnpicklableError(
            f"it has no source in {file}, and portable=True needs it; define it in a file"
        )
    if found := source.function_source(func.__code__, text):
        return found
    raise UnpicklableError(
        f"its source in {file} does not match the running code; "
        "define it again, or dump it without portable=True"
    )


def _attributes(func: Any, code: CodeType, facts: Facts, portable: bool) -> dict[str, Any]:
    """The attributes that a new function made from the code would lack, but for its defaults."""
    attributes: dict[str, Any] = {}
    if portable or func.__name__ != code.co_name:
        attributes["__name__"] = func.__name__
    if portable or func.__qualname__ != getattr(code, "co_qualname", code.co_name):
        attributes["__qualname__"] = func.__qualname__
    if func.__module__ != func.__globals__.get("__name__"):
        attributes["__module__"] = func.__module__
    if portable or func.__doc__ is not facts.doc:
        attributes["__doc__"] = func.__doc__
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


def submodules_used(func: FunctionType, values: Iterable[object]) -> list[object]:
    """The submodules that a function may reach through the packages among `values`."""
    packages: list[Any] = [value for value in values if issubclass(type(value), ModuleType)]
    if not packages:
        return []
    facts = facts_of(func.__code__)
    names = dict.fromkeys([*facts.names, *facts.global_names, *facts.quoted_names])
    if not _LOOK_UP_BY_STRING.isdisjoint(facts.names):
        names.update(dict.fromkeys(_names_in_variables(func, facts)))
    found = [submodule for package in packages for submodule in _submodules(package, names)]
    unnamed = submodules.reached_by_strings(func, facts, [*packages, *found])
    return [*found, Call(rebuild.import_present, unnamed)] if unnamed else [*found]


def _names_in_variables(func: FunctionType, facts: Facts) -> list[str]:
    """The parts of the strings that a function has in its globals, closure and defaults."""
    values: list[Any] = [func.__globals__.get(name) for name in facts.global_names]
    values += [*closure_variables(func).values(), *(func.__defaults__ or ())]
    values += (func.__kwdefaults__ or {}).values()
    lists = [v for v in values if type(v) in (tuple, list) and len(v) <= _MOST_NAMES]
    texts = [text for text in itertools.chain(values, *lists) if type(text) is str]
    return [name for text in texts if len(text) <= _MOST_NAMES for name in text.split(".")]


def module_identity(variables: Variables) -> Variables:
    """The globals that say which module this is."""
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


def modules_imported(func: Any, facts: Facts, context: Context) -> dict[str, ModuleType]:
    """The modules that the function imports as it runs, and that the loader may lack."""
    importer = func.__builtins__.get("__import__")
    if isinstance(importer, rebuild.Importer):  # a copy passes on what it came with
        return importer.modules
    modules = {}
    for statement in facts.imports:
        name = rebuild.absolute_name(statement.name, statement.level, func.__globals__)
        if context.module_by_value(name):
            modules.update(_import(name, statement.names))
        elif lacks_module(package_of(name), context):
            modules.update(_import_if_possible(name, statement.names, context))
    return modules


def _import_if_possible(
    name: str, items: tuple[str, ...], context: Context
) -> dict[str, ModuleType]:
    """The statement may never run, so what it cannot have is left for it to fail on."""
    found = attempt(_import, name, items)[0] or {}
    return found if all(map(context.mark_optional, found.values())) else {}


def _import(name: str, items: tuple[str, ...]) -> dict[str, ModuleType]:
    """The modules that `from name import items` loads."""
    parts = name.split(".")
    chain = [".".join(parts[: length + 1]) for length in range(len(parts))]
    if not all(map(_exists, chain)):
        return {}
    if hasattr(importlib.import_module(name), "__path__"):
        chain += filter(_exists, (f"{name}.{item}" for item in items))
    return {link: importlib.import_module(link) for link in chain}


def _exists(name: str) -> bool:
    return name in sys.modules or importlib.util.find_spec(name) is not None


@builtin(CodeType)
def reduce_code(code: CodeType, context: Context) -> Reduction:
    if context.portable:
        raise UnpicklableError("bare code cannot move to another Python; send a function")
    data = facts_of(code).marshalled
    if data is not None:
        return rebuild.code, (rebuild.PYTHON, data)
    return rebuild.code, (rebuild.PYTHON, marshal_code(code.replace(co_consts=())), code.co_consts)


@builtin(CellType)
def reduce_cell(cell: CellType, context: Context) -> Reduction:
    try:
        value = cell.cell_contents
    except ValueError:
        return rebuild.cell, ()
    if type(value) in ATOMS:
        return rebuild.cell, (value,)
    contents = {"cell_contents": settings.referred(value, context)}
    return rebuild.cell, (), (None, contents)  # the value may lead back here


@builtin(BuiltinFunctionType)
def reduce_builtin(func: BuiltinFunctionType, context: Context) -> Reduction:
    """`random.random` is a method of the global generator, which the loader has too."""
    owner = func.__self__
    if type(owner) is ModuleType or (named := settings.referred(owner, context)) is owner:
        return by_real_name(func, context)
    return getattr, (named, func.__name__)


@builtin(MethodType)
def reduce_method(method: MethodType, context: Context) -> Reduction:
    """By attribute only where that finds the same function: `super().f` and `self.__f` do not."""
    func, instance = method.__func__, method.__self__
    cls = instance if isinstance(instance, type) else type(instance)
    name = getattr(func, "__name__", "")
    if (named := settings.referred(instance, context)) is not instance:
        is_its_own = getattr(getattr(instance, name, None), "__func__", None) is func  # `randint`
        return (getattr, (named, name)) if is_its_own else (rebuild.method, (func, named))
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


@builtin(ModuleType)
def reduce_module(module: ModuleType, context: Context) -> Reduction:
    name = module.__name__
    if real := _real_name_of(module):
        return names.module, (real,)
    if has_no_name(module, context):
        return _reduce_module_by_value(module, context)
    if lacks_module(name, context):
        return _own_or(name, "", _reduce_module_by_value(module, context))
    return names.module, (name,)


def _real_name_of(module: ModuleType) -> str | None:
    name = module.__name__
    return real_name(name) if sys.modules.get(name) is module else None


def has_no_name(module: ModuleType, context: Context) -> bool:
    """Whether a module's name is not to stand for it at the load."""
    name = module.__name__
    return name not in sys.modules or context.module_by_value(name) or _is_copy(module)


def _reduce_module_by_value(module: ModuleType, context: Context) -> Recipe:
    variables = vars(module)
    state = {key: value for key, value in variables.items() if key not in _IMPORT_MACHINERY}
    if "__path__" in state:  # a namespace package's path object is tied to the import system
        state["__path__"] = list(state["__path__"])
    blank = context.blank_module(variables, type(module))
    return two_phase(
        rebuild.same, (blank,), rebuild.fill_module, settings.referred_in(state, context)
    )


def _is_copy(module: ModuleType) -> bool:
    """Whether a module was made by hand or from a path, under a name that another one has."""
    other = sys.modules[module.__name__]
    if other is module or type(other) is not ModuleType or type(module) is not ModuleType:
        return False
    return module.__spec__ is None or vars(module).get("__file__") != vars(other).get("__file__")


@builtin("functools._lru_cache_wrapper")
def reduce_cached(wrapper: Any, context: Context) -> Reduction:
    """An `lru_cache` keeps its settings and drops its contents."""
    named = hasattr(wrapper, "__qualname__") and context.by_name(wrapper)
    if named and not lacks_module(wrapper.__module__, context):
        return LEFT_TO_PICKLE
    options = wrapper.cache_parameters()
    state = {name: value for name, value in vars(wrapper).items() if name != "cache_parameters"}
    state.pop("__annotate__", None)
    arguments = wrapper.__wrapped__, options["maxsize"], options["typed"]
    if named:
        copy = two_phase(rebuild.cached, arguments, fill_raw, state)
        return _own_or(wrapper.__module__, wrapper.__qualname__, copy)
    return rebuild.cached, arguments, state


@builtin("contextlib._GeneratorContextManagerBase")
def reduce_context_manager(manager: Any, context: Context) -> Reduction:
    """One from `@contextmanager` keeps its call until it is entered, which a decorator is not."""
    if "args" not in vars(manager):
        return LEFT_TO_PICKLE
    return type(manager), (manager.func, manager.args, manager.kwds)


def _reduce_single_dispatch(func: Any) -> Recipe:
    attributes = {k: v for k, v in vars(func).items() if k not in _DISPATCHER_PARTS}
    for name in ("__module__", "__name__", "__qualname__", "__doc__"):
        attributes[name] = getattr(func, name)
    state = dict(func.registry), attributes
    return two_phase(
        rebuild.single_dispatch, (func.__wrapped__,), rebuild.fill_single_dispatch, state
    )


@builtin(classmethod, staticmethod)
def reduce_wrapper(wrapper: Any, context: Context) -> Reduction:
    """A `classmethod` or `staticmethod`, with the attributes that were set on it."""
    cls = type(wrapper)
    base = classmethod if isinstance(wrapper, classmethod) else staticmethod
    state = {k: v for k, v in vars(wrapper).items() if k not in _COPIED_BY_WRAPPERS} or None
    if cls is base:
        return cls, (wrapper.__func__,), state
    return derived, (cls, base, (wrapper.__func__,)), state


_COPIED_BY_WRAPPERS = frozenset({*functools.WRAPPER_ASSIGNMENTS, "__annotations__"})
