"""The later passes of a host's dump. Our reducers take only the objects that the host cannot."""

from __future__ import annotations

import contextlib
import copyreg
import functools
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from safepickle.dumping import leaks, standalone
from safepickle.dumping.buffers import memory_viewed
from safepickle.dumping.context import DumpContext, Wrapper
from safepickle.dumping.fast import (
    Chunks,
    CPickler,
    persistent_id_of,
    ran_out_of_stack,
    try_dump,
    try_dump_with,
)
from safepickle.dumping.pickler import Pickler
from safepickle.errors import UnpicklableError
from safepickle.hosts.patching import mends, refusals, unshared
from safepickle.hosts.patching.corrections import (
    CACHED_FUNCTION,
    correction_for,
    is_definition_type,
)
from safepickle.hosts.patching.state import Dump, StockDump
from safepickle.introspect import origins
from safepickle.introspect.hooks import hooks_of, only_reads, with_items
from safepickle.reducers import catalog, instances
from safepickle.reducers.calls import LEFT_TO_PICKLE, Call, Reduction
from safepickle.reducers.context import BuiltinReducer, Context
from safepickle.reducers.definitions.functions import check_not_registered
from safepickle.registry import default_registry

_CODE_PARTS = (CACHED_FUNCTION, CellType, CodeType, ModuleType)


class Rescue:
    """Finishes one dump. `stock` is the host's own `dump` method."""

    def __init__(self, dump: Dump, stock: StockDump, can_rewind: bool) -> None:
        self.dump, self.host = dump, dump.host
        self._stock, self._can_rewind = stock, can_rewind
        self._destination = self.host.destination(dump.pickler)
        self._is_driving = False  # our driver writes, and has none of a Python pickler's writers
        self._earlier: dict[int, tuple[object, Reduction]] = {}  # answers that wait to be replayed
        self._written: dict[int, tuple[object, Reduction]] = {}  # by the pass that a trial is in
        self._raised: dict[int, tuple[object, Exception]] = {}
        # An element that we write and a tree that the host writes would be two documents.
        self._taken_families: set[str] = set()
        self._left_to_host: set[str | None] = set()
        self._contexts: list[DumpContext] = []  # of a store's passes, which note the clients met
        self.linking: set[int] = set()  # the causes of errors that are being dumped
        self.taken: dict[int, object] = {}  # parts of what we reduced, which must be ours too

    def write(self, obj: object, failure: Exception | None) -> None:
        """`failure` ended the first pass. Without one, that met a correction or was not made."""
        error = None
        try:
            if failure is not None and (self.host.stands_back() or not self._is_ours(failure)):
                raise failure
            if self.host.stands_back():
                return self._stock(self.dump.pickler, obj)
            self.dump.has_failed = failure is not None
            error = self._write_with_host(obj)
            if error is not None and not (
                self._is_ours(error) and self._write_with_driver(obj, type(failure or error))
            ):
                raise error
            if self.host.is_store and (self._can_rewind or self.dump.has_failed):
                self._keep_secrets_out(obj, failure)
            for _, error in self._raised.values():
                error.__traceback__ = None
        finally:  # errors lead to frames, which would keep the dumped objects until a collection
            del failure, error
            self._raised.clear()
            self._contexts.clear()

    def _keep_secrets_out(self, obj: object, failure: Exception | None) -> None:
        """Refuse a credential that we added, unless the host can write the object without us."""
        self._is_driving = True
        context = self._context()
        for earlier in self._contexts:
            leaks.clients_met(context).update(leaks.clients_met(earlier))
        try:
            leaks.refuse(obj, self.dump.held, context)
        except UnpicklableError as refusal:
            self._restart()
            is_needed = failure is not None or not self._can_rewind
            if is_needed or try_dump(self.dump.pickler, obj, self._stock):
                raise refusals.also(type(failure or refusal), refusal) from None

    def _is_ours(self, error: Exception) -> bool:
        """An error of the user's own hook, or of a signal, is not ours to handle."""
        hook_error = self.dump.hook_error
        is_a_hooks = hook_error is not None and hook_error[1] is error
        if not refusals.is_pickling_error(error, is_a_hooks):
            return False
        if hook_error and is_a_hooks and not ran_out_of_stack(error):
            self._raised[id(hook_error[0])] = hook_error
        return True

    def _write_with_host(self, obj: object) -> Exception | None:
        """Dump with the host, and again if a late failure changes how an earlier object goes."""
        while True:
            self._restart()
            context = self._context()
            context.root = (obj,)
            self._left_to_host.clear()
            had_failed = self.dump.has_failed
            error = try_dump_with(context.reduce, self.dump.pickler, obj, self._stock)
            is_settled = self._left_to_host.isdisjoint(self._taken_families)
            is_settled &= had_failed or not (self.dump.has_failed and object in context.plans)
            if error or not self._can_rewind or is_settled:
                try:
                    return error
                finally:
                    del error

    def _write_with_driver(self, obj: object, expected: type[Exception]) -> bool:
        """Returns whether the payload can be used. `expected` is the type of the host's error."""
        dump = self.dump
        dump.has_failed = True
        self._restart()
        is_usable = self._can_rewind and self.host.can_start_again(dump.pickler)
        try:
            if is_usable:
                self.host.write_with(self._driver, obj, dump.pickler, dump.held)
            else:
                self._driver(Chunks()).dump(obj)  # only to find the culprits
        except UnpicklableError as refusal:
            raise refusals.also(expected, refusal) from refusal.__cause__
        return is_usable

    def _driver(self, file: Any, buffer_callback: Any = None, *wrappers: Wrapper) -> Pickler:
        """A pickler of ours that gives the host's answers."""
        self._is_driving = True
        ours = Pickler(file, self.dump.protocol, buffer_callback, context=self._context(*wrappers))
        if hook := persistent_id_of(self.dump.pickler):
            ours.persistent_id = hook  # type: ignore[method-assign]
        return ours

    def nested_payload(self, obj: object) -> bytes:
        """A payload of its own, for an object whose failure at the load must not end the rest."""
        dump, chunks = self.dump, Chunks()
        before = self._is_driving, dump.has_failed, dump.has_sent_code
        try:
            self._driver(chunks).dump(obj)
        finally:  # the host would have left it out, so it does not make a task ours
            self._is_driving, dump.has_failed, dump.has_sent_code = before
        return b"".join(chunks)

    def _context(self, *wrappers: Wrapper) -> DumpContext:
        context = DumpContext(
            self.dump.protocol,
            by_value=self.host.by_value,
            destination=self._destination,
            wrappers=[self._wrap, *wrappers, *([leaks.for_file] if self.host.is_store else [])],
        )
        if self.host.is_store:
            self._contexts.append(context)
        return context

    def _restart(self) -> None:
        dump = self.dump
        dump.held.restart()
        if self._can_rewind:
            self.host.rewind(dump.pickler)
        dump.definitions = []
        self._earlier.update(dump.answers)
        dump.answers.clear()
        # Hooks that answered with views of one buffer may each have filled it, and so run again.
        viewers: dict[int, set[int]] = {}
        for address, (obj, answer) in self._earlier.items():
            if not all(map(only_reads, hooks_of(type(obj)))):
                for owner in memory_viewed(answer):
                    viewers.setdefault(id(owner), set()).add(address)
        for address in set().union(*(group for group in viewers.values() if len(group) > 1)):
            del self._earlier[address]

    def has_answer(self, obj: object) -> bool:
        return id(obj) in self._earlier

    def hosts_answer(self, obj: object) -> Reduction:
        """What the host makes of an object. A hook that has answered is not asked again."""
        dump = self.dump
        if id(obj) in self._raised:
            dump.hook_error = self._raised[id(obj)]
            raise dump.hook_error[1]
        kept = self._earlier.get(id(obj)) or self._written.get(id(obj))
        if kept is None:
            is_registered = self.host.is_registered(dump.pickler, type(obj))
            if dump.held and (is_registered or not all(map(only_reads, hooks_of(type(obj))))):
                dump.held.copy_borrowed()
            answer = dump.ask_host(obj)
            kept = dump.answers.get(id(obj))
        else:
            answer = with_items(kept[1], iter) if type(kept[1]) is tuple else kept[1]
        if kept is not None and self.host.is_registered(dump.pickler, type(obj)):
            self._earlier[id(obj)] = dump.answers[id(obj)] = (
                kept  # it may have handed over a descriptor
            )
        elif self._earlier.pop(id(obj), None):
            # An object whose own arguments lead back to it must be asked anew at that point.
            dump.answers[id(obj)] = kept  # type: ignore[assignment]
        return answer

    def _wrap(self, cls: type, inner: BuiltinReducer | None) -> BuiltinReducer | None:
        """The reducer for a type, given the one that `dumps` would use."""
        reducer = self._choose(cls, inner)
        if cls not in (MethodType, CACHED_FUNCTION):
            return reducer

        def reduce(obj: object, context: Context) -> Reduction:
            self.dump.note(obj)
            return NotImplemented if reducer is None else reducer(obj, context)

        return reduce

    def _choose(self, cls: type, inner: BuiltinReducer | None) -> BuiltinReducer | None:
        host, pickler = self.host, self.dump.pickler
        if cls is Call:
            return None
        has_writer = host.writer(pickler, cls) is not None
        if host.is_registered(pickler, cls):
            if has_writer:
                return inner if self._is_driving else None
            is_in_copyreg = host.table(pickler)[cls] is copyreg.dispatch_table.get(cls)
            if is_in_copyreg and catalog.takes_whole(inner):  # a library's entry that we mend
                return functools.partial(self._reduce_holder, inner)
            return lambda obj, _: self.hosts_answer(obj)
        if default_registry.lookup(cls) is not None:
            if host.puts_registry_first:
                return self._unless_declined(inner)
            return functools.partial(self._reduce_holder, inner)
        if inner is not None and is_definition_type(cls):
            reducer: BuiltinReducer | None = functools.partial(self._reduce_definition, inner)
        elif cls in _CODE_PARTS and host.by_value is not None:
            return inner
        elif has_writer and (self._is_driving or not catalog.may_hold_resource(inner)):
            reducer = inner if self._is_driving else None
        elif own := host.own_reducer(cls):
            reducer = functools.partial(self._reduce_holder, lambda obj, _: own(obj))
        elif self._is_tried_whole(cls, inner):
            reducer = functools.partial(self._reduce_holder, inner)
        elif inner in instances.DEFAULT_REDUCERS and not hooks_of(cls):
            reducer = functools.partial(self._reduce_plain, cls in host.table(pickler))
        else:
            reducer = functools.partial(self._reduce_single, inner)
        correction = correction_for(cls, self.dump)
        if correction is None:
            return reducer
        mend = getattr(mends, correction.mend)

        def reduce(obj: object, context: Context) -> Reduction:
            if correction.is_needed(obj, self.dump):
                self.dump.last_type = cls
                self.dump.has_sent_names |= correction.mend == "enum_class"
                with contextlib.suppress(UnpicklableError):  # then the host's way is no worse
                    answer: Reduction = mend(obj, inner, context, self)
                    if answer is not NotImplemented:
                        return answer
            return NotImplemented if reducer is None else reducer(obj, context)

        return reduce

    def _is_tried_whole(self, cls: type, inner: BuiltinReducer | None) -> bool:
        if self.host.to_process and unshared.may_be_written_to(cls):
            return True
        # In the last pass, the part by part way has failed.
        return (catalog.takes_whole if self._is_driving else catalog.may_hold_resource)(inner)

    def _unless_declined(self, inner: BuiltinReducer | None) -> BuiltinReducer:
        def reduce(obj: object, context: Context) -> Reduction:
            answer = inner(obj, context)  # type: ignore[misc]
            if answer is not NotImplemented or self.host.writer(self.dump.pickler, type(obj)):
                return answer
            return self.hosts_answer(obj)

        return reduce

    def _reduce_plain(self, is_in_table: bool, obj: object, context: Context) -> Reduction:
        self.dump.last_type = type(obj)
        return self.hosts_answer(obj) if is_in_table else NotImplemented

    def _reduce_definition(self, inner: BuiltinReducer, obj: Any, context: Context) -> Reduction:
        """A function or class."""
        dump, host, module = self.dump, self.host, getattr(obj, "__module__", None)
        if str(module).startswith("safepickle.rebuild.") and host.is_standalone:
            return standalone.carried(obj, str(module))
        dump.note(obj)
        if dump.has_failed and type(obj) is FunctionType and not context.by_name(obj):
            check_not_registered(obj, context)  # mending the rest would hide this loss
        if host.by_value is None and not self._destination.takes(obj):
            is_whole = not (self._is_driving and isinstance(obj, type))
            if host.override is not None and (is_whole or self._host_writes(obj)):
                return host.override(dump.pickler, obj)
            if host.writes_code(dump.pickler) and not self._is_driving:
                return LEFT_TO_PICKLE
            is_found = origins.resolve(str(module), obj.__qualname__) is obj
            if not host.sends_code and (is_found or self._host_writes(obj)):
                return LEFT_TO_PICKLE
            dump.has_failed = True
        answer = inner(obj, context)
        dump.has_sent_code |= answer is not NotImplemented
        dump.has_sent_names |= answer is NotImplemented
        return answer

    def _reduce_holder(self, inner: BuiltinReducer | None, obj: Any, context: Context) -> Reduction:
        """What owns a live resource is taken whole. Part by part, the resource would be copied."""
        has_writer = self.host.writer(self.dump.pickler, type(obj)) is not None
        if has_writer and inner is not None and id(obj) in self.taken:
            return mends.layer(obj, inner, context, self)
        family = catalog.shares_parts(inner)
        if (
            id(obj) not in self.taken
            and family not in self._taken_families
            and self._host_writes(obj)
        ):
            self._left_to_host.add(family)
            return NotImplemented if has_writer else self.hosts_answer(obj)
        self.dump.has_failed = True
        self._taken_families.update(filter(None, [family]))
        answer = mends.ours(obj, inner, context, self)
        self._note_if_named(obj, answer)
        return self.hosts_answer(obj) if answer is NotImplemented else answer

    def _reduce_single(self, inner: BuiltinReducer | None, obj: Any, context: Context) -> Reduction:
        self.dump.last_type = type(obj)
        refusal = None
        try:
            answer = self.hosts_answer(obj)
            if type(answer) is not str or inner is None or self._host_writes(obj):
                return answer
        except Exception as error:
            if inner is None or ran_out_of_stack(error) or not self._is_ours(error):
                raise
            refusal = error
        self.dump.has_failed = True
        ours = inner(obj, context)
        self._note_if_named(obj, ours)
        try:
            if ours is NotImplemented and refusal is not None:
                raise refusal
        finally:
            del refusal
        return answer if ours is NotImplemented else ours

    def _note_if_named(self, obj: object, answer: Reduction) -> None:
        """A decorated function may go by a name that a child lacks."""
        if type(answer) is str and hasattr(obj, "__qualname__"):
            self.dump.note(obj)
            self.dump.has_sent_names = True

    def _host_writes(self, obj: object) -> bool:
        """Whether the unpatched host could write this object, and all that it holds."""
        dump, host = self.dump, self.host

        def reduce(obj: object) -> Reduction:
            if is_definition_type(type(obj)):
                return NotImplemented if host.override is None else host.override(dump.pickler, obj)
            return (
                NotImplemented
                if is_own and host.writer(dump.pickler, type(obj))
                else self.hosts_answer(obj)
            )

        pickler = host.trial_pickler(dump.pickler)
        is_own = pickler is not None
        pickler = pickler or CPickler(Chunks(), dump.protocol, reduce)
        self._written, dump.answers = dump.answers, {}
        try:
            error = try_dump_with(reduce, pickler, obj, type(pickler).dump)
        finally:
            self._earlier.update(dump.answers)  # for the real pass, which comes next
            dump.answers, self._written = self._written, {}
        try:
            if error is None:
                return True
            if not self._is_ours(error):
                raise error
            error.__traceback__ = None
            return False
        finally:
            del error
