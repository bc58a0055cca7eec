"""What a worker starts with: surroundings, shared objects, threads and random numbers."""

import os
import sys

import pytest
from pool import chores
from pool.chores import call_kept, keep
from support import run_script, write_files

from safepickle import Pool, UnpicklableError
from safepickle.pool.backends import multiprocess, multiprocessing
from safepickle.pool.worker import native_threads

LIBRARIES = pytest.mark.parametrize("library", [multiprocess, multiprocessing])
needs_two_cores = pytest.mark.skipif(native_threads.core_count() < 2, reason="nothing to share out")


@pytest.mark.parametrize("context", chores.CONTEXTS)
def test_path_directory_and_environment_are_as_of_the_pools_creation(
    tmp_path, monkeypatch, context
):
    Pool(1).terminate()  # the server is older than the changes
    write_files(tmp_path, {"lib/late_module.py": "VALUE = 5"})
    monkeypatch.syspath_prepend(tmp_path / "lib")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("COLOUR", "red")

    def report(_):
        return __import__("late_module").VALUE, os.getcwd(), os.environ["COLOUR"]

    with Pool(1, maxtasksperchild=1, context=context) as pool:
        monkeypatch.undo()
        assert pool.map(report, "ab", 1) == [(5, str(tmp_path), "red")] * 2


def test_output_goes_where_the_parents_does_now(capfd):
    with Pool(1) as pool:
        pool.apply(print, ("from a worker",))
    assert capfd.readouterr().out == "from a worker\n"


def test_a_platform_without_fork_spawns(monkeypatch):
    monkeypatch.setattr("safepickle.pool.starting.launcher._FORKS_SAFELY", False)
    with Pool(1) as pool:
        assert pool.apply(os.getppid) == os.getpid()


@LIBRARIES
@pytest.mark.parametrize(
    ("made_for", "context"), [("fork", None), ("spawn", None), ("spawn", "spawn"), ("fork", "fork")]
)
def test_locks_queues_and_values_in_initargs(library, made_for, context):
    source = library.get_context(made_for)
    results, total, event = source.Queue(), source.Value("i", 0), source.Event()
    results.put("the parent's")  # so that its feeder thread is running at the fork

    def add(amount):
        with chores.kept[1].get_lock():
            chores.kept[1].value += amount
        call_kept(0, "put", amount)
        call_kept(2, "set")

    with Pool(2, keep, (results, total, event), context=context) as pool:
        pool.map(add, [1, 2, 3])
    assert {results.get(timeout=20) for _ in range(4)} == {"the parent's", 1, 2, 3}
    assert (total.value, event.is_set()) == (6, True)


@LIBRARIES
def test_a_lock_in_the_wrong_place_names_the_fix(pool, library):
    lock = library.get_context("fork").Lock()
    with pytest.raises(UnpicklableError, match=r"initargs\[0\].*context='fork'"):
        Pool(1, keep, (lock,), context="spawn")
    with pytest.raises(UnpicklableError, match=r"args\[0\].*initargs"):
        pool.apply(id, (lock,))


@LIBRARIES
def test_a_value_without_a_lock_names_the_fix(pool, library):
    for shared in library.Value("i", 0, lock=False), library.RawArray("d", 3):
        with pytest.raises(UnpicklableError, match=r"args\[0\]\['total'\].*initargs"):
            pool.apply(id, ({"total": shared},))


def test_a_modules_shared_value_is_not_swapped_for_a_clean_workers_own(tmp_path, monkeypatch):
    source = "import multiprocessing as mp\nraw, locked = mp.RawValue('i'), mp.Value('i')"
    write_files(tmp_path, {"shared_counters.py": source})
    monkeypatch.syspath_prepend(tmp_path)
    counters = __import__("shared_counters")
    with Pool(1, context="spawn") as pool:
        for shared in counters.raw, counters.locked:
            with pytest.raises(UnpicklableError, match=r"args\[0\].*initargs"):
                pool.apply(id, (shared,))


def test_a_workers_end_does_not_unlink_the_parents_shared_memory(tmp_path):
    source = """
        from multiprocessing.shared_memory import SharedMemory
        import time
        from safepickle import Pool

        def write(name):
            memory = SharedMemory(name)
            memory.buf[0] = 7
            memory.close()

        memory = SharedMemory(create=True, size=1)
        with Pool(1) as pool:
            pool.apply(write, (memory.name,))
        time.sleep(0.3)
        print(memory.buf[0])
        memory.unlink()
    """
    assert run_script(source, tmp_path) == "7\n"


def test_a_shared_tensor_stays_shared_and_a_private_one_private():
    torch = pytest.importorskip("torch")
    shared, private = torch.zeros(2).share_memory_(), torch.zeros(2)
    with Pool(1, context="fork") as pool:
        pool.map(lambda tensor: tensor.fill_(1).tolist(), [shared, private])
    assert (shared.tolist(), private.tolist(), private.is_shared()) == ([1, 1], [0, 0], False)


@pytest.mark.parametrize("context", ["forkserver", "fork"])
def test_no_two_workers_draw_the_same_numbers(tmp_path, context):
    pytest.importorskip("numpy")
    source = """
        import importlib.util, random, sys
        import numpy as np
        from safepickle import Pool

        torch = importlib.util.find_spec("torch") and importlib.import_module("torch")

        def draw(_):
            return random.random(), np.random.rand(), (torch or np.random).rand(1).item()

        draw(0)
        with Pool(2, maxtasksperchild=1, context=sys.argv[1]) as pool:
            print([len(set(column)) for column in zip(*pool.map(draw, range(4), 1))])
    """
    assert run_script(source, tmp_path, context) == "[4, 4, 4]\n"


@needs_two_cores
@pytest.mark.parametrize("context", [None, "fork", "spawn"])
def test_native_threads_are_capped_at_a_share_of_the_cores(monkeypatch, context):
    pytest.importorskip("numpy")
    for name in [name for name in os.environ if name.endswith("_NUM_THREADS")]:
        monkeypatch.delenv(name)

    def counts():
        __import__("numpy")
        pools = __import__("threadpoolctl").threadpool_info()
        return max(pool["num_threads"] for pool in pools), os.environ["OMP_NUM_THREADS"]

    share = native_threads.core_count() // 2
    with Pool(2, context=context) as pool:
        assert pool.apply(counts) == (share, str(share))


@needs_two_cores
def test_a_thread_count_that_the_user_set_is_kept(tmp_path):
    pytest.importorskip("numpy")
    source = """
        import numpy, threadpoolctl
        from safepickle import Pool

        def threads():
            return numpy.max([pool["num_threads"] for pool in threadpoolctl.threadpool_info()])

        print(Pool(8).apply(threads))
    """
    env = {"OMP_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "2"}
    assert run_script(source, tmp_path, env=env) == "2\n"


def test_lightgbm_trains_in_the_parent_and_then_in_workers(tmp_path):
    pytest.importorskip("lightgbm")
    source = """
        import lightgbm, numpy as np
        from safepickle import Pool

        def train(seed):
            rows = np.random.default_rng(seed).random((2000, 8))
            options = {"num_threads": 2, "verbose": -1}
            return lightgbm.train(options, lightgbm.Dataset(rows, rows[:, 0]), 3).num_trees()

        train(0)
        with Pool(2) as pool:
            print(pool.map(train, [1, 2]))
    """
    env = {"OMP_WAIT_POLICY": "passive"}  # more threads than cores would spin for many seconds
    assert run_script(source, tmp_path, env=env) == "[3, 3]\n"


@pytest.mark.skipif(sys.platform != "linux", reason="there is no fork server")
@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("", "False True"),
        ("task_timeout=60", "True True"),
        ("context='forkserver'", "True True"),
    ],
)
def test_the_server_imports_a_library_once_a_worker_has(tmp_path, options, expected):
    pytest.importorskip("numpy")
    source = f"""
        import sys, threading, numpy
        from safepickle import Pool

        def starts_with(name):  # a name quoted beside sys.modules would be imported for it
            had_it = name in sys.modules
            __import__(name)
            return had_it

        threading.Thread(target=threading.Event().wait, daemon=True).start()  # so it cannot fork
        with Pool(1, maxtasksperchild=1, {options}) as pool:
            print(*pool.map(starts_with, ["numpy"] * 2, 1))
    """
    assert run_script(source, tmp_path).strip() == expected
