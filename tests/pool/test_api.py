"""multiprocess's API, under every start method."""

import functools
import gc
import itertools
import operator
import os
import queue
import sys
import threading
import time
import traceback
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from pool import chores
from pool.chores import echo, invert, square, wait_for

import safepickle
from safepickle import Pool
from safepickle.pool.backends import multiprocess, multiprocessing

SQUARES = [x * x for x in range(50)]


def test_it_is_a_multiprocess_pool(any_pool):
    assert isinstance(any_pool, multiprocess.pool.Pool)
    assert isinstance(any_pool.apply_async(abs, (1,)), multiprocess.pool.AsyncResult)
    assert any_pool.apply(os.getpid) in {process.pid for process in any_pool._pool}
    assert "PoolWorker" in any_pool.apply(lambda: multiprocessing.current_process().name)
    with pytest.raises((NotImplementedError, safepickle.UnpicklableError)):
        safepickle.dumps(any_pool)


def test_it_has_a_context_to_make_a_manager_with_as_datasets_does(pool):
    with pool._ctx.Manager() as manager:
        results = manager.Queue()
        pool.apply(results.put, (1,))
        assert results.get() == 1


def test_apply(any_pool):
    assert any_pool.apply(square, (3,)) == 9
    assert any_pool.apply(square, kwds={"x": 4}) == 16
    assert any_pool.apply(lambda a, b: a is b, [[]] * 2)


@pytest.mark.parametrize("chunksize", [1, 7, 100])
def test_maps(any_pool, chunksize):
    pairs = [(x, x) for x in range(50)]
    assert any_pool.map(square, iter(range(50)), chunksize) == SQUARES
    assert any_pool.starmap(operator.mul, pairs, chunksize) == SQUARES
    assert any_pool.map_async(square, range(50), chunksize).get() == SQUARES
    assert any_pool.starmap_async(operator.mul, pairs, chunksize).get() == SQUARES
    assert list(any_pool.imap(square, range(50), chunksize)) == SQUARES
    assert sorted(any_pool.imap_unordered(square, range(50), chunksize)) == SQUARES


def test_empty_input(any_pool):
    assert any_pool.map(square, []) == list(any_pool.imap(square, [])) == []


def test_callbacks_run_before_the_result_is_ready(any_pool):
    seen = []
    any_pool.map_async(square, [2, 3], callback=seen.append).wait()
    failed = any_pool.apply_async(invert, (0,), error_callback=seen.append)
    failed.wait()
    assert seen[0] == [4, 9]
    assert isinstance(seen[1], ZeroDivisionError)
    assert not failed.successful()


def test_waiting_can_time_out(any_pool, tmp_path):
    is_released = (tmp_path / "go").exists
    result = any_pool.apply_async(wait_for, (is_released,))
    results = any_pool.imap(wait_for, [is_released])
    for wait in (result.get, results.next):
        for library in (multiprocess, multiprocessing):
            with pytest.raises(library.TimeoutError):
                wait(0.001)
    (tmp_path / "go").touch()
    assert (result.get(), list(results)) == (True, [True])


@pytest.mark.parametrize("chunksize", [1, 3])
def test_imap_goes_on_after_an_error(any_pool, chunksize):
    results = any_pool.imap(invert, [1, 0, 2, 4], chunksize)
    assert next(results) == 1
    with pytest.raises(ZeroDivisionError):
        next(results)
    assert list(results) == [0.5, 0.25]


def test_a_remote_traceback_shows_its_source(any_pool):
    with pytest.raises(ZeroDivisionError) as caught:
        any_pool.map(invert, [1, 0])
    assert isinstance(caught.value.__cause__, multiprocess.pool.RemoteTraceback)
    assert "return 1 / x" in str(caught.value.__cause__)
    assert traceback.extract_tb(caught.value.__traceback__)[-1].line == "return 1 / x"


def test_an_exception_keeps_its_own_cause(any_pool):
    def wrap():
        raise KeyError("outer") from ValueError("inner")

    with pytest.raises(KeyError) as caught:
        any_pool.apply(wrap)
    assert isinstance(caught.value.__cause__, ValueError)


def test_manager_proxies_work_in_tasks(any_pool):
    for library in (multiprocess, multiprocessing):
        with library.get_context(chores.FORK).Manager() as manager:
            shared = manager.list()
            any_pool.map(shared.append, range(4))
            assert sorted(shared) == [0, 1, 2, 3]
            assert any_pool.apply_async(len, (manager.list([1, 2]),)).get() == 2


@pytest.mark.parametrize("library", [multiprocess, multiprocessing])
def test_connections_work_in_tasks_and_in_a_maps_function(any_pool, library):
    here, there = library.Pipe()
    with here, there:
        any_pool.apply(lambda end: end.send("call"), (there,))
        any_pool.map(there.send, range(4), 1)
        assert {here.recv() for _ in range(5)} == {"call", 0, 1, 2, 3}


def test_pools_nest(any_pool):
    def total(count):
        with Pool(1, context=chores.FORK) as inner:
            return sum(inner.map(square, range(count)))

    assert any_pool.map(total, [3, 4]) == [5, 14]


def test_nothing_of_a_finished_task_is_kept(any_pool):
    argument = chores.Reduces(list)
    reference = weakref.ref(argument)
    any_pool.map(functools.partial(operator.is_, argument), [argument])
    del argument
    assert wait_for(lambda: gc.collect() >= 0 and reference() is None)


@pytest.mark.parametrize("context", chores.CONTEXTS)
def test_initializer_and_maxtasksperchild(context):
    with Pool(1, chores.keep, ("abc",), 2, context) as pool:
        task = lambda _: (os.getpid(), chores.call_kept(-1, "upper"))  # noqa: E731
        pids, texts = zip(*pool.map(task, range(4), 1), strict=True)
    assert pids[0] == pids[1] != pids[2] == pids[3]
    assert set(texts) == {"ABC"}


def test_close_lets_the_work_finish(pool):
    results = [pool.apply_async(square, (x, 0.01)) for x in range(6)]
    with pytest.raises(ValueError, match="still running"):
        pool.join()
    pool.close()
    with pytest.raises(ValueError, match="not running"):
        pool.apply(square, (1,))
    pool.join()
    assert [result.get(0) for result in results] == SQUARES[:6]
    assert [process.exitcode for process in pool._pool] == [0, 0]


def test_imap_reads_a_bounded_way_ahead_until_close(pool):
    counter = itertools.count()
    results = pool.imap(echo, (next(counter) for _ in range(3000)))
    assert next(results) == 0
    time.sleep(0.3)
    assert int(repr(counter)[6:-1]) < 1000
    pool.close()
    pool.join()
    assert list(results) == list(range(1, 3000))


def test_an_input_that_blocks_holds_up_nothing_else(pool):
    source = queue.Queue()
    results = pool.imap(square, iter(source.get, None))
    assert list(pool.imap(square, pool.imap(square, [2, 3]))) == [16, 81]
    source.put(5)
    assert next(results) == 25
    pool.terminate()
    pool.join()
    with pytest.raises(RuntimeError, match="terminated"):
        next(results)
    source.put(None)


def test_a_task_that_waits_for_a_later_one_is_not_in_its_way(pool, tmp_path):
    pool.map(echo, range(500), 1)  # quick tasks, after which several are sent ahead
    tasks = [(chores.meet, (tmp_path,)), (echo, (1,))] * 2
    results = [pool.apply_async(*task) for task in tasks]
    assert results[0].get() != results[2].get()


def test_many_threads_share_a_pool(pool):
    with ThreadPoolExecutor(8) as threads:
        totals = threads.map(lambda n: sum(pool.map(echo, range(n))), range(50))
        assert list(totals) == [n * (n - 1) // 2 for n in range(50)]


def test_a_callback_may_use_the_pool(pool):
    seen = []
    use = lambda value: seen.append(pool.apply(square, (value,)))  # noqa: E731
    pool.apply_async(square, (2,), callback=use).wait()
    pool.apply_async(invert, (0,), error_callback=lambda _: pool.terminate()).wait()
    pool.join()
    assert seen == [16]


@pytest.mark.filterwarnings("ignore:unclosed running:ResourceWarning")
def test_a_pending_result_keeps_its_pool_alive():
    pool = Pool(1)
    result, (process,) = pool.apply_async(square, (3, 0.1)), pool._pool
    del pool
    assert result.get() == 9
    assert wait_for(lambda: gc.collect() >= 0 and not process.is_alive())


def test_a_maps_function_is_pickled_once_and_loaded_once_by_each_worker(pool, tmp_path):
    class Counted:
        def __reduce__(self):
            dumps.append(1)
            return os.urandom, (8,)

    dumps = []
    tokens = pool.map(functools.partial(lambda token, _: token, Counted()), range(40), 1)
    assert (len(dumps), len(set(tokens)) <= 2) == (1, True)


@pytest.mark.parametrize("method", ["map", "starmap", "imap", "imap_unordered"])
def test_progress(pool, capsys, method):
    pytest.importorskip("tqdm")
    assert len(list(getattr(pool, method)(echo, [(1,)] * 7, 2, progress=True))) == 7
    assert "7/7" in capsys.readouterr().err


def test_progress_without_tqdm_names_the_fix(pool, monkeypatch):
    monkeypatch.setitem(sys.modules, "tqdm.auto", None)
    with pytest.raises(ImportError, match="pip install tqdm"):
        pool.map(echo, [1], progress=True)
    chores.still_works(pool)


@pytest.mark.parametrize("kind", [queue.Queue, threading.Event])
def test_a_queue_or_event_for_threads_warns_that_it_is_a_copy(pool, kind):
    with pytest.warns(RuntimeWarning, match="is a copy"):
        pool.apply(id, (kind(),))
    # A pool's thread warns of a map. Without the GIL, it has the filters of the pool's creation.
    with pytest.warns(RuntimeWarning, match="is a copy"), Pool(1) as own:
        own.starmap(id, [(kind(),)])
    with pytest.warns(RuntimeWarning, match="is a copy"):
        Pool(1, id, (kind(),), context=chores.FORK).terminate()


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"processes": 0}, ValueError, "at least 1"),
        ({"maxtasksperchild": 0.5}, ValueError, "maxtasksperchild"),
        ({"initializer": 3}, TypeError, "callable"),
        ({"context": "thread"}, ValueError, "thread"),
        ({"context": 3}, TypeError, "context"),
        ({"task_timeout": 0}, ValueError, "task_timeout"),
        ({"stall_warning": "5"}, TypeError, "stall_warning"),
    ],
)
def test_bad_options(options, error, text):
    with pytest.raises(error, match=text):
        Pool(**options)


def test_bad_calls(pool):
    with pytest.raises(ValueError, match="Chunksize"):
        pool.map(echo, [1], 0)
    with pytest.raises(TypeError, match="not iterable"):
        next(pool.imap(echo, 3))
    with pytest.raises(TypeError, match="not callable"):
        pool.apply(3)
    chores.still_works(pool)
