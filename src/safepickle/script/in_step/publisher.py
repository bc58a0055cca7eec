"""The parent's side: finding what has changed, and making a plan for each call."""

from __future__ import annotations

import collections
import logging
import threading
import time
from collections.abc import Callable, Collection
from types import FunctionType
from typing import NamedTuple

from safepickle.introspect import collector
from safepickle.rebuild.definition import WRAPPED
from safepickle.script.in_step import generators
from safepickle.script.in_step.destinations import ContextFactory
from safepickle.script.in_step.editions import EditionWriter, Issue
from safepickle.script.in_step.looks import Look, Looker
from safepickle.script.in_step.owners import (
    EVERY_MODULE,
    EVERY_SUBCLASS,
    MISSING,
    Baseline,
    Need,
    Owner,
    Owners,
    Slot,
    Source,
)
from safepickle.script.in_step.plan import Edition, Generators, Plan, Version, address_of
from safepickle.script.in_step.reach import Reach
from safepickle.script.in_step.uncopyable import Uncopyable
from safepickle.script.in_step.units import Units
from safepickle.script.in_step.watch import Data, Watch, is_fixed
from safepickle.script.in_step.worker_slots import Address
from safepickle.script.namespace import LRU_CACHE, closure
from safepickle.script.own_parts import Steps

_NOTABLE_SECONDS = 1.0
_MOST_PLANS = 64
_CLASSES_BETWEEN_SWEEPS = 32


class AtFork(NamedTuple):
    """A look that a copy of the parent, as it was at the fork, has taken."""

    digest: bytes | None
    part_ids: set[int]
    uncopyable: dict[int, tuple[Steps, object]]  # the place and the mark of each, by its id


Answer = Callable[[], AtFork | None]  # waits for it


class _Kept(NamedTuple):
    """A plan, and what tells that it still holds."""

    plan: Plan
    watch: Watch
    data: dict[Slot, Look]  # what the watch leaves out


class Publisher:
    """Makes each call's plan. Without `syncs_data`, a change in place to data is ignored."""

    def __init__(
        self, is_forked: bool, new_context: ContextFactory, issue: Issue, syncs_data: bool
    ) -> None:
        self.owners = Owners(is_forked)
        if not is_forked:
            self.owners.with_all_modules()  # what they hold now is what an import should leave
        self.ask_fork: Callable[[Address], Answer] = lambda address: lambda: None
        self.refuses_early = True  # not if an initializer may give a worker its own value
        self._looker = Looker(self.owners, new_context)
        self._writer = EditionWriter(self._looker, issue)
        self._syncs_data = syncs_data
        self._data = Data.WATCHED if syncs_data else Data.IGNORED
        self._token = object()
        self._lock = threading.RLock()
        self._units = Units(self._looker.ties)
        self._reach = Reach(self._looker, self._units, syncs_data)
        self._arrivals: dict[Owner, Edition] = {}
        self._plans: dict[tuple[Need, ...], _Kept] = {}
        self._code_at_fork = self._watch_code() if is_forked else {}
        self._fresh: set[Slot] = set()  # looked at in this call
        self._used: set[Owner | None] = set()  # since the last sweep
        self._start: Plan = Plan()
        self._shallow: dict[Slot, Look] = {}  # surveys that have passed over containers
        self._sends_untracked = False
        self._new_classes = 0
        self._seconds: dict[Slot, float] | None = collections.defaultdict(float)
        self._first_look = 0.0

    def _watch_code(self) -> dict[Slot, Watch]:
        """The script's functions are cheap to watch from the start, which spares `ask_fork`."""
        context, watches = self._looker.context(), {}
        for owner in (owner for owner in self.owners if owner.checks_data):
            for name, value in owner.variables().items():
                is_code = type(value) in WRAPPED or type(value) is FunctionType
                if is_code and (watch := Watch.of(value, self.owners, context, Data.REFUSED)):
                    watches[owner, name] = watch
        return watches

    def plan_start(self, wanted: Collection[Need], assigned: Collection[str]) -> Plan:
        """For the initializer, which needs no value for the globals that it sets."""
        with self._lock:
            self._fresh.clear()
            self._start = self._make_plan(wanted)
            self._start.named = {slot for slot in self._start.named if slot[1] not in assigned}
            self._refuse(self._start)
            return self._start

    def plan(self, wanted: Collection[Need]) -> Plan:
        with self._lock:
            self._fresh.clear()
            kept = self._plans.get(key := tuple(wanted))
            if kept is not None and kept.watch.is_unchanged():
                for slot, look in kept.data.items():
                    if self._look(slot) is not look:
                        break
                else:
                    return kept.plan
            plan = self._make_plan(wanted)
            if self.refuses_early:
                self._refuse(plan)
            self._keep(key, plan)
            return plan

    def needs_of(self, value: object) -> Collection[Need]:
        """What a value reaches, found without pickling it."""
        return self._looker.survey(value).needs

    def look_at_fork(self, address: Address) -> AtFork:
        """In a copy of the parent: the answer to `ask_fork`."""
        owner = next(owner for owner in self.owners if owner.key == address[0])
        look = self._looker.dump(owner.read(address[1]))
        places = {at: (part.steps, part.mark) for at, part in look.uncopyable.items()}
        return AtFork(look.digest, set(look.parts), places)

    def close(self) -> None:
        """Let go of the user's objects. Results may keep the pool for long."""
        self.owners.clear()
        self._units, self._arrivals, self._plans = Units(self._looker.ties), {}, {}
        self._reach = Reach(self._looker, self._units, self._syncs_data)
        self._start, self._used, self._code_at_fork, self._shallow = Plan(), set(), {}, {}
        self._writer.inherited_parts.clear()

    def _make_plan(self, wanted: Collection[Need]) -> Plan:
        edges: dict[Need, list[Need]] = {}
        answers: dict[Slot, Answer] = {}

        def visit(need: Need) -> list[Need]:
            if need not in edges:
                edges[need] = self._needs_of(need, answers)
            return edges[need]

        roots = list(wanted)
        while True:
            order = closure(roots, visit)
            more = self._reach.subclasses(order) if EVERY_SUBCLASS in edges else []
            more = [need for need in more if need not in edges] or self._introduce(order)
            if not more:
                break
            roots += more
        slots = [(owner, name) for owner, name in order if owner and name is not None]
        self._note_inherited(answers)
        self._send_changes(slots)
        plan = Plan()
        plan.reached = set(order)
        plan.versions = {slot: self._units.versions[slot] for slot in slots}
        plan.named = set(closure(wanted, lambda need: () if _is_wildcard(need) else edges[need]))
        self._add_arrivals(plan)
        self._add_stateful(plan, edges)
        self._sweep(plan)
        return plan

    def _needs_of(self, need: Need, answers: dict[Slot, Answer]) -> list[Need]:
        owner, name = need
        if owner is None:
            return self._reach.of_name(need)
        if name is None:
            return self._reach.of_owner(owner)
        slot = owner, name
        if self._must_ask_fork(slot):  # which works on its answer meanwhile
            answers[slot] = self.ask_fork(address_of(slot))
        return list(self._look(slot).needs)

    def _is_new(self, owner: Owner) -> bool:
        return owner.source is Source.SENT and owner.is_class and owner not in self._arrivals

    def _introduce(self, order: list[Need]) -> list[Need]:
        """Send the classes that are new. Returns any that go with them, and need a look first."""
        classes = [owner for owner, name in order if owner and not name and self._is_new(owner)]
        if not classes:
            return []
        edition = self._writer.introduce(sorted(classes, key=_order_made), self._is_new)
        if more := [(o, None) for o in edition.requires if self._is_new(o) and o not in classes]:
            return list(more)
        for owner in classes:
            owner.baseline = Baseline(owner.variables())
            self._units.forget_versions(owner)
        self._arrivals |= dict.fromkeys(classes, edition)
        self._new_classes += len(classes)
        return []

    def _look(self, slot: Slot, to_send: bool = False) -> Look:
        """Look at a slot. If nothing has changed, the earlier look is returned."""
        owner, name = slot
        value, earlier = owner.read(name), self._units.looks.get(slot)
        if earlier is None or earlier.value is not value:
            earlier = None
            if not owner.baseline.holds(name, value):
                owner.baseline.let_go(name)
        elif to_send and (earlier.digest is None or not (owner.checks_data and self._syncs_data)):
            pass  # it may have changed in place, unseen
        elif slot in self._fresh or not owner.checks_data or earlier.is_known_to_hold():
            return earlier
        started = time.perf_counter()
        look = self._new_look(slot, value, earlier, to_send)
        if earlier and _are_alike(earlier, look):
            earlier.watch, earlier.may_be_watched = look.watch, look.may_be_watched
            earlier.needs, look = look.needs, earlier
            self._note_wasted(slot, started)
        else:
            self._units.note(slot, look)
        self._fresh.add(slot)
        return look

    def _new_look(self, slot: Slot, value: object, earlier: Look | None, to_send: bool) -> Look:
        owner, name = slot
        if value is MISSING:
            return Look(value)
        if not to_send and owner.baseline.holds(name, value):
            is_statement = (defined := self.owners.of(value)) and defined.route[1:] == slot
            if is_statement or owner.is_bookkeeping(name, value):
                look = self._looker.survey(value)
                look.parts, look.unentered = {}, []
                return look
            if owner.source is Source.INHERITED and not owner.checks_data:
                look = self._looker.survey(value)
                self._shallow |= {slot: look} if look.unentered else {}
                return look
        watch = None
        # Data is worth a watch only from its second look on: many pools make just one call.
        data = Data.REFUSED if earlier is None and self._syncs_data else self._data
        if owner.checks_data and (earlier is None or earlier.may_be_watched):
            context = self._looker.context()  # before the dump, so that it misses nothing
            watch = Watch.of(value, self.owners, context, data)
        look = self._looker.dump(value, earlier)
        look.watch, look.may_be_watched = watch, watch is not None or data is Data.REFUSED
        return look

    def _is_as_it_came(self, slot: Slot) -> bool:
        owner, name = slot
        return slot not in self._units.versions and owner.baseline.holds(name, owner.read(name))

    def _must_ask_fork(self, slot: Slot) -> bool:
        """Whether the workers have inherited this very object, which may have changed since."""
        owner, name = slot
        if owner.source is not Source.INHERITED or not owner.checks_data:
            return False
        value = owner.read(name)
        return (
            self._is_as_it_came(slot)
            and not owner.is_bookkeeping(name, value)
            and not (slot in self._code_at_fork and self._code_at_fork[slot].has_same_parts())
            and not is_fixed(value, self.owners, self._looker.context())
        )

    def _note_inherited(self, answers: dict[Slot, Answer]) -> None:
        for slot, answer in answers.items():
            if (then := answer()) is not None:
                look = self._units.looks[slot]
                self._writer.inherited_parts[slot] = {
                    at: Uncopyable(steps, look.uncopyable[at].obj, mark)
                    for at, (steps, mark) in then.uncopyable.items()
                    if at in look.uncopyable
                }
                is_same = (
                    then.digest == look.digest and then.uncopyable.keys() == look.uncopyable.keys()
                )
                if is_same and self._writer.has_own_forms(slot, look):
                    self._units.versions[slot] = Version(look, None, then.part_ids)

    def _send_changes(self, slots: list[Slot]) -> None:
        units = self._units
        for slot in slots:
            if self._came_with_owner(slot):
                look = units.looks[slot]
                units.versions[slot] = Version(look, None, look.parts)
        self._deepen_surveys()
        for slot in slots:
            if not units.is_settled(slot):
                self._plans.clear()
                if not all(map(collector.is_tracked, units.looks[slot].parts.values())):
                    self._sends_untracked = True
                    self._deepen_surveys()
                unit = units.around(slot, lambda member: self._look(member, to_send=True))
                unit |= self._aliases(unit)
                units.settle(unit, self._writer.write(unit))

    def _deepen_surveys(self) -> None:
        """Needed only once something is sent that an untracked container could hold too."""
        while self._sends_untracked and self._shallow:
            slot, look = self._shallow.popitem()
            if self._units.looks.get(slot) is look:
                self._looker.deepen(look)
                self._units.note(slot, look)

    def _came_with_owner(self, slot: Slot) -> bool:
        if not self._is_as_it_came(slot) or self._must_ask_fork(slot):
            return False
        look = self._units.looks[slot]
        is_own = look.digest is None or id(look.value) in look.uncopyable
        return slot[0].source is not Source.IMPORTED or is_own

    def _aliases(self, unit: dict[Slot, Look]) -> dict[Slot, Look]:
        """The script's other names for these values. Sent later, they would replace the unit."""
        looks = {id(look.value): look for look in unit.values() if id(look.value) in look.parts}
        script, variables = self.owners.script, self.owners.script.variables() if looks else {}
        names = [name for name, value in variables.items() if id(value) in looks]
        return {
            (script, n): self._look((script, n), True) for n in names if (script, n) not in unit
        }

    def _add_arrivals(self, plan: Plan) -> None:
        waiting = [owner for owner, _ in plan.reached if owner]
        waiting += [owner for edition in plan.editions() for owner in edition.requires]
        for owner in waiting:  # it grows
            if owner not in plan.arrivals:
                if self._is_new(owner):  # only a slot that the task does not reach refers to it
                    self._make_plan([(owner, None)])
                arrival = plan.arrivals[owner] = self._arrivals.get(owner)
                waiting += arrival.requires if arrival else ()
                waiting += [owner.route[1]] if owner.route[:1] == ("inside",) else []

    def _add_stateful(self, plan: Plan, edges: dict[Need, list[Need]]) -> None:
        """List the random generators and the caches, which a worker must see to."""
        cached = []
        for slot, version in plan.versions.items():
            if ids := generators.ids_among(version.look.parts):
                counts = [
                    generators.pools_before(version.look.parts[at], self._token) for at in ids
                ]
                plan.generators[slot] = Generators(ids, max(counts))
            if LRU_CACHE in map(type, version.look.parts.values()):
                cached.append(slot)
        if not cached:
            return
        readers: dict[Need, list[Need]] = collections.defaultdict(list)
        for need, needed in edges.items():
            for other in needed:
                readers[other].append(need)
        sent = {s: v.edition.payload.serial for s, v in plan.versions.items() if v.edition}
        newest: dict[Need, int] = {}
        for slot in sorted(sent, key=sent.__getitem__, reverse=True):
            waiting: list[Need] = [slot]
            for need in waiting:  # it grows
                if need not in newest:
                    newest[need] = sent[slot]
                    waiting += readers[need]
        plan.caches = {slot: newest.get(slot, 0) for slot in cached}

    def _refuse(self, plan: Plan) -> None:
        for slot, version in plan.versions.items():
            is_suspect = version.edition and version.look.uncopyable and slot in plan.named
            if is_suspect and (error := self._writer.refusal(slot, version.look)):
                raise error

    def _keep(self, key: tuple[Need, ...], plan: Plan) -> None:
        if EVERY_SUBCLASS in plan.reached:  # nothing tells when a class gains one
            return
        watch, data = Watch(), {}
        for owner, name in plan.reached:
            if owner is not None and name is None:
                watch.add_owner(owner)
            elif owner is not None and name is not None and owner.is_script:
                watch.add_name(owner.table, name)
        looks = {slot: self._units.looks[slot] for slot in plan.versions}
        for slot, look in looks.items():
            if slot[0].checks_data and look.digest is not None:
                if look.watch is None or look.watch.has_data:
                    data[slot] = look
                else:
                    watch.add_watch(look.watch)
        watch.start()
        # Another thread may have changed something between the looks and the watch's start.
        if all(
            slot[0].read(slot[1]) is look.value
            and (slot in data or look.watch is None or look.watch.is_unchanged())
            for slot, look in looks.items()
        ):
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            self._plans[key] = _Kept(plan, watch, data)

    def _sweep(self, plan: Plan) -> None:
        """Let go of the classes that no slot has held, and no task has used, for a while."""
        self._used.update(plan.arrivals)
        if self._new_classes < _CLASSES_BETWEEN_SWEEPS:
            return
        kept = [*self._used, *self._start.arrivals]
        kept += [owner for owner in self.owners if owner not in self._arrivals]
        held, live = self._units.owners_held(), set()
        for owner in kept:  # it grows
            if owner is not None and owner not in live:
                live.add(owner)
                kept += held[owner]
                kept += self._arrivals[owner].requires if owner in self._arrivals else ()
        for owner in self._arrivals.keys() - live:
            self._units.forget(owner)
            self.owners.forget(owner)
            del self._arrivals[owner]
        self._plans.clear()
        self._used, self._new_classes = set(), 0

    def _note_wasted(self, slot: Slot, started: float) -> None:
        """Say once if most of the time goes into finding that globals have not changed."""
        seconds, now = self._seconds, time.perf_counter()
        if seconds is None or not slot[0].is_script:
            return
        self._first_look = self._first_look or started
        seconds[slot] += now - started
        if sum(seconds.values()) > max(_NOTABLE_SECONDS, (now - self._first_look) / 2):
            self._seconds = None
            logging.getLogger("safepickle.pool").warning(
                "most of this pool's time goes into checking whether the global %r has changed; "
                "pass sync_globals=False to send it only when it is rebound, or use map",
                max(seconds, key=seconds.__getitem__)[1],
            )


def _is_wildcard(need: Need) -> bool:
    return need == EVERY_MODULE or (need[0] is not None and need[0].is_script and need[1] is None)


def _are_alike(earlier: Look, look: Look) -> bool:
    is_as_thorough = (earlier.digest is None) == (look.digest is None)
    return (
        is_as_thorough
        and earlier.has_the_value_of(look)
        and earlier.parts.keys() == look.parts.keys()
    )


def _order_made(owner: Owner) -> list[int]:
    """Sorts classes so that a worker's `__subclasses__()` has the parent's order."""
    lineage = [cls for cls in reversed(owner.obj.__mro__) if cls.__base__ is not None]
    places = (list(map(id, type.__subclasses__(cls.__base__))).index(id(cls)) for cls in lineage)
    return list(places)
