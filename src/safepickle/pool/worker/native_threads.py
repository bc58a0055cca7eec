"""The thread counts of native libraries in a new worker."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

_OPENMP = "OMP_NUM_THREADS"  # the others follow this one, unless they have their own
_VARIABLE_BY_LIBRARY = {
    "openmp": _OPENMP,
    "openblas": "OPENBLAS_NUM_THREADS",
    "mkl": "MKL_NUM_THREADS",
    "blis": "BLIS_NUM_THREADS",
    "accelerate": "VECLIB_MAXIMUM_THREADS",
}


def core_count() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def find_thread_pools() -> Any:
    """The search takes milliseconds, so it is made before a fork and kept until the next import."""
    return _thread_pools(len(sys.modules))


@functools.lru_cache(maxsize=1)
def _thread_pools(module_count: int) -> Any:
    try:
        import threadpoolctl
    except ModuleNotFoundError:  # the script has become a user who cannot read the packages
        return []
    return threadpoolctl.ThreadpoolController().lib_controllers


def cap_threads(workers: int, thread_pools: Any, is_forked: bool) -> None:
    """The variables serve the libraries that are still to be loaded."""
    cores = core_count()
    share = max(1, cores // workers)
    if share == cores or os.environ.get(_OPENMP):
        return
    variables = {k: v for k, v in _VARIABLE_BY_LIBRARY.items() if not os.environ.get(v)}
    os.environ.update(dict.fromkeys(variables.values(), str(share)))
    for library in thread_pools:
        # A count that is not the default was the user's choice.
        if library.internal_api in variables and (not is_forked or library.num_threads == cores):
            library.set_num_threads(share)
