"""The settings objects and global generators that go by name where code refers to them.

A function that sets `rcParams[...]` or calls `random.seed` means those of the process that runs it.
Held as data, the same object goes by value, as in pickle, so a file keeps what it said.
"""

from __future__ import annotations

from typing import Any

from safepickle.introspect import origins
from safepickle.rebuild import names, standard
from safepickle.reducers.calls import Call, Reduction
from safepickle.reducers.context import BuiltinReducer, Context

# By the name of an object's type, the modules and paths at which it may be. The name only makes the
# search short: the object at that place must be the very same.
_PLACES = {
    "BackendPriorities": [("networkx", "config.backend_priority")],
    "ColormapRegistry": [("matplotlib", "colormaps")],
    "Context": [("decimal", "DefaultContext")],
    "DefaultStorage": [("django.core.files.storage", "default_storage")],
    "DictWrapper": [("pandas", "options")],
    "Generator": [("torch", "default_generator")],
    "LazySettings": [("django.conf", "settings")],
    "MPContext": [("mpmath", "mp")],
    "NetworkXConfig": [("networkx", "config")],
    "Random": [("random", "_inst")],
    "RandomState": [("numpy.random.mtrand", "_rand")],
    "RcParams": [("matplotlib", "rcParams")],
    "Registry": [("matplotlib.units", "registry"), ("safepickle.registry", "default_registry")],
    "Repr": [("reprlib", "aRepr")],
    "TestLoader": [("unittest", "defaultTestLoader")],
    "TextCalendar": [("calendar", "c")],
    "_Environ": [("os", "environ"), ("os", "environb")],
}


def named(obj: object) -> Call | None:
    """What loads as the loader's own, if this is one of the listed objects."""
    kind = type(obj).__name__
    for module, path in _PLACES.get(kind, ()):
        if origins.resolve(module, path) is obj:
            if module == "os":
                return Call(standard.environment, path == "environb")
            return Call(names.placed, module, path, kind)
    return None


def referred(value: Any, context: Context) -> Any:
    """What to write for a value that code refers to, such as a global or a method's owner."""
    if type(value).__name__ in _PLACES and context.is_sending:
        return named(value) or value
    return value


def referred_in(variables: dict[str, Any], context: Context) -> dict[str, Any]:
    """A namespace's variables, each as `referred` writes it."""
    for value in variables.values():
        if type(value).__name__ in _PLACES:
            return {name: referred(value, context) for name, value in variables.items()}
    return variables


def always_named(cls: type, inner: BuiltinReducer | None) -> BuiltinReducer | None:
    """A wrapper for a dump of a script's globals, all of which a worker's code refers to."""
    if cls.__name__ not in _PLACES:
        return inner

    def reduce(obj: object, context: Context) -> Reduction:
        if call := named(obj):
            return call.function, call.arguments
        return NotImplemented if inner is None else inner(obj, context)

    return reduce


def reduce_global_generator(generator: object, context: Context) -> Reduction:
    """A fingerprint knows a global generator by its name, or every draw would change the key."""
    call = None if context.is_sending else named(generator)
    return NotImplemented if call is None else (call.function, call.arguments)
