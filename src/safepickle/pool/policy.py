"""How a pool behaves. The defaults are `safepickle.Pool`'s, and a patched pool has its own."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import NamedTuple

from safepickle.pool.backends import multiprocess
from safepickle.pool.parent.host_encoder import HostPickling
from safepickle.pool.worker.native_threads import core_count


class Policy(NamedTuple):
    """The choices of one pool, which its workers get too."""

    workers: int = 1
    task_limit: int | None = None
    stall_warning: float | None = None
    task_timeout: float | None = None
    traceback_class: Callable[[str], BaseException] = multiprocess.pool.RemoteTraceback
    # With a host, workers get the script as that library's do, and it pickles their messages.
    host: HostPickling | None = None
    default_workers: Callable[[], int | None] = core_count
    syncs_data: bool = True  # or else a global is sent again only when it is rebound
    forwards_logs: bool = True  # and follows the parent's levels
    leaves_ctrl_c_to_parent: bool = True
    tunes_libraries: bool = True  # caps their threads, and seeds their generators apart
    workers_are_daemons: bool = False
    read_ahead: float = 512  # items of an imap, unless four chunks for each worker are more
    keeps_items_before_input_error: bool = True
    keeps_cause: bool = True  # or else the worker's traceback is always an error's `__cause__`
    calls_back_on_terminate: bool = True
    exit_grace: float = 5.0  # seconds, for threads that a worker's tasks left running
    # A future can be cancelled until it is sent, and one failed start breaks an executor.
    is_executor: bool = False

    @property
    def has_clean_workers(self) -> bool:
        """Whether workers never run the script, and get its globals and settings from us."""
        return self.host is None

    @property
    def times_tasks(self) -> bool:
        return self.stall_warning is not None or self.task_timeout is not None

    def with_limits(self, workers: int, task_limit: int | None, **seconds: object) -> Policy:
        stall, timeout = (_checked_seconds(*item) for item in seconds.items())
        return self._replace(
            workers=workers, task_limit=task_limit, stall_warning=stall, task_timeout=timeout
        )


def _checked_seconds(name: str, seconds: object) -> float | None:
    if seconds is None:
        return None
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds or None, not {seconds!r}")
    if not float(seconds) > 0:
        raise ValueError(f"{name} must be greater than 0, not {seconds!r}")
    return float(seconds)
