"""The pool that `patch()` puts in multiprocess's place does what that one did."""

import itertools
import time

import pytest
from pool import chores
from support import run_python, run_script, write_files

from safepickle import WorkerDiedError
from safepickle.hosts.multiprocess_pool import HostPool


@pytest.mark.parametrize("context", ["fork", "forkserver", "spawn"])
def test_what_the_child_has_goes_by_name_and_the_rest_by_value(tmp_path, context):
    source = """
        import os, sys
        from safepickle.hosts.multiprocess_pool import HostPool

        rows = (row for row in "ab")  # cannot be pickled
        ORIGIN, offset = os.getpid(), 0

        class Point:
            pass

        def initialize(value):
            global offset
            offset = value

        def task(point):
            return next(rows), offset, type(point) is Point, Point()

        if __name__ == "__main__":
            with HostPool(1, initialize, (5,), context=sys.argv[1]) as pool:
                *seen, point = pool.apply(task, (Point(),))
                def task(x):
                    return x + offset
                print(seen, type(point) is Point, pool.map(task, [1]))
                print(pool.apply(eval, ("__import__('__main__').ORIGIN",)) == ORIGIN)
    """
    output = run_script(source, tmp_path, context)
    assert output == f"['a', 5, True] True [6]\n{context == 'fork'}\n"


ISTARMAP = """
    import sys, time
    import multiprocess.pool as pools

    def istarmap(self, func, iterable, chunksize=1):
        batches = pools.Pool._get_tasks(func, iterable, chunksize)
        result = pools.IMapIterator(self)
        tasks = self._guarded_task_generation(result._job, pools.starmapstar, batches)
        self._taskqueue.put((tasks, result._set_length))
        return (item for chunk in result for item in chunk)

    pools.Pool.istarmap = istarmap
    if sys.argv[1:]:
        import safepickle.auto
    with pools.Pool(2) as pool:
        print(list(pool.istarmap(pow, [(n, 2) for n in range(7)], 3)), list(pool.istarmap(pow, [])))
        try:
            list(pool.istarmap(divmod, [(1, 1), (1, 0)]))
        except ZeroDivisionError:
            print("raised")
        for n in range(20):
            while pool._taskqueue.qsize() > 2:
                time.sleep(0.001)
            last = pool.apply_async(abs, (-n,))
        lazy, whole = pool.imap_unordered(abs, range(5)), pool.map_async(abs, range(8), 2)
        while lazy._index != lazy._length or whole._number_left:
            time.sleep(0.001)
        print(last.get(), lazy._length)
"""


def test_published_recipes_that_use_private_names(tmp_path):
    assert run_script(ISTARMAP, tmp_path, "patched") == run_script(ISTARMAP, tmp_path)


def test_an_unguarded_script_under_spawn_fails_rather_than_hangs(tmp_path):
    source = """
        from safepickle.hosts.multiprocess_pool import HostPool
        HostPool(1, context="spawn").apply(abs, (1,))
    """
    write_files(tmp_path, {"script.py": source})
    done = run_python("script.py", cwd=tmp_path, check=False)
    assert "as it started" in done.stderr.splitlines()[-1]


def test_a_seed_is_inherited_as_before(tmp_path):
    pytest.importorskip("numpy")
    source = """
        import numpy as np
        from safepickle.hosts.multiprocess_pool import HostPool

        np.random.seed(0)
        print(HostPool(1, context="fork").apply(lambda: np.random.rand()) == np.random.rand())
    """
    assert run_script(source, tmp_path) == "True\n"


def test_each_chunk_has_a_fresh_copy_of_the_function():
    with HostPool(1) as pool:
        counter = iter([1, 2, 3])
        assert pool.map(lambda _: next(counter), "abc", 1) == [1, 1, 1]


def test_imap_runs_a_whole_list_that_nobody_reads(tmp_path):
    with HostPool(1) as pool:
        pool.imap(lambda n: n == 1999 and (tmp_path / "last").touch(), range(2000))
        assert chores.wait_for((tmp_path / "last").exists)
        assert next(pool.imap(abs, itertools.count())) == 0


def test_terminate_calls_no_error_callback_and_a_death_does():
    errors = []
    with HostPool(1) as pool:
        pool.apply_async(chores.die, error_callback=errors.append).wait()
        dropped = pool.apply_async(time.sleep, (60,), error_callback=errors.append)
    pool.join()
    assert (list(map(type, errors)), dropped.successful()) == ([WorkerDiedError], False)
