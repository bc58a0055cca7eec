"""Functions and modules: the user's own by what they do, a package's by name."""

from __future__ import annotations

import functools
import importlib
import re
import sys
import typing
from collections.abc import Collection, Iterable, Iterator
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from safepickle.hashing import packages
from safepickle.hashing.nodes import Node, attributes, record
from safepickle.hashing.objects import describe_reduced
from safepickle.hashing.reader import Reader
from safepickle.introspect.classes import DISPATCHER_CODE
from safepickle.introspect.instructions import Chain
from safepickle.introspect.reading import IMPORT_BY_STRING, Binding, Reading, reading_of
from safepickle.rebuild.bytecode import closure_variables, facts_of
from safepickle.rebuild.functions import absolute_name
from safepickle.reducers.context import Variables
from safepickle.reducers.definitions.functions import lazy_annotations
from safepickle.script.shell import users_variables

Parts = Iterator[tuple[str, Any]]

TORCH_COMPILER = "torch._dynamo.eval_frame"  # its wrappers close over the compiler's caches
_WHOLE: Collection[Chain] = ((),)
# With these, code can reach a global whose name it gets as data.
_READ_ANY_GLOBAL = frozenset({"globals", "eval", "exec"})
DOTTED_NAME = re.compile(r"[^\W\d]\w*(?:\.[^\W\d]\w*)*")
_LITERAL = re.compile(r"Literal\[[^\]]*\]")


def describe_function(func: FunctionType, graph: Reader) -> Node:
    if graph.context.by_name(func):
        return graph.named(func.__module__, func.__qualname__)
    code = func.__code__
    if code is DISPATCHER_CODE:
        return describe_reduced(func, graph)
    if func.__globals__.get("__name__") == TORCH_COMPILER and "__wrapped__" in vars(func):
        original = vars(func).get("_torchdynamo_orig_callable", vars(func)["__wrapped__"])
        return record("compiled", {"": original, ".<compiler>": graph.named(TORCH_COMPILER)})
    reading = reading_of(code)
    parts = {
        ".__qualname__": func.__qualname__,
        ".__name__": func.__name__,
        ".__module__": script_name(func.__module__),
        ".__doc__": func.__doc__,
        ".<code>": code,
        **dict(_defaults(func)),
        **dict(_closure(func, reading, graph)),
        **attributes(vars(func), without=("__annotate__",)),
        **annotations_of(func, func.__globals__, graph),
    }
    if graph.packages.is_packaged(func.__globals__):
        parts[".<globals>"] = graph.named(func.__globals__["__name__"])
    else:
        graph.own_functions.append(func)
        parts.update(_globals(func, reading, graph))
        parts.update(_named_in_hints(reading.annotations, func.__globals__, graph))
        for binding in reading.bindings:
            parts.update(_imported(binding, func, reading, graph))
        parts.update(_imported_by_string(func, reading, graph))
    return record("function", parts, has_identity=True)


def script_name(module: Any) -> Any:
    """A spawned child imports the script under another name."""
    return "__main__" if module == "__mp_main__" else module


def annotations_of(owner: Any, variables: Variables, graph: Reader) -> dict[str, Any]:
    if sys.version_info >= (3, 14):
        # Those that cannot be evaluated yet count by their text.
        found = lazy_annotations(owner, portable=True).get("__annotations__")
    else:
        found = (
            vars(owner).get("__annotations__") if isinstance(owner, type) else owner.__annotations__
        )
    if not found:
        return {}
    named = _named_in_hints(found.values(), variables, graph)
    return {".__annotations__": record("annotations", attributes(found)), **dict(named)}


def _named_in_hints(hints: Iterable[Any], variables: Variables, graph: Reader) -> Parts:
    """The globals that annotations name in text, which any library may come to evaluate."""
    waiting = [] if graph.packages.is_packaged(variables) else list(hints)
    words: set[str] = set()
    while waiting:
        hint = waiting.pop()
        if type(hint) is str:
            new = set(DOTTED_NAME.findall(_LITERAL.sub("", hint))) - words
            words |= new
            # An alias may have texts of its own.
            waiting += (variables[word] for word in new if type(variables.get(word, "")) is not str)
        elif type(hint) is typing.ForwardRef:
            waiting.append(hint.__forward_arg__)
        elif type(hint) is list:  # a callable's arguments
            waiting += (item for item in hint if type(item) is not list)
        elif type(hint).__module__ in ("typing", "types"):
            origin, arguments = typing.get_origin(hint), typing.get_args(hint)
            if origin is not typing.Literal:
                waiting += arguments[:1] if origin is typing.Annotated else arguments
    return named_globals(words, variables, graph)


def named_globals(words: Iterable[str], variables: Variables, graph: Reader) -> Parts:
    """The values of those dotted names that start with a global."""
    for word in sorted(word for word in words if word.partition(".")[0] in variables):
        name, *chain = word.split(".")
        yield from _used(f".<globals>.{name}", variables[name], [tuple(chain)], graph)


def _defaults(func: FunctionType) -> Parts:
    code, values = func.__code__, func.__defaults__ or ()
    names = reversed(code.co_varnames[: code.co_argcount])
    defaults = {**dict(zip(names, reversed(values), strict=False)), **(func.__kwdefaults__ or {})}
    return ((f".<defaults>.{name}", value) for name, value in defaults.items())


def _closure(func: FunctionType, reading: Reading, graph: Reader) -> Parts:
    values = closure_variables(func)
    for name, cell in zip(func.__code__.co_freevars, func.__closure__ or (), strict=True):
        label = f".<closure>.{name}"
        if isinstance(values.get(name), ModuleType):
            yield from _used(label, values[name], reading.chains.get(name, _WHOLE), graph)
        elif name == "__classdict__":  # annotations close over the whole body, line number and all
            used = facts_of(func.__code__).names
            yield from ((f"{label}.{n}", values[name][n]) for n in used if n in values[name])
        else:
            yield label, cell


def _globals(func: Any, reading: Reading, graph: Reader) -> Parts:
    variables, names = func.__globals__, facts_of(func.__code__).global_names
    if not _READ_ANY_GLOBAL.isdisjoint(name for name in names if name not in variables):
        yield from ((f".<globals>{label}", value) for label, value in namespace(variables).items())
        names = tuple(name for name in names if name not in variables)
    for name in names:
        source = variables if name in variables else func.__builtins__
        if name in source and name != "__annotations__":
            value = script_name(source[name]) if name == "__name__" else source[name]
            yield from _used(f".<globals>.{name}", value, reading.chains.get(name, _WHOLE), graph)


def _used(label: str, value: Any, chains: Collection[Chain], graph: Reader) -> Parts:
    """Of a module of the user's, only the attributes that the code names. Of all else, all."""
    for chain in sorted(chains):
        path, found = label, value
        for at, name in enumerate(chain):
            if type(found) is not ModuleType:
                break
            if graph.packages.is_packaged(vars(found)):
                yield from _assigned(path, found, chain[at:], graph)
                break
            if name in vars(found):
                found = vars(found)[name]
            elif "__getattr__" in vars(found) and packages.spec_of(f"{found.__name__}.{name}"):
                found = importlib.import_module(f"{found.__name__}.{name}")
            else:  # the whole module counts, with any `__getattr__`, which is not run
                break
            path = f"{path}.{name}"
        yield path, found


def _assigned(label: str, module: ModuleType, chain: Chain, graph: Reader) -> Parts:
    """What the user may have put into a package at run time: a function of theirs, or a setting."""
    # Python's own constants, such as `sys.prefix`, describe the machine.
    has_settings = graph.packages.release(module.__name__) != "Python"
    value: Any = module
    for name in chain:
        if type(value) is not ModuleType or name.startswith("__"):
            break
        label, value = f"{label}.{name}", vars(value).get(name)
    is_users = type(value) is FunctionType and not graph.packages.release(
        str(value.__globals__.get("__name__", module.__name__))
    )
    if is_users or (has_settings and type(value) in (bool, int, float, str)):
        yield label, value


def _imported(binding: Binding, func: Any, reading: Reading, graph: Reader) -> Parts:
    statement = binding.statement
    name = absolute_name(statement.name, statement.level, func.__globals__)
    label = f".<imports>.{name}"
    importer = func.__builtins__["__import__"]
    if name not in getattr(importer, "modules", ()):  # a copy's modules came with it
        if not packages.exists(name):
            yield label, "not installed"
            return
        # A namespace package has no release of its own; what is taken from it has.
        full_name = ".".join((name, *binding.chain)) if statement.names else name
        if graph.packages.release(full_name):
            yield f".<imports>.{full_name}", graph.named(full_name)
            return
    try:
        module = importer(statement.name, func.__globals__, None, statement.names, statement.level)
    except ImportError as error:  # the function would meet the same
        yield label, f"cannot import {error.name}"
        return
    uses = _WHOLE if binding.variable is None else reading.chains.get(binding.variable, _WHOLE)
    chains = [(*binding.chain, *chain) for chain in uses]
    yield from _used(f".<imports>.{module.__name__}", module, chains, graph)


def _imported_by_string(func: FunctionType, reading: Reading, graph: Reader) -> Parts:
    """Modules that `import_module` and the like may be asked for, going by the strings at hand."""
    facts = facts_of(func.__code__)
    imports = not IMPORT_BY_STRING.isdisjoint(facts.names) or _uses_locate(func)
    if not (imports or reading.module_lookups or {"sys", "modules"}.issubset(facts.names)):
        return
    for text in sorted(texts_at_hand(func)):
        level = len(text) - len(text.lstrip("."))
        name = absolute_name(text[level:], level, func.__globals__)
        if not all(map(str.isidentifier, re.split("[.:]", name))):
            continue
        name = name.partition(":")[0]
        if not packages.exists(name):
            continue
        while "." in name and name not in sys.modules and not packages.spec_of(name):
            name = name.rpartition(".")[0]  # the rest names something in the module
        if graph.packages.release(name):
            yield f".<imports>.{name}", graph.named(name)
        elif name in sys.modules:
            yield f".<imports>.{name}", sys.modules[name]
        elif imports and packages.is_module(name):
            yield f".<imports>.{name}", importlib.import_module(name)


def _uses_locate(func: FunctionType) -> bool:
    """Whether it may call `pydoc.locate`. That word alone is too common to go by."""
    names = facts_of(func.__code__).names
    found = func.__globals__.get("locate")
    is_imported = type(found) is FunctionType and found.__module__ == "pydoc"
    return "locate" in names and (is_imported or "pydoc" in names)


def texts_at_hand(func: FunctionType) -> set[str]:
    """The strings among a function's constants, globals, closure and defaults."""
    names = facts_of(func.__code__).global_names
    values = [func.__globals__.get(name) for name in names if name != "__name__"]
    values += [*closure_variables(func).values(), *(value for _, value in _defaults(func))]
    return {*reading_of(func.__code__).texts, *(value for value in values if type(value) is str)}


def describe_code(code: CodeType, graph: Reader) -> Node:
    reading = reading_of(code)
    constants = [code.co_consts[index] for index in reading.constant_indexes]
    parts = {"": Node("constants", constants), ".__doc__": facts_of(code).doc}
    return record("code", parts, content=reading.digest)


def describe_cell(cell: CellType, graph: Reader) -> Node:
    try:
        return record("variable", {"": cell.cell_contents}, has_identity=True)
    except ValueError:
        return record("unbound variable", {}, has_identity=True)


def describe_method(method: MethodType, graph: Reader) -> Node:
    return record("method", {".__func__": method.__func__, ".__self__": method.__self__})


def describe_partial(call: functools.partial[Any], graph: Reader) -> Node:
    parts = {
        ".__class__": type(call),
        ".func": call.func,
        ".args": call.args,
        ".keywords": call.keywords,
    }
    return record("partial", {**parts, **attributes(vars(call))}, has_identity=True)


def describe_module(module: ModuleType, graph: Reader) -> Node:
    variables = vars(module)
    if graph.packages.is_packaged(variables):
        return graph.named(variables["__name__"])
    parts = {".__class__": type(module), **namespace(variables)}
    return record(f"module {script_name(variables.get('__name__'))}", parts, has_identity=True)


def namespace(variables: Variables) -> dict[str, Any]:
    """All of a module's globals, as parts."""
    return dict(sorted(attributes(users_variables(variables)).items()))
