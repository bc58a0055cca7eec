"""What differs between systems and builds. All of it runs on Linux too."""

import os
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from pool import chores
from support import run_script

import safepickle
from safepickle import Pool
from safepickle.pool.backends import multiprocess, multiprocessing
from safepickle.pool.starting import launcher
from safepickle.pool.worker import stacks


def test_an_unguarded_script_runs_once_and_its_workers_share_its_file(tmp_path):
    script = """
    import logging, threading
    import safepickle

    safepickle.patch()
    print("started")
    log, lock, out = logging.Logger("job", 40), threading.Lock(), open("out.txt", "w")

    def work(n):
        with lock:
            print(n, file=out, flush=True)
            return n + log.level

    with safepickle.Pool(2) as pool:
        print(sum(pool.map(work, range(20), 1)))
    """
    assert run_script(script, tmp_path).split() == ["started", "990"]
    assert sorted(map(int, (tmp_path / "out.txt").read_text().split())) == list(range(20))


@pytest.mark.parametrize("library", [multiprocess, multiprocessing])
def test_every_spawned_worker_shares_the_locks_and_queues_in_initargs(library):
    context = library.get_context("spawn")
    lock, queue, count = context.Lock(), context.Queue(), context.Value("i")

    def task(number):
        lock, queue, count = chores.kept[-3:]
        count.value += 1
        queue.put(number)
        return lock.acquire(False)

    with lock, Pool(1, chores.keep, (lock, queue, count), 1, "spawn") as pool:
        assert pool.map(task, range(2), 1) == [False, False]
        assert [queue.get(timeout=30) for _ in range(2)] == [0, 1]
    assert count.value == 2


@pytest.mark.parametrize("task", [chores.wait_in_thread, chores.stick_in_c])
def test_stacks_without_a_signal(task, tmp_path, monkeypatch):
    def listen(path):
        stacks._SIGNAL = 0
        stacks.listen(os.open(path, os.O_RDWR | os.O_APPEND))
        return os.getpid()

    with open(tmp_path / "stacks", "a+b") as file, Pool(1) as pool:
        monkeypatch.setattr(stacks, "_SIGNAL", 0)
        pid = pool.apply(listen, (file.name,))
        pool.apply_async(task)
        assert chores.wait_for(lambda: task.__name__ in stacks.capture(pid, file.fileno()))


@pytest.mark.skipif(os.name != "posix", reason="has no fork")
def test_where_fork_is_unsafe_workers_are_spawned_unless_it_is_asked_for(monkeypatch):
    monkeypatch.setattr(launcher, "_FORKS_SAFELY", False)
    for context in (None, "forkserver"):
        with Pool(1, context=context) as pool:
            assert pool.apply(os.getppid) == os.getpid()
            assert pool._pool[0].name.startswith("Spawn")
    with pytest.raises(safepickle.UnpicklableError, match="context='fork'"):
        Pool(1, id, (multiprocess.get_context("fork").Lock(),))


def test_an_https_client():
    httpx = pytest.importorskip("httpx")
    assert safepickle.loads(safepickle.dumps(httpx.Client(timeout=7))).timeout.read == 7


@pytest.mark.parametrize("key", ["..\\..\\escaped.txt", "C:escaped.txt"])
def test_a_stored_name_stays_in_its_folder(key, tmp_path):
    url = f"memory://{tmp_path.name}"
    pytest.importorskip("fsspec").filesystem("memory").pipe(f"{url}/{key}", b"x")
    if os.name == "nt":
        with pytest.raises(ValueError, match="leads out"), safepickle.local_path(url):
            pass
    else:
        with safepickle.local_path(url) as folder:
            assert os.listdir(folder) == [key]


def test_threads_dump_load_and_submit_at_once():
    """On a free-threaded build they really do, as long as no import has brought the GIL back."""
    count = 6
    barrier = threading.Barrier(count)

    class Shared:
        lock = threading.Lock()

    def work(thread):
        barrier.wait()
        for turn in range(30):
            value = thread, turn
            copy, function = safepickle.loads(safepickle.dumps((Shared(), lambda v=value: v)))
            assert (type(copy), function()) == (Shared, value)
            assert pool.apply(function) == value
            assert pool.map(chores.echo, [value] * 8, 1) == [value] * 8

    with Pool(2) as pool, ThreadPoolExecutor(count) as threads:
        list(threads.map(work, range(count)))
    if "t" in getattr(sys, "abiflags", ""):
        assert not sys._is_gil_enabled()
