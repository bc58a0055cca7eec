"""What the shared machinery must know of a library's pickler. The base class is plain pickle."""

from __future__ import annotations

import copyreg
import pickle
import weakref
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import TYPE_CHECKING, Any

from safepickle.hosts.patching.output import HeldBack
from safepickle.imports import lazy_module

if TYPE_CHECKING:
    from safepickle.dumping.context import ByValue
    from safepickle.dumping.pickler import Pickler
    from safepickle.hosts.patching import destinations
    from safepickle.reducers.calls import Reduction
else:
    destinations = lazy_module("hosts.patching.destinations")

Reducer = Callable[[Any], Any]
Action = Callable[[Any, Any], Any]  # takes the dump and an object
_POOLS_REDUCERS = ("_reduce_method", "_reduce_method_descriptor", "_reduce_partial")
_C_TABLE: Any = pickle.Pickler.dispatch_table
_CLOUDPICKLES = ("cloudpickle.cloudpickle", "cloudpickle.cloudpickle_fast")


class Host:
    """One kind of pickler. With `to_process`, its payloads are tasks and results, and not files."""

    is_standalone = True  # what we add must load where safepickle is absent
    takes_all_buffers = False  # its `buffer_callback` never keeps a buffer in band
    takes_corrections = True
    puts_registry_first = True  # the user's reducers also take what it could write
    is_store = False  # it writes files to keep, so what we add must hold no credential
    sends_code = False  # it writes the script's functions and classes by value
    by_value: ByValue = None  # modules that the user has asked us to send
    # The `reducer_override` of its class, which takes the pickler first.
    override: Callable[[Any, Any], Reduction] | None = None

    def __init__(self, to_process: bool = False) -> None:
        self.to_process = to_process
        self.fine: set[int] = set()  # the ids of the types that it is known to get right
        self.actions: dict[int, Action] = {}  # what to do with each of the others
        self._watchers: dict[int, weakref.ref[type]] = {}

    def remember(self, cls: type, action: Action | None) -> None:
        """Keep the action for a type while that lives, and without keeping it alive."""
        address, fine, actions, watchers = id(cls), self.fine, self.actions, self._watchers

        def forget(_: object) -> None:
            fine.discard(address)
            actions.pop(address, None)
            watchers.pop(address, None)

        watchers[address] = weakref.ref(cls, forget)
        if action is None:
            fine.add(address)
        else:
            actions[address] = action

    def table(self, pickler: Any) -> Mapping[type, Reducer]:
        """The table that the pickler reads. C does not see one that hides its own."""
        try:
            is_c = isinstance(pickler, pickle.Pickler)
            table: Mapping[type, Reducer] = (
                _C_TABLE.__get__(pickler) if is_c else pickler.dispatch_table
            )
        except AttributeError:
            return copyreg.dispatch_table
        return table

    def writer(self, pickler: Any, cls: type) -> Callable[[Any, Any], None] | None:
        """The function by which a pickler written in Python writes a type's opcodes itself."""
        return None if isinstance(pickler, pickle.Pickler) else pickler.dispatch.get(cls)

    def writes_code(self, pickler: Any) -> bool:
        """Whether dill writes its functions. Importing dill changes other picklers too."""
        return getattr(self.writer(pickler, FunctionType), "__module__", None) == "dill._dill"

    def is_registered(self, pickler: Any, cls: type) -> bool:
        """Whether the program or a library gave the pickler a reducer, which comes before ours."""
        if writer := self.writer(pickler, cls):
            return getattr(writer, "__module__", None) not in ("pickle", "dill._dill")
        reducer = self.table(pickler).get(cls)
        return reducer is not None and not is_stock(reducer)

    def prepare(self, pickler: Any, options: Mapping[str, Any]) -> None:
        """Called with each new pickler, and the keywords that it was given."""

    def stands_back(self) -> bool:
        """Whether this dump must be the unpatched one. It is asked at the first trouble."""
        return False

    def rewind(self, pickler: Any) -> None:
        """Make a pickler whose dump was broken off ready to start again."""
        pickler.clear_memo()
        if isinstance(pickler, pickle._Pickler):
            pickler.framer.current_frame = None  # type: ignore[attr-defined]

    def can_start_again(self, pickler: Any) -> bool:
        """Whether a payload that our driver wrote can stand for this pickler's."""
        return True

    def trial_pickler(self, pickler: Any) -> Any:
        """An unpatched pickler that writes what this one can. None stands for pickle's own."""
        return None

    def own_reducer(self, cls: type) -> Callable[[Any], Reduction] | None:
        """What the library itself would use for an object that its pickler fails on."""
        return None

    def destination(self, pickler: Any) -> destinations.HostDestination:
        """How the code that the host fails on travels."""
        return destinations.ByName()

    def write_with(
        self, make_driver: Callable[..., Pickler], obj: object, pickler: Any, held: HeldBack
    ) -> None:
        """The last pass. A host whose files are not plain pickles has a way of its own."""
        ours = make_driver(held, held.callback)
        ours.dump(obj)
        pickler.memo = ours.memo.copy()  # its next dump may refer to what this one wrote


def is_stock(reducer: object) -> bool:
    """Whether an entry of a pickler's table came with the host, and has no side effects."""
    is_cloudpickles = str(getattr(reducer, "__module__", "")).endswith(_CLOUDPICKLES)
    return is_cloudpickles or getattr(reducer, "__name__", None) in _POOLS_REDUCERS
