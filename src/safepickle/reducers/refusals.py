"""What has no faithful copy, and what to do about it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn

from safepickle.errors import UnpicklableError
from safepickle.reducers.calls import Reduction
from safepickle.reducers.context import Context


def refusing(reason: str) -> Callable[[Any, Context], NoReturn]:
    def refuse(obj: Any, context: Context) -> NoReturn:
        raise UnpicklableError(reason)

    return refuse


refuse_connection = refusing("a connection cannot move; send its address instead")
refuse_database = refusing("a database connection cannot move; send its URL, or the rows")
refuse_generator = refusing("running code cannot be copied; send a list, or the function to call")
refuse_worker = refusing("its threads or processes stay here; send its settings, or its results")
refuse_pending = refusing("only its pool can finish it; wait, and send its result")
refuse_loop = refusing("an event loop stays in its process; leave it out, and use the loader's own")
refuse_task = refusing("it belongs to this process's event loop; await it, and send the result")
refuse_mapping = refusing("mapped memory cannot move; send its file's path, or use shared_memory")
refuse_selector = refusing("it watches this process's descriptors; leave it out")
refuse_tls = refusing("its keys cannot be read; send their paths, and make the context from them")
refuse_hash = refusing("a hash's state cannot be read; send its digest, or the data")
refuse_descriptor = refusing(
    "its descriptor means nothing in another process; pass it to a Process or a pool's initargs"
)


def refuse_started(process: Any, context: Context) -> Reduction:
    """Spawning pickles the Process that it is about to start, so that one must pass."""
    if getattr(process, "_popen", None) is not None:
        refuse_worker(process, context)
    return NotImplemented


def refuse_writing(archive: Any, context: Context) -> Reduction:
    """The original and the copy would each write an index when they close."""
    if archive.mode != "r" and (
        getattr(archive, "fp", None) or not getattr(archive, "closed", True)
    ):
        raise UnpicklableError("an archive that is being written cannot be shared; close it first")
    return NotImplemented
