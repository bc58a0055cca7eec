"""An error's cause, in a payload of its own, so that the error loads where the cause cannot."""

from __future__ import annotations

import traceback

from safepickle.dumping.context import DumpContext
from safepickle.dumping.driver import dump_chunks
from safepickle.rebuild import script
from safepickle.rebuild.constants import is_constant
from safepickle.reducers.calls import Reduction
from safepickle.reducers.context import BuiltinReducer, Context


def isolate_causes(cls: type, inner: BuiltinReducer | None) -> BuiltinReducer | None:
    """A wrapper for payloads between processes. The peers drop a cause, so none fails there."""
    if inner is None or not issubclass(cls, BaseException):
        return inner

    def reduce(error: BaseException, context: Context) -> Reduction:
        only_causes: dict[int, object] = context.shared("only causes", None, dict)
        values = list(map(id, (*error.args, *vars(error).values())))
        links = [link for link in (error.__cause__, error.__context__) if link is not None]
        only_causes.update({id(link): link for link in links if id(link) not in values})
        always_loads = cls.__module__ == "builtins" and is_constant(error.args) and not vars(error)
        if always_loads or id(error) not in only_causes:
            return inner(error, context)
        assert isinstance(context, DumpContext)  # only it takes wrappers
        payload = b"".join(dump_chunks(error, context.without(isolate_causes)))
        message = "".join(traceback.format_exception_only(error)).partition(": ")[2].strip()
        return script.cause, (payload, cls.__module__, cls.__qualname__, message)

    return reduce
