"""The paths to what cannot be dumped, in the user's own names."""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import pickle
import re
import reprlib
import sys
import traceback
from collections.abc import Iterator, Sequence
from types import (
    BuiltinFunctionType,
    FrameType,
    FunctionType,
    MethodType,
    ModuleType,
    TracebackType,
)
from typing import Any, NamedTuple

from safepickle.errors import (
    Culprit,
    FinalRefusal,
    UnpicklableError,
    add_culprits_note,
    tabulate,
    type_name,
)
from safepickle.introspect.collector import OPAQUE
from safepickle.introspect.instructions import is_at_raise
from safepickle.introspect.origins import package_of
from safepickle.rebuild.bytecode import closure_variables, facts_of
from safepickle.rebuild.constants import ATOMS, is_constant
from safepickle.reducers.instances import raw_attributes

_REGISTER = "give it a reducer with safepickle.register"
# How pickle and libraries say that they will not pickle something.
_WONT_PICKLE = re.compile(
    r"(?i)(cannot|can't|not|n't|unable to)\b.*\bpickl|\b(un|non-?)pickl(e?able)"
)
_WRONG_SIGNATURE = re.compile(r"\(\) (takes|missing|got) ")
_PICKLERS = ("safepickle", "pickle", "copyreg", "copy")
_COMPILED = (".pyx", ".pxi", ".pxd", "stringsource", "stringsource>")  # Cython's made-up frames
_TOO_DEEP = "pickling it needs endlessly deep recursion; check its __reduce__ and __getattribute__"
_LONGEST_PATH = 40  # steps; the middle of a longer one is counted, not spelled out

_short = reprlib.Repr()
_short.maxstring = _short.maxother = 80


def children(obj: Any) -> Iterator[tuple[str, Any]]:
    """What an object refers to, each with the text that leads to it. Runs no code of its class."""
    cls = type(obj)
    if issubclass(cls, dict):
        for key, value in list(dict.items(obj)):
            yield f"[{key_text(key)}]", value
            if type(key) not in ATOMS:
                yield ".<key>", key
    elif issubclass(cls, (set, frozenset)):
        yield from ((".<item>", item) for item in list(obj))
    elif issubclass(cls, (list, tuple, collections.deque)):
        base: Any = next(b for b in (list, tuple, collections.deque) if issubclass(cls, b))
        fields = (f".{name}" for name in _field_names(cls))
        labels = itertools.chain(fields, map("[{}]".format, itertools.count()))
        yield from zip(labels, list(base.__iter__(obj)), strict=False)
    elif cls is FunctionType:
        yield from _function_children(obj)
    elif cls in (MethodType, BuiltinFunctionType):
        yield ".__self__", obj.__self__
        if cls is MethodType:
            yield ".__func__", obj.__func__
    elif issubclass(cls, functools.partial):
        yield from ((f".{name}", getattr(obj, name)) for name in ("func", "args", "keywords"))
    elif issubclass(cls, BaseException):
        args, cause, context = (
            vars(BaseException)[name].__get__(obj) for name in ("args", "__cause__", "__context__")
        )
        yield from ((f".args[{index}]", value) for index, value in enumerate(args))
        yield from ((".__cause__", cause), (".__context__", context))
    elif issubclass(cls, property):
        yield from ((f".{name}", getattr(obj, name)) for name in ("fget", "fset", "fdel"))
    if issubclass(cls, (type, ModuleType)):
        yield from ((f".{name}", value) for name, value in list(vars(obj).items()))
    elif cls.__dictoffset__ or hasattr(cls, "__slots__"):
        for attributes in raw_attributes(obj):
            yield from ((f".{name}", value) for name, value in list(attributes.items()))
        if cls is not FunctionType:
            yield ".__class__", cls


def _field_names(cls: type) -> tuple[str, ...]:
    fields = getattr(cls, "_fields", None)
    return fields if type(fields) is tuple else ()


def _function_children(func: FunctionType) -> Iterator[tuple[str, Any]]:
    code = func.__code__
    for name, value in closure_variables(func).items():
        yield f".<closure>.{name}", value
    for name in facts_of(code).global_names:
        if name in func.__globals__:
            yield f".<globals>.{name}", func.__globals__[name]
    parameters = reversed(code.co_varnames[: code.co_argcount])
    defaults = dict(zip(parameters, reversed(func.__defaults__ or ()), strict=False))
    for name, value in {**defaults, **(func.__kwdefaults__ or {})}.items():
        yield f".<defaults>.{name}", value


def key_text(key: Any) -> str:
    with contextlib.suppress(ValueError):  # a huge int has no decimal form
        if is_constant(key):
            return _short.repr(key)
    return f"<{type(key).__name__}>"


def root_name(obj: Any) -> str:
    """The name that the calling code has for `obj`."""
    frame: FrameType | None = sys._getframe(1)
    while frame and package_of(frame.f_globals.get("__name__")) in ("safepickle", "copy"):
        frame = frame.f_back
    for variables in (frame.f_locals, frame.f_globals) if frame else ():
        for name, value in list(variables.items()):
            if value is obj and str(name).isidentifier() and not name.startswith("_"):
                return str(name)
    return obj.__name__ if type(obj) is FunctionType or type(obj) is type else "obj"


class Trail:
    """One object on the pickler's way down. Many are made by reducers, and get no name."""

    __slots__ = ("_labels", "_path", "obj", "parent")

    def __init__(self, obj: Any, parent: Trail | None) -> None:
        self.obj = obj
        self.parent = parent
        self._path: _Path | None = None
        self._labels: dict[int, str] | None = None

    def path(self) -> str:
        """The way from the root, without the root's name. Shared beginnings are named once."""
        unnamed = []
        trail: Trail | None = self
        while trail is not None and trail._path is None:
            unnamed.append(trail)
            trail = trail.parent
        for trail in reversed(unnamed):
            trail._path = trail._extend()
        assert self._path is not None
        return self._path.text()

    def _extend(self) -> _Path:
        parent = self.parent
        if parent is None:
            return _Path(self, (), (), 0)
        path = parent._path
        assert path is not None
        label = path.last._label_of(self.obj)
        in_state = path.last is not parent and type(parent.obj) is dict
        if label is None and in_state and not issubclass(type(path.last.obj), OPAQUE):
            # A state that __getstate__ built: its keys are the best names there are.
            key = (parent._label_of(self.obj) or "")[2:-2]
            label = f".{key}" if key.isidentifier() else None
        return path if label is None else path.then(label, self)

    def _label_of(self, child: Any) -> str | None:
        if self._labels is None:
            self._labels = {}
            for label, value in children(self.obj):
                self._labels.setdefault(id(value), label)
        return self._labels.get(id(child))


class _Path(NamedTuple):
    last: Trail
    head: tuple[str, ...]
    tail: tuple[str, ...]
    skipped: int

    def then(self, label: str, trail: Trail) -> _Path:
        half = _LONGEST_PATH // 2
        if len(self.head) < half:
            return _Path(trail, (*self.head, label), (), 0)
        tail = (*self.tail, label)
        return _Path(trail, self.head, tail[-half:], self.skipped + (len(tail) > half))

    def text(self) -> str:
        gap = f".<{self.skipped:,} more steps>" if self.skipped else ""
        return "".join((*self.head, gap, *self.tail))


class Failure(NamedTuple):
    trail: Trail
    error: Exception


def culprits_of(failures: Sequence[Failure], root: str) -> list[Culprit]:
    return [
        Culprit(root + trail.path(), type_name(type(trail.obj)), _reason(error, trail.obj))
        for trail, error in failures
    ]


def error_for(failures: Sequence[Failure], root: str, action: str = "pickle") -> Exception:
    """Our refusal, or the error of an object's own hook with the paths added to it."""
    culprits = culprits_of(failures, root)
    refusal = UnpicklableError(f"cannot {action} {root}:\n{tabulate(culprits)}", culprits, root)
    for _, error in failures:
        if not is_refusal(error):
            _drop_pickles_notes(error)
            add_culprits_note(error, refusal)
            return error
    first = failures[0].error
    if type(first) not in (UnpicklableError, FinalRefusal, RecursionError):
        refusal.__cause__ = first
    return refusal


def _drop_pickles_notes(error: Exception) -> None:
    """Since 3.14, each pass of the C pickler notes every step of its way. Our path says it once."""
    if type(notes := vars(error).get("__notes__")) is list:
        notes[:] = [note for note in notes if not str(note).startswith("when serializing ")]


def is_refusal(error: Exception) -> bool:
    """Whether an error says that an object cannot be pickled, and is no bug in a hook."""
    cls = type(error)
    if cls is ValueError:  # from C, as for a ctypes pointer
        return not _foreign_calls(error)
    if cls is not TypeError:
        return cls in (UnpicklableError, FinalRefusal, pickle.PicklingError, RecursionError)
    calls = _foreign_calls(error)
    if not calls:
        return not _WRONG_SIGNATURE.search(str(error))
    return (len(calls) == 1 and is_at_raise(calls[0])) or bool(_WONT_PICKLE.search(str(error)))


def is_complaint(error: Exception) -> bool:
    """Whether a pickler raised this of its own accord, about a name or the form of a reduction."""
    return type(error) in (pickle.PicklingError, AttributeError, TypeError) and not _foreign_calls(
        error
    )


def _foreign_calls(error: Exception) -> list[TracebackType]:
    """The steps of a traceback that are in a hook, or in what a hook has called."""
    calls = []
    link = error.__traceback__
    while link:
        frame = link.tb_frame
        package = package_of(frame.f_globals.get("__name__"))
        if package not in _PICKLERS and not frame.f_code.co_filename.endswith(_COMPILED):
            calls.append(link)
        link = link.tb_next
    return calls


def _reason(error: Exception, obj: object) -> str:
    if isinstance(error, UnpicklableError):
        return str(error)
    if isinstance(error, RecursionError):
        return _TOO_DEEP
    if is_refusal(error):
        return f"{error}; {_advice(type(obj))}"
    return f"pickling it raised {traceback.format_exception_only(error)[0].strip()}"


def _advice(cls: type) -> str:
    """What to do with an object that no reducer knows. It may be a task's result, or be stored."""
    if issubclass(cls, (type, FunctionType, BuiltinFunctionType)):
        return "send the code that makes it, or put it where its name finds it"
    if hasattr(cls, "__next__") and not hasattr(cls, "close"):
        return f"send a list of its items, or {_REGISTER}"
    if any(hasattr(cls, name) for name in ("close", "__exit__", "__aexit__")):
        return f"send what opens it and open it where it is used, or {_REGISTER}"
    return f"send the data that it holds or is made from, or {_REGISTER}"
