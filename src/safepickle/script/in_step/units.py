"""Which slots share objects, and whether the workers have them so."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable

from safepickle.script.in_step.looks import Look
from safepickle.script.in_step.owners import Owner, Slot, Source
from safepickle.script.in_step.plan import Edition, Version


class Units:
    """The latest look at each slot, beside the version of it that the workers have.

    `ties` tells whether the holders of an object must be sent together.
    """

    def __init__(self, ties: Callable[[object], bool]) -> None:
        self.looks: dict[Slot, Look] = {}
        self.versions: dict[Slot, Version] = {}
        self._ties = ties
        self._settled: dict[Slot, Look] = {}  # the slots that need no second thought
        self._names: dict[Owner, dict[str, None]] = collections.defaultdict(dict)
        # By a part's id, a slot that has held it, and all of them if there are several. Entries
        # are added before a look is noted and removed after, so Ctrl-C can only leave too many.
        self._holder: dict[int, Slot] = {}
        self._holders: dict[int, set[Slot]] = {}

    def names_of(self, owner: Owner) -> dict[str, None]:
        """The names that have been looked at. The parent may have deleted them since."""
        return self._names.get(owner, {})

    def note(self, slot: Slot, look: Look) -> None:
        earlier = self.looks.get(slot)
        for at in look.parts.keys() & self._holder.keys():
            if self._holder[at] != slot:
                self._holders.setdefault(at, {self._holder[at]}).add(slot)
        self._holder |= dict.fromkeys(look.parts, slot)
        self._names[slot[0]][slot[1]] = None
        self.looks[slot] = look
        if earlier is not None and earlier is not look:
            self._release(slot, earlier.parts.keys() - look.parts.keys())

    def _release(self, slot: Slot, ids: Iterable[int]) -> None:
        for at in ids:
            if others := self._holders.get(at, set()) - {slot}:
                self._holder[at], self._holders[at] = next(iter(others)), others
            elif self._holder.get(at) == slot:
                del self._holder[at]
                self._holders.pop(at, None)

    def is_settled(self, slot: Slot) -> bool:
        """Whether the workers have this slot's value, sharing just what it shares here."""
        look, version = self.looks[slot], self.versions.get(slot)
        if self._settled.get(slot) is look:
            return True
        if version is None or not version.look.has_the_value_of(look):
            return False
        given_up = (
            version.look.parts.keys() - look.parts.keys() if version.look is not look else set()
        )
        if self._sharers(slot, given_up & self._holder.keys()):
            return False
        for other, shared in self.sharers(slot).items():
            theirs = self.versions.get(other)
            if theirs is None or self._origin(other) is not self._origin(slot):
                return False
            if not all(at in version.part_ids and at in theirs.part_ids for at in shared):
                return False
        self._settled[slot] = look
        return True

    def around(self, slot: Slot, look_again: Callable[[Slot], Look]) -> dict[Slot, Look]:
        """The unit that a slot is in now."""
        unit: dict[Slot, Look] = {}
        waiting, seen = [slot], {slot}
        for member in waiting:  # it grows
            look, sharers = look_again(member), self.sharers(member)
            if member is slot or any(other in unit for other in sharers):
                unit[member] = look
                waiting += (other for other in sharers if other not in seen)
                seen.update(sharers)
            else:  # it has let go since the last look, but a later member may lead to it
                seen.discard(member)
        return unit

    def settle(self, unit: dict[Slot, Look], edition: Edition) -> None:
        self.versions |= {slot: Version(look, edition, look.parts) for slot, look in unit.items()}
        self._settled |= unit

    def sharers(self, slot: Slot) -> dict[Slot, list[int]]:
        """The other slots that hold any of this one's objects, each with the ids of those."""
        return self._sharers(slot, self.looks[slot].parts.keys() & self._holders.keys())

    def _sharers(self, slot: Slot, ids: Iterable[int]) -> dict[Slot, list[int]]:
        found: dict[Slot, list[int]] = collections.defaultdict(list)
        is_surveyed = self.looks[slot].digest is None  # two of those are both as they came
        for at in ids:
            holders = (s for s in self._holders.get(at, [self._holder[at]]) if s in self.looks)
            looks = {s: self.looks[s] for s in holders if s != slot and at in self.looks[s].parts}
            others = [s for s, look in looks.items() if look.digest or not is_surveyed]
            if others and self._ties(looks[others[0]].parts[at]):
                for other in others:
                    found[other].append(at)
        return found

    def _origin(self, slot: Slot) -> object:
        edition, owner = self.versions[slot].edition, slot[0]
        return edition or (owner if owner.source is Source.SENT else None)

    def owners_held(self) -> dict[Owner, list[Owner | None]]:
        """For each owner, the others that its slots lead to."""
        held: dict[Owner, list[Owner | None]] = collections.defaultdict(list)
        for (owner, _), look in self.looks.items():
            held[owner] += (other for other, _ in look.needs)
        for (owner, _), version in self.versions.items():
            held[owner] += version.edition.requires if version.edition else ()
        return held

    def forget_versions(self, owner: Owner) -> None:
        for name in self.names_of(owner):
            self._settled.pop((owner, name), None)
            self.versions.pop((owner, name), None)

    def forget(self, owner: Owner) -> None:
        self.forget_versions(owner)
        for name in self._names.pop(owner, ()):
            if (look := self.looks.pop((owner, name), None)) is not None:
                self._release((owner, name), look.parts)
