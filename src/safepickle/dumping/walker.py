"""The careful pickler, for when the fast one fails or may be wrong.

It keeps its own stack, so depth is no limit. It goes on past a failure to find the others, and it
knows when a set or dict is filled in the middle of a cycle.
"""

from __future__ import annotations

import copyreg
import pickle
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FunctionType
from typing import Any

from safepickle.dumping.buffers import BufferLog, Frames
from safepickle.dumping.context import DumpContext
from safepickle.dumping.culprits import Failure, Trail, is_refusal
from safepickle.errors import UnpicklableError, raised_by_signal_handler
from safepickle.rebuild import cycles
from safepickle.rebuild.constants import ATOMS, is_constant
from safepickle.reducers import places
from safepickle.reducers.calls import Call, Reduction
from safepickle.reducers.hash_cycles import hashes_its_state
from safepickle.reducers.instances import raw_attributes
from safepickle.reducers.reachable import OPAQUE

Work = Iterator[Any]  # writes an object's opcodes, and yields each child at its turn
Memo = dict[int, tuple[int, Any]]

_Stock: Any = pickle._Pickler
_MOST_REENTRIES = 2000
# How a step failed. An error from an object's own hook is not worked round by its place.
_REFUSED, _RAISED = 1, 2


class _Step(Trail):
    """An object being written. `low` is the earliest unfinished step that it leads back to."""

    __slots__ = ("failed", "lent", "low", "number", "work")

    work: Work

    def __init__(self, obj: Any, parent: _Step | None, number: int) -> None:
        super().__init__(obj, parent)
        self.number = self.low = number
        self.failed = 0
        self.lent: Call | None = None


class Walker:
    """Writes one payload, in as many passes as it takes to work round what can be worked round."""

    def __init__(
        self,
        context: DumpContext,
        reduce: Callable[[Any], Reduction] | None = None,
        persistent_id: Callable[[Any], Any] | None = None,
        memo: Memo | None = None,
        buffers: BufferLog | None = None,
    ) -> None:
        self.context = context
        self.protocol = max(context.protocol, 2)
        self.reduce = reduce or context.reduce
        self.persistent_id = persistent_id
        self.buffers = buffers
        self._first_memo = memo or {}
        self._replaced: dict[int, tuple[Any, Reduction]] = {}
        # No real object is nested deeper than there are blocks of memory.
        self._deepest = 100_000 + 2 * (sys.getallocatedblocks() or 5_000_000)

    def run(self, root: Any) -> list[Failure]:
        """Leaves the payload in `chunks`, unless there are failures."""
        self.context.root = (root,)
        while True:
            self._start()
            self._walk(root)
            if not self._rescued:
                break
        self.write(pickle.STOP)
        self._stock.framer.end_framing()
        del self._stock.save  # a cycle, which would keep the memo's objects until a collection
        return self._failures

    def _start(self) -> None:
        self.chunks = Frames()
        # The standard pickler's methods write the atoms, names and frames.
        stock = self._stock = _Stock(self.chunks, self.protocol)
        stock.memo = self.memo = dict(self._first_memo)
        stock.save = self._save_now
        self.write = stock.write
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
        self._failures: list[Failure] = []
        self._rescued = False
        self._tainted: dict[int, _Step] = {}
        self._entries: dict[int, int] = {}
        # Objects whose cycle is not closed yet, and the calls that wait for that.
        self._open: dict[int, int] = {}
        self._open_order: list[tuple[int, Any]] = []
        self._waiting: list[tuple[int, Call]] = []
        self._unbuilt: list[_Step] = []
        for handed in self.buffers.out_of_band if self.buffers else ():
            self._take_buffer(handed)  # the caller has these already, so the payload must ask
            self.write(pickle.POP)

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
                self._failures.append(Failure(step, error))
                step.failed |= _REFUSED if is_refusal(error) else _RAISED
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
            self._recall(obj)
            return False
        if cls in self._strings:
            self._strings[cls](obj)
            return False
        if address in self._replaced:
            return self._push(obj, self._reduction(obj, self._replaced[address][1]))
        return self._push(obj, _CONTAINERS.get(cls, Walker._object)(self, obj))

    def _push(self, obj: Any, work: Work) -> bool:
        stack = self._stack
        self._count += 1
        step = _Step(obj, stack[-1] if stack else None, self._count)
        step.work = work
        stack.append(step)
        return True

    def _recall(self, obj: Any) -> None:
        self.write(self._stock.get(self.memo[id(obj)][0]))
        number = self._open.get(id(obj))
        if number is not None and number < self._stack[-1].low:
            self._stack[-1].low = number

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
            if self._waiting and self._waiting[-1][0] >= step.number and not step.failed:
                step.work = self._settle(step)
                return
            order = self._open_order
            while order and order[-1][0] >= step.number:
                del self._open[id(order.pop()[1])]
        self._stack.pop()
        del step.work
        if step.failed and not self._rescue(step):
            self._tainted[id(step.obj)] = step
            if self._stack:
                self._stack[-1].failed |= step.failed
        if self._stack and step.low < self._stack[-1].low:
            self._stack[-1].low = step.low

    def _settle(self, step: _Step) -> Work:
        calls = []
        while self._waiting and self._waiting[-1][0] >= step.number:
            calls.append(self._waiting.pop()[1])
        yield from self._discard(reversed(calls))

    def _rescue(self, step: _Step) -> bool:
        """Arrange for the next pass to do without an object that failed, if it can."""
        context, obj, address = self.context, step.obj, id(step.obj)
        if address in context.optional and address not in context.dropped:
            context.dropped.add(address)
        elif step.failed & _RAISED or address in self._replaced:
            return False
        elif placed := places.reduce_uncopyable(obj, context):
            self._replaced[address] = obj, placed
        else:
            return False
        self._rescued = True
        return True

    def _discard(self, objects: Iterable[Any]) -> Work:
        for obj in objects:
            yield obj
            self.write(pickle.POP)

    def _persistent(self, name: Any) -> Work:
        yield _Unnamed(name)
        self.write(pickle.BINPERSID)

    def _marked(self, items: Iterable[Any], opcode: bytes) -> Work:
        self.write(pickle.MARK)
        yield from items
        self.write(opcode)

    def _tuple(self, obj: tuple[Any, ...]) -> Work:
        yield from self._marked(obj, pickle.TUPLE)
        if obj:
            self._remember(obj)

    def _list(self, obj: list[Any]) -> Work:
        self.write(pickle.EMPTY_LIST)
        self._remember(obj)
        yield from self._marked(obj.copy(), pickle.APPENDS)

    def _dict(self, obj: dict[Any, Any]) -> Work:
        self.write(pickle.EMPTY_DICT)
        self._remember(obj)
        yield from self._pairs(obj, list(obj.items()))

    def _pairs(self, obj: Any, pairs: list[Any]) -> Work:
        if (yield from self._prepare_keys([key for key, _ in pairs])):
            self._waiting.append((self._stack[-1].number, Call(cycles.rehash, obj, pairs)))
        yield from self._marked((part for pair in pairs for part in pair), pickle.SETITEMS)

    def _set(self, obj: set[Any]) -> Work:
        items = list(obj)
        yield from self._call(set, ())
        self._remember(obj)
        if (yield from self._prepare_keys(items)):
            self._waiting.append((self._stack[-1].number, Call(cycles.rehash, obj, items)))
        if self.protocol >= 4:
            yield from self._marked(items, pickle.ADDITEMS)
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
        """Write the keys. If they lead to unfinished objects, lend those what a hash may read."""
        if ATOMS.issuperset(map(type, keys)):
            return False
        step = self._stack[-1]
        yield from self._discard(list(filter(hashes_its_state, keys)))
        if step.low == step.number:
            return False
        while self._unbuilt:
            owner = self._unbuilt.pop()
            variables, slots = raw_attributes(owner.obj)
            settled = {k: v for k, v in {**variables, **slots}.items() if self._is_settled(v)}
            if settled:
                owner.lent = Call(cycles.lend, owner.obj, settled)
                yield from self._discard([owner.lent])
        return True

    def _is_settled(self, value: Any) -> bool:
        cls: Any = type(value)
        if id(value) in self.memo or cls in ATOMS:
            return True
        if cls in (list, set, dict):
            return all(map(is_constant, value.items() if cls is dict else value))
        if cls in (tuple, frozenset):
            return all(value is not step.obj for step in self._stack[-50:]) and all(
                map(self._is_settled, value)
            )
        by_value = cls.__hash__ is not None and cls.__hash__ is not object.__hash__
        return by_value and not callable(value)

    def _buffer(self, obj: pickle.PickleBuffer) -> Work:
        if self.context.protocol < 5:
            raise pickle.PicklingError("PickleBuffer can only be pickled with protocol >= 5")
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
            reduction = self.reduce(obj)
            if reduction is NotImplemented:
                reduction = self._default_reduction(obj)
            if reduction is None:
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
        if not isinstance(reduction, tuple) or not 2 <= len(reduction) <= 6:
            raise UnpicklableError("its reducer must return a string or a tuple of 2 to 6 items")
        make, arguments, state, items, pairs, setter = (*reduction, None, None, None, None)[:6]
        if not callable(make) or not isinstance(arguments, tuple):
            raise UnpicklableError("its reducer must return a callable and a tuple of arguments")
        step = self._stack[-1]
        yield from self._call(make, arguments)
        if id(obj) in self.memo:  # a cycle through its arguments has made and filled it
            self._remember(obj)
            return
        self._remember(obj)
        if state is not None and not issubclass(type(obj), OPAQUE):
            self._unbuilt.append(step)
        if items is not None:
            yield from self._marked(list(items), pickle.APPENDS)
        if pairs is not None:
            yield from self._pairs(obj, list(pairs))
        if state is None:
            return
        if setter is not None:
            yield setter
            yield obj
        yield state
        while self._unbuilt and self._unbuilt[-1].number >= step.number:
            self._unbuilt.pop()
        if step.lent:
            yield from self._discard([Call(cycles.take_back, obj, step.lent)])
        self.write(pickle.BUILD if setter is None else pickle.TUPLE2 + pickle.REDUCE + pickle.POP)

    def _call(self, function: Any, arguments: tuple[Any, ...]) -> Work:
        name = getattr(function, "__name__", "")
        if name == "__newobj__":
            yield arguments[0]
            yield from self._marked(arguments[1:], pickle.TUPLE + pickle.NEWOBJ)
        elif name == "__newobj_ex__" and self.protocol >= 4:
            yield from arguments
            self.write(pickle.NEWOBJ_EX)
        else:
            yield function
            yield from self._marked(arguments, pickle.TUPLE + pickle.REDUCE)


class _Unnamed:
    """A persistent id, which is not itself offered to `persistent_id`."""

    def __init__(self, value: Any) -> None:
        self.value = value


_CONTAINERS: dict[type, Callable[[Walker, Any], Work]] = {
    tuple: Walker._tuple,
    list: Walker._list,
    dict: Walker._dict,
    set: Walker._set,
    frozenset: Walker._frozenset,
    pickle.PickleBuffer: Walker._buffer,
}
