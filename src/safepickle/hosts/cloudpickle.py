"""cloudpickle's `dump`, `dumps` and `Pickler`."""

from __future__ import annotations

import io
import sys
from types import FrameType
from typing import Any

import cloudpickle

from safepickle.dumping.pickler import Pickler
from safepickle.hosts import activation
from safepickle.hosts.changes import Changes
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
    if "dask" in sys.modules and _would_harm_dask():
        return None
    pickler = Pickler(file, host.proto, buffer_callback)
    pickler.dump_context = host_context(host.proto, LikeCloudpickle(), stock_dumps)
    pickler.dispatch_table = host.dispatch_table
    return pickler


def _patch_pickler(module: Any, changes: Changes) -> None:
    take_over(module.Pickler, changes, _our_pickler)


def _would_harm_dask() -> bool:
    """Told by who calls, since the place where dask hashes differs between its releases.

    With our reducers two locks would have one token, and their tasks would be merged. And a dask
    that could not be patched would send tasks that its scheduler cannot pass on.
    """
    frame: FrameType | None = sys._getframe()
    caller = __name__
    while frame is not None and caller.partition(".")[0] in ("safepickle", "cloudpickle"):
        caller, frame = str(frame.f_globals.get("__name__")), frame.f_back
    package = caller.partition(".")[0]
    if package == "distributed" or caller in ("dask.local", "dask.multiprocessing"):
        return activation.why_dropped("dask") is not None
    return package in ("dask", "dask_expr")


SEAMS = {"cloudpickle": _patch_pickler}
