"""`pickle`, as the libraries that write files with it see it under the patch."""

from __future__ import annotations

import functools
import pickle
from typing import IO, Any

from safepickle.hosts.changes import StandIn
from safepickle.hosts.patching.host import Host
from safepickle.hosts.patching.picklers import dump_as_pickle, dumps_as_pickle


class Store(Host):
    is_store = True


def pickle_for(host: Host) -> StandIn:
    class Pickler:
        """Stands for `pickle.Pickler`, for a library that dumps one object with each."""

        def __init__(self, file: IO[bytes], protocol: int | None = None, **options: Any) -> None:
            self._arguments, self._options = (file, protocol), options

        def dump(self, obj: object) -> None:
            hook = getattr(self, "persistent_id", None)
            dump_as_pickle(host, obj, *self._arguments, persistent_id=hook, **self._options)

    dump, dumps = (functools.partial(call, host) for call in (dump_as_pickle, dumps_as_pickle))
    return StandIn(pickle, Pickler=Pickler, dump=dump, dumps=dumps)


PICKLE = pickle_for(Store())
