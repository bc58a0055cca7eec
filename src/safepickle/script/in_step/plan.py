"""What a task's worker must have: for each slot that the task can reach, one edition."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any, NamedTuple, Protocol

from safepickle.script.in_step.looks import Look
from safepickle.script.in_step.owners import Need, Owner, Slot, Source
from safepickle.script.in_step.worker_slots import Address

# For each slot of an edition, an imported slot that may hold the same already, and its digest.
Offer = dict[Address, tuple[Address, bytes]]


class Shared(Protocol):
    """A payload that the pool sends once to each worker."""

    serial: int


class Edition(NamedTuple):
    """The values of one unit's slots, or some classes that are new to the workers."""

    payload: Shared
    requires: list[Owner]
    offer: Offer | None = None


class Version(NamedTuple):
    """A slot as the workers have it."""

    look: Look
    edition: Edition | None  # None if it came with its owner
    part_ids: Container[int]  # of the objects that it held then


class Generators(NamedTuple):
    """The random generators that a slot holds."""

    ids: list[int]  # in the parent
    pools_before: int


class Orders(NamedTuple):
    """A plan, as a worker gets it."""

    routes: dict[int, tuple[Any, ...]]
    whole: list[int]  # the owners whose other slots are as they came
    bindings: dict[Address, int]  # an edition's serial, or 0, each after what its load may use
    offers: dict[int, Offer]
    on_import: dict[int, str]  # modules that only an import by a computed name would reach
    named: list[Address]  # the script's slots that the task's code names
    generators: dict[Address, Generators]
    caches: dict[Address, int]  # the newest edition that a slot's caches may have read


class Plan:
    """The parent's form. It keeps alive all that its tasks may bring home by key."""

    def __init__(self) -> None:
        self.versions: dict[Slot, Version] = {}
        self.reached: set[Need] = set()
        self.named: set[Need] = set()  # what is reached without a wildcard
        self.generators: dict[Slot, Generators] = {}
        self.caches: dict[Slot, int] = {}
        self.arrivals: dict[Owner, Edition | None] = {}
        self.shared: list[Any] = []  # the payloads of its orders and editions, once they are made

    def then(self, later: Plan) -> Plan:
        """Both plans. Where the parent has changed a slot in between, the job keeps the older."""
        both = Plan()
        both.versions = self.versions.copy()
        for slot, version in later.versions.items():
            own = self.versions.get(slot)
            if own is None or own.look is version.look:
                both.versions[slot] = version
        both.reached, both.named = self.reached | later.reached, self.named | later.named
        both.generators = later.generators | self.generators
        both.caches, both.arrivals = later.caches | self.caches, later.arrivals | self.arrivals
        return both

    def editions(self) -> Iterable[Edition]:
        found = [*(version.edition for version in self.versions.values()), *self.arrivals.values()]
        return {edition.payload.serial: edition for edition in found if edition}.values()

    def orders(self) -> Orders:
        return Orders(
            routes={
                owner.key: _route(owner, arrival)
                for owner, arrival in self.arrivals.items()
                if owner.source is not Source.INHERITED or not _is_known_at_fork(owner)
            },
            whole=[owner.key for owner, name in self.reached if owner and name is None],
            bindings={
                address_of(slot): version.edition.payload.serial if version.edition else 0
                for slot, version in self.versions.items()
                if version.edition or slot[0].checks_data
            },
            offers={e.payload.serial: e.offer for e in self.editions() if e.offer},
            on_import={
                owner.key: owner.label
                for owner, name in self.reached - self.named
                if owner and owner.is_module and name is None
            },
            named=[(o.key, name) for o, name in self.named if o and name and o.checks_data],
            generators={address_of(slot): ids for slot, ids in self.generators.items()},
            caches={address_of(slot): serial for slot, serial in self.caches.items()},
        )


def address_of(slot: Slot) -> Address:
    return slot[0].key, slot[1]


def _is_known_at_fork(owner: Owner) -> bool:
    """A module's functions become owners only when a task reaches them."""
    return owner.is_script or owner.is_module or owner.is_class


def _route(owner: Owner, arrival: Edition | None) -> tuple[Any, ...]:
    if arrival is not None:
        return "sent", arrival.payload.serial
    way, *where = owner.route
    return (way, where[0].key, where[1]) if way == "inside" else owner.route
