"""botocore, and so boto3. A client goes by value, with its credentials and event handlers."""

from __future__ import annotations

from typing import Any

from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import Call, Reduction
from safepickle.reducers.context import Context
from safepickle.reducers.instances import expect, from_state, with_changes
from safepickle.reducers.libraries.urllib3 import note_managers

builtin = Family(Holds.VIEW)


@builtin("botocore.httpsession.URLLib3Session")
def reduce_http_session(session: Any, context: Context) -> Reduction:
    expect(session, "_manager", "_proxy_managers")
    note_managers([session._manager, *session._proxy_managers.values()], context)
    return from_state(session, with_changes(session))


@builtin("botocore.loaders.Loader")
def reduce_loader(loader: Any, context: Context) -> Reduction:
    """A loader goes without its cache: megabytes of files that any botocore has for itself."""
    expect(loader, "_cache", "_search_paths", "BUILTIN_DATA_PATH", "CUSTOMER_DATA_PATH")
    cls = type(loader)
    own = {getattr(cls, name): name for name in ("BUILTIN_DATA_PATH", "CUSTOMER_DATA_PATH")}
    paths = [Call(getattr, cls, own[p]) if p in own else p for p in loader._search_paths]
    return from_state(loader, with_changes(loader, _cache={}, _search_paths=paths))
