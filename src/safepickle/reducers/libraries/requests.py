"""requests. Its own hooks keep a fixed list of attributes, and make an adapter's pools anew."""

from __future__ import annotations

from typing import Any

from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import Reduction
from safepickle.reducers.context import Context
from safepickle.reducers.instances import expect, from_state, with_changes
from safepickle.reducers.libraries.urllib3 import note_managers

builtin = Family(Holds.VIEW)


@builtin("requests.sessions.Session")
def reduce_session(session: Any, context: Context) -> Reduction:
    return from_state(session, with_changes(session))


@builtin("requests.adapters.HTTPAdapter")
def reduce_adapter(adapter: Any, context: Context) -> Reduction:
    expect(adapter, "poolmanager", "proxy_manager")
    note_managers([adapter.poolmanager, *adapter.proxy_manager.values()], context)
    return from_state(adapter, with_changes(adapter))
