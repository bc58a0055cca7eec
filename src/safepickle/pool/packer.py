"""One dump between a pool's processes."""

from __future__ import annotations

import io
import pickle

from safepickle.dumping.causes import isolate_causes
from safepickle.dumping.context import DumpContext, Wrapper
from safepickle.dumping.destination import Destination
from safepickle.dumping.like_host import DILLS_ARRAYS, LikeHost, dump_or_leave
from safepickle.pool.handles import Handles
from safepickle.pool.libraries import multiprocess
from safepickle.pool.payloads import Payload, pack
from safepickle.reducers.calls import Call


class Packer:
    """Makes a payload, and notes in `handles` what that depends on.

    With `like_host`, copies are as multiprocess makes them, and it takes what we refuse.
    """

    def __init__(self, destination: Destination, handles: Handles, like_host: bool = False) -> None:
        self.destination, self.handles = destination, handles
        self._like_host = like_host
        wrappers: list[Wrapper] = [_LIKE_MULTIPROCESS] if like_host else []
        wrappers += [isolate_causes, handles.wrap]
        self.context = DumpContext(destination=destination, wrappers=wrappers)

    def pack(self, obj: object) -> Payload:
        if not self._like_host:
            return self._pack(obj)
        return dump_or_leave(lambda: self._pack(obj), lambda: self._pack_as_host(obj))

    def _pack(self, obj: object) -> Payload:
        payload = pack(obj, self.context)
        payload.files = tuple(self.handles.files)
        return payload

    def _pack_as_host(self, obj: object) -> Payload:
        self.handles.is_single_use = True  # for all that is known
        payload = Payload(_stock_dumps(obj))
        payload.files = tuple(self.handles.files)
        return payload


def _stock_dumps(obj: object) -> bytes:
    """What unpatched multiprocess would send, as a payload that `pickle.loads` reads."""
    pickler, file = multiprocess.reduction.ForkingPickler, io.BytesIO()
    pickle._Pickler.dump(pickler(file), obj)
    return pickle.dumps(Call(pickler.loads, file.getvalue()))


_LIKE_MULTIPROCESS = LikeHost(_stock_dumps, DILLS_ARRAYS)
