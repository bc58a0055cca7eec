"""Pickles of an older pandas, read as `pandas.read_pickle` reads them."""

from __future__ import annotations

import functools
import importlib
import pickle
from collections.abc import Callable
from typing import Any

from safepickle.loading.error_messages import packages_in

_READER = "pandas.compat.pickle_compat"
_NOT_THE_USERS = {"safepickle", "pandas", "copyreg", "pickle"}


def current_name(module: str, name: str) -> tuple[str, str]:
    """Where the installed pandas keeps what a payload names."""
    return _moved().get((module, name), (module, name))


@functools.cache
def _moved() -> dict[tuple[str, str], tuple[str, str]]:
    return importlib.import_module(_READER)._class_locations_map  # type: ignore[no-any-return]


def is_old_call(module: str, name: str) -> bool:
    """Whether only pandas' reader calls this rightly. pickle drops an old Timestamp's zone."""
    return name == "Timestamp" and module.startswith("pandas.")


def handler_of(opcode: bytes, stack: list[Any]) -> Callable[[Any], None] | None:
    """What pandas' reader does for an opcode, if that is about to make an object of pandas'."""
    if (
        opcode not in (pickle.REDUCE, pickle.NEWOBJ)
        or len(stack) < 2
        or type(stack[-1]) is not tuple
    ):
        return None
    for named in stack[-2], *stack[-1][:1]:
        if issubclass(type(named), type) and str(named.__module__).partition(".")[0] == "pandas":
            return importlib.import_module(_READER).Unpickler.dispatch[opcode[0]]  # type: ignore[no-any-return]
    return None


def may_mend(error: Exception) -> bool:
    """Whether pandas' reader may get past an error. One from the user's hook is the user's."""
    return type(error) in (TypeError, ValueError) and packages_in(error) <= _NOT_THE_USERS
