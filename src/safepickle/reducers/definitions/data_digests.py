"""Digests of data as our reducers write it, which tell whether a class's data has changed."""

from __future__ import annotations

import copyreg
import hashlib
import io
import pickle
import re
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, MappingProxyType, ModuleType
from typing import Any, NamedTuple, NoReturn, TypeVar

from safepickle.errors import UnpicklableError, attempt
from safepickle.introspect import origins
from safepickle.introspect.hooks import hooks_of
from safepickle.rebuild import tracking
from safepickle.rebuild.bytecode import closure_variables
from safepickle.rebuild.constants import ATOMS, SCRIPT_NAMES, is_constant
from safepickle.rebuild.definition import WRAPPED, functions_in
from safepickle.rebuild.instances import native_base
from safepickle.reducers import catalog, instances
from safepickle.reducers.builtin import builtin_registry
from safepickle.reducers.context import BuiltinReducer, Context

T = TypeVar("T")

# Two searches for plain text take a sixth of the time of one for either.
_SET, _FROZENSET = (re.compile(op + pickle.MEMOIZE) for op in (pickle.EMPTY_SET, pickle.FROZENSET))
_SHOWN_BY_REPR = ("datetime", "decimal", "re")  # their values are in C, and have no attributes
_PARTLY_READ = object()  # ends a reduction that does not have all of its object


class Reading(NamedTuple):
    """A digest of some data, and the functions, classes and modules that it holds."""

    digest: bytes
    definitions: list[Any]
    is_read: bool


def stamp(value: object, context: Context) -> bytes | None:
    """A digest that changes when the payload of `value` does, or None where that cannot be told."""
    reading = context.once_per_dump(_stamper, None).read(value)
    # A function that travels brings its globals, which the digest does not cover.
    functions = (code for code in reading.definitions if type(code) is FunctionType)
    return reading.digest if reading.is_read and all(map(context.by_name, functions)) else None


def _stamper(_: None) -> DataDigests:
    return DataDigests(is_exact=True)


class DataDigests:
    """Reads data through the built-in reducers, as their context.

    It has none of a dump's options, so that a dumper and a loader come to the same digest.
    """

    protocol = 5
    portable = shares_module_globals = sends_modules = sends_script_globals = is_sending = False
    root: tuple[object] | None = None

    def __init__(self, is_exact: bool = False) -> None:
        """An exact reading runs the user's hooks, and does not take a file's name for its state."""
        self._is_exact = is_exact
        self.references: dict[int, object] = {}
        self.dropped: set[int] = set()
        self._shared: dict[object, tuple[object, Any]] = {}

    def read(self, value: object) -> Reading:
        if type(value) in ATOMS:
            return Reading(short_hash(pickle.dumps(value, 4)), [], True)
        reader = _DataReader(self)
        digest = reader.read(value)
        if reader.has_met_sets():
            digest = _SortingReader(self).read(value)
        return Reading(digest, reader.definitions, reader.is_read)

    def reduce(self, obj: Any) -> Any:
        return self.once_per_dump(self._reducer_for, type(obj))(obj, self)

    def _reducer_for(self, kind: type) -> BuiltinReducer:
        if not self._is_exact and _has_users_hooks(kind):
            return _reduce_past_hooks
        if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
            return _reduce_tensor
        registered = copyreg.dispatch_table.get(kind)
        ours = (
            None if registered and not builtin_registry.lookup(kind) else catalog.reducer_for(kind)
        )
        if ours in instances.DEFAULT_REDUCERS:  # they would only search the modules for a sentinel
            ours = None
        goes_by_name = issubclass(kind, io.IOBase) and not self._is_exact

        def reduce(obj: Any, context: Context) -> Any:
            if goes_by_name and hasattr(obj, "name"):
                return None, (obj.name,)
            reduction = NotImplemented if ours is None else ours(obj, context)
            if reduction is not NotImplemented:
                return reduction
            return registered(obj) if registered else obj.__reduce_ex__(context.protocol)

        return reduce

    def shared(self, key: object, owner: object, make: Callable[[], T]) -> T:
        if key not in self._shared:
            self._shared[key] = owner, make()
        found: T = self._shared[key][1]
        return found

    def once_per_dump(self, work_out: Callable[[Any], T], subject: Any) -> T:
        # A method stands for its function, since this object must not hold itself.
        key = getattr(work_out, "__func__", work_out), id(subject)
        return self.shared(key, subject, lambda: work_out(subject))

    def by_name(self, obj: FunctionType | type) -> bool:
        module = obj.__module__
        return module not in SCRIPT_NAMES and origins.resolve(module, obj.__qualname__) is obj

    def module_by_value(self, name: str) -> bool:
        return False

    def has_places_in(self, module: str) -> bool:
        return True

    def mark_optional(self, part: object) -> bool:
        return True

    def holds(self, target: object, surely: bool = True) -> bool:
        return True

    def _refuse_code(self, *arguments: Any, **keywords: Any) -> NoReturn:
        raise UnpicklableError("code is no part of a digest of data")

    globals_of = class_digest = blank_module = _refuse_code


def short_hash(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=12).digest()


def home_of(definition: Any) -> str:
    if type(definition) is FunctionType:
        return str(definition.__globals__.get("__name__"))
    if issubclass(type(definition), ModuleType):
        return str(object.__getattribute__(definition, "__dict__").get("__name__"))
    return str(definition.__module__)


def name_of(definition: Any) -> str:
    home = home_of(definition)
    if issubclass(type(definition), ModuleType):
        return home
    return f"{'__main__' if home in SCRIPT_NAMES else home}.{definition.__qualname__}"


def definitions_in(value: Any) -> list[Any] | None:
    """The classes, functions and modules that a value is or wraps. None if it is data."""
    kind = type(value)
    if kind is type or (kind is FunctionType and not value.__dict__):  # as most are
        return [value]
    if kind is FunctionType and type(cases := vars(value).get("registry")) is MappingProxyType:
        # `singledispatch` keeps its cases there.
        return [f for case in (value, *cases.values()) for f in functions_in(case)]
    if kind is FunctionType or kind in WRAPPED:
        return functions_in(value)
    return [value] if issubclass(kind, (type, ModuleType)) else None


def _has_users_hooks(kind: type) -> bool:
    """Whether pickling an instance runs the user's code, which is to run only for the payload."""
    hooks = [*hooks_of(kind), copyreg.dispatch_table.get(kind)]
    if issubclass(kind, (list, set)):
        hooks.append(kind.__iter__)
    elif issubclass(kind, dict):
        hooks.append(kind.items)
    return any(map(origins.is_users, hooks))


def _reduce_past_hooks(obj: Any, context: Context) -> Any:
    """An instance's attributes, and what its base in C holds, as far as that can be read."""
    kind: Any = type(obj)
    base = native_base(kind)
    native: object = None
    if issubclass(kind, dict):
        native = list(dict.items(obj))
    elif base in (list, set):
        native = base.copy(obj)
    elif "__getnewargs__" in vars(base):
        native = base.__getnewargs__(obj)
    elif base is not object:
        # The standard library's `__reduce__` may call the user's `__getstate__`.
        if "__reduce__" not in vars(base) or origins.is_users(getattr(kind, "__getstate__", None)):
            return None, (), instances.raw_attributes(obj), None, None, _PARTLY_READ
        native = [list(p) if isinstance(p, Iterator) else p for p in base.__reduce__(obj)[1:]]
    return None, (), (instances.raw_attributes(obj), native)


def _reduce_tensor(tensor: Any, context: Context) -> Any:
    """A tensor by its values, since its pickle holds an address."""
    values = tensor.detach().cpu().contiguous().reshape(-1).view(sys.modules["torch"].uint8).numpy()
    gradient = tensor.grad if tensor.is_leaf or tensor.retains_grad else None
    state = tensor.requires_grad, gradient, instances.raw_attributes(tensor)
    return None, (str(tensor.dtype), tuple(tensor.shape), values), state


class _Sink:
    """The file of a `_DataReader`. It is apart from that, since a cycle would keep the data."""

    def __init__(self) -> None:
        self.sum, self.may_have_sets = hashlib.sha256(), False

    def write(self, data: bytes) -> None:
        self.sum.update(data)
        # The search spares most data a pass over the memo, which costs more than the pickling.
        self.may_have_sets = self.may_have_sets or bool(
            _SET.search(data) or _FROZENSET.search(data)
        )


class _DataReader(pickle.Pickler):
    """Pickles data into a digest. What no reducer takes, such as a socket, counts by its type."""

    def __init__(self, digests: DataDigests) -> None:
        self._sink = sink = _Sink()
        super().__init__(sink, 5, buffer_callback=lambda buffer: sink.sum.update(buffer.raw()))
        self._digests = digests
        self.definitions: list[Any] = []
        self.is_read = True

    def read(self, value: object) -> bytes:
        if attempt(self.dump, value)[1] is not None:  # too deep to read, so only like itself
            self.is_read = False
            return short_hash(tracking.process_token + str(id(value)).encode())
        return self._sink.sum.digest()[:12]

    def has_met_sets(self) -> bool:
        objects = self.memo.copy().values() if self._sink.may_have_sets else ()
        return not {set, frozenset}.isdisjoint(type(obj) for _, obj in objects)

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if obj is str:
            return NotImplemented
        if (definitions := definitions_in(obj)) is not None:
            self.definitions += definitions
            # A function from a factory is what it has captured. As state, that may hold itself.
            made = [
                f for f in definitions if type(f) is FunctionType and "<locals>" in f.__qualname__
            ]
            cells = [closure_variables(f) for f in made if home_of(f) in SCRIPT_NAMES]
            return str, ([*map(name_of, definitions)],), cells or None
        reduction = attempt(self._digests.reduce, obj)[0]
        if not isinstance(reduction, tuple):
            self.is_read = self.is_read and reduction is not None
            return str, ((kind, reduction),)
        self.is_read = self.is_read and reduction[-1] is not _PARTLY_READ
        # The payload is never loaded, and pickle would insist on the real class for `__newobj__`.
        return str, ((kind, *reduction[:2]),), *reduction[2:5]


class _SortingReader(_DataReader):
    """The slower reader for data with sets, whose order differs from run to run."""

    def __init__(self, digests: DataDigests) -> None:
        super().__init__(digests)
        self._sorted: dict[int, tuple[object, list[Any]]] = {}

    def persistent_id(self, obj: Any) -> Any:
        if type(obj) not in (set, frozenset):
            return None
        if id(obj) not in self._sorted:  # one list for each set, so that the memo ends a cycle
            self._sorted[id(obj)] = obj, [type(obj).__name__, *sorted(obj, key=_outline)]
        return self._sorted[id(obj)][1]


def _outline(item: Any, depth: int = 3) -> str:
    """What orders the items of a set. Where two are alike this far, equal sets may digest apart."""
    if is_constant(item):
        return ascii(sorted(map(ascii, item)) if type(item) is frozenset else item)
    if (definitions := definitions_in(item)) is not None:
        return ascii([*map(name_of, definitions)])
    parts: list[Any] = []
    if depth and issubclass(type(item), tuple):
        parts = [*tuple.__iter__(item)]
    elif type(item).__module__ in _SHOWN_BY_REPR:
        parts = [repr(item)]
    elif depth:
        parts = [value for group in instances.raw_attributes(item) for value in group.values()]
    return ascii((type(item).__qualname__, [_outline(part, depth - 1) for part in parts]))
