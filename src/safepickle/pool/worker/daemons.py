"""multiprocessing lets no daemon have children, lest they be orphaned. A pool's workers may."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any

is_pool_worker = False


@contextlib.contextmanager
def allowed_children(libraries: Iterable[Any]) -> Iterator[None]:
    configs = [library.current_process()._config for library in libraries]
    daemons = [config for config in configs if config.get("daemon")]
    for config in daemons:
        config["daemon"] = False
    try:
        yield
    finally:
        for config in daemons:
            config["daemon"] = True


def starters() -> list[int]:
    """The process that started this one, if multiprocessing or multiprocess did that."""
    libraries = filter(None, map(sys.modules.get, ("multiprocessing", "multiprocess")))
    return [pid for library in libraries if (pid := library.current_process()._parent_pid)]
