"""cloudpickle's `dump`, `dumps` and `Pickler`, and those of the libraries that embed a copy."""

from __future__ import annotations

import io
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import cloudpickle

from safepickle.dumping.context import Wrapper
from safepickle.dumping.destination import Destination
from safepickle.dumping.like_host import HostTable
from safepickle.dumping.pickler import Pickler
from safepickle.hosts import activation
from safepickle.hosts.changes import Changes
from safepickle.hosts.takeover import host_context, take_over
from safepickle.script.class_rules import LikeCloudpickle


def _stock_dumps_of(cls: type) -> Callable[..., bytes]:
    stock = type(cls.__name__, (cls,), {})  # the patch leaves subclasses alone

    def dumps(obj: Any, protocol: int | None = None, buffer_callback: Any = None) -> bytes:
        file = io.BytesIO()
        stock(file, protocol, buffer_callback).dump(obj)
        return file.getvalue()

    return dumps


stock_dumps = _stock_dumps_of(cloudpickle.Pickler)


def take_over_cloudpickle(
    cls: type,
    changes: Changes,
    destination: Callable[[], Destination | None],
    *wrappers: Wrapper,
    to_process: bool = False,
) -> None:
    """Patch the pickler of cloudpickle, or of a library's own copy of it.

    `destination` is asked for each pickler, and answers None to leave that one alone.
    """
    stock = _stock_dumps_of(cls)

    def our_pickler(
        host: Any, file: Any, protocol: int | None = None, buffer_callback: Any = None
    ) -> Pickler | None:
        if (chosen := destination()) is None:
            return None
        pickler = Pickler(file, host.proto, buffer_callback)
        pickler.dump_context = host_context(host.proto, chosen, stock, *wrappers)
        pickler.dispatch_table = HostTable(host.dispatch_table)
        return pickler

    take_over(cls, changes, our_pickler, to_process)


def _patch_pickler(module: Any, changes: Changes) -> None:
    take_over_cloudpickle(module.Pickler, changes, _destination)


def _destination() -> Destination | None:
    return None if "dask" in sys.modules and _would_harm_dask() else LikeCloudpickle()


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
