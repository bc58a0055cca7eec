"""How code finds its module's globals, or its own name in the script, at the load."""

from __future__ import annotations

import sys
from types import FunctionType

from safepickle.dumping.destination import private_namespace, used_globals
from safepickle.introspect import origins
from safepickle.rebuild import functions, names
from safepickle.rebuild.constants import SCRIPT_NAMES
from safepickle.reducers.calls import Call
from safepickle.reducers.context import Context, Globals
from safepickle.reducers.definitions.functions import lacks_module


def home_module(func: FunctionType, context: Context) -> Globals | None:
    """As with dill, a closure from an imported module uses that module's globals at the load."""
    variables = func.__globals__
    name = variables.get("__name__")
    if type(name) is not str or name in SCRIPT_NAMES or context.module_by_value(name):
        return None
    if getattr(sys.modules.get(name), "__dict__", None) is not variables:
        return None
    key = "home", id(variables)
    if lacks_module(name, context):  # then copies serve
        copies = private_namespace(variables, context)
        home = context.shared(key, variables, lambda: Call(functions.home, name, copies))
        used = {k: v for k, v in used_globals(func).items() if context.mark_optional(v)}
        return Globals(home, {}, [Call(functions.supply, home, used)])
    return Globals(context.shared(key, variables, lambda: Call(vars, Call(names.module, name))), {})


def script_name(obj: object) -> str | None:
    """The name by which the script offers a function or class."""
    qualname = getattr(obj, "__qualname__", "<")
    return qualname if origins.resolve("__main__", qualname) is obj else None
