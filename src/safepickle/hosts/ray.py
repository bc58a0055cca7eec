"""Ray: its own cloudpickle, and the functions and actor classes that it exports to workers."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from typing import Any

from safepickle.errors import UnpicklableError
from safepickle.hosts.changes import Changes, optional
from safepickle.hosts.clusters import Cluster, unpatched


def _is_running() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def _job() -> str | None:
    return str(sys.modules["ray"].get_runtime_context().get_job_id()) if _is_running() else None


CLUSTER = Cluster(
    ("ray",),
    _is_running,
    "safepickle.patch('ray') was called after ray.init(). Actors that exist and remote functions "
    "that were called before keep Ray's own pickler for their code and results, and need "
    "safepickle installed to load their arguments. Call patch('ray') before ray.init()",
    _job,
)


def _patch(ray: Any, changes: Changes) -> None:
    store = importlib.import_module("ray.experimental.internal_kv")
    exists, put = store._internal_kv_exists, store._internal_kv_put
    worker = ray._private.worker

    def send(name: str, archive: bytes) -> None:
        if not exists(name, namespace="safepickle"):
            put(name, archive, namespace="safepickle")

    def dump_code(stock: Callable[..., bytes], *args: Any, **kwargs: Any) -> bytes:
        payload = stock(*args, **kwargs)
        is_connecting = not worker.global_worker.connected
        return payload if is_connecting else CLUSTER.preamble(send) + payload

    CLUSTER.take_over(changes)
    changes.wrap(worker, "connect", _connect)
    for exporter in ("ray.remote_function", "ray._private.function_manager"):
        changes.wrap(importlib.import_module(exporter), "pickle_dumps", dump_code)


def _connect(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """A worker loads the job's setup hook as it starts, and an error there restarts it for ever."""
    with unpatched():
        return stock(*args, **kwargs)


def _patch_refusals(module: Any, changes: Changes) -> None:
    """Ray pickles only the parts of a value that msgpack cannot write, so their paths are lost."""
    context = module.SerializationContext
    pickle_whole = context._serialize_to_pickle5

    def serialize(stock: Callable[[Any, object], object], self: Any, value: object) -> object:
        try:
            return stock(self, value)
        except UnpicklableError:
            try:
                pickle_whole(self, None, value)
            except UnpicklableError as refusal:
                raise refusal from refusal.__cause__
            raise

    changes.wrap(context, "_serialize_to_msgpack", serialize)


SEAMS = {"ray": _patch, "ray._private.serialization": optional(_patch_refusals)}
