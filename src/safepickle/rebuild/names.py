"""Objects that the loader finds by name. Only this module imports what a payload says."""

from __future__ import annotations

import collections
import importlib
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

from safepickle.errors import LoadError, reraise_if_signalled, type_name

__all__ = ["interpreter_type", "module", "placed", "provided", "script_sentinel", "sentinel"]

_MAPPINGS: list[Any] = [{}, collections.OrderedDict()]
_VIEWS = [view for m in _MAPPINGS for view in (m.keys(), m.values(), m.items())]
_ITERABLES: list[Any] = [*_VIEWS, [], (), set(), range(0), "", b""]
# Types that no module offers under their own name.
INTERPRETER_TYPES: dict[str, type] = {
    **{type(sample).__name__: type(sample) for sample in [*_VIEWS, *map(iter, _ITERABLES)]},
    "lock": type(threading.Lock()),
    **{
        name: value
        for name, value in vars(types).items()
        if isinstance(value, type) and value.__module__ == "builtins"
    },
}

# Sentinels of scripts, in either direction. An `object` takes no weak reference, so they stay.
SENTINEL_BY_KEY: dict[str, object] = {}
KEY_BY_SENTINEL: dict[object, str] = {}


def interpreter_type(name: str) -> type:
    return INTERPRETER_TYPES[name]


def module(name: str) -> types.ModuleType:
    __import__(name)  # unlike import_module, this stays in C when the module is loaded
    return sys.modules[name]


def placed(module_name: str, path: str, kind: str) -> Any:
    """This process's own object at a place in a module, which must be of the type `kind`."""
    found: Any = importlib.import_module(module_name)
    for name in path.split("."):
        found = getattr(found, name)
    if type(found).__qualname__ != kind:
        raise LoadError(
            f"{module_name}.{path} was a {kind} at the dump, and is a {type_name(type(found))} "
            "here. It cannot be copied, so it goes by name: set it when its module is imported"
        )
    return found


def sentinel(module_name: str, path: str, cls: type) -> Any:
    """A stateless object at a place in a module."""
    try:
        found = placed(module_name, path, cls.__qualname__)
    except (ModuleNotFoundError, AttributeError, LoadError) as error:
        reraise_if_signalled(error)
        # With no original here to compare it with, a new one is a faithful copy.
        return object.__new__(cls)
    # One that has gained state since the dump was no sentinel, only an instance that was empty.
    return object.__new__(cls) if getattr(found, "__dict__", None) else found


def provided(provider: Callable[..., Any], *arguments: Any) -> Any:
    """This process's own service, which another one hands out, such as a signal by its name."""
    return provider(*arguments)


def script_sentinel(key: str) -> object:
    """The one `object()` in this process that stands for a global of some script."""
    found = SENTINEL_BY_KEY.setdefault(key, object())
    KEY_BY_SENTINEL.setdefault(found, key)
    return found
