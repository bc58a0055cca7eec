"""The standard executors. One that has no workers is only its settings."""

from __future__ import annotations

import functools
from typing import Any

from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.by_name import services
from safepickle.reducers.calls import Reduction
from safepickle.reducers.context import Context
from safepickle.reducers.instances import expect, from_state, with_changes
from safepickle.reducers.stdlib.refusals import refuse_worker
from safepickle.reducers.stdlib.threads import made_for_copy

builtin = Family(Holds.RESOURCE)


@builtin("concurrent.futures.thread.ThreadPoolExecutor")
def reduce_thread_executor(executor: Any, context: Context) -> Reduction:
    """A module's own goes by name, as it does once it has started."""
    expect(executor, "_threads", "_work_queue")
    if any(thread.is_alive() for thread in tuple(executor._threads)):
        refuse_worker(executor, context)
    made_for_copy(executor._work_queue, context)  # no thread reads the original
    return services.by_name(executor, context) or from_state(
        executor, with_changes(executor, _threads=set())
    )


@builtin("concurrent.futures.process.ProcessPoolExecutor")
def reduce_process_executor(executor: Any, context: Context) -> Reduction:
    """A process executor's queues are pipes, so its constructor makes new ones."""
    expect(executor, "_processes", "_shutdown_thread", "_mp_context", "_initializer", "_initargs")
    if executor._processes or executor._shutdown_thread:
        refuse_worker(executor, context)
    if reduction := services.by_name(executor, context):
        return reduction
    if type(executor).__module__ != "concurrent.futures.process":
        refuse_worker(executor, context)  # a subclass's constructor takes other arguments
    limit = getattr(executor, "_max_tasks_per_child", None)
    cls: Any = type(executor)
    make = functools.partial(cls, **({"max_tasks_per_child": limit} if limit else {}))
    settings = executor._mp_context, executor._initializer, executor._initargs
    added = {name: value for name, value in vars(executor).items() if not name.startswith("_")}
    return make, (executor._max_workers, *settings), added or None
