"""A fault fails its own task and no other, and the pool goes on."""

import collections
import contextlib
import functools
import importlib
import os
import random
import signal
import socket
import sys
import threading
import time
import tracemalloc
from concurrent.futures import BrokenExecutor

import pytest
from pool import chores
from pool.chores import Reduces, Refuses, echo, fail, square, still_works, wait_for

from safepickle import Pool, TaskTimeoutError, UnpicklableError, WorkerDiedError
from safepickle.pool.backends import multiprocess

posix_only = pytest.mark.skipif(not chores.IS_POSIX, reason="needs fork, or a POSIX signal")
MISSING = importlib.import_module, "not_installed_anywhere"


def fails_alone(pool, error, text, func, *args):
    others = [pool.apply_async(square, (0, 0.03))]
    faulty = pool.apply_async(func, args)
    others += [pool.apply_async(square, (x,)) for x in range(1, 6)]
    with pytest.raises(error, match=text) as caught:
        faulty.get()
    assert [other.get() for other in others] == [0, 1, 4, 9, 16, 25]
    return caught.value


def test_a_death_names_the_signal_and_the_task(any_pool):
    error = fails_alone(any_pool, WorkerDiedError, rf"{chores.KILLED}.* die\(\)", chores.die)
    assert error.exitcode == (-chores.KILL if chores.IS_POSIX else chores.KILL)
    assert len(any_pool._pool) == 2


@pytest.mark.parametrize(
    ("error", "text", "call"),
    [
        pytest.param(WorkerDiedError, "SIGSEGV", [chores.segfault], marks=posix_only),
        (WorkerDiedError, "status 0", [os._exit, 0]),
        (WorkerDiedError, "status 3", [repr, Reduces(os._exit, 3)]),
        (WorkerDiedError, "status 4", [Refuses, os._exit, 4]),
        pytest.param(
            WorkerDiedError,
            "during the task closerange",
            [os.closerange, 3, 4096],
            marks=posix_only,
        ),
        (RuntimeError, r"SystemExit: 2", [sys.exit, 2]),
        (RuntimeError, "KeyboardInterrupt", [fail, KeyboardInterrupt]),
        (RuntimeError, "SystemExit", [repr, Refuses(sys.exit)]),
        (RuntimeError, "SystemExit", [Reduces, sys.exit]),
        (KeyError, "no state", [repr, Refuses(fail, KeyError("no state"))]),
        (KeyError, "no state", [Refuses, fail, KeyError("no state")]),
        (ModuleNotFoundError, "not_installed", [repr, Reduces(*MISSING)]),
        (ModuleNotFoundError, "not_installed", [Reduces, *MISSING]),
        (UnpicklableError, r"args\[0\]\['rows'\] +generator", [repr, {"rows": (x for x in "a")}]),
        (UnpicklableError, r"result\[0\] +generator", [lambda: [(x for x in "a")]]),
        (multiprocess.pool.MaybeEncodingError, "generator", [lambda: (x for x in "a")]),
    ],
)
def test_fault(pool, error, text, call):
    fails_alone(pool, error, text, *call)
    still_works(pool)


def test_an_exception_arrives_without_the_parts_that_cannot(pool):
    def raise_awkward():
        error = LookupError("bad row", threading.current_thread())
        error.rows, error.row = (row for row in "ab"), 42
        raise error

    error = fails_alone(pool, LookupError, "bad row", raise_awkward)
    assert (error.row, hasattr(error, "rows")) == (42, False)
    assert "rows, args[1]" in error.__notes__[0]


def test_an_exception_that_cannot_be_loaded_keeps_its_message(pool):
    def raise_unloadable():
        error = ValueError("the real cause")
        error.part = Reduces(*MISSING)
        raise error

    fails_alone(pool, RuntimeError, "not_installed.*the real cause", raise_unloadable)


def test_a_function_that_cannot_be_sent_fails_its_map(pool):
    with pytest.raises(ModuleNotFoundError):
        pool.map(functools.partial(max, Reduces(*MISSING)), range(9))
    with pytest.raises(UnpicklableError, match="generator"):
        list(pool.imap(functools.partial(max, (x for x in "a")), range(9)))
    with pytest.raises(UnpicklableError, match=r"items\[3\]"):
        pool.map(echo, [0, 1, 2, (x for x in "a")], 2)
    still_works(pool)


def test_a_death_in_imap_fails_only_its_chunk(pool):
    results = pool.imap(functools.partial(chores.die_at, 301), range(600), 2)
    assert [next(results) for _ in range(300)] == list(range(300))
    for _ in range(2):
        with pytest.raises(WorkerDiedError, match="items 300 to 301"):
            next(results)
    assert list(results) == list(range(302, 600))


@pytest.mark.parametrize("chunksize", [1, 4])
def test_what_was_read_before_the_input_failed_gives_its_results(pool, chunksize):
    def rows():
        yield from range(10)
        raise OSError("truncated")

    seen = []
    with pytest.raises(OSError, match="truncated"):
        seen += pool.imap(echo, rows(), chunksize)
    assert seen == list(range(10))


def test_an_input_that_misstates_its_length(pool):
    class Boastful(list):
        def __len__(self):
            return 100

    assert pool.map(echo, Boastful([1, 2]), 1) == [1, 2]


def test_stop_iteration_does_not_pass_for_the_end(pool):
    for run in (pool.map, pool.imap, functools.partial(pool.imap, chunksize=2)):
        with pytest.raises(RuntimeError, match="StopIteration"):
            list(run(next, [iter([1]), iter([]), iter([3])]))


def test_a_callback_that_raises_is_logged(pool, caplog):
    assert pool.apply_async(square, (2,), callback=sys.exit).get() == 4
    still_works(pool)
    assert "SystemExit: 4" in caplog.text


@posix_only
def test_a_task_sent_to_a_worker_that_dies_idle_goes_elsewhere(tmp_path):
    with Pool(1) as pool:
        pid = pool.apply(os.getpid)
        os.kill(pid, signal.SIGSTOP)
        time.sleep(0.05)
        result = pool.apply_async(os.getpid)
        time.sleep(0.05)
        os.kill(pid, signal.SIGKILL)
        assert result.get() != pid


def test_a_death_in_the_middle_of_a_reply(pool):
    def send_half():
        def send(self, data, flags):
            self.send(bytes(data)[: len(data) // 2])
            chores.die()

        socket.socket.sendall = send
        return "x" * 1000

    fails_alone(pool, WorkerDiedError, chores.KILLED, send_half)


@posix_only
def test_a_death_is_seen_though_a_descendant_holds_the_channel(any_pool, tmp_path):
    def leave_descendant():
        if chores.ctypes.PyDLL(None).fork() == 0:  # unseen by Python's hooks
            wait_for((tmp_path / "done").exists, 60)
            os._exit(0)
        chores.die()

    try:
        with pytest.raises(WorkerDiedError, match="SIGKILL"):
            any_pool.apply_async(leave_descendant).get(30)
    finally:
        (tmp_path / "done").touch()


@posix_only
def test_a_task_that_forks_answers_once(pool):
    assert 0 not in [pool.apply(os.fork) for _ in range(4)]
    still_works(pool)


@posix_only
def test_the_fork_server_may_be_killed(pool):
    server = pool.apply(os.getppid)
    running = pool.apply_async(square, (3, 0.3))
    os.kill(server, signal.SIGKILL)
    assert running.get() == 9
    fails_alone(pool, WorkerDiedError, "die", chores.die)
    still_works(pool)


@posix_only
def test_a_pool_refuses_work_in_a_forked_child(pool):
    def use(results):
        try:
            pool.apply(square, (1,))
        except RuntimeError as error:
            results.send(str(error))

    here, there = multiprocess.Pipe()
    child = multiprocess.get_context("fork").Process(target=use, args=(there,))
    child.start()
    assert "process that made it" in here.recv()
    child.join()
    still_works(pool)


@pytest.mark.parametrize("context", chores.CONTEXTS[:2])
@pytest.mark.parametrize(
    ("call", "text"),
    [((fail, OSError("no database")), "no database"), ((os._exit, 7), "status 7")],
)
def test_a_failing_initializer_is_reported_and_given_up(tmp_path, context, call, text):
    def initialize():
        (tmp_path / str(os.getpid())).touch()
        call[0](call[1])

    with Pool(2, initialize, context=context) as pool:
        for _ in range(2):
            with pytest.raises(BrokenExecutor, match=text):
                pool.map(square, range(4))
    assert len(os.listdir(tmp_path)) <= 8


def test_kills_during_start_up_do_not_break_the_pool():
    with Pool(1, context="spawn") as pool:
        for _ in range(8):
            (process,) = pool._pool
            process.kill()
            assert wait_for(lambda: pool._pool != [process])  # noqa: B023
        still_works(pool)


def test_a_pool_goes_on_with_the_workers_that_could_start(tmp_path, caplog):
    def take_the_only_licence():
        try:
            (tmp_path / "licence").touch(exist_ok=False)
        except FileExistsError:
            time.sleep(0.05)
            raise

    with Pool(2, take_the_only_licence) as pool:
        assert wait_for(lambda: "FileExistsError" in caplog.text, 100)  # six slow starts
        still_works(pool)


def test_terminate_ends_workers_that_ignore_it_and_releases_every_caller(pool, tmp_path):
    stuck = pool.apply_async(chores.stick_in_c, (tmp_path / "pid",))
    waiting = [stuck, pool.map_async(time.sleep, [60] * 5)]
    results = pool.imap(time.sleep, [60] * 5)
    assert wait_for((tmp_path / "pid").exists)
    pool.terminate()
    assert not any(process.is_alive() for process in pool._pool)
    for wait in (*(result.get for result in waiting), results.next):
        with pytest.raises(RuntimeError, match="terminated"):
            wait(0)


def test_terminate_does_not_wait_for_a_result_that_loads_for_ever(pool, tmp_path):
    stuck = pool.apply_async(Reduces, (chores.meet, tmp_path))
    assert wait_for(lambda: os.listdir(tmp_path))
    pool.terminate()
    with pytest.raises(RuntimeError, match="terminated"):
        stuck.get(0)
    (tmp_path / "release").touch()
    pool.join()


def test_a_thread_left_running_does_not_hold_up_join(monkeypatch):
    monkeypatch.setattr(Pool, "_policy", Pool._policy._replace(exit_grace=0.1))
    with Pool(1) as pool:
        pool.apply(lambda: threading.Thread(target=time.sleep, args=(600,)).start())
        still_works(pool)


def test_a_timeout_gives_the_stacks_of_a_worker_stuck_in_c():
    with Pool(2, square, (0,), task_timeout=0.5) as pool:  # no task waits for its module's import
        error = fails_alone(pool, TaskTimeoutError, "stick_in_c", chores.stick_in_c)
        assert ")  # for ever" in str(error)
        assert "in wait_in_thread" in str(error)
        still_works(pool)


def test_time_in_the_queue_or_the_initializer_does_not_count():
    with Pool(1, time.sleep, (1.1,), task_timeout=1) as pool:
        assert pool.map(time.sleep, [0.15] * 8, 1) == [None] * 8


@posix_only
def test_a_timeout_ends_a_worker_that_is_stopped():
    with Pool(1, square, (0,), task_timeout=1) as pool:
        with pytest.raises(TaskTimeoutError, match="no stacks"):
            pool.apply(chores.die, (signal.SIGSTOP,))
        assert pool.apply(square, (3,)) == 9


@pytest.mark.parametrize("context", chores.CONTEXTS[:2])
def test_a_stall_is_logged_once_and_the_task_goes_on(caplog, context):
    with Pool(1, context=context, stall_warning=0.2) as pool:
        pool.apply(square, (1,))  # a clean worker imports its module, which may be slow too
        caplog.clear()
        assert pool.apply(square, (3, 0.8)) == 9
    (record,) = caplog.records
    assert record.name == "safepickle.pool"
    assert "time.sleep(delay)" in record.getMessage()


def test_soak_among_random_kills(tmp_path):
    count, dice = 6000, random.Random(4)
    journal = str(tmp_path / "journal")

    def note(number):
        with open(f"{journal}-{os.getpid()}", "a") as file:
            file.write(f"{number}\n")
        return number

    died, memory = [], []
    tracemalloc.start()
    with Pool(2) as pool, contextlib.ExitStack() as stack:
        stack.callback(tracemalloc.stop)
        results = pool.imap(note, range(count))
        for number in range(count):
            if dice.random() < 0.005:
                dice.choice(pool._pool).kill()
            try:
                assert next(results) == number
            except WorkerDiedError:
                died.append(number)
            if number % 1000 == 999:
                memory.append(tracemalloc.get_traced_memory()[0])
        assert list(results) == []
    runs = collections.Counter(int(n) for p in tmp_path.iterdir() for n in p.read_text().split())
    assert set(runs.values()) == {1}
    assert runs.keys() | died == set(range(count))
    assert memory[-1] < memory[0] + 2**20
