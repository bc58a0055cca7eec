"""cloudpickle's `dump`, `dumps` and `Pickler`."""

from __future__ import annotations

import io
from typing import Any

import cloudpickle

from safepickle.dumping.pickler import Pickler
from safepickle.hosts.changes import Changes, StandIn
from safepickle.hosts.takeover import host_context, take_over
from safepickle.script.class_rules import LikeCloudpickle


class _Stock(cloudpickle.Pickler):  # type: ignore[misc]
    """The patch leaves subclasses alone."""


def stock_dumps(obj: Any, protocol: int | None = None, buffer_callback: Any = None) -> bytes:
    file = io.BytesIO()
    _Stock(file, protocol, buffer_callback).dump(obj)
    return file.getvalue()


def _our_pickler(
    host: Any, file: Any, protocol: int | None = None, buffer_callback: Any = None
) -> Any:
    pickler = Pickler(file, host.proto, buffer_callback)
    pickler.dump_context = host_context(host.proto, LikeCloudpickle(), stock_dumps)
    pickler.dispatch_table = host.dispatch_table
    return pickler


def _patch_pickler(module: Any, changes: Changes) -> None:
    take_over(module.Pickler, changes, _our_pickler)


def _keep_tokens(tokenize: Any, changes: Changes) -> None:
    """With our reducers two locks would have one token, and their tasks would be merged."""
    changes.replace(tokenize, "cloudpickle", StandIn(cloudpickle, dumps=stock_dumps))


SEAMS = {"cloudpickle": _patch_pickler, "dask.tokenize": _keep_tokens}
