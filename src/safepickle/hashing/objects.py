"""Containers, and any object that has no describer of its own: its reduction stands for it."""

from __future__ import annotations

import copyreg
import dataclasses
import functools
import itertools
import pickle
import sys
from collections.abc import Collection
from types import BuiltinFunctionType, ModuleType
from typing import Any

from safepickle.dumping.context import DumpContext
from safepickle.errors import UnpicklableError, type_name
from safepickle.hashing import packages
from safepickle.hashing.nodes import BLOCK, Form, Node, attributes, contents, record
from safepickle.hashing.reader import Reader
from safepickle.introspect import origins
from safepickle.rebuild import hints
from safepickle.rebuild.constants import ATOMS
from safepickle.reducers.by_name import places
from safepickle.reducers.calls import Call, Recipe, Reduction
from safepickle.reducers.instances import raw_attributes

_IMMUTABLE = (tuple, frozenset, *ATOMS)
_variables_of = vars(ModuleType)["__dict__"].__get__  # vars() would wake a lazy module
_FIRST_ARGUMENT_IS_RANDOM = (hints.variable, hints.lazy)


def describe_tuple(obj: tuple[Any, ...], graph: Reader) -> Node:
    return Node("tuple", list(obj))


def describe_list(obj: list[Any], graph: Reader) -> Node:
    return Node("list", obj.copy(), Form.SEQUENCE, True)


def describe_dict(obj: dict[Any, Any], graph: Reader) -> Node:
    if obj is sys.modules:  # what code takes from it counts; see `lookups`
        return graph.named("sys", "modules")
    return Node("dict", list(itertools.chain.from_iterable(obj.items())), Form.MAPPING, True)


def describe_set(obj: Any, graph: Reader) -> Node:
    cls = type(obj)
    if cls in (set, frozenset):
        return Node(cls.__name__, list(obj), Form.SET, cls is set)
    base: Any = set if issubclass(cls, set) else frozenset
    parts = {".__class__": cls, "": Node("set", list(base.__iter__(obj)), Form.SET)}
    return record(type_name(cls), {**parts, **own_attributes(obj)}, base is set)


def describe_weak_set(obj: Any, graph: Reader) -> Node:
    parts = {".__class__": type(obj), "": Node("set", list(obj), Form.SET)}
    return record("WeakSet", parts, has_identity=True)


def describe_text(text: str, graph: Reader) -> Node:
    pieces = (text[start : start + BLOCK] for start in range(0, len(text), BLOCK))
    digest = contents(piece.encode("utf-8", "surrogatepass") for piece in pieces).content
    return Node("text", [], content=digest)


def describe_bytes(data: bytes | bytearray, graph: Reader) -> Node:
    kind = type(data)
    return Node(kind.__name__, [], Form.SEQUENCE, kind is bytearray, (), contents([data]).content)


def describe_buffer(buffer: pickle.PickleBuffer, graph: Reader) -> Node:
    return contents([buffer.raw()])


def describe_bare_object(obj: object, graph: Reader) -> Node:
    """A sentinel. A package's counts by its place; the user's by where else it is used."""
    place = places.place_of(obj, graph.context)
    return graph.named(*place) if place else Node("object", [], has_identity=True)


def own_attributes(obj: Any, without: Collection[str] = ()) -> dict[str, Any]:
    variables, slots = raw_attributes(obj)
    return attributes({**variables, **slots}, without)


def default_reduction(obj: Any, protocol: int) -> Reduction:
    reducer = copyreg.dispatch_table.get(type(obj))
    return reducer(obj) if reducer else obj.__reduce_ex__(protocol)


def reduction_of(obj: Any, context: DumpContext) -> Recipe | str:
    """What the pickler would write for an object that is no function or class."""
    reduction = context.reduce(obj)
    if reduction is NotImplemented:
        reduction = default_reduction(obj, context.protocol)
    if isinstance(reduction, str):
        return reduction
    if not isinstance(reduction, tuple) or not 2 <= len(reduction) <= 6:
        raise UnpicklableError("its reducer must return a string or a tuple of 2 to 6 items")
    return (*reduction, None, None, None, None)[:6]


def describe_reduced(obj: Any, graph: Reader, without: Collection[str] = ()) -> Node:
    """`without` names the attributes that do not count."""
    cls = type(obj)
    reduction = reduction_of(obj, graph.context)
    if isinstance(reduction, str):
        return _describe_global(obj, reduction, graph)
    make, arguments, state, items, pairs, setter = reduction
    if any(make is function for function in _FIRST_ARGUMENT_IS_RANDOM):
        arguments = arguments[1:]
    parts = {".__class__": graph.class_of(obj), ".<maker>": make}
    if len(arguments) != 1 or arguments[0] is not cls:
        parts[".<arguments>"] = Node("tuple", list(arguments))
    if state is not None:
        parts.update(_state(state, without))
    if items is not None:
        parts[""] = Node("items", list(items))
    if pairs is not None:
        flat = list(itertools.chain.from_iterable(pairs))
        parts[".<pairs>" if "" in parts else ""] = Node("pairs", flat, Form.MAPPING)
    if setter is not None:
        parts[".<setter>"] = setter
    return record(type_name(cls).replace("__mp_main__.", ""), parts, has_identity(cls, graph))


def describe_without_cached_properties(obj: Any, graph: Reader, also: Collection[str] = ()) -> Node:
    """For a package's class whose cached properties are known to follow from its other state."""
    caches = {
        name: type(value) is functools.cached_property and graph.packages.release(cls.__module__)
        for cls in reversed(type(obj).__mro__)
        for name, value in vars(cls).items()
    }
    return describe_reduced(obj, graph, {*also, *filter(caches.get, caches)})


def _state(state: Any, without: Collection[str]) -> dict[str, Any]:
    if _has_names(state):
        return attributes(state, without)
    if type(state) is tuple and len(state) == 2:
        variables, slots = {} if state[0] is None else state[0], state[1]
        if _has_names(variables) and _has_names(slots) and variables.keys().isdisjoint(slots):
            layout = state[0] is None, len(slots)
            return {".<slots>": layout, **attributes({**variables, **slots}, without)}
    return {".<state>": state}


def _has_names(state: Any) -> bool:
    """Whether its keys can be labels, and be mistaken for no other."""
    return type(state) is dict and all(
        type(key) is str and key != "__class__" and key[:1] != "<" for key in state
    )


def has_identity(cls: type, graph: Reader) -> bool:
    if issubclass(cls, _IMMUTABLE) or cls is Call:
        return False
    hasher = _inherited(cls, "__hash__")
    if hasher is None or hasher is object.__hash__:
        return cls is not dataclasses.Field  # a copy of a dataclass has its own, shared or not
    is_frozen = getattr(_inherited(cls, "__dataclass_params__"), "frozen", False)
    return not is_frozen and not graph.packages.release(str(cls.__module__))


def _inherited(cls: type, name: str) -> object:
    """`getattr` would run a descriptor, or a metaclass's `__getattr__`."""
    for base in cls.__mro__:
        if name in vars(base):
            return vars(base)[name]
    return None


def _describe_global(obj: Any, name: str, graph: Reader) -> Node:
    """An object that pickle would look up by name."""
    cls = type(obj)
    module = getattr(obj, "__module__", None)
    if cls is not BuiltinFunctionType and origins.resolve(str(module), name) is not obj:
        module = _home_of(obj, name)
    if module and graph.packages.release(module):
        return graph.named(module, name)
    state = own_attributes(obj)
    if not state and graph.packages.release(str(cls.__module__)):
        raise UnpicklableError("only its name can be read; register a fingerprint for its type")
    parts = {".__class__": graph.class_of(obj), ".<name>": name, **state}
    return record("global", parts, has_identity=True)


def _home_of(obj: Any, name: str) -> str | None:
    """The package that has it. One that only imported it finished its own import later."""
    for key, module in sys.modules.copy().items():
        has_it = issubclass(type(module), ModuleType) and _variables_of(module).get(name) is obj
        if has_it and packages.release_of(key):
            return key
    return None


def describe_traceback(traceback: Any, graph: Reader) -> Node:
    """A traceback has nothing to count but files and line numbers."""
    return Node("traceback", [])
