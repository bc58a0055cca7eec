"""The careful pickler, for when the fast one fails or may be wrong.

It keeps its own stack, so depth is no limit. It goes on past a failure to find the others, and it
knows when a set or dict is filled in the middle of a cycle. It is slow, so `bulk` leaves what it
can to the C pickler.
"""

from __future__ import annotations

import bisect
import copyreg
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FunctionType
from typing import Any

from safepickle.dumping.buffers import BufferLog, Frames
from safepickle.dumping.bulk import WIDE, BulkWriter, TrialPickler
from safepickle.dumping.culprits import Failure, Trail, is_refusal
from safepickle.dumping.early_attributes import EarlyAttributes, leads_nowhere
from safepickle.dumping.fast import Memo, truncate
from safepickle.dumping.hook_answers import HookAnswers
from safepickle.dumping.late_states import RAW_SETTERS, LateStates, only_holds
from safepickle.dumping.reductions import checked_pairs, checked_parts
from safepickle.errors import FinalRefusal, raised_by_signal_handler
from safepickle.introspect.collector import OPAQUE
from safepickle.introspect.hooks import hooks_of, is_plain_class
from safepickle.rebuild import cycles
from safepickle.rebuild.constants import ATOMS
from safepickle.reducers.by_name import uncopyable
from safepickle.reducers.calls import Call, Reduction
from safepickle.reducers.hash_cycles import keys_that_read_state

Work = Iterator[Any]  # writes an object's opcodes, and yields each child at its turn

_Stock: Any = pickle._Pickler
_MOST_REENTRIES = 2000
# How a step failed. An error from an object's own hook is not worked round by its place.
_REFUSED, _RAISED = 1, 2


class _Step(Trail):
    """An object being written. `low` is the earliest unfinished step that it leads back to."""

    __slots__ = ("early_calls", "failed", "low", "number", "reads", "work")

    work: Work

    def __init__(self, obj: Any, parent: _Step | None, number: int) -> None:
        super().__init__(obj, parent)
        self.number = self.low = number
        self.failed = 0
        self.reads = False  # whether the load may look into the part that is being written
        self.early_calls: tuple[Call, ...] = ()


class Walker:
    """Writes one payload, in as many passes as it takes to work round what can be worked round."""

    def __init__(
        self,
        answers: HookAnswers,
        persistent_id: Callable[[Any], Any] | None = None,
        memo: Memo | None = None,
        buffers: BufferLog | None = None,
        fix_imports: bool = True,
    ) -> None:
        self.answers = answers
        self.context = answers.context
        self.protocol = self.context.protocol
        self.persistent_id = persistent_id
        self.buffers = buffers
        # What ended the C pickler's attempts, and the types of what the walker has met itself.
        self.errors_to_meet: list[Exception] = []
        self.errors_met: set[type] = set()
        self._first_memo = memo or {}
        self._first_size = len(self._first_memo)
        self.extends_memo = False  # whether to write into `memo` itself, and not into a copy
        self._fix_imports = fix_imports
        self._replaced = answers.replaced
        self._hashed_types = answers.hashed_types
        self._trial: TrialPickler | None = None
        self._early_attributes = EarlyAttributes(answers.hashed_types)
        # No real object is nested deeper than there are blocks of memory.
        self._deepest = 100_000 + 2 * (sys.getallocatedblocks() or 5_000_000)

    def run(self, root: Any) -> list[Failure]:
        """Leaves the payload in `chunks`, unless there are failures."""
        while self._pass(root, only_looking=False):
            pass
        return self.failures

    def find_failures(self, root: Any) -> bool:
        """Only look for `failures`. Returns whether it has found a way round any of them."""
        return self._pass(root, only_looking=True)

    def _pass(self, root: Any, only_looking: bool) -> bool:
        self._start(only_looking)
        self._walk(root)
        self.write(pickle.STOP)
        self._stock.framer.end_framing()
        # These are cycles, which would keep the memo's objects until a collection.
        del self._stock.save
        self._trial = None
        return self._rescued

    def _start(self, only_looking: bool) -> None:
        self.chunks = Frames()
        self.answers.borrowed.watch([] if only_looking else self.chunks)
        # The standard pickler's methods write the atoms, names and frames.
        stock = self._stock = _Stock(self.chunks, self.protocol, fix_imports=self._fix_imports)
        truncate(self._first_memo, self._first_size)
        stock.memo = self.memo = self._first_memo if self.extends_memo else dict(self._first_memo)
        stock.save = self._save_now
        self.write = stock.write
        if self.protocol >= 2:
            self.write(pickle.PROTO + bytes([self.protocol]))
        if self.protocol >= 4:
            stock.framer.start_framing()
        self._atoms = {
            type(None): stock.save_none,
            bool: stock.save_bool,
            int: stock.save_long,
            float: stock.save_float,
        }
        self._strings: dict[type, Any] = {str: stock.save_str, bytes: stock.save_bytes}
        self._strings[bytearray] = stock.save_bytearray
        self._stack: list[_Step] = []
        self._count = 0
        self.failures: list[Failure] = []
        self._rescued = False
        self._dropped_earlier = frozenset(self.context.dropped)
        self._tainted: dict[int, _Step] = {}
        self._entries: dict[int, int] = {}
        # Objects whose cycle is not closed yet, and the calls that wait for that.
        self._open: dict[int, int] = {}
        self._open_order: list[tuple[int, Any]] = []
        self._waiting: list[tuple[int, Call]] = []
        self._unbuilt: list[_Step] = []
        self._late = LateStates(stock)
        self._empty_instances = 0  # the plain ones whose state is being written
        # A stack of attributes to set early on those unfinished instances, so that they can be
        # hashed. Each entry has the call that sets them, then the values to write before it.
        self._early: list[list[object]] = []
        self._early_by_owner: dict[int, dict[str, list[object]]] = {}  # and by attribute
        self._held_back = 0  # so many of the entries wait for the one that is being written
        self._first_open_key = 0  # the step of the earliest open instance that hashes its state
        self._only_looking = only_looking
        self._start_shortcuts()
        for handed in self.buffers.out_of_band if self.buffers else ():
            self._take_buffer(handed)  # the caller has these already, so the payload must ask
            self.write(pickle.POP)

    def _start_shortcuts(self) -> None:
        self._bulk: BulkWriter | None = None
        self._next_bulk = self._first_size // 8  # an attempt copies the memo
        # Where each run of the C pickler's entries in the memo starts and ends.
        self._bulk_bounds: list[int] = []
        if self.persistent_id:  # it would be asked about the batches
            return
        if self._only_looking:
            self._trial = TrialPickler(self.answers, self._unfinished, self.errors_to_meet)
        elif self.protocol >= 4:
            self._bulk = BulkWriter(
                self.answers, self.chunks, self._entries, bool(self.buffers), self.errors_to_meet
            )

    def _unfinished(self) -> Iterator[object]:
        """What the trial pickler must not look into, an earlier dump's objects among them."""
        yield from (step.obj for step in self._stack if id(step.obj) in self.memo)
        yield from (obj for obj, _ in self._replaced.values())
        yield from (obj for _, obj in self._first_memo.values())

    def _walk(self, root: Any) -> None:
        stack, enter = self._stack, self._enter
        floor = len(stack)
        enter(root)
        while len(stack) > floor:
            step = stack[-1]
            try:
                for child in step.work:
                    if enter(child):
                        break
                else:
                    self._leave(step)
            except Exception as error:
                if raised_by_signal_handler(error):
                    raise
                self.failures.append(Failure(step, error))
                self.errors_met.add(type(error))
                refused = is_refusal(error) and type(error) not in (RecursionError, FinalRefusal)
                step.failed |= _REFUSED if refused else _RAISED
                self._leave(step)

    def _save_now(self, obj: Any, save_persistent_id: bool = True) -> None:
        """For the few names and functions that the standard methods write on their own."""
        if not (type(obj) is str and id(obj) not in self.memo):
            self._walk(obj)
        else:
            self._stock.save_str(obj)

    def _enter(self, obj: Any) -> bool:
        """Write `obj` if that takes no more steps. Otherwise push a step, and return True."""
        self._stock.framer.commit_frame()
        if type(obj) is _Unnamed:
            obj = obj.value
        elif self.persistent_id and (name := self.persistent_id(obj)) is not None:
            return self._push(name, self._persistent(name))
        cls, address = type(obj), id(obj)
        if cls in self._atoms:
            self._atoms[cls](obj)
            return False
        if address in self._tainted:
            self._stack[-1].failed |= self._tainted[address].failed
            return False
        if address in self.memo:
            if cls in self._hashed_types and address in self._open and self._has_early_waiting():
                return self._push(obj, self._recall_key(obj))
            self._recall(obj)
            return False
        if cls in self._strings:
            self._strings[cls](obj)
            return False
        if address in self._replaced:
            return self._push(obj, self._reduction(obj, self._replaced[address][1]))
        return self._push(obj, CONTAINERS.get(cls, Walker._object)(self, obj))

    def _push(self, obj: Any, work: Work) -> bool:
        stack = self._stack
        self._count += 1
        step = _Step(obj, stack[-1] if stack else None, self._count)
        step.work = work
        stack.append(step)
        return True

    def _recall(self, obj: Any) -> None:
        index = self.memo[id(obj)][0]
        self.write(self._stock.get(index))
        number = self._open.get(id(obj))
        if self._bulk_bounds and bisect.bisect(self._bulk_bounds, index) % 2:
            # Where the C pickler's objects lead is unknown, so they count as leading to the root.
            number = None if issubclass(type(obj), (str, bytes, *OPAQUE)) else self._stack[0].number
        if number is not None:
            self._lead_back(number)

    def _lead_back(self, number: int) -> None:
        """Note that the current step has been given something from a cycle that is still open."""
        step = self._stack[-1]
        if number < step.low:
            step.low = number
        if step.reads and self._late:
            self._late.set_from()

    def _recall_key(self, obj: Any) -> Work:
        """An instance in an open cycle. Whatever gets it next, a set or a hook, may hash it."""
        self._recall(obj)
        yield from self._set_early([obj])

    def _remember(self, obj: Any) -> None:
        """Memoize the object on top of the loader's stack, or swap it for the one a cycle made."""
        if id(obj) in self.memo:
            self.write(pickle.POP)
            self._recall(obj)
        else:
            self._stock.memoize(obj)
            number = self._open[id(obj)] = self._stack[-1].number
            self._open_order.append((number, obj))

    def _leave(self, step: _Step) -> None:
        if step.low == step.number:  # nothing here leads further up: any cycle is closed
            if self._late:
                self._late.set_from(step.number)
            if self._waiting and self._waiting[-1][0] >= step.number and not step.failed:
                step.work = self._settle(step)
                return
            order = self._open_order
            while order and order[-1][0] >= step.number:
                del self._open[id(order.pop()[1])]
            if self._first_open_key >= step.number:
                self._first_open_key = 0
        self._stack.pop()
        del step.work
        if step.failed and not self._rescue(step):
            self._tainted[id(step.obj)] = step
            if self._stack:
                self._stack[-1].failed |= step.failed
        if self._stack and step.low < step.number:
            self._lead_back(step.low)

    def _settle(self, step: _Step) -> Work:
        calls = []
        while self._waiting and self._waiting[-1][0] >= step.number:
            calls.append(self._waiting.pop()[1])
        yield from self._discard(reversed(calls))

    def _rescue(self, step: _Step) -> bool:
        """Arrange for the next pass to do without an object that failed, if it can."""
        context, obj, address = self.context, step.obj, id(step.obj)
        if address in context.optional and address not in self._dropped_earlier:
            if not self.answers.drop(obj):
                return False
        elif address in self._replaced:
            return False
        elif stand_in := context.destination.stand_in_for(obj):
            self._replaced[address] = obj, stand_in
        elif step.failed & _RAISED:
            return False
        elif placed := self._by_place(step):
            self._replaced[address] = obj, placed
        else:
            return False
        self._rescued = True
        return True

    def _by_place(self, step: _Step) -> Reduction:
        """What failed only through its parts has state of its own, which its place would lose."""
        if self.failures and self.failures[-1].trail is step:
            above = (outer.obj for outer in reversed(self._stack))
            return uncopyable.reduce_part(step.obj, above, self.context)
        is_definition = issubclass(type(step.obj), OPAQUE)
        return uncopyable.reduce_global(step.obj, self.context) if is_definition else None

    def _discard(self, objects: Iterable[Any]) -> Work:
        for obj in objects:
            yield obj
            self.write(pickle.POP)

    def _persistent(self, name: Any) -> Work:
        if self.protocol:
            yield _Unnamed(name)
            self.write(pickle.BINPERSID)
        else:
            self._stock.save_pers(name)

    def _unskipped(self, items: Sequence[Any]) -> Iterable[Any]:
        trial = self._trial
        return items if trial is None else trial.unskipped(items)

    def _marked(self, items: Sequence[Any], opcode: bytes) -> Work:
        self.write(pickle.MARK)
        yield from self._unskipped(items)
        self.write(opcode)

    def _added(self, obj: Any, items: list[Any], opcode: bytes) -> Work:
        """Add items, or keys and values, to the container on top of the loader's stack."""
        width = 2 if opcode == pickle.SETITEMS else 1
        if not self.protocol and not self._only_looking:
            for at in range(0, len(items), width):
                yield from items[at : at + width]
                self.write(pickle.SETITEM if width == 2 else pickle.APPEND)
            return
        at = 0
        while self._bulk and len(items) - at >= WIDE:
            # The C pickler would not rehash a set that has a key from an open cycle.
            is_safe = not (self._first_open_key or (self._late and self._stack[-1].reads))
            if self._count >= self._next_bulk and is_safe:
                at = self._add_in_bulk(self._bulk, obj, items, at, opcode)
            self._count += WIDE
            if at < len(items):
                yield from self._marked(items[at : at + WIDE], opcode)
            at += WIDE
        if at < len(items):
            yield from self._marked(items[at:] if at else items, opcode)

    def _add_in_bulk(
        self, bulk: BulkWriter, obj: Any, items: list[Any], start: int, opcode: bytes
    ) -> int:
        self._stock.framer.commit_frame(force=True)
        size, recall = len(self.memo), self._stock.get(self.memo[id(obj)][0])
        at, self.memo = bulk.write(items, start, self.memo, recall, opcode, bool(self._late))
        self._stock.memo = self.memo
        self._next_bulk = self._count + bulk.cost
        if at > start:
            self._bulk_bounds += size, len(self.memo)
            self._stack[-1].low = self._stack[0].number
        return at

    def _tuple(self, obj: tuple[Any, ...]) -> Work:
        yield from self._marked(obj, pickle.TUPLE)
        if obj:
            self._remember(obj)

    def _list(self, obj: list[Any]) -> Work:
        self.write(pickle.EMPTY_LIST if self.protocol else pickle.MARK + pickle.LIST)
        self._remember(obj)
        yield from self._added(obj, obj.copy(), pickle.APPENDS)

    def _dict(self, obj: dict[Any, Any]) -> Work:
        self.write(pickle.EMPTY_DICT if self.protocol else pickle.MARK + pickle.DICT)
        self._remember(obj)
        yield from self._pairs(obj, list(obj.items()))

    def _pairs(self, obj: Any, pairs: list[Any]) -> Work:
        flat = [part for key, value in pairs for part in (key, value)]
        if (yield from self._prepare_keys(flat[::2])):
            self._waiting.append((self._stack[-1].number, Call(cycles.rehash, obj, pairs)))
        yield from self._added(obj, flat, pickle.SETITEMS)

    def _set(self, obj: set[Any]) -> Work:
        items = list(obj)
        if self.protocol >= 4:
            self.write(pickle.EMPTY_SET)
        else:
            yield from self._call(set, ())
        self._remember(obj)
        if (yield from self._prepare_keys(items)):
            self._waiting.append((self._stack[-1].number, Call(cycles.rehash, obj, items)))
        if self.protocol >= 4:
            yield from self._added(obj, items, pickle.ADDITEMS)
        else:
            yield from self._discard([Call(set.update, obj, items)])

    def _frozenset(self, obj: frozenset[Any]) -> Work:
        items = list(obj)
        if (yield from self._prepare_keys(items)):
            check = Call(cycles.check_hashes, obj, len(items))
            self._waiting.append((self._stack[-1].number, check))
        yield from self._call(frozenset, (items,))
        self._remember(obj)

    def _prepare_keys(self, keys: list[Any]) -> Any:
        """Write the keys that hash their state. Returns whether they lead to unfinished objects."""
        if self._only_looking or ATOMS.issuperset(map(type, keys)):
            return False
        step = self._stack[-1]
        reading = keys_that_read_state(keys)
        reads, step.reads = step.reads, True
        yield from self._discard(reading)
        step.reads = reads
        if step.low == step.number:
            return False
        yield from self._set_early(keys)
        return True

    def _has_early_waiting(self) -> bool:
        """Whether early attributes wait to be written.

        False while one such call is being written, or the next would run before it.
        """
        return bool(self._unbuilt or self._early) and not any(
            type(step.obj) is Call and step.obj.function is cycles.lend for step in self._stack[-3:]
        )

    def _set_early(self, keys: list[Any]) -> Work:
        """Give the unfinished instances what a hash may read of them.

        Such a value may have keys itself, as a frozenset does. Only what those need goes ahead
        of it, since any other attribute might hash its owner.
        """
        if self._only_looking:
            return
        early, held_back, by_owner = self._early, self._held_back, self._early_by_owner
        if held_back:
            early += filter(None, self._early_attributes.needed_by(keys, by_owner))
        early += reversed(self._plan_early())
        while len(early) > held_back:
            if not early[-1]:
                early.pop()
                continue
            part = early[-1].pop()
            if not early[-1]:
                self._held_back = len(early)
            yield part
            self._held_back = held_back
            self.write(pickle.POP)
        if not held_back:
            by_owner.clear()

    def _plan_early(self) -> list[list[object]]:
        owners, self._unbuilt = self._unbuilt, []
        planned = []
        for index, attributes in self._early_attributes.choose(
            [owner.obj for owner in owners], self.memo
        ):
            owner = owners[index]
            call = Call(cycles.lend, owner.obj, attributes)
            owner.early_calls += (call,)
            # The values go first. If one leads to a key, that key's turn makes the call.
            entry = [call, *(v for v in attributes.values() if not leads_nowhere(v, self.memo))]
            self._early_by_owner.setdefault(id(owner.obj), {}).update(
                dict.fromkeys(attributes, entry)
            )
            planned.append(entry)
        return planned

    def _buffer(self, obj: pickle.PickleBuffer) -> Work:
        if self.protocol < 5:
            raise pickle.PicklingError("PickleBuffer can only be pickled with protocol >= 5")
        if self._only_looking:
            obj.raw()  # raises as pickle does, unless it is contiguous
            return
        if self.buffers and (handed := self.buffers.offer_again(obj)) is not None:
            self._take_buffer(handed)
            return
        raw = obj.raw()
        size = raw.nbytes.to_bytes(8, "little")
        opcode = pickle.BINBYTES8 if raw.readonly else pickle.BYTEARRAY8
        self._stock.framer.write_large_bytes(opcode + size, raw)
        self._remember(obj)
        yield from ()

    def _take_buffer(self, handed: pickle.PickleBuffer) -> None:
        if id(handed) in self.memo:
            self.write(self._stock.get(self.memo[id(handed)][0]))
            return
        self.write(pickle.NEXT_BUFFER)
        if handed.raw().readonly:
            self.write(pickle.READONLY_BUFFER)
        self._stock.memoize(handed)

    def _object(self, obj: Any) -> Work:
        entries = self._entries[id(obj)] = self._entries.get(id(obj), 0) + 1
        if entries > _MOST_REENTRIES or len(self._stack) > self._deepest:
            raise RecursionError
        try:
            # On re-entry its old arguments are in the memo, but half filled.
            reduction = self.answers.replay(obj) if entries == 1 else self.answers.reduce(obj)
            by_name = False
            if reduction is NotImplemented:
                reduction = self._default_reduction(obj)
                by_name = reduction is None
            if by_name:
                save = self._stock.save_type if type(obj) is type else self._stock.save_global
                save(obj)
            elif isinstance(reduction, str):
                self._stock.save_global(obj, reduction)
            else:
                yield from self._reduction(obj, reduction)
        finally:
            self._entries.pop(id(obj), None)

    def _default_reduction(self, obj: Any) -> Reduction:
        cls = type(obj)
        if cls is FunctionType or (issubclass(cls, type) and cls not in copyreg.dispatch_table):
            return None
        reducer = copyreg.dispatch_table.get(cls)
        reduction = reducer(obj) if reducer else obj.__reduce_ex__(self.context.protocol)
        return () if reduction is None else reduction

    def _reduction(self, obj: Any, reduction: Reduction) -> Work:
        make, arguments, state, items, pairs, setter = checked_parts(obj, reduction, self.protocol)
        step = self._stack[-1]
        step.reads = not only_holds(obj)
        yield from self._call(make, arguments)
        if id(obj) in self.memo:  # a cycle through its arguments has made and filled it
            self._remember(obj)
            return
        self._remember(obj)
        self._entries.pop(id(obj), None)
        is_key = type(obj) in self._hashed_types
        if is_key and not self._first_open_key:
            self._first_open_key = step.number
        if state is not None and not issubclass(type(obj), OPAQUE):
            self._unbuilt.append(step)
        if items is not None:
            yield from self._added(obj, list(items), pickle.APPENDS)
        if pairs is not None:
            yield from self._pairs(obj, checked_pairs(pairs))
        if state is not None:
            is_plain = setter in RAW_SETTERS and is_plain_class(type(obj))
            may_wait = setter is None and not is_key and self._may_wait(type(obj))
            step.reads = step.reads and not (is_plain or may_wait)
            if setter is not None:
                yield setter
                self.write(pickle.MARK)
                self._recall(obj)
            self._empty_instances += is_plain
            yield state
            self._empty_instances -= is_plain
            while self._unbuilt and self._unbuilt[-1].number >= step.number:
                self._unbuilt.pop()
            if step.early_calls and not _fills_keys_first(obj, setter):
                yield from self._discard(
                    [Call(cycles.take_back, obj, call) for call in step.early_calls]
                )
            if setter is not None:
                self.write(pickle.TUPLE + pickle.REDUCE + pickle.POP)
            elif may_wait and step.low < step.number and not step.early_calls:
                self._late.add(step.number, obj)
            else:
                if may_wait:
                    self._late.set_from(0 if step.low < step.number else step.number)
                self.write(pickle.BUILD)
        if is_key and step.low < step.number:  # its hash may read through to what is unfinished
            yield from self._set_early([obj])

    def _may_wait(self, cls: type) -> bool:
        """Whether a `__setstate__` waits for the end of its cycle, if it turns out to be in one."""
        if self._only_looking or not (self._empty_instances or self._late):
            return False
        return type(getattr(cls, "__setstate__", None)) is FunctionType

    def _call(self, function: Any, arguments: tuple[Any, ...]) -> Work:
        name = getattr(function, "__name__", "") if self.protocol >= 2 else ""
        if name == "__newobj__":
            yield arguments[0]
            yield from self._marked(arguments[1:], pickle.TUPLE + pickle.NEWOBJ)
        elif name == "__newobj_ex__" and self.protocol >= 4:
            yield from arguments
            self.write(pickle.NEWOBJ_EX)
        else:
            yield function
            yield from self._marked(arguments, pickle.TUPLE + pickle.REDUCE)


def _fills_keys_first(obj: object, setter: object) -> bool:
    """Whether our setter adds a container's keys, which may hash it, before all its attributes."""
    return setter is not None and isinstance(obj, (dict, set)) and not hooks_of(type(obj))


class _Unnamed:
    """A persistent id, which is not itself offered to `persistent_id`."""

    def __init__(self, value: Any) -> None:
        self.value = value


CONTAINERS: dict[type, Callable[[Walker, Any], Work]] = {
    tuple: Walker._tuple,
    list: Walker._list,
    dict: Walker._dict,
    set: Walker._set,
    frozenset: Walker._frozenset,
    pickle.PickleBuffer: Walker._buffer,
}
