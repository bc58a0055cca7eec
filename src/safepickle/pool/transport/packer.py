"""One dump between a pool's processes."""

from __future__ import annotations

from safepickle.dumping.causes import isolate_causes
from safepickle.dumping.context import DumpContext
from safepickle.dumping.destination import Destination
from safepickle.pool.transport.payloads import Payload, pack
from safepickle.pool.transport.shared_objects import Handles


class Packer:
    """Makes a payload, and notes in `handles` what that depends on."""

    def __init__(self, destination: Destination, handles: Handles) -> None:
        self.destination, self.handles = destination, handles
        self.context = DumpContext(destination=destination, wrappers=[isolate_causes, handles.wrap])

    def pack(self, obj: object) -> Payload:
        payload = pack(obj, self.context)
        payload.files = tuple(self.handles.files)
        return payload
