"""joblib's process backends, and loky, whether joblib's copy or its own package."""

from __future__ import annotations

import copyreg
import io
import pickle
from collections.abc import Callable
from typing import Any

from safepickle.hosts.changes import Changes
from safepickle.hosts.takeover import pickler_for_pipes, take_over
from safepickle.pool.copies import warn_of_copies


def _patch_loky(reduction: Any, changes: Changes) -> None:
    if reduction.get_loky_pickler_name() != "cloudpickle":
        return  # the user's own choice

    earlier = reduction.get_loky_pickler()

    def restore() -> None:
        if reduction.get_loky_pickler_name() == "safepickle":
            reduction.set_loky_pickler("cloudpickle")
            reduction._LokyPickler = earlier  # the call has made a new class

    reduction.set_loky_pickler("safepickle")
    changes.on_undo(restore)
    pickler = reduction.get_loky_pickler()
    changes.wrap(pickler, "dump", _dump_and_warn)
    # loky copies the table for each message, and a dict copies far faster than our ChainMap.
    changes.add(pickler, "dispatch_table", copyreg.dispatch_table)


def _dump_and_warn(stock: Callable[[Any, Any], None], pickler: Any, obj: Any) -> None:
    stock(pickler, obj)
    warn_of_copies(obj, pickler.dump_context)


def _engine(
    host: Any, writer: io.BytesIO, reducers: Any = None, protocol: int = pickle.HIGHEST_PROTOCOL
) -> Any:
    return pickler_for_pipes(host, writer, protocol)


def _patch_pool(pool: Any, changes: Changes) -> None:
    take_over(pool.CustomizablePickler, changes, _engine, to_process=True)


SEAMS = {
    "loky.backend.reduction": _patch_loky,
    "joblib.externals.loky.backend.reduction": _patch_loky,
    "joblib.pool": _patch_pool,
}
