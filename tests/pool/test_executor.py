"""The `concurrent.futures` API."""

import concurrent.futures
import functools
import gc
import operator
import os
import time
from concurrent.futures.process import BrokenProcessPool

import pytest
from pool import chores
from pool.chores import invert, square, wait_for
from support import run_script

from safepickle import ProcessPoolExecutor, TaskTimeoutError, UnpicklableError, WorkerDiedError


@pytest.mark.parametrize("context", chores.CONTEXTS)
def test_submit_and_map(context):
    with ProcessPoolExecutor(2, context, chores.keep, ("abc",)) as executor:
        assert isinstance(executor, concurrent.futures.Executor)
        futures = [executor.submit(square, x=x) for x in range(4)]
        assert {done.result() for done in concurrent.futures.as_completed(futures)} == {0, 1, 4, 9}
        assert executor.submit(chores.call_kept, -1, "upper").result() == "ABC"
        assert list(executor.map(operator.mul, range(5), range(9), chunksize=2)) == [0, 1, 4, 9, 16]
        assert "return 1 / x" in str(executor.submit(invert, 0).exception().__cause__)
    with pytest.raises(RuntimeError, match="after shutdown"):
        executor.submit(square, 1)


def test_a_fault_fails_only_its_own_future():
    with ProcessPoolExecutor(2, initializer=square, initargs=(0,), task_timeout=1) as executor:
        faults = {
            WorkerDiedError: executor.submit(chores.die),
            TaskTimeoutError: executor.submit(time.sleep, 60),
            UnpicklableError: executor.submit(id, (x for x in "a")),
        }
        assert list(executor.map(square, range(3))) == [0, 1, 4]
    assert all(isinstance(future.exception(), kind) for kind, future in faults.items())


def test_a_maps_function_is_loaded_once_by_each_worker():
    first = functools.partial(lambda token, _: token, chores.Reduces(os.urandom, 8))
    with ProcessPoolExecutor(2) as executor:
        assert len(set(executor.map(first, range(30)))) <= 2


def test_cancelling(tmp_path):
    executor = ProcessPoolExecutor(1)
    running = executor.submit(wait_for, (tmp_path / "go").exists)
    first, second = (executor.submit((tmp_path / name).touch) for name in "ab")
    assert wait_for(running.running)
    assert first.cancel()
    executor.shutdown(wait=False, cancel_futures=True)
    (tmp_path / "go").touch()
    executor.shutdown()
    assert concurrent.futures.wait([running, first, second], 20).not_done == set()
    assert (running.result(), second.cancelled(), os.listdir(tmp_path)) == (True, True, ["go"])


def test_a_failing_initializer_breaks_it():
    with ProcessPoolExecutor(2, initializer=invert, initargs=(0,)) as executor:
        for _ in range(2):
            with pytest.raises(BrokenProcessPool, match="ZeroDivisionError"):
                executor.submit(square, 1).result()


def test_one_that_is_dropped_finishes_its_work_and_ends():
    executor = ProcessPoolExecutor(1, max_tasks_per_child=2)
    future, (process,) = executor.submit(square, 3, 0.1), executor._processes.values()
    del executor
    gc.collect()
    assert future.result() == 9
    assert wait_for(lambda: not process.is_alive())


def test_the_interpreter_waits_for_its_work(tmp_path):
    source = """
        from safepickle import ProcessPoolExecutor

        executor = ProcessPoolExecutor(1, max_tasks_per_child=1)
        for word in ("one", "two"):
            executor.submit(print, word, flush=True)
    """
    assert run_script(source, tmp_path) == "one\ntwo\n"


def test_asyncio_can_await_it():
    import asyncio

    async def main():
        with ProcessPoolExecutor(1) as executor:
            return await asyncio.get_running_loop().run_in_executor(executor, lambda: 7)

    assert asyncio.run(main()) == 7
