"""Which of the script's globals a task's own code needs."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FunctionType, MethodType
from typing import TYPE_CHECKING, Any, NamedTuple

from safepickle.imports import lazy_module
from safepickle.rebuild import script
from safepickle.rebuild.constants import SCRIPT_NAMES

if TYPE_CHECKING:
    from safepickle.introspect import uses
else:
    uses = lazy_module("introspect.uses")

_CONSTRUCTORS = ("__init__", "__new__", "__post_init__")
_CALL_NO_METHODS = ("builtins", "abc", "typing", "enum")  # but special ones
# A function or class, and whether a message has it only as the class of an instance.
Root = tuple[Any, bool]
Place = tuple[Any, str]  # a class and an attribute's name, or a library's name and a global's


def script_globals(library: str) -> dict[str, Any]:
    """The globals that a library's loader gives the script's functions.

    Under spawn there are two: those in which the script ran again, and a copy in `__main__`.
    """
    return vars(sys.modules["__main__"]) if library == "multiprocess" else script.namespace()


def is_scripts(func: FunctionType) -> bool:
    variables = func.__globals__
    return variables is vars(sys.modules["__main__"]) or variables.get("__name__") == "__mp_main__"


class Reads(NamedTuple):
    """What one code object looks up."""

    variables: Iterable[str]
    attributes: Iterable[str]
    probed: Iterable[str] = ()  # the variables whose absence it may notice, and get over


def any_names(code: CodeType) -> Reads:
    """Takes every name for a global, which needs no look at the bytecode."""
    names = list(code.co_names)
    for constant in code.co_consts:
        if type(constant) is CodeType:
            names += any_names(constant).variables
    return Reads(names, names)


class Reach:
    """The script's code and globals that some functions and classes lead to.

    A method counts if it is special, if reached code has its name or `getattr`, or if its
    class has a base from a library, which may call any.
    """

    def __init__(self, roots: Iterable[Root], read: Callable[[CodeType], Reads]) -> None:
        self.variables: dict[str, Any] = {}
        self.probed: set[str] = set()
        self.functions: dict[int, FunctionType] = {}
        self.idle: dict[str, list[Any]] = {}  # the methods that nothing has named, by name
        self._read = read
        self._attributes: set[str] = set()
        self._seen: set[tuple[int, bool, bool]] = set()
        self._waiting = [(root, is_class_only, False) for root, is_class_only in roots]
        while self._waiting:
            self._visit(*self._waiting.pop())

    def _visit(self, value: Any, is_class_only: bool, is_probed: bool) -> None:
        if (id(value), is_class_only, is_probed) in self._seen:
            return
        self._seen.add((id(value), is_class_only, is_probed))
        if type(value) is FunctionType:
            self._visit_function(value, is_probed)
        elif issubclass(type(value), type):
            self._visit_class(value, is_class_only, is_probed)
        else:
            self._waiting += [(part, False, is_probed) for part in _callables_in(value)]
            self._waiting.append((type(value), True, is_probed))

    def _visit_function(self, func: FunctionType, is_probed: bool) -> None:
        self._waiting += [(part, False, is_probed) for part in _held_by(func)]
        if not is_scripts(func):
            return
        self.functions[id(func)] = func
        variables, attributes, probed = self._read(func.__code__)
        for name in variables:
            if name in func.__globals__:
                value = self.variables[name] = func.__globals__[name]
                self._waiting.append((value, False, is_probed or name in probed))
                if is_probed or name in probed:
                    self.probed.add(name)
        self._attributes.update(attributes)
        is_open = "getattr" in self._attributes  # any method may be looked up
        for name in list(self.idle) if is_open else self.idle.keys() & self._attributes:
            self._waiting += [(member, False, is_probed) for member in self.idle.pop(name)]

    def _visit_class(self, cls: type, is_class_only: bool, is_probed: bool) -> None:
        own = [base for base in cls.__mro__ if base.__module__ in SCRIPT_NAMES]
        has_callers = own and any(
            base.__module__ not in (*SCRIPT_NAMES, *_CALL_NO_METHODS) for base in cls.__mro__
        )
        for name, member in (item for base in own for item in list(vars(base).items())):
            if not (callable(member) or hasattr(type(member), "__get__")):
                continue
            if name in _CONSTRUCTORS:
                is_called = not is_class_only
            else:
                is_called = has_callers or str(name).startswith("__")
            if is_called or name in self._attributes or "getattr" in self._attributes:
                self._waiting.append((member, False, is_probed))
            else:
                self.idle.setdefault(name, []).append(member)


def _callables_in(value: Any) -> list[Any]:
    cls = type(value)
    if cls is MethodType:
        return [value.__func__, value.__self__]
    if cls is functools.partial:
        return [value.func, *value.args, *value.keywords.values()]
    if cls in (dict, list, tuple) and value:
        # A table of handlers. One of data may be huge, so its first item must tell.
        items = value.values() if cls is dict else value
        return list(items) if callable(next(iter(items), None)) else []
    if cls is functools.cached_property:
        return [value.func]
    return script.functions_of(value)


def functions_called(func: Any) -> list[FunctionType]:
    """The script's functions, and the unnamed ones, that a partial or method is made of."""
    if type(func) is FunctionType:
        return [func] if is_scripts(func) or "<" in func.__qualname__ else []
    parts = _callables_in(func) if type(func) in (MethodType, functools.partial) else ()
    return [found for part in parts for found in functions_called(part)]


def _held_by(func: FunctionType) -> Iterator[object]:
    """What a function wraps, closes over or has for a default."""
    yield from script.functions_of(func)[1:]
    yield from func.__defaults__ or ()
    yield from (func.__kwdefaults__ or {}).values()
    for cell in func.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # it is empty
            continue


def assigned_by(initializer: object) -> tuple[frozenset[str], frozenset[str]]:
    """The globals that a pool's initializer, or what it calls, sets by a `global` statement, and
    those of them that it reads before it sets them.
    """
    roots = [] if initializer is None else [(initializer, False)]
    codes = [func.__code__ for func in Reach(roots, any_names).functions.values()]
    return (
        frozenset().union(*(uses.assigned_globals(code) for code in codes)),
        frozenset().union(*(uses.read_first(code) for code in codes)),
    )
