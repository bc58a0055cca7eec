"""joblib's process backends and files, and loky, whether joblib's copy or its own package."""

from __future__ import annotations

import copyreg
import functools
import io
import pickle
import sys
from collections.abc import Callable
from typing import Any

from safepickle.dumping.copy_warning import warn_of_copies
from safepickle.dumping.driver import Chunks
from safepickle.dumping.like_host import HostTable, dump_or_leave
from safepickle.hosts import joblib_files
from safepickle.hosts.changes import Changes
from safepickle.hosts.cloudpickle import stock_dumps
from safepickle.hosts.takeover import host_context, pickler_for_pipes, take_over
from safepickle.script.class_rules import LikeCloudpickle, LikeVendoredCloudpickle

_VENDORED = "joblib.externals.cloudpickle"


def _patch_loky(reduction: Any, changes: Changes) -> None:
    if reduction.get_loky_pickler_name() != "cloudpickle":
        return  # the user's own choice

    earlier = reduction.get_loky_pickler()
    _destination(earlier)  # a name that has moved drops the host now, and fails no task later

    def restore() -> None:
        if reduction.get_loky_pickler_name() == "safepickle":
            reduction.set_loky_pickler("cloudpickle")
            reduction._LokyPickler = earlier  # the call has made a new class

    reduction.set_loky_pickler("safepickle")
    changes.on_undo(restore)
    pickler = reduction.get_loky_pickler()
    changes.wrap(pickler, "dump", functools.partial(_dump_for_loky, earlier))
    # loky copies the table for each message, and a dict copies far faster than our ChainMap.
    changes.add(pickler, "dispatch_table", copyreg.dispatch_table)


def _dump_for_loky(lokys: Any, ours: Callable[[Any, Any], None], pickler: Any, obj: Any) -> None:
    """`lokys` is the pickler class that loky had before."""
    registered = pickler.dispatch_table
    table = pickler.dispatch_table = HostTable(registered)
    # loky also gives its table to C, which would use the reducers that HostTable leaves out.
    vars(pickle.Pickler)["dispatch_table"].__set__(pickler, copyreg.dispatch_table)
    pickler.dump_context = host_context(pickler.proto, _destination(lokys), stock_dumps)

    def dump_as_loky() -> None:
        chunks = Chunks()
        lokys(chunks, table.for_host(), pickler.proto).dump(obj)
        pickler._write(b"".join(chunks))

    try:
        dump_or_leave(lambda: ours(pickler, obj), dump_as_loky)
    finally:
        pickler.dispatch_table = registered
    warn_of_copies(obj, pickler.dump_context)


def _destination(lokys: type) -> LikeCloudpickle:
    """joblib up to 1.5 has a copy of cloudpickle, which `wrap_non_picklable_objects` uses too."""
    if lokys.__mro__[1].__module__.startswith(_VENDORED):
        return LikeVendoredCloudpickle(sys.modules[f"{_VENDORED}.cloudpickle"])
    return LikeCloudpickle()


def _our_pickler(
    host: Any, writer: io.BytesIO, reducers: Any = None, protocol: int = pickle.HIGHEST_PROTOCOL
) -> Any:
    return pickler_for_pipes(host, writer, protocol)


def _patch_pool(pool: Any, changes: Changes) -> None:
    take_over(pool.CustomizablePickler, changes, _our_pickler, to_process=True)


SEAMS = {
    "loky.backend.reduction": _patch_loky,
    "joblib.externals.loky.backend.reduction": _patch_loky,
    "joblib.pool": _patch_pool,
    "joblib.numpy_pickle": joblib_files.patch_dump,
    "joblib._store_backends": joblib_files.patch_store,
    "joblib.memory": joblib_files.patch_keys,
}
