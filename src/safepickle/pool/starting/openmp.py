"""Ending OpenMP's idle threads before a fork. The child would otherwise wait for them for ever."""

from __future__ import annotations

import os
import sys
from typing import Any

_HARD_PAUSE = 2  # omp_pause_hard. The next parallel region makes a new team


def rest(thread_pools: Any = None) -> None:
    """End the calling thread's team in GNU's runtime. A process often has several copies of it."""
    if thread_pools is None and _may_have_a_team():
        import threadpoolctl

        thread_pools = threadpoolctl.ThreadpoolController().lib_controllers
    # LLVM's and Intel's runtimes see to a fork themselves.
    for runtime in (pool for pool in thread_pools or () if pool.prefix == "libgomp"):
        if pause := getattr(runtime.dynlib, "omp_pause_resource_all", None):  # since GCC 9
            pause(_HARD_PAUSE)


def _may_have_a_team() -> bool:
    """The search for runtimes takes milliseconds, which a program without one must not pay."""
    if sys.platform != "linux":
        return "ctypes" in sys.modules  # numpy imports it, as do all the libraries that use OpenMP
    try:
        if len(os.listdir("/proc/self/task")) <= len(sys._current_frames()):
            return False
        with open("/proc/self/maps", "rb") as file:
            mapped = file.read()
    except OSError:  # /proc is not mounted, and threadpoolctl may need it
        return False
    return b"/libgomp" in mapped
