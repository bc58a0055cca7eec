"""Which slots share objects, and whether the workers have them so."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator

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
        self._settled: dict[Slot, Look] = {}  # those that need no second thought
        self._sent_names: dict[Owner, dict[str, None]] = collections.defaultdict(dict)

    def names_of(self, owner: Owner) -> dict[str, None]:
        """The names that have had an edition. The parent may have deleted them since."""
        return self._sent_names.get(owner, {})

    def is_settled(self, slot: Slot) -> bool:
        """Whether the workers have this slot's value, sharing just what it shares here."""
        look, version = self.looks[slot], self.versions.get(slot)
        if self._settled.get(slot) is look:
            return True
        if version is None or not _has_value_of(version.look, look):
            return False
        given_up = {at: obj for at, obj in version.look.parts.items() if at not in look.parts}
        if any(self._sharers(slot, given_up)):
            return False
        for other, shared in self._sharers(slot, look.parts):
            theirs = self.versions.get(other)
            if theirs is None or self._origin(other) is not self._origin(slot):
                return False
            if not all(at in version.part_ids and at in theirs.part_ids for at in shared):
                return False
        self._settled[slot] = look
        return True

    def around(self, slot: Slot, look_again: Callable[[Slot], Look]) -> dict[Slot, Look]:
        """The unit that a slot is in now."""
        unit, waiting = {}, [slot]
        for member in waiting:  # it grows
            if member not in unit:
                look = look_again(member)
                if member is slot or any(
                    other in unit for other, _ in self._sharers(member, look.parts)
                ):
                    unit[member] = look
                    waiting += (other for other, _ in self._sharers(member, look.parts))
        return unit

    def settle(self, unit: dict[Slot, Look], edition: Edition) -> None:
        for owner, name in unit:
            self._sent_names[owner][name] = None
        self.versions |= {slot: Version(look, edition, look.parts) for slot, look in unit.items()}
        self._settled |= unit

    def _sharers(self, slot: Slot, parts: dict[int, object]) -> Iterator[tuple[Slot, list[int]]]:
        """The other slots that hold any of these objects, each with the ids of those."""
        is_surveyed = self.looks[slot].digest is None
        for other, look in list(self.looks.items()) if parts else ():
            if not look.parts or other == slot or (is_surveyed and look.digest is None):
                continue
            if not parts.keys().isdisjoint(look.parts.keys()):
                shared = [at for at in parts.keys() & look.parts.keys() if self._ties(parts[at])]
                if shared:
                    yield other, shared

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
        self._sent_names.pop(owner, None)
        self.versions = {slot: v for slot, v in self.versions.items() if slot[0] is not owner}
        self._settled = {slot: v for slot, v in self._settled.items() if slot[0] is not owner}

    def forget(self, owner: Owner) -> None:
        self.forget_versions(owner)
        self.looks = {slot: look for slot, look in self.looks.items() if slot[0] is not owner}


def _has_value_of(old: Look, new: Look) -> bool:
    is_same = old.digest is None or old.digest == new.digest
    return old.value is new.value and is_same and old.uncopyable.keys() == new.uncopyable.keys()
