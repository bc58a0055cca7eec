"""dask's `processes` scheduler, and everything that distributed pickles."""

from __future__ import annotations

import functools
import importlib
import pickle
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from safepickle.hosts.changes import Changes, StandIn, optional
from safepickle.hosts.cloudpickle import CloudpickleHost
from safepickle.hosts.cloudpickle_loads import mend_loads
from safepickle.hosts.dask import errors, headers, tokens
from safepickle.hosts.patching.host import Host
from safepickle.hosts.patching.output import HeldBack
from safepickle.hosts.patching.watching import (
    NeedsCorrection,
    PlainPickler,
    WatchedDump,
    has_users_reducers,
)
from safepickle.introspect.origins import package_defining
from safepickle.rebuild.constants import ATOMS

if TYPE_CHECKING:
    from safepickle.dumping.context import ByValue

# What `install` was given. dask's pickler is the process's, so this is too.
by_value: ByValue = None
_FIRST_TRY = Host(to_process=True)
# dask's serializers for these do what pickle does, and are only faster at the top of a message.
_PICKLED_AS_THEY_ARE = frozenset(
    {"builtins", "array", "dask", "distributed", "numpy", "pandas", "pyarrow", "scipy", "torch"}
)


class _LastTry(CloudpickleHost):
    takes_all_buffers = True

    def own_reducer(self, cls: type) -> Callable[[Any], Any] | None:
        """Once cloudpickle has taken over, as for a lambda, dask forgets its own serializers."""
        protocol = sys.modules.get("distributed.protocol")
        if protocol is None or package_defining(cls) in _PICKLED_AS_THEY_ARE:
            return None
        try:
            serialize = protocol.dask_serialize.dispatch(cls)
            deserialize = protocol.dask_deserialize.dispatch(cls)
        except TypeError:  # it has none
            return None
        return lambda obj: (deserialize, serialize(obj))


@functools.cache
def _cloudpickle() -> CloudpickleHost:
    return _LastTry(importlib.import_module("cloudpickle").Pickler, to_process=True)


def dumps(obj: Any, protocol: int | None = None, *, buffer_callback: Any = None) -> bytes:
    """cloudpickle's `dumps`, patched for dask."""
    host = _cloudpickle()
    host.by_value = by_value
    protocol = protocol or pickle.HIGHEST_PROTOCOL
    return host.dumps(obj, protocol, buffer_callback if protocol >= 5 else None)


def _first_try(obj: object, protocol: int, **options: Any) -> bytes:
    """distributed tries plain pickle, then its own serializers, and last cloudpickle.

    What needs us goes straight to the last.
    """
    if type(obj) in ATOMS:
        return pickle.dumps(obj, protocol, **options)
    if by_value is not None or has_users_reducers():
        raise NeedsCorrection
    held = HeldBack()
    pickler: Any = PlainPickler(held, protocol, **options)
    pickler.reducer_override = WatchedDump(_FIRST_TRY, pickler, protocol, held).reduce
    try:
        pickler.dump(obj)
    finally:
        del pickler.reducer_override
    payload = b"".join(held)
    # dask asks this of the object's own module alone, and would send any other by name.
    if any(name.encode() in payload for name in _cloudpickle().peer._PICKLE_BY_VALUE_MODULES):
        raise NeedsCorrection
    return payload


def _dumps_for_distributed(stock: Callable[..., bytes], x: Any, **options: Any) -> bytes:
    try:
        return stock(x, **options)
    except NeedsCorrection:
        return dumps(x, **options)


def _patch_pickle(module: Any, changes: Changes) -> None:
    changes.replace(module, "pickle", StandIn(pickle, dumps=_first_try))
    changes.replace(module, "cloudpickle", StandIn(module.cloudpickle, dumps=dumps))
    changes.redirect(module.dumps, _dumps_for_distributed)
    mend_loads(_cloudpickle().peer, changes)
    changes.on_undo(lambda: globals().update(by_value=None))


def _patch_shuffle(module: Any, changes: Changes) -> None:
    changes.replace(module, "pickle", StandIn(pickle, dumps=dumps))


def _patch_processes(module: Any, changes: Changes) -> None:
    """The setting `func_dumps` would do, but dask sends its settings to workers as JSON."""
    changes.replace(module, "_dumps", dumps)
    mend_loads(_cloudpickle().peer, changes)


SEAMS = {
    "distributed.protocol.pickle": _patch_pickle,
    "dask.multiprocessing": optional(_patch_processes),
    "dask.tokenize": optional(tokens.patch_normalize, tokens.patch_expressions),
    "dask_expr._util": optional(tokens.patch_expressions),  # a package of its own until 2025
    "distributed.protocol.core": optional(errors.patch_messages),
    "distributed.protocol.serialize": optional(headers.patch_serialize),
    "distributed.shuffle._core": optional(_patch_shuffle),
    "distributed.shuffle._pickle": optional(_patch_shuffle),
    "distributed.client": optional(functools.partial(headers.patch_log_event, "Client")),
    "distributed.nanny": optional(functools.partial(headers.patch_log_event, "Nanny")),
    "distributed.worker": optional(
        functools.partial(headers.patch_log_event, "Worker"), errors.patch_transfers
    ),
}
