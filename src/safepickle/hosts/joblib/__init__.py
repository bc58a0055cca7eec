"""joblib's process backends and files, and loky, whether joblib's copy or its own package."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from typing import Any

from safepickle.hosts.changes import Changes
from safepickle.hosts.children.pipes import PipeHost, write_message
from safepickle.hosts.cloudpickle import CloudpickleHost
from safepickle.hosts.cloudpickle_loads import mend_loads
from safepickle.hosts.joblib import files
from safepickle.hosts.patching.output import Output
from safepickle.hosts.patching.picklers import watch_class, write_to
from safepickle.hosts.patching.watching import WatchedDump


def _patch_loky(reduction: Any, changes: Changes) -> None:
    if reduction.get_loky_pickler_name() != "cloudpickle":
        return  # the user's own choice
    host = CloudpickleHost(reduction.get_loky_pickler()._loky_pickler_cls, to_process=True)

    def dump(
        stock: Callable[..., None],
        obj: object,
        file: Any,
        reducers: Any = None,
        protocol: Any = None,
    ) -> None:
        if reduction.get_loky_pickler_name() != "cloudpickle" or host.is_overridden():
            return stock(obj, file, reducers, protocol)
        output = Output(file)
        pickler = reduction.get_loky_pickler()(output, reducers=reducers, protocol=protocol)
        write_to(output, WatchedDump(host, pickler, pickler.proto, output), obj, type(pickler).dump)

    changes.redirect(reduction.dump, dump)
    mend_loads(host.peer, changes)


def _protocol_of(
    reducers: object = None, protocol: int | None = pickle.HIGHEST_PROTOCOL
) -> int | None:
    return protocol


def _patch_pool(pool: Any, changes: Changes) -> None:
    host = PipeHost(to_process=True)
    watch_class(pool.CustomizablePickler, changes, host, _protocol_of, write_message)


SEAMS = {
    "loky.backend.reduction": _patch_loky,
    "joblib.externals.loky.backend.reduction": _patch_loky,
    "joblib.pool": _patch_pool,
    "joblib.numpy_pickle": files.patch_dump,
    "joblib._store_backends": files.patch_store,
    "joblib.memory": files.patch_keys,
}
