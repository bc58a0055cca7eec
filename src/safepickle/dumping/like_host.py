"""Under `patch()`, a copy differs from the host's only where that fails or loses something."""

from __future__ import annotations

import copyreg
import functools
import logging
import sys
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from safepickle.errors import UnpicklableError, raised_by_signal_handler, type_name
from safepickle.rebuild import names, standard
from safepickle.reducers.calls import Reduction
from safepickle.reducers.context import BuiltinReducer, Context

T = TypeVar("T")

# The hosts' stand-ins for what pickle once lacked. They lose `super().f`, and attributes.
_OUTDATED_REDUCERS = ("_reduce_method", "_reduce_partial")
_IDENTITIES = (names.sentinel, names.script_sentinel, names.module, names.interpreter_type)
DILLS_ARRAYS = 4  # dill writes arrays as under this protocol, whichever it was given
_LARGE_ARRAY = 1 << 16
_reported: set[str] = set()


class HostTable:
    """A host's own reducers. Some hand over a descriptor, so each runs once for an object."""

    def __init__(self, table: Mapping[type, Any]) -> None:
        self._table = table
        self._reductions: dict[int, tuple[object, Reduction]] = {}

    def get(self, cls: type) -> Callable[[Any], Reduction] | None:
        reducer = self._table.get(cls)
        if reducer is None or reducer is copyreg.dispatch_table.get(cls):
            return None
        if getattr(reducer, "__name__", None) in _OUTDATED_REDUCERS:
            return None
        if str(getattr(reducer, "__module__", None)).endswith("cloudpickle.cloudpickle"):
            return None
        return functools.partial(_once, self._reductions, reducer)

    def for_host(self) -> dict[type, Any]:
        """The table for the host's own pickler, which takes the reductions made so far."""
        return {cls: self.get(cls) or reducer for cls, reducer in self._table.items()}


def _once(done: dict[int, Any], reducer: Callable[[Any], Reduction], obj: object) -> Reduction:
    if id(obj) not in done:
        done[id(obj)] = obj, reducer(obj)
    return done[id(obj)][1]


class LikeHost:
    """A wrapper that holds our reducers back where programs rely on the host's way.

    `stock_dumps` is the unpatched host, and `protocol` is the one that it uses for arrays.
    """

    def __init__(self, stock_dumps: Callable[[Any], object], protocol: int) -> None:
        self._stock_dumps, self._protocol = stock_dumps, protocol

    def __call__(self, cls: type, inner: BuiltinReducer | None) -> BuiltinReducer | None:
        is_built_in = str(getattr(inner, "__module__", "")).startswith("safepickle.reducers.")
        if inner is None or not is_built_in or issubclass(cls, type):
            return inner
        numpy = sys.modules.get("numpy")
        if issubclass(cls, getattr(numpy, "ndarray", ())):
            return functools.partial(self._reduce_array, inner)
        if cls is memoryview:
            return functools.partial(self._reduce_view, inner)
        return inner if cls.__module__ == "builtins" else functools.partial(self._copy, inner)

    def _copy(self, inner: BuiltinReducer, obj: object, context: Context) -> Reduction:
        """What we would find by name, such as the global random generator, the host copies."""
        reduction = inner(obj, context)
        if type(reduction) is not tuple or reduction[0] in _IDENTITIES:
            return reduction
        make = reduction[0]
        by_name = make is standard.environment or getattr(make, "__module__", "") == names.__name__
        return NotImplemented if by_name and self._host_copies(obj) else reduction

    def _reduce_view(self, inner: BuiltinReducer, view: memoryview, context: Context) -> Reduction:
        return (bytes, (view.tobytes(),)) if self._host_copies(view) else inner(view, context)

    def _reduce_array(self, inner: BuiltinReducer, array: Any, context: Context) -> Reduction:
        """In numpy's own pickles, most arrays that were read-only arrive writable."""
        base, is_writable = sys.modules["numpy"].ndarray, array.flags.writeable
        if type(array) is base:
            is_same = is_writable and array.dtype.isnative and array.nbytes >= _LARGE_ARRAY
            return inner(array, context) if is_same else array.__reduce_ex__(self._protocol)
        if not is_writable:
            array, attributes = base.copy(array, "K"), getattr(array, "__dict__", {})
            getattr(array, "__dict__", {}).update(attributes)
        return inner(array, context)

    def _host_copies(self, obj: object) -> bool:
        try:
            self._stock_dumps(obj)
        except Exception as error:
            if raised_by_signal_handler(error):
                raise
            return False
        return True


def dump_or_leave(ours: Callable[[], T], theirs: Callable[[], T]) -> T:
    """Our payload. Where we refuse what the host accepts, the program keeps the host's."""
    try:
        return ours()
    except Exception as error:
        if raised_by_signal_handler(error):
            raise
        refusal = error
    try:
        result = theirs()
    except Exception as error:  # ours has the paths, and the host's has the type that is expected
        if raised_by_signal_handler(error):
            raise
        refusal = _also(type(error), refusal)
    else:
        _report(refusal)
        return result
    try:
        raise refusal
    finally:
        del refusal  # or its traceback's frame would keep it, and the object, alive


def _also(kind: type[Exception], refusal: Exception) -> Exception:
    """The refusal, as one that `except kind` catches too."""
    if type(refusal) is not UnpicklableError or isinstance(refusal, kind):
        return refusal
    if kind not in (AttributeError, ValueError, RuntimeError, NotImplementedError, RecursionError):
        return refusal
    both = _refusal(kind, str(refusal), refusal.culprits)
    both.__cause__ = refusal.__cause__
    return both.with_traceback(refusal.__traceback__)


def _refusal(kind: Any, *arguments: Any) -> UnpicklableError:
    return _refusal_class(kind)(*arguments)


@functools.cache
def _refusal_class(kind: type[Exception]) -> type[UnpicklableError]:
    def reduce(error: UnpicklableError) -> Reduction:
        return _refusal, (kind, str(error), error.culprits)

    body = {"__module__": UnpicklableError.__module__, "__reduce__": reduce}
    return type(UnpicklableError.__name__, (UnpicklableError, kind), body)


def _report(refusal: Exception) -> None:
    """On standard error, and not through the program's handlers, whose output is its result."""
    culprits = refusal.culprits if isinstance(refusal, UnpicklableError) else []
    kind = culprits[0].type if culprits else type_name(type(refusal))
    log = logging.getLogger("safepickle")
    if kind not in _reported and log.isEnabledFor(logging.WARNING):
        _reported.add(kind)
        text = "The patched library's own pickler was used, and its copy may not work: %s"
        record = log.makeRecord(log.name, logging.WARNING, __file__, 0, text, (str(refusal),), None)
        for handler in log.handlers or filter(None, [logging.lastResort]):
            handler.handle(record)
