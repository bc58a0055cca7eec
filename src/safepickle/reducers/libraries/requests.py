"""requests."""

from __future__ import annotations

import copyreg
from typing import Any

from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import Reduction
from safepickle.reducers.context import Context
from safepickle.reducers.instances import expect

builtin = Family(Holds.VIEW)

_REMADE_AT_LOAD = ("poolmanager", "proxy_manager", "config")


@builtin("requests.sessions.Session", "requests.adapters.HTTPAdapter")
def reduce_configured(obj: Any, context: Context) -> Reduction:
    """A session or adapter. Its own state is a fixed list of names, which omits any added one."""
    expect(obj, "__attrs__", "__setstate__")
    state = {name: value for name, value in vars(obj).items() if name not in _REMADE_AT_LOAD}
    return copyreg.__newobj__, (type(obj),), state  # type: ignore[attr-defined]
