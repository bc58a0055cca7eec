"""The pickling hooks of a class, and which of them may write to a buffer that a dump holds."""

from __future__ import annotations

import dis
import functools
import itertools
import sys
from collections.abc import Callable
from types import (
    BuiltinFunctionType,
    CodeType,
    FrameType,
    FunctionType,
    MethodDescriptorType,
    NoneType,
    WrapperDescriptorType,
)
from typing import Any

from safepickle.errors import attempt
from safepickle.introspect.origins import package_defining
from safepickle.rebuild.constants import IMMUTABLE_TYPE

# The names of the pickling hooks. Of two that do one job, pickle prefers the first.
REDUCE_HOOKS = ("__reduce_ex__", "__reduce__")
STATE_HOOKS = ("__getstate__", "__setstate__")
NEW_ARGUMENT_HOOKS = ("__getnewargs_ex__", "__getnewargs__")
CONTENT_HOOKS = (*REDUCE_HOOKS, "__getstate__")  # these choose what is saved of an instance
CONSTRUCTORS = ("__init__", "__new__")
_DUMP_HOOKS = (*CONTENT_HOOKS, *NEW_ARGUMENT_HOOKS)

_CALLS = "safepickle.reducers.calls"  # a `Call` only hands over its parts, and needs no watching
_NATIVE = (NoneType, MethodDescriptorType, WrapperDescriptorType, BuiltinFunctionType)
# The hooks of these packages write to no memory that they, or others, have handed out.
_READ_ONLY_HOOKS = frozenset(
    {"safepickle", "numpy", "pandas", "scipy", "sklearn", "torch", "pyarrow", "polars", "sympy"}
    | {"pydantic", "xarray", "dask", "collections", "dataclasses", "enum", "pathlib", "uuid"}
    | {"typing", "re", "copyreg", "fractions", "logging", "random"}
)
_STORING_STEPS = (
    *("LOAD_", "STORE_", "UNPACK_SEQUENCE", "BINARY_SUBSCR", "CALL", "PRECALL", "PUSH_NULL"),
    *("POP_TOP", "RESUME", "RETURN_", "NOP"),
)
_HASHES_OF_IDENTITY = {
    (hook.__code__.co_code, hook.__code__.co_names)
    for hook in (lambda s: id(s), lambda s: hash(id(s)), lambda s: object.__hash__(s))
}


def hooks_of(cls: type) -> list[object]:
    """The pickling hooks of a class that are not written in C."""
    if cls.__flags__ & IMMUTABLE_TYPE or issubclass(cls, type) or cls.__module__ == _CALLS:
        return []
    if len(cls.__mro__) == 2 and vars(cls).keys().isdisjoint(_DUMP_HOOKS):  # most classes
        return []
    return [hook for name in _DUMP_HOOKS if type(hook := getattr(cls, name, None)) not in _NATIVE]


def is_plain_class(cls: type) -> bool:
    """Whether a class is written in Python, and its instances are filled without running it."""
    is_native = cls.__flags__ & IMMUTABLE_TYPE or issubclass(cls, type) or cls.__module__ == _CALLS
    return not (is_native or any("__setstate__" in vars(base) for base in cls.__mro__))


def setstate_reads(cls: type) -> bool:
    """Whether a class has a `__setstate__` that may look into the user's objects in its state."""
    for base in cls.__mro__:
        if "__setstate__" in base.__dict__:
            hook = base.__dict__["__setstate__"]
            return type(hook) is FunctionType and not (
                _only_stores(hook.__code__) or only_reads(hook)  # those know only their own types
            )
    return False


@functools.lru_cache(maxsize=512)
def _only_stores(code: CodeType) -> bool:
    """Whether code is no more than assignments and `self.__dict__.update(state)`."""
    steps = list(dis.get_instructions(code))
    loaded = {s.argval for s in steps if s.opcode in dis.hasname and s.opname != "STORE_ATTR"}
    if any(step.opname.startswith(("BINARY_SUBSCR", "BINARY_OP")) for step in steps) and loaded:
        return False
    return loaded <= {"__dict__", "update", "vars"} and all(
        step.opname.startswith(_STORING_STEPS) or step.argrepr == "[]" for step in steps
    )


def outgrew_its_hook(cls: type) -> bool:
    """Whether an error's constructor is newer than the `__reduce__` that will call it."""
    for base in cls.__mro__:
        if base.__module__ == "builtins" or any(name in vars(base) for name in REDUCE_HOOKS):
            break
        if any(type(vars(base).get(name)) not in _NATIVE for name in CONSTRUCTORS):
            return True
    return False


class _Endless(BaseException):
    """Ends a `__getattr__` that keeps asking itself, even one that catches RecursionError."""


def answers_when_empty(cls: type) -> bool:
    """Whether a load can ask an instance for `__setstate__` before it has any attribute."""
    # `__del__` would run on the empty instance, and a profiler would lose its place to ours.
    if hasattr(cls, "__del__") or sys.getprofile() is not None:
        return False
    native: Any = next(base for base in cls.__mro__ if base.__flags__ & IMMUTABLE_TYPE)
    lookups = itertools.count()

    def count(frame: FrameType, event: str, _: object) -> None:
        if event == "call" and frame.f_code.co_name == "__getattr__" and next(lookups) > 50:
            raise _Endless

    sys.setprofile(count)
    try:
        # An error here is one that the load would raise too.
        return attempt(lambda: hasattr(native.__new__(cls), "__setstate__"))[0] is False
    except _Endless:
        return False
    finally:
        sys.setprofile(None)


def hashes_by_identity(hook: FunctionType) -> bool:
    """Whether a `__hash__` only returns `id(self)`, in one of its usual spellings."""
    return (hook.__code__.co_code, hook.__code__.co_names) in _HASHES_OF_IDENTITY


def only_reads(hook: object) -> bool:
    return package_defining(hook) in _READ_ONLY_HOOKS


def with_items(answer: tuple[Any, ...], convert: Callable[[Any], object]) -> tuple[Any, ...]:
    """Convert the items and pairs of a reduction. It has them as iterators, which serve once."""
    if len(answer) < 4 or (answer[3] is None and (len(answer) == 4 or answer[4] is None)):
        return answer
    return *answer[:3], *(p if p is None else convert(p) for p in answer[3:5]), *answer[5:]
