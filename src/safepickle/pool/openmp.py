"""Ending OpenMP's idle threads before a fork. The child would otherwise wait for them for ever."""

from __future__ import annotations

import os
import sys

_HARD_PAUSE = 2  # omp_pause_hard. The next parallel region makes a new team
_RUNTIMES = (b"/libgomp", b"/libomp", b"/libiomp")


def rest() -> None:
    """End the calling thread's team in each runtime. A process often has several copies loaded."""
    if not _may_have_a_team():
        return
    import threadpoolctl

    runtimes = threadpoolctl.ThreadpoolController().select(user_api="openmp").lib_controllers
    for runtime in runtimes:
        if pause := getattr(runtime.dynlib, "omp_pause_resource_all", None):  # since OpenMP 5
            count = runtime.num_threads
            pause(_HARD_PAUSE)
            if runtime.num_threads != count:  # a runtime may forget its settings
                runtime.set_num_threads(count)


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
    return any(name in mapped for name in _RUNTIMES)
