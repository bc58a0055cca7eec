"""What has no faithful copy, and what to do about it."""

from __future__ import annotations

from collections.abc import Callable
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType
from typing import Any, NoReturn

from safepickle.errors import UnpicklableError
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import LEFT_TO_PICKLE, Reduction
from safepickle.reducers.context import Context
from safepickle.registry import Target

builtin = Family(Holds.RESOURCE)


def refusing(reason: str, *targets: Target) -> Callable[[Any, Context], NoReturn]:
    def refuse(obj: Any, context: Context) -> NoReturn:
        raise UnpicklableError(reason)

    return builtin(*targets)(refuse)


refuse_connection = refusing(
    "a connection cannot move; send its address instead",
    "_socket.socket",
    "socket.socket",
    "ssl.SSLSocket",
)
refuse_database = refusing(
    "a database connection cannot move; send its URL, or the rows",
    "sqlite3.Connection",
    "sqlite3.Cursor",
    "sqlalchemy.engine.base.Connection",
    "sqlalchemy.engine.base.Transaction",
)
refuse_generator = refusing(
    "running code cannot be copied; send a list, or the function to call",
    GeneratorType,
    AsyncGeneratorType,
    CoroutineType,
    FrameType,
)
refuse_worker = refusing(
    "its threads or processes stay here; send its settings, or its results",
    "threading.Thread",
    "subprocess.Popen",
    "safepickle.ProcessPoolExecutor",
    "loky.process_executor.ProcessPoolExecutor",
    "joblib.externals.loky.process_executor.ProcessPoolExecutor",
    "distributed.cfexecutor.ClientExecutor",
    "multiprocessing.pool.Pool",
    "multiprocess.pool.Pool",
)
refuse_pending = refusing(
    "only its pool can finish it; wait, and send its result",
    "multiprocessing.pool.ApplyResult",
    "multiprocess.pool.ApplyResult",
    "multiprocessing.pool.IMapIterator",
    "multiprocess.pool.IMapIterator",
)
refuse_loop = refusing(
    "an event loop stays in its process; leave it out, and use the loader's own",
    "asyncio.events.AbstractEventLoop",
)
refuse_task = refusing(
    "it belongs to this process's event loop; await it, and send the result",
    "_asyncio.Future",
)
refuse_mapping = refusing(
    "mapped memory cannot move; send its file's path, or use shared_memory",
    "mmap.mmap",
)
refuse_selector = refusing(
    "it watches this process's descriptors; leave it out",
    "selectors.BaseSelector",
)
refuse_hash = refusing(
    "a hash's state cannot be read; send its digest, or the data",
    "_hashlib.HASH",
    "_hashlib.HMAC",
    "_blake2.blake2b",
    "_blake2.blake2s",
)
refuse_descriptor = refusing(
    "its descriptor means nothing in another process; pass it to a Process or a pool's initargs",
    "multiprocessing.connection._ConnectionBase",
    "multiprocess.connection._ConnectionBase",
)


@builtin("multiprocessing.process.BaseProcess", "multiprocess.process.BaseProcess")
def refuse_started(process: Any, context: Context) -> Reduction:
    """Spawning pickles the Process that it is about to start, so that one must pass."""
    if getattr(process, "_popen", None) is not None:
        refuse_worker(process, context)
    return LEFT_TO_PICKLE


@builtin("zipfile.ZipFile", "tarfile.TarFile")
def refuse_writing(archive: Any, context: Context) -> Reduction:
    """The original and the copy would each write an index when they close."""
    if archive.mode != "r" and (
        getattr(archive, "fp", None) or not getattr(archive, "closed", True)
    ):
        raise UnpicklableError("an archive that is being written cannot be shared; close it first")
    return LEFT_TO_PICKLE
