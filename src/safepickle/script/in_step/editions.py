"""Writing editions: the values of a unit's slots, or classes that the workers lack."""

from __future__ import annotations

from collections.abc import Callable, Mapping

from safepickle.errors import raised_by_signal_handler, rerooted
from safepickle.reducers.calls import Call
from safepickle.script import own_parts
from safepickle.script.in_step import worker_slots
from safepickle.script.in_step.destinations import ToSlots
from safepickle.script.in_step.looks import Look, Looker
from safepickle.script.in_step.owners import MISSING, Owner, Slot, Source
from safepickle.script.in_step.plan import Edition, Offer, Shared, address_of
from safepickle.script.in_step.uncopyable import Uncopyable, would_lose_writes
from safepickle.script.own_parts import Steps

Issue = Callable[[object, ToSlots], Shared]


class EditionWriter:
    """Makes editions. `issue` pickles a list of calls for a destination."""

    def __init__(self, looker: Looker, issue: Issue) -> None:
        self._looker, self._owners, self._issue = looker, looker.owners, issue
        self.inherited_parts: dict[Slot, Mapping[int, Uncopyable]] = {}  # as they were at the fork

    def write(self, unit: dict[Slot, Look]) -> Edition:
        stand_ins: dict[int, Call] = {}
        # Modules come first, since the script's objects may read them as they are made.
        slots = sorted(unit, key=lambda slot: slot[0].checks_data)
        steps = [self._step(slot, unit[slot], stand_ins) for slot in slots]
        destination = ToSlots(self._owners, stand_ins)
        payload = self._issue(steps, destination)
        parts = (
            (slot, look, part) for slot, look in unit.items() for part in look.uncopyable.values()
        )
        slots += (place[0] for part in parts if (place := self._own_place(*part)))
        return Edition(payload, [*destination.referred, *(o for o, _ in slots)], _offer(unit))

    def introduce(self, classes: list[Owner], is_new: Callable[[Owner], bool]) -> Edition:
        """One edition for them all, since they may hold each other. It may bring yet others."""
        destination = ToSlots(self._owners, is_new=is_new)
        try:
            steps = [Call(worker_slots.introduce, owner.key, owner.obj) for owner in classes]
            payload = self._issue(steps, destination)
        except Exception as error:
            if not raised_by_signal_handler(error):
                for owner in classes:  # by itself, a class gives an error with a plain path
                    self._check(owner, is_new)
            raise
        met = [owner for owner, _ in destination.needs if owner and is_new(owner)]
        return Edition(payload, list(dict.fromkeys([*classes, *met, *destination.referred])))

    def _check(self, owner: Owner, is_new: Callable[[Owner], bool]) -> None:
        try:
            self._issue(owner.obj, ToSlots(self._owners, is_new=is_new))
        except Exception as error:
            name = owner.obj.__qualname__
            raise rerooted(
                error, name, f"{name} is a class that the task uses"
            ) from error.__cause__

    def refusal(self, slot: Slot, look: Look) -> Exception | None:
        """The error of a script's slot that holds what cannot be copied, and no worker has."""
        is_refused = slot[0].checks_data and not self.has_own_forms(slot, look)
        return self._error(slot, look) if is_refused else None

    def has_own_forms(self, slot: Slot, look: Look) -> bool:
        return all(self._own_place(slot, look, part) for part in look.uncopyable.values())

    def _error(self, slot: Slot, look: Look) -> Exception:
        path = slot[0].path_of(slot[1])
        note = f"{path} is a global that the task's code uses"
        return rerooted(self._looker.refusal(look.value), path, note)

    def _step(self, slot: Slot, look: Look, stand_ins: dict[int, Call]) -> Call:
        if look.value is MISSING:
            return Call(worker_slots.receive, *address_of(slot))
        value = look.value
        if error := self.refusal(slot, look):
            value = _unavailable(error)
        elif look.uncopyable:
            parts = look.uncopyable.items()
            stand_ins |= {at: self._stand_in(slot, look, part) for at, part in parts}
            places = [part.steps for part in look.uncopyable.values()]
            value = stand_ins.get(id(value), value)
            if not slot[0].checks_data and not self.has_own_forms(slot, look):
                value = Call(worker_slots.beside_own_parts, value, *address_of(slot), places)
        return Call(worker_slots.receive, *address_of(slot), value)

    def _stand_in(self, slot: Slot, look: Look, part: Uncopyable) -> Call:
        owner, name = slot
        if place := self._own_place(slot, look, part):
            refusal = _unavailable(self._error(slot, look)) if owner.checks_data else None
            return Call(worker_slots.own_part_or, *address_of(place[0]), place[1], refusal)
        # What a module's import makes, or its reload, the worker's import has made too.
        is_reloaded = owner.table.get("__spec__") is not owner.spec
        is_own = is_reloaded or owner.baseline.holds(name, look.value)
        refusal = None if is_own else _unavailable(self._error(slot, look))
        return Call(worker_slots.own_part, *address_of(slot), part.steps, refusal)

    def _own_place(self, slot: Slot, look: Look, part: Uncopyable) -> tuple[Slot, Steps] | None:
        """Where each worker has its own form of an object that cannot be copied, if that serves."""
        if would_lose_writes(self._looker.survey(part.obj).parts.values()):
            return None
        if inherited := self.inherited_parts.get(slot, {}).get(id(part.obj)):
            return (slot, inherited.steps) if inherited.mark == part.mark else None
        for owner in self._owners.with_all_modules():
            is_sure = owner.source is Source.IMPORTED or (
                owner.source is Source.INHERITED and part.mark is None
            )
            for depth in range(len(part.steps), -1, -1) if is_sure else ():
                holder = own_parts.follow(look.value, part.steps[:depth])
                name = owner.baseline.name_of(holder)
                # The script's name for a module's object leads to that module's own part.
                if name and (holder is part.obj or (slot[0].is_script and not owner.checks_data)):
                    return (owner, name), part.steps[depth:]
        return None


def _unavailable(error: Exception) -> Call:
    return Call(worker_slots.Unavailable, error.with_traceback(None))


def _offer(unit: dict[Slot, Look]) -> Offer | None:
    """A copy is second best to what the worker's own import has made, if that is the same."""
    imported = {
        (owner.key, name): (look.value, look.digest)
        for (owner, name), look in unit.items()
        if owner.source is Source.IMPORTED
        and owner.baseline.holds(name, look.value)
        and look.digest
    }
    by_value = {id(value): at for at, (value, _) in imported.items()}
    offer = {}
    for slot, look in unit.items():
        at = address_of(slot)
        source = at if at in imported else by_value.get(id(look.value))
        if source is None:
            return None
        offer[at] = source, imported[source][1]
    return offer
