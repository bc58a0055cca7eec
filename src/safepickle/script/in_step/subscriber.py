"""A worker's side: making a plan true."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterable
from types import FunctionType
from typing import Any, NamedTuple

from safepickle.import_hooks import after_import
from safepickle.introspect.uses import assigned_globals
from safepickle.rebuild import tracking
from safepickle.rebuild.constants import is_constant
from safepickle.rebuild.script import functions_of
from safepickle.script.in_step import generators, own_objects, worker_slots
from safepickle.script.in_step.destinations import ContextFactory
from safepickle.script.in_step.looks import Looker
from safepickle.script.in_step.owners import MISSING, Owners
from safepickle.script.in_step.plan import Generators, Offer, Orders
from safepickle.script.in_step.worker_slots import Address, Slots, Unavailable
from safepickle.script.namespace import LRU_CACHE, is_definition

NO_ORDERS = Orders({}, [], {}, {}, {}, [], {}, {})


class _Streams(NamedTuple):
    """The random generators of one slot, each by the digest of the state that it came with."""

    serial: int
    parents_ids: list[int]
    by_digest: dict[int, Any]


class Subscriber:
    """Follows plans in a worker. `load` unpickles an edition by its serial."""

    def __init__(
        self,
        number: int,
        new_context: ContextFactory,
        load: Callable[[int], object],
        inherited: Owners | None,
    ) -> None:
        self._number, self._new_context, self._load_payload = number, new_context, load
        slots = self._slots = worker_slots.current = Slots()
        slots.load, slots.on_value = self._edition, self._on_value
        slots.owners = {owner.key: owner.obj for owner in inherited or ()}
        self._inherited_classes = {id(o.obj) for o in inherited or () if o.is_class}
        for owner in inherited or ():
            if owner.is_class and (record := tracking.copy_record(owner.obj)):
                record.is_bound = True  # no other payload may give its methods other globals
        self.parents_classes = self._inherited_classes  # by their ids here
        self._orders = NO_ORDERS
        self._editions: dict[int, dict[Address, object]] = {}
        self._loading: list[tuple[int, dict[Address, object]]] = []
        self._introduced: dict[int, list[int]] = {}  # the keys of each edition's classes
        self._bound: dict[Address, int] = {}  # the serial of each slot that has an edition's value
        self._own: set[Address] = set()
        self._streams: dict[Address, _Streams] = {}
        self._caches: dict[Address, int] = {}
        self._awaited: set[str] = set()  # modules whose slots are bound once they are imported
        self._turns = 0  # how often the present orders must still be gone through

    def follow(self, orders: Orders) -> None:
        if orders is self._orders:
            return
        self._orders, self._slots.routes = orders, orders.routes
        try:
            self._follow_again()
        except BaseException:
            self._orders = NO_ORDERS  # the next task tries again
            raise

    def _follow_again(self, module: object = None) -> None:
        """Also after the import of an awaited module, which following may itself bring about."""
        self._turns += 1
        if self._turns == 1:
            try:
                while self._turns:
                    self._follow(self._orders)
                    self._turns -= 1
            finally:
                self._turns = 0

    def _follow(self, orders: Orders) -> None:
        slots, whole = self._slots, set(orders.whole)
        # A task may be older than the last one, and need a slot as it came.
        undone = {at: 0 for at in self._bound if at[0] in whole} if self._bound else {}
        for name in set(orders.on_import.values()) - self._awaited - sys.modules.keys():
            self._awaited.add(name)
            after_import(name, self._follow_again)
        absent = {key for key in orders.routes if not self._can_find(key)}
        for address, serial in orders.caches.items():  # first, since a load may fill them
            if address[0] not in absent and self._caches.get(address, 0) != serial:
                self._clear_caches(address)
                self._caches[address] = serial
        for address, serial in (undone | orders.bindings).items():
            if self._wants(address, serial) and address[0] not in absent:
                value = self._value(address, serial) if serial else slots.original(address)
                self._bind(address, serial, value)
        sent = [key for key, route in orders.routes.items() if route[0] == "sent"]
        self.parents_classes = self._inherited_classes.union(map(id, map(slots.owner, sent)))
        for address in orders.named:
            if self._bound.get(address) and type(value := slots.read(address)) is Unavailable:
                value.refuse()
        for address, held in orders.generators.items():
            if address[0] not in absent and address not in self._own:
                self._branch_generators(address, held)

    def _can_find(self, key: int) -> bool:
        """A definition that the parent made at run time is an error only for what refers to it."""
        way, *where = self._slots.routes[key]
        if key in self._orders.on_import:
            return self._orders.on_import[key] in sys.modules
        if way != "inside" or key in self._slots.owners:
            return True
        is_outer_here = where[0] not in self._slots.routes or self._can_find(where[0])
        return is_outer_here and is_definition(self._slots.original((where[0], where[1])))

    def _is_here(self, address: Address) -> bool:
        return address[0] not in self._slots.routes or self._can_find(address[0])

    def _wants(self, address: Address, serial: int) -> bool:
        return address not in self._own and self._bound.get(address, 0) != serial

    def _bind(self, address: Address, serial: int, value: object) -> None:
        if self._wants(address, serial):
            self._slots.write(address, value)
            self._bound[address] = serial

    def _value(self, address: Address, serial: int) -> object:
        values = self._edition(serial)
        if address not in values:  # its load has failed, under orders that lacked this slot
            del self._editions[serial]
            values = self._edition(serial)
        return values[address]

    def _edition(self, serial: int) -> dict[Address, object]:
        """An edition's values. They last until the parent drops it, with a task's changes."""
        if serial not in self._editions:
            offer = self._orders.offers.get(serial)
            own = self._own_values(offer or {})
            is_needed = not offer or len(own) < len(offer)
            self._editions[serial] = self._load(serial, offer, own) if is_needed else own
        return self._editions[serial]

    def _load(
        self, serial: int, offer: Offer | None, own: dict[Address, object]
    ) -> dict[Address, object]:
        values: dict[Address, object] = {}
        self._loading.append((serial, values))
        try:
            self._load_payload(serial)
        except Exception as error:
            wanted = [at for at, its in self._orders.bindings.items() if its == serial]
            if not wanted:  # it has classes
                raise
            # A whole module or script may be sent, so this fails only the tasks that use the value.
            for address in values:
                self._bound.pop(address, None)
            return dict.fromkeys(wanted, Unavailable(error)) | own
        finally:
            self._loading.pop()
        if offer and all(self._is_here(source) for source, _ in offer.values()):
            originals = {at: self._slots.original(source) for at, (source, _) in offer.items()}
            values = own_objects.merged(values, originals, self._looker())
            for address in values:
                self._bound.pop(address, None)
        routes = self._slots.routes.items()
        if keys := [key for key, route in routes if route == ("sent", serial)]:
            self._introduced[serial] = keys
        return values

    def _on_value(self, address: Address, value: object) -> None:
        serial, values = self._loading[-1]
        values[address] = value
        if self._orders.bindings.get(address) == serial and self._is_here(address):
            self._bind(address, serial, value)

    def _own_values(self, offer: Offer) -> dict[Address, object]:
        """The values for which this worker's import has made the same as the parent has."""
        values = {}
        for address, (source, digest) in offer.items():
            own = self._slots.original(source) if self._is_here(source) else MISSING
            if own is not MISSING and self._digest(own) == digest:
                values[address] = own
        return values

    def _looker(self) -> Looker:
        return Looker(Owners(is_forked=False), self._new_context)

    def _digest(self, value: object) -> bytes | None:
        return self._looker().dump(value).digest

    def _branch_generators(self, address: Address, held: Generators) -> None:
        serial, earlier = self._bound.get(address, 0), self._streams.get(address)
        if earlier is not None and earlier.serial == serial:
            return
        parts = self._looker().survey(self._slots.read(address)).parts
        known = {id(g): d for s in self._streams.values() for d, g in s.by_digest.items()}
        streams = _Streams(serial, held.ids, {})
        is_again = earlier is not None and earlier.parents_ids == held.ids
        for index, at in enumerate(generators.ids_among(parts)):
            digest = known.get(at) or generators.digest_of(parts[at]) + index
            if at not in known:
                # Sent again beside something that changed, it must not repeat its numbers.
                if earlier and is_again and digest in earlier.by_digest:
                    generators.carry_on(parts[at], earlier.by_digest[digest])
                else:
                    generators.branch(parts[at], self._number, held.pools_before, is_again)
            streams.by_digest[digest] = parts[at]
        self._streams[address] = streams

    def _clear_caches(self, address: Address) -> None:
        for part in self._looker().survey(self._slots.read(address)).parts.values():
            if type(part) is LRU_CACHE:
                part.cache_clear()

    def forget(self, serial: int) -> None:
        """The parent has dropped an edition, so no task needs it."""
        self._editions.pop(serial, None)
        for key in self._introduced.pop(serial, ()):
            self._slots.forget(key)
            for table in (self._bound, self._streams, self._caches):
                for address in [address for address in table if address[0] == key]:
                    del table[address]

    def initialize(self, initializer: Callable[..., object], arguments: Iterable[object]) -> None:
        """Run it. The slots that it sets, and the script's that it changes, are this worker's."""
        slots = self._slots
        for key in filter(self._can_find, self._orders.routes):
            slots.owner(key)
        before = slots.values()
        data = [at for at in self._orders.named if _is_data(before.get(at, MISSING))]
        digests = {address: self._digest(before[address]) for address in data}
        initializer(*arguments)
        after = slots.values()
        own = {at for at in before | after if before.get(at, MISSING) is not after.get(at, MISSING)}
        for func in _functions_of(initializer):  # even if it sets the value that was there
            keys = [key for key in slots.owners if worker_slots.namespace(key) is func.__globals__]
            own |= set(itertools.product(keys, assigned_globals(func.__code__))) & after.keys()
        self._own = own | {
            at for at in digests.keys() - own if self._digest(after[at]) != digests[at]
        }


def globals_set_by(initializer: object) -> list[str]:
    return [name for func in _functions_of(initializer) for name in assigned_globals(func.__code__)]


def _functions_of(initializer: Any) -> list[FunctionType]:
    called = getattr(initializer, "func", initializer)  # of a partial
    return functions_of(called if is_definition(called) else type(called))


def _is_data(value: object) -> bool:
    return not (value is MISSING or is_definition(value) or is_constant(value))
