"""Submodules that a function may reach by a name that its code does not spell out."""

from __future__ import annotations

import functools
import sys
from types import FunctionType, ModuleType
from typing import TYPE_CHECKING, Any

from safepickle.imports import lazy_module
from safepickle.rebuild.bytecode import Facts, closure_variables, nested_codes

if TYPE_CHECKING:
    from safepickle.introspect import uses
else:
    uses = lazy_module("introspect.uses")


def reached_by_strings(func: FunctionType, facts: Facts, modules: list[ModuleType]) -> list[str]:
    """What it looks up in `sys.modules`, and the late submodules of packages that it passes on."""
    names = []
    if "modules" in facts.names and sys in modules:
        quoted = (text for code in nested_codes(func.__code__) for text in code.co_consts)
        names += [text for text in quoted if type(text) is str and text in sys.modules]
    if any(map(_imported_late, modules)):
        variables = closure_variables(func)
        for first, attributes in uses.outer_chains(func.__code__):
            value = variables[first] if first in variables else func.__globals__.get(first)
            for attribute in attributes:
                if attribute == "__dict__":  # it hands over all that the module has
                    break
                value = vars(value).get(attribute) if type(value) is ModuleType else None
            names += _imported_late(value)
    return sorted({*names} - {"__main__"})


def _imported_late(package: Any) -> tuple[str, ...]:
    """The public submodules that a package neither imports itself, nor might load on demand."""
    if type(package) is not ModuleType or "__path__" not in vars(package):
        return ()
    return () if "__getattr__" in vars(package) else _after(package.__name__, len(sys.modules))


@functools.lru_cache(maxsize=256)
def _after(package: str, count: int) -> tuple[str, ...]:
    """`sys.modules` is in the order in which imports ended. `count` only dates the answer."""
    names = list(sys.modules.copy())
    later = names[names.index(package) + 1 :] if package in names else []
    inside = [name for name in later if str(name).startswith(f"{package}.")]
    return tuple(name for name in inside if "._" not in name[len(package) :])
