"""An object's real state as a graph: what it holds, read past its pickling hooks.

The graph is the fingerprint's, with other describers. A fingerprint asks an object what would be
pickled, and so cannot see what a hook leaves out.

What a library's hook does to the private attributes of its own class is no difference, but the
user's objects and tensors inside them are still compared. Other state in native code is compared
by what its library would pickle, since nothing else can read it.
"""

from __future__ import annotations

import collections
import contextlib
import enum
import io
import itertools
import pickle
import sys
import tempfile
import threading
import weakref
from collections.abc import Callable
from types import (
    CellType,
    CodeType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    TracebackType,
)
from typing import Any

from safepickle.diagnose import library_state
from safepickle.diagnose.attributes import real_attributes
from safepickle.dumping.context import DumpContext
from safepickle.dumping.culprits import children
from safepickle.errors import attempt, type_name
from safepickle.hashing import catalog, objects
from safepickle.hashing.graph import Graph
from safepickle.hashing.nodes import Form, Node, attributes, record
from safepickle.introspect.classes import DISPATCHER_CODE, is_native
from safepickle.introspect.hooks import CONTENT_HOOKS
from safepickle.rebuild import names
from safepickle.rebuild.instances import native_base
from safepickle.reducers.builtin import builtin_registry
from safepickle.reducers.by_name import settings
from safepickle.reducers.calls import Call
from safepickle.registry import Registry

# The kinds of node that have no counterpart in a fingerprint.
ANYTHING = "anything"  # a part that a dump leaves behind on purpose
REBUILT = "rebuilt object"  # one that a built-in reducer makes afresh
UNREADABLE = "unreadable "  # a type's name follows

Parts = dict[str, Any]

_PLAIN = (tuple, list, dict, set, frozenset, str, bytes, bytearray, pickle.PickleBuffer)
_CODE_PARTS = (CodeType, CellType, MethodType, TracebackType)
_VALUES = (str, bytes, int, float, complex)
_MAPPINGS = (collections.OrderedDict, dict)
_BUILT_IN = (*_MAPPINGS, *_PLAIN, *_VALUES, collections.deque)
_FILES = (io.IOBase, tempfile._TemporaryFileWrapper)
# What enum, dataclasses and protobuf leave on a class as they make it, and a copy may lack.
_SCAFFOLDING = ("._new_member_", "._use_args_", ".__module__", ".__weakref__", ".__dict__")


class StateGraph(Graph):
    """The nodes of an original, or of its copy."""

    def __init__(self, context: DumpContext, can_dump: Callable[[object], bool]) -> None:
        """`context` has the built-in reducers alone, and says what goes by name."""
        super().__init__(Registry(None))
        self.context = context
        self._can_dump = can_dump
        self._tried: set[int] = set()

    def named(self, module: str, qualname: str = "") -> Node:
        return Node(f"{module}.{qualname}" if qualname else module, [])

    def class_of(self, obj: object) -> object:
        cls = self._known_class(type(obj))
        is_named = library_state.is_librarys(cls)
        return self.named(cls.__module__, cls.__qualname__) if is_named else cls

    def _known_class(self, cls: type) -> type:
        """A class that a library makes on the fly, as mock and botocore do, counts as its base."""
        known = next(
            base
            for base in cls.__mro__
            if is_native(base) or not library_state.is_librarys(base) or self.context.by_name(base)
        )
        return cls if known is object else known

    def addresses(self) -> set[int]:
        """The ids of the objects that have been read."""
        return set(self._nodes)

    def _choose(self, cls: type) -> catalog.Describer:
        describe = self._describer(cls)

        def describe_or_give_up(obj: object, graph: object) -> Node:
            node, _ = attempt(describe, obj)  # it fails on a socket, which a hook may open again
            return Node(UNREADABLE + type_name(cls), []) if node is None else node

        return describe_or_give_up

    def _describer(self, cls: type) -> Callable[[Any], Node]:
        if cls is FunctionType:
            return self._function
        if issubclass(cls, type):
            return self._class
        if issubclass(cls, ModuleType):
            return self._module
        if issubclass(cls, BaseException):
            return self._error
        if cls in weakref.ProxyTypes:
            return self._proxy
        if read := library_state.settings_reader(cls):
            return lambda obj: self._record(obj, read(obj))
        if type_name(cls) in library_state.PLACEHOLDERS:
            return lambda _: Node(ANYTHING, [])
        if cls is memoryview:
            return _view
        describer = library_state.describer_for(cls)
        if cls in _PLAIN or cls in _CODE_PARTS or issubclass(cls, enum.Enum):
            describer = catalog.describer_for(cls)
        if describer is not None:
            return lambda obj: describer(obj, self)
        if cls is not Call and not _is_rebuilt(cls):
            return self._instance
        if issubclass(cls, threading.local):
            return self._thread_local
        if issubclass(cls, _FILES) and library_state.is_librarys(cls):
            return _file
        if issubclass(cls, _FILES) and not library_state.has_users_hook(cls):
            return lambda file: self._with_attributes(file, {"": _file(file)})
        return self._rebuilt

    def _function(self, func: FunctionType) -> Node:
        if self.context.by_name(func):
            return self.named(func.__module__, func.__qualname__)
        if func.__code__ is DISPATCHER_CODE:
            return record(REBUILT, self._reduced(func))  # its attributes lead to a cache
        parts = dict(children(func))
        used = {label: parts.pop(label) for label in list(parts) if label.startswith(".<globals>")}
        variables = record("globals", used)
        variables.obj = func.__globals__  # the copy may use a module's own, which is told by this
        for name, cell in zip(func.__code__.co_freevars, func.__closure__ or (), strict=True):
            parts[f".<closure>.{name}"] = None if name == "__classdict__" else cell
        parts.update({"": variables, ".<code>": func.__code__, ".__name__": func.__name__})
        return record("function", parts)

    def _class(self, cls: type) -> Node:
        node = catalog.describer_for(type)(cls, self)
        parts = {
            label: part
            for label, part in zip(node.labels, node.parts, strict=True)
            # A fingerprint follows what annotations name in the script, which no copy has.
            if not label.startswith((".__annotations__", ".<globals>"))
            and label not in _SCAFFOLDING
        }
        return record(node.kind, parts)

    def _module(self, module: ModuleType) -> Node:
        variables = vars(ModuleType)["__dict__"].__get__(module)
        name = str(variables.get("__name__"))
        if sys.modules.get(name) is module and not self.context.module_by_value(name):
            return self.named(name)
        own = {key: value for key, value in variables.items() if not key.startswith("__")}
        return record(f"module {name}", attributes(own))

    def _error(self, error: BaseException) -> Node:
        """A traceback is rebuilt from its files and lines, and is not compared."""
        parts = {label: self._optional(field) for label, field in _error_fields(error).items()}
        parts[".args"] = vars(BaseException)["args"].__get__(error)
        for name in "__cause__", "__context__":
            link = vars(BaseException)[name].__get__(error)
            # Trying a link's own parts first spares a dump of the rest of a long chain.
            own = None if link is None else (type(link), link.args, vars(link), _error_fields(link))
            is_easy = own is None or self._can_dump(own)
            parts[f".{name}"] = link if is_easy else self._optional(link)
        return self._with_attributes(error, parts)

    def _optional(self, part: object) -> object:
        return part if part is None or self._can_dump(part) else Node(ANYTHING, [])

    def _proxy(self, proxy: Any) -> Node:
        """A proxy counts as its target, which is what arrives if nothing else keeps that alive."""
        target = proxy.__mro__[0] if isinstance(proxy, type) else proxy.__sizeof__.__self__
        node = self._describer(type(target))(target)
        node.has_identity = False
        return node

    def _thread_local(self, local: threading.local) -> Node:
        values = {name: self._optional(value) for name, value in vars(local).items()}
        return record("thread-local", {".__class__": type(local), **attributes(values)})

    def _rebuilt(self, obj: object) -> Node:
        """A lock or a queue is made afresh, so its private attributes do not count."""
        parts = self._reduced(obj)
        if parts.get(".<maker>") is names.placed and settings.named(obj):
            return Node(ANYTHING, [])  # a global generator: code gets the loader's, and data a copy
        if library_state.has_users_hook(type(obj)):
            parts.update(real_attributes(obj))
        else:
            parts.update(library_state.public_state(obj, parts.get(".<maker>")))
        return record(REBUILT, parts)

    def _reduced(self, obj: object) -> Parts:
        node = objects.describe_reduced(obj, self)
        optional = self.context.optional
        new = [key for key in optional if key not in self._tried]
        self._tried.update(new)
        if lost := [key for key in new if not self._can_dump(optional[key])]:
            self.context.dropped.update(lost)
            return self._reduced(obj)
        if node.form is not Form.RECORD:  # it goes by name
            return {"": node}
        parts = dict(zip(node.labels, node.parts, strict=True))
        parts.pop(".__class__", None)
        return parts

    def _instance(self, obj: Any) -> Node:
        cls = type(obj)
        base = cls if is_native(cls) else native_base(cls)
        if issubclass(cls, _BUILT_IN):
            parts = _built_in_value(obj)
        elif base is object:
            parts = {}
        elif library_state.has_users_hook(cls):
            parts = _native_value(obj, base)
        else:  # memory that only C can read: the library's own account of it is all there is
            real_attributes(obj)  # makes an empty `__dict__`, which a reduction may show
            parts = self._reduced(obj)
        return self._with_attributes(obj, parts)

    def _with_attributes(self, obj: object, parts: Parts) -> Node:
        return self._record(obj, {**parts, **real_attributes(obj)})

    def _record(self, obj: object, parts: Parts) -> Node:
        cls = type(obj)
        parts = {**parts, ".__class__": self.class_of(obj)}
        parts = {label: parts[label] for label in sorted(parts)}
        return record(type_name(self._known_class(cls)), parts, _has_identity(cls))


def _is_rebuilt(cls: type) -> bool:
    """Whether a built-in reducer is in charge of it. That of a container only mends pickle's."""
    return builtin_registry.lookup(cls) is not None and not issubclass(cls, _BUILT_IN)


def _error_fields(error: BaseException) -> Parts:
    """The fields of an error that C keeps, such as `errno`."""
    return {
        f".{name}": field.__get__(error)
        for base in type(error).__mro__
        for name, field in vars(base).items()
        if type(field) is MemberDescriptorType and base.__module__ == "builtins"
    }


def _has_identity(cls: type) -> bool:
    """Whether it matters that two places hold the same one. A library may intern its values."""
    if issubclass(cls, (tuple, frozenset, weakref.ref, *_VALUES)):
        return False
    if library_state.class_attribute(cls, "__hash__") in (None, object.__hash__):
        return True
    options = library_state.class_attribute(cls, "__dataclass_params__")
    return not (library_state.is_librarys(cls) or getattr(options, "frozen", False))


def _view(view: memoryview) -> Node:
    parts = {".format": view.format, ".shape": view.shape, ".readonly": view.readonly}
    return record("memoryview", {**parts, "": view.tobytes()})


def _file(file: Any) -> Node:
    """A file is opened again or its content is sent, so its layers and buffers do not count."""
    position: object = Node(ANYTHING, [])
    with contextlib.suppress(OSError, ValueError):  # a pipe, or text in the middle of a loop
        position = position if file.writable() or file is sys.stdin else file.tell()
    return record("file", {".closed": file.closed, ".tell()": position})


def _built_in_value(obj: Any) -> Parts:
    """The items or value of an instance of a built-in type's subclass."""
    cls = type(obj)
    base: Any = next(c for c in cls.__mro__ if c in _BUILT_IN)
    if base in _MAPPINGS:
        # A library may keep the items elsewhere, as scipy's dok_array does.
        pairs = (cls if library_state.answers_for_itself(cls) else base).items(obj)
        items = Node("items", list(itertools.chain.from_iterable(pairs)), Form.MAPPING)
        if issubclass(cls, collections.defaultdict):
            factory = vars(collections.defaultdict)["default_factory"].__get__(obj)
            return {"": items, ".default_factory": factory}
        return {"": items}
    if base in _VALUES:
        return dict(zip(("", ".imag"), base.__getnewargs__(obj), strict=False))
    if base is bytearray:
        return {"": bytes(memoryview(obj))}
    fields = getattr(cls, "_fields", None) if base is tuple else None
    if type(fields) is tuple and len(fields) == tuple.__len__(obj):
        return attributes(dict(zip(fields, tuple.__iter__(obj), strict=True)))
    form = Form.SET if base in (set, frozenset) else Form.SEQUENCE
    parts = {"": Node("items", list(base.__iter__(obj)), form)}
    return {**parts, ".maxlen": obj.maxlen} if base is collections.deque else parts


def _native_value(obj: object, base: Any) -> Parts:
    """What a native base, such as `datetime`, would pickle of an instance of a user's subclass."""
    for name in CONTENT_HOOKS:
        hook: Any = getattr(base, name, None)
        if hook is not getattr(object, name, None):
            with contextlib.suppress(TypeError):  # the base refuses, which is why there is a hook
                value = hook(obj, 5) if name == "__reduce_ex__" else hook(obj)
                return {".<value>": value if name == "__getstate__" else value[1:3]}
    return {".<value>": Node(UNREADABLE + type_name(base), [])}
