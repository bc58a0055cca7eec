"""What a task needs once it reaches a whole module, class or function."""

from __future__ import annotations

import sys
from types import FunctionType, ModuleType

from safepickle.rebuild.constants import SCRIPT_NAMES, is_constant
from safepickle.script.in_step import needs
from safepickle.script.in_step.done_flags import setups_in
from safepickle.script.in_step.looks import Looker
from safepickle.script.in_step.owners import (
    EVERY_MODULE,
    MISSING,
    Need,
    Owner,
    Slot,
    Source,
)
from safepickle.script.in_step.units import Units
from safepickle.script.in_step.user_modules import is_namespace_package
from safepickle.script.in_step.watch import Data, Watch
from safepickle.script.namespace import is_definition


class Reach:
    """Turns a need that is no single slot into others."""

    def __init__(self, looker: Looker, units: Units, syncs_data: bool) -> None:
        self.owners, self._looker, self._units = looker.owners, looker, units
        self._syncs_data = syncs_data
        self._own_flags: dict[Slot, bool] = {}

    def of_name(self, need: Need) -> list[Need]:
        if need == EVERY_MODULE:
            return [(owner, None) for owner in self.owners.with_all_modules() if owner.is_module]
        name = str(need[1])
        if is_namespace_package(sys.modules.get(name)):
            return [(None, n) for n in sys.modules.copy() if n.rpartition(".")[0] == name]
        owner = self.owners.script if name in SCRIPT_NAMES else self.owners.of_module(name)
        return [(owner, None)] if owner else []

    def of_owner(self, owner: Owner) -> list[Need]:
        is_scripts_class = owner.is_class and owner.checks_data
        hinted = list(needs.of_annotations(owner.obj, self.owners)) if is_scripts_class else []
        names = owner.variables() | owner.baseline.names | self._units.names_of(owner)
        found: list[Need] = [(owner, name) for name in names if not self._is_own_flag(owner, name)]
        if not owner.checks_data:
            found += self._scripts_names_for(owner)
        found += hinted
        if type(owner.obj) is FunctionType:
            found += needs.of_function(owner.obj, self.owners)
        elif owner.is_class:
            metaclass, slot = self.owners.of(type(owner.obj)), self.owners.slot_of(owner.obj)
            found += [(metaclass, None)] if metaclass else []
            if slot is not None:  # where a task's own pickle looks for it
                found.append((slot[0], slot[1] if slot[0].is_script else None))
        return found

    def _is_own_flag(self, owner: Owner, name: str) -> bool:
        """Whether a name notes work of the parent's that does not reach the workers."""
        if owner.checks_data or owner.read(name) is not True:
            return False
        is_later = not owner.baseline.holds(name, True)
        if (owner, name) not in self._own_flags and (is_later or owner.source is Source.IMPORTED):
            setup = setups_in(owner.variables().values()).get(name)
            values = [owner.read(other) for other in setup.names] if setup else []
            self._own_flags[owner, name] = setup is not None and (
                (is_later and not setup.binds_more)
                or "Thread" in setup.names
                or any(self._looker.dump(v).uncopyable for v in values if v is not MISSING)
            )
        return self._own_flags.get((owner, name), False)

    def _scripts_names_for(self, owner: Owner) -> list[Need]:
        """The globals by which the script may change this owner's plain data in place."""
        script = self.owners.script
        held = {
            id(v) for v in owner.variables().values() if not is_constant(v) and not is_definition(v)
        }
        names = [
            n for n, v in script.variables().items() if id(v) in held and type(v) is not ModuleType
        ]
        context = self._looker.context() if names and self._syncs_data else None
        return [
            (script, name)
            for name in names
            if context and Watch.of(script.read(name), self.owners, context, Data.WATCHED)
        ]

    def subclasses(self, order: list[Need]) -> list[Need]:
        """The subclasses of what is reached, and the script's classes: any base may be asked."""
        classes = [owner.obj for owner, name in order if owner and owner.is_class and name is None]
        found = [subclass for cls in classes for subclass in type.__subclasses__(cls)]
        found += [v for v in self.owners.script.variables().values() if issubclass(type(v), type)]
        return [(owner, None) for owner in map(self.owners.of, found) if owner]
