"""The tasks of a patched pool. The host's pickler writes each as one message."""

from __future__ import annotations

import collections
import marshal
from collections.abc import Callable, Iterable
from typing import Any, Protocol

from safepickle.errors import rerooted
from safepickle.pool.transport.payloads import Payload, pack_call
from safepickle.pool.transport.tasks import ONE, Task, TaskHeader, name_of


class HostPickling(Protocol):
    """How the pool of a patched library pickles."""

    def receiver(self, method: str, initializer: object) -> object:
        """What stands, in `dump_task`, for the workers that start now."""

    def dump_task(
        self, obj: object, receiver: Any, job: object, is_start: bool = False
    ) -> bytes: ...

    def dump_result(self, obj: object) -> bytes: ...

    def loads(self, payload: bytes) -> Any: ...

    def initialize(
        self, initializer: Callable[..., object] | None, args: Iterable[Any]
    ) -> None: ...

    def end_task(self) -> None:
        """Called in a worker, once a task's outcome is packed."""


class HostEncoder:
    """Takes the place of a `PoolEncoder`. Its workers get no globals but with a task."""

    def __init__(self, host: HostPickling, method: str, initializer: object) -> None:
        self.dropped: collections.deque[int] = collections.deque()
        self._host, self.receiver = host, host.receiver(method, initializer)

    def pack(self, obj: object, job: object = None, is_start: bool = False) -> Payload:
        return pack_call(self._host.loads, self._host.dump_task(obj, self.receiver, job, is_start))

    def for_job(self, mode: int, func: Any) -> HostJobEncoder:
        return HostJobEncoder(self, mode, func)

    def close(self) -> None: ...


class HostJobEncoder:
    """Packs the tasks of one job. As in multiprocess, each has its own copy of the function."""

    def __init__(self, pool_encoder: HostEncoder, mode: int, func: Any) -> None:
        self._pool, self._mode, self.func = pool_encoder, mode, func
        self.header = TaskHeader(marshal.dumps((mode, 0, 0, 0)), ())

    def pack_function(self) -> None: ...

    def look_ahead(self) -> None: ...

    def pack_call(self, task: Task, args: Any, kwargs: Any) -> None:
        name = name_of(self.func)
        steps = {"[0]": name, "[1]": "args", "[2]": "kwds"}
        self._fill(task, (self.func, args, kwargs), None, f"the call of {name}", lambda: steps)

    def pack_items(self, task: Task, items: list[Any]) -> None:
        def steps() -> dict[str, str]:
            places = ["[1]"] if self._mode == ONE else [f"[1][{at}]" for at in range(len(items))]
            found = {place: f"items[{task.index + at}]" for at, place in enumerate(places)}
            return {"[0]": name_of(self.func), **found}

        content = items[0] if self._mode == ONE else items
        self._fill(task, (self.func, content), task.job, "the task", steps)

    def _fill(
        self, task: Task, message: object, job: object, root: str, steps: Callable[[], Any]
    ) -> None:
        try:
            task.payload, task.header = self._pool.pack(message, job), self.header
        except Exception as error:
            rerooted(error, root, "", steps())
            raise
