"""What the errors of lxml and aiohttp hold, and would otherwise travel without."""

from __future__ import annotations

from typing import Any

from safepickle.rebuild import exceptions as rebuild
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import LEFT_TO_PICKLE, Reduction
from safepickle.reducers.context import Context
from safepickle.reducers.instances import expect, from_state, with_changes

builtin = Family(Holds.VIEW)


@builtin("lxml.etree._ListErrorLog")
def reduce_error_log(log: Any, context: Context) -> Reduction:
    """lxml can make neither a log nor its entries from Python, so the copy is a plain record."""
    return rebuild.ErrorLog, (list(log),)


@builtin("lxml.etree._LogEntry")
def reduce_log_entry(entry: Any, context: Context) -> Reduction:
    fields = {name: getattr(entry, name) for name in dir(entry) if not name.startswith("_")}
    return rebuild.LogEntry, (repr(entry), fields)


@builtin("aiohttp.client_reqrep.ClientResponse")
def reduce_finished_response(response: Any, context: Context) -> Reduction:
    """An error's `history` has the redirects before it. They keep all but their session."""
    expect(response, "_session", "_loop", "_cache")
    if not response.closed:
        return LEFT_TO_PICKLE
    gone = dict.fromkeys(("_session", "_loop", "_protocol", "_timer", "_stream_writer", "content"))
    return from_state(response, with_changes(response, ("_resolve_charset",), _traces=[], **gone))
