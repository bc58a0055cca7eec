"""safepickle on a dask cluster that was started elsewhere.

Call `install(client)`, or start its processes with `--preload safepickle.dask`.
"""

from __future__ import annotations

import logging
import sys
from typing import Any

from distributed import NannyPlugin, SchedulerPlugin, WorkerPlugin
from distributed.protocol import register_serialization_family
from distributed.protocol.serialize import pickle_loads

from safepickle.dumping.context import ByValue
from safepickle.hosts import activation, patch
from safepickle.hosts import dask as host
from safepickle.hosts.dask.stalls import TOPIC, Board, Watch
from safepickle.introspect.origins import Choice

__all__ = ["dask_setup", "install"]

_NAME = "safepickle"
_PYTHON = "{}.{}".format(*sys.version_info)
# Source for `eval`, which needs neither safepickle nor our bytecode.
_ASK_PYTHON = "'{}.{}'.format(*__import__('sys').version_info)"
_ASK_SAFEPICKLE = "getattr(__import__('safepickle.dask').dask, '_try_patch', str)()"
_watches: dict[str, Watch] = {}


def install(client: Any, *, stall_warning: float | None = None, by_value: ByValue = None) -> Any:
    """Patch dask here, and in the scheduler, nannies and workers, present and future.

    `stall_warning` logs a worker's stacks when a task has run for that many seconds. `by_value`
    sends modules with the tasks, as in `dumps`. With an asynchronous client, await the result.
    """
    if stall_warning is not None and not stall_warning > 0:
        raise ValueError(f"stall_warning is a positive number of seconds, not {stall_warning!r}")
    if by_value is not None:
        by_value = list(by_value) if hasattr(by_value, "__next__") else by_value
        Choice(by_value)  # a wrong name is refused now, and not at each task
    return client.sync(_install, client, stall_warning, by_value)


def dask_setup(server: Any) -> None:
    """What `--preload` and `--preload-nanny` call."""
    patch("dask")


def _try_patch() -> str:
    """Why dask cannot be patched in this process, or nothing.

    The patch is taken back, since `install` may yet refuse the cluster. A patched scheduler would
    then send tasks that a worker without safepickle cannot load.
    """
    with patch("dask"):
        return activation.why_dropped("dask") or ""


def _patch() -> None:
    if reason := _try_patch():
        raise RuntimeError(f"cannot install safepickle: {reason}")
    patch("dask")


async def _install(client: Any, stall_warning: float | None, by_value: ByValue) -> None:
    await _check_cluster(client)
    _patch()
    host.by_value = by_value
    if stall_warning is not None:
        client.subscribe_topic(TOPIC, _log_stall)
    on_worker = _OnWorker if stall_warning is None else _OnWatchedWorker
    for plugin in (_OnScheduler(), _OnNanny(stall_warning), on_worker(stall_warning)):
        await client.register_plugin(plugin, name=_NAME)


async def _check_cluster(client: Any) -> None:
    pythons, answers = await _ask(client, _ASK_PYTHON), await _ask(client, _ASK_SAFEPICKLE)
    faults = [
        f"{process} runs Python {python}, and this client {_PYTHON}"
        for process, python in pythons.items()
        if python != _PYTHON and isinstance(python, str)
    ]
    faults += [
        f"{process} cannot import safepickle ({answer})"
        for process, answer in answers.items()
        if isinstance(answer, ImportError)
    ]
    faults += [
        f"{process} cannot be patched: {answer}"
        for process, answer in answers.items()
        if answer and isinstance(answer, str)
    ]
    if faults:
        raise RuntimeError("\n    ".join(["cannot install safepickle on this cluster:", *faults]))


async def _ask(client: Any, source: str) -> dict[str, Any]:
    """Each process's answer, or its error. A nanny has the environment of its worker."""
    try:
        answer = await client.run_on_scheduler(eval, source, {})
    except ImportError as error:
        answer = error
    workers = await client.run(eval, source, {}, on_error="return")
    return {
        f"the scheduler at {client.scheduler.address}": answer,
        **{f"the worker at {address}": answer for address, answer in workers.items()},
    }


def _log_stall(event: tuple[float, str]) -> None:
    logging.getLogger("safepickle").warning("%s", event[1])


class _OnScheduler(SchedulerPlugin):  # type: ignore[misc]
    idempotent = True  # a second `install` would otherwise warn

    def start(self, scheduler: Any) -> None:
        patch("dask")


class _OnProcess:
    def __init__(self, stall_warning: float | None) -> None:
        self.stall_warning = stall_warning
        self.python = _PYTHON

    def begin(self, server: Any, watches: bool) -> None:
        if self.python != _PYTHON:  # it has joined since `install`
            raise RuntimeError(f"this process runs Python {_PYTHON}, and the client {self.python}")
        _patch()
        self.teardown(server)  # a nanny replaces a plugin without tearing the old one down
        if watches and self.stall_warning is not None:
            _watches[server.id] = Watch(server, self.stall_warning)

    def teardown(self, worker: Any = None, nanny: Any = None) -> None:
        watch = _watches.pop((worker or nanny).id, None)
        if watch is not None:
            watch.stop()


class _OnNanny(_OnProcess, NannyPlugin):  # type: ignore[misc]
    def setup(self, nanny: Any) -> None:
        self.begin(nanny, watches=True)


class _OnWorker(_OnProcess, WorkerPlugin):  # type: ignore[misc]
    def setup(self, worker: Any) -> None:
        self.begin(worker, watches=not worker.nanny)


class _OnWatchedWorker(_OnWorker):
    def setup(self, worker: Any) -> None:
        super().setup(worker)
        self.board = Board(worker)

    def transition(self, key: Any, start: str, finish: str, **_: Any) -> None:
        self.board.note(key, finish)


def _serialize(obj: Any, context: dict[str, Any] | None = None) -> tuple[Any, list[Any]]:
    buffers: list[Any] = []
    protocol = (context or {}).get("pickle-protocol")
    payload = host.dumps(obj, protocol, buffer_callback=buffers.append)
    views = [memoryview(buffer) for buffer in buffers]
    return {"writeable": tuple(not view.readonly for view in views)}, [payload, *views]


register_serialization_family(_NAME, _serialize, pickle_loads)
