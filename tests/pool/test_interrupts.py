"""A signal's error at any moment of a start or a submission, and jobs that their callers leave."""

import gc
import operator
import os
import signal
import threading
import time
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import pytest
from pool.chores import IS_POSIX, keep, wait_for
from support import run_python

from safepickle import ProcessPoolExecutor


@pytest.mark.skipif(not IS_POSIX, reason="needs a timer signal")
@pytest.mark.parametrize("work", ["start", "submit"])
def test_seeded_interrupts_are_raised_and_leave_nothing(tmp_path, work):
    run_python(Path(__file__).with_name("interrupted.py"), work, cwd=tmp_path)


def test_an_imap_that_is_left_early_frees_its_thread_and_ends_at_the_close(pool):
    before, rows = threading.active_count(), iter(range(3000))
    next(pool.imap(abs, rows))
    gc.collect()
    assert wait_for(lambda: threading.active_count() <= before and not pool._cache)
    assert operator.length_hint(rows) > 1000
    pool.close()
    pool.join()
    assert next(rows, None) is None


def test_an_imap_that_is_never_read_runs_to_its_end(pool):
    rows = iter(range(2000))
    pool.imap(keep, rows)
    assert wait_for(lambda: not pool._cache)
    assert next(rows, None) is None


@pytest.mark.skipif(not IS_POSIX, reason="Windows has one way to end a process")
@pytest.mark.parametrize(("method", "is_handled"), [("kill", False), ("terminate", True)])
def test_ending_an_executors_workers(tmp_path, method, is_handled):
    def work():
        signal.signal(signal.SIGTERM, lambda *_: (tmp_path / "handled").touch())
        (tmp_path / "started").touch()
        time.sleep(60)

    executor = ProcessPoolExecutor(1)
    future = executor.submit(work)
    assert wait_for(lambda: os.listdir(tmp_path))
    getattr(executor, f"{method}_workers")()
    assert isinstance(future.exception(20), BrokenProcessPool)
    assert (tmp_path / "handled").exists() == is_handled
