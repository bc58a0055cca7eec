"""The first pass of a host's dump. Most end here, with the host's own bytes."""

from __future__ import annotations

import pickle
import sys
from types import MethodType
from typing import TYPE_CHECKING, Any

from safepickle.hosts.patching import corrections
from safepickle.hosts.patching.host import Action, is_stock
from safepickle.hosts.patching.state import Dump, StockDump
from safepickle.imports import lazy_module
from safepickle.introspect.hooks import hooks_of, only_reads

if TYPE_CHECKING:
    from safepickle.hosts.patching import rescue
    from safepickle.reducers.calls import Reduction
else:
    rescue = lazy_module("hosts.patching.rescue")

_MODULES = sys.modules


class NeedsCorrection(BaseException):
    """Ends the first pass. It is no `Exception`, so that no handler on its way takes it."""


class PlainPickler(pickle.Pickler):
    """pickle's own, whose instances can be given a `reducer_override`."""


def has_users_reducers() -> bool:
    """Whether `safepickle.register` was called. It has not been if its module is not loaded."""
    return bool(getattr(_MODULES.get("safepickle.registry"), "default_registry", None))


class WatchedDump(Dump):
    """A dump that goes on to `rescue` if it must."""

    _has_gone_on = False

    def make_new(self) -> bool:
        """Let go of all that was dumped. Returns whether this can serve for another payload."""
        self.pickler.clear_memo()
        self.held.restart()
        self.answers.clear()
        self.definitions = self.last_type = self.last_fine = None
        self.has_failed = False
        return not self._has_gone_on

    def write(self, obj: object, stock: StockDump, is_first: bool = True) -> None:
        """Fill `held`. Only the first dump of a pickler can be undone and tried again."""
        failure: Exception | None = None
        is_usual = is_first and self.host.by_value is None
        has_reducers = "safepickle.registry" in _MODULES and has_users_reducers()
        if is_usual and not (has_reducers and self.host.puts_registry_first):
            pickler = self.pickler
            pickler.reducer_override = self.reduce if self.definitions is None else self._noting
            try:
                return stock(pickler, obj)
            except NeedsCorrection:
                pass
            except Exception as error:
                failure = error
            finally:
                del pickler.reducer_override
        self._has_gone_on = True
        try:
            rescue.Rescue(self, stock, is_first).write(obj, failure)
        finally:
            failure = self.hook_error = None  # their tracebacks lead back to the dumped objects

    def reduce(self, obj: object) -> Any:
        """The pickler's `reducer_override`."""
        if type(obj) is self.last_fine:
            return NotImplemented
        if id(type(obj)) in self.fine:
            self.last_fine = type(obj)
            return NotImplemented
        return self.host.actions.get(id(type(obj)), _classify)(self, obj)

    def _noting(self, obj: object) -> Reduction:
        cls = type(obj)
        if cls in _CALLABLES or issubclass(cls, type):
            self.note(obj)
        self.last_type = cls
        return NotImplemented if id(cls) in self.fine else self.reduce(obj)


_CALLABLES = frozenset({*corrections.FUNCTION_TYPES, MethodType})


def _classify(dump: Dump, obj: object) -> Reduction:
    cls = type(obj)
    action = _action_for(dump, cls)
    if correction := corrections.correction_for(cls, dump):
        action = _checking(correction, action)
    dump.host.remember(cls, action)
    return NotImplemented if action is None else action(dump, obj)


def _action_for(dump: Dump, cls: type) -> Action | None:
    """None where the host can be left to itself, and its hooks could safely run again."""
    host = dump.host
    if corrections.is_definition_type(cls):
        return host.override and _override
    if host.writer(dump.pickler, cls):
        return None
    reducer = host.table(dump.pickler).get(cls)
    hooks = hooks_of(cls) if reducer is None else [] if is_stock(reducer) else [reducer]
    if not all(map(only_reads, hooks)) or (hooks and host.is_registered(dump.pickler, cls)):
        return _ask
    # A proxy that calls itself a function is one to cloudpickle.
    may_pretend = any("__class__" in vars(base) for base in cls.__mro__[:-1])
    return host.override and _override if may_pretend else None


def _override(dump: Dump, obj: object) -> Reduction:
    return dump.host.override(dump.pickler, obj)  # type: ignore[misc]


def _ask(dump: Dump, obj: object) -> Reduction:
    if dump.held:
        dump.held.copy_borrowed()
    return dump.ask_host(obj)


def _checking(correction: corrections.Correction, otherwise: Action | None) -> Action:
    is_needed = correction.is_needed

    def check(dump: Dump, obj: object) -> Reduction:
        if is_needed(obj, dump) and not dump.host.stands_back():
            raise NeedsCorrection
        return NotImplemented if otherwise is None else otherwise(dump, obj)

    return check
