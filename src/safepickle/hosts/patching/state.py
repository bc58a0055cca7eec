"""What the passes of one dump share: the host's pickler, its output, and each hook's answer.

The answers are kept until the dump is over, so that a second try runs no hook again. Some hand
over a descriptor, and some change their object.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable
from types import FunctionType, MethodType
from typing import TYPE_CHECKING, Any

from safepickle.hosts.patching.host import Host
from safepickle.hosts.patching.output import HeldBack
from safepickle.introspect.hooks import with_items
from safepickle.rebuild.constants import SCRIPT_NAMES

if TYPE_CHECKING:
    from safepickle.reducers.calls import Reduction

StockDump = Callable[[Any, Any], None]  # a host's own `dump` method


class Dump:
    """One call of a host's `dump`, on a pickler that writes to `held`."""

    # The script's functions and classes that were met, if the host wants to know. Each is paired
    # with whether it was met only as the class of an instance.
    definitions: list[tuple[Any, bool]] | None = None
    has_failed = False  # the host could not have written this by itself
    has_sent_code = False  # we wrote a function or class by value
    has_sent_names = False  # a host that sends code by value has sent some by name
    last_type: type | None = None
    hook_error: tuple[object, Exception] | None = None

    def __init__(self, host: Host, pickler: Any, protocol: int | None, held: HeldBack) -> None:
        self.host = host
        self.fine = host.fine
        self.last_fine: type | None = None  # records of one type need not even look there
        self.pickler = pickler
        self._protocol = protocol
        self.held = held
        self.answers: dict[int, tuple[object, Reduction]] = {}

    @property
    def protocol(self) -> int:
        if self._protocol is None:
            return pickle.DEFAULT_PROTOCOL
        return pickle.HIGHEST_PROTOCOL if self._protocol < 0 else self._protocol

    def ask_host(self, obj: Any) -> Reduction:
        """What the host's pickler makes of an object, in the order in which pickle asks."""
        host = self.host
        answer = NotImplemented if host.override is None else host.override(self.pickler, obj)
        if answer is not NotImplemented:
            return answer
        reducer = host.table(self.pickler).get(type(obj))
        try:
            answer = obj.__reduce_ex__(self.protocol) if reducer is None else reducer(obj)
            if type(answer) is tuple and len(answer) > 3:
                kept = with_items(answer, list)
                self.answers[id(obj)] = obj, kept
                return with_items(kept, iter)
        except Exception as error:
            self.hook_error = obj, error
            raise
        self.answers[id(obj)] = obj, answer
        return None if answer is NotImplemented else answer  # pickle would take that for ours

    def answer_once(self, obj: object) -> Reduction:
        """As `ask_host`, for an object that this dump may have handed over already."""
        kept = self.answers.get(id(obj))
        return self.ask_host(obj) if kept is None else kept[1]

    def note(self, obj: Any) -> None:
        """Note a function, class, bound method or cached function, if it is the script's."""
        obj = obj.__func__ if type(obj) is MethodType else obj
        # A wrapper may have borrowed the module's name of a library's function.
        home = obj.__globals__.get("__name__") if type(obj) is FunctionType else None
        is_scripts = home in SCRIPT_NAMES or getattr(obj, "__module__", None) in SCRIPT_NAMES
        if is_scripts and self.definitions is not None:
            self.definitions.append((obj, obj is self.last_type))
