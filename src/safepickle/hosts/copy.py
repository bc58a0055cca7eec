"""`copy.deepcopy`. It copies as it always does, and only a copy that has failed is made again."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar
from types import FunctionType
from typing import TYPE_CHECKING, Any

from safepickle.hosts.changes import Changes
from safepickle.imports import lazy_module

if TYPE_CHECKING:
    from safepickle.hosts.patching import copying
else:
    copying = lazy_module("hosts.patching.copying")

_second_tries: dict[int, copying.SecondTry] = {}  # those in progress, by the id of their memo
# The key that marks a memo with copies of ours. Stock `deepcopy` must not go on with one: it would
# find a lock's copy there, and so get through a thread or condition that it cannot really copy.
_MENDED = id(_second_tries)
# A hook that drops the memo starts a copy of its own. Two tries at each level would take forever.
_in_second_try = ContextVar("in_second_try", default=False)


def _patch(copy: Any, changes: Changes) -> None:
    def deepcopy(x: Any, memo: dict[int, Any] | None = None, _nil: object = None) -> Any:
        if memo is None:
            memo = {}
        elif _second_tries and id(memo) in _second_tries:  # a `__deepcopy__` copies its parts
            return _second_tries[id(memo)].copy(x, memo)
        size = len(memo)
        expected: type[Exception] = TypeError
        if _MENDED not in memo and not (_second_tries and _in_second_try.get()):
            try:
                twin = stock(x, memo)
                if _MENDED not in memo:
                    return twin
            except Exception as error:
                if not copying.can_help(error):
                    raise
                expected = type(error)
        second_try = _second_tries[id(memo)] = copying.SecondTry(stock, containers)
        token = _in_second_try.set(True)
        try:
            twin = second_try.run(x, memo, size, expected)
            memo[_MENDED] = _second_tries
            return twin
        finally:
            _in_second_try.reset(token)
            del _second_tries[id(memo)]

    public = copy.deepcopy
    containers = {
        cls: copier
        for cls, copier in copy._deepcopy_dispatch.items()
        if getattr(copier, "__defaults__", None) == (public,)
    }
    changes.reroute(public, deepcopy)
    stock: Callable[..., Any] = public.__wrapped__
    # These are given `deepcopy` as a default. With the stock one, the parts cost nothing more.
    for helper in (*containers.values(), copy._reconstruct):
        _replace_default(helper, public, stock, changes)


def _replace_default(function: FunctionType, old: object, new: object, changes: Changes) -> None:
    defaults, keywords = function.__defaults__, function.__kwdefaults__
    changes.on_undo(lambda: setattr(function, "__defaults__", defaults))
    changes.on_undo(lambda: setattr(function, "__kwdefaults__", keywords))
    function.__defaults__ = defaults and tuple(new if v is old else v for v in defaults)
    function.__kwdefaults__ = keywords and {k: new if v is old else v for k, v in keywords.items()}


SEAMS = {"copy": _patch}
