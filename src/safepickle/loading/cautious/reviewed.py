"""The functions of rebuild/ that `allow=` admits with no listing, and the checks on each call.

None runs code from the payload, opens a file or reads an attribute that the payload chooses. Any
other is refused even if listed, so a new one must be reviewed and added here. Those that import are
held to the list by `Finder`.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from typing import Any

from safepickle.errors import LoadError
from safepickle.loading.cautious.limits import Budget, Nesting
from safepickle.loading.cautious.ownership import Ownership
from safepickle.rebuild import instances
from safepickle.reducers.instances import raw_attributes


def _in_rebuild(text: str) -> frozenset[str]:
    return frozenset(f"safepickle.rebuild.{name}" for name in text.split())


_PLAIN_FILLERS = _in_rebuild("instances.fill instances.fill_raw")  # these do as BUILD does
_ITEM_FILLERS = _in_rebuild(  # these put items into their first argument
    "instances.fill_container instances.refill_container cycles.rehash"
)
_FILLERS = (  # all that change their first argument
    _PLAIN_FILLERS
    | _ITEM_FILLERS
    | _in_rebuild(
        "instances.fill_remade arrays.fill_array cycles.lend cycles.take_back "
        "exceptions.fill_exception exceptions.link_exception wrappers.fill_parameter "
        "arrays.record"  # it only reads an item, but that would add a key to a defaultdict
    )
)
_MAKERS = _in_rebuild(  # these make an instance of their first argument, which had to be listed
    "instances.interned instances.value_or_blank "
    "instances.blank instances.new_or_blank instances.derived instances.constructed "
    "instances.made_by instances.remade enums.member wrappers.parameter "
    "arrays.array arrays.blank_array arrays.scalar arrays.text"
) | {"copyreg.__newobj__", "copyreg.__newobj_ex__"}  # NEWOBJ as a function, which `remade` takes
REVIEWED = (
    _FILLERS
    | _MAKERS
    | _in_rebuild(
        "names.module names.placed names.sentinel names.script_sentinel names.interpreter_type "
        "names.provided cycles.check_hashes cycles.last exceptions.stand_in "
        "exceptions.traceback standard.dict_view standard.memory_view threads.lock "
        "libraries.tensor_storage"
    )
)
# Where these take a base class. They call its methods, which on an instance would change that.
_BASES: dict[str, Callable[[Any], object]] = {
    "copyreg._reconstructor": lambda arguments: arguments[1],
    "safepickle.rebuild.instances.derived": lambda arguments: arguments[1],
    "safepickle.rebuild.instances.made_by": lambda arguments: arguments[1],
    "safepickle.rebuild.instances.fill_container": lambda arguments: arguments[1][0],
    "safepickle.rebuild.instances.refill_container": lambda arguments: arguments[1][0],
}
GUARDED = REVIEWED.union(_BASES)


class Guarded:
    """What a payload gets in place of one of these functions."""

    def __init__(
        self,
        function: Callable[..., Any],
        name: str,
        ownership: Ownership,
        budget: Budget,
        nesting: Nesting,
    ) -> None:
        self._function, self._name = function, name
        self._ownership, self._budget, self._nesting = ownership, budget, nesting

    def __call__(self, *arguments: Any) -> Any:
        self._budget.spend_on(arguments)
        self._check_classes(arguments)
        if self._function is instances.remade:
            cls, ways, notes = arguments
            self._ownership.check_items(notes)
            arguments = cls, [*map(_unguarded_way, ways)], notes
        if self._name in _FILLERS:
            target, *rest = arguments
            if self._is_needless(target, *rest):
                return None
            if self._name in _ITEM_FILLERS:
                self._ownership.check_items(target)
            self._ownership.check_state(target, tuple(rest))
        result = self._function(*arguments)
        if self._name in _ITEM_FILLERS and type(arguments[0]) is deque:
            self._budget.spend(len(arguments[0]))
            self._nesting.measure(arguments[0])
        return result

    def _check_classes(self, arguments: tuple[Any, ...]) -> None:
        if self._name in _MAKERS and not (arguments and isinstance(arguments[0], type)):
            raise LoadError(f"the pickle is damaged: it gives {self._name} no class")
        if self._name in _BASES and not isinstance(_BASES[self._name](arguments), type):
            raise LoadError(f"the pickle is damaged: it gives {self._name} no base class")

    def _is_needless(self, target: object, state: Any = None) -> bool:
        """Whether the target is a shared object to which the call would add nothing."""
        if self._function is instances.fill_remade and id(target) not in self._ownership.made:
            own_state, _, added, *_ = state
            has_own = own_state is None or self._ownership.is_needless(target, own_state)
            held = {name for part in raw_attributes(target) for name in part}
            return has_own and held.issuperset(added)  # one that was found keeps its own values
        return self._name in _PLAIN_FILLERS and self._ownership.is_needless(target, state)


def _unguarded_way(way: tuple[Any, ...]) -> tuple[Any, ...]:
    """Check a guarded call of `made_by` now, and put the real function in its place.

    `remade` recognises `made_by` by its identity, so it cannot be given the guard.
    """
    make, *arguments = way
    if type(make) is not Guarded or make._function is not instances.made_by:
        return way
    make._check_classes(tuple(arguments))
    return instances.made_by, *arguments
