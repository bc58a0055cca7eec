"""When a pool forks its workers from the script, and what they then do not share with it."""

import sys
import textwrap

import pytest
from support import run_python, run_script, write_files

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks by default")


@pytest.fixture
def run(tmp_path):
    def run(source):
        start = "import os, sys, threading, time\nfrom safepickle import Pool, UnpicklableError\n"
        return run_script(start + textwrap.dedent(source), tmp_path)

    return run


@pytest.mark.parametrize(
    ("before", "reason"),
    [
        ("threading.Thread(target=time.sleep, args=[60], name='n', daemon=True).start()", "'n'"),
        ("import _thread; _thread.start_new_thread(time.sleep, (60,))", "native threads"),
        ("import asyncio; loop = asyncio.new_event_loop()", "event loop"),
        ("import socket; server = socket.create_server(('127.0.0.1', 0))", "an open socket"),
        ("import subprocess; cat = subprocess.Popen('cat', stdin=-1)", "an open pipe"),
        (
            "import sqlite3; db = sqlite3.connect('db'); db.execute('create table t (a)')",
            "database",
        ),
        ("import fcntl; held = open('lock', 'w'); fcntl.flock(held, fcntl.LOCK_EX)", "locked"),
    ],
)
def test_what_a_fork_would_spoil_gives_clean_workers(run, before, reason):
    shown = run(f"{before}\nwith Pool(1) as pool: print(pool, pool.apply(abs, (-1,)))")
    assert "from a clean fork server" in shown and reason in shown and shown.endswith(" 1\n")


@pytest.mark.parametrize(
    ("library", "before"),
    [
        ("os", "log = open('log', 'a'); data = open(__file__); scratch = open('s', 'w+b')"),
        ("multiprocess", "q, ends = m.Queue(), m.Pipe(); q.put(1); d = m.Manager().dict(a=1)"),
        ("safepickle", "other = Pool(1); list(other.imap(abs, [1]))"),
        ("tqdm", "list(m.trange(2))"),
        (
            "numpy",
            "m.ones((600, 600)) @ m.ones((600, 600)); mapped = m.memmap('m', mode='w+', shape=1)",
        ),
        ("pandas", "m.DataFrame({'a': [1]}).to_parquet('p'); m.read_parquet('p')"),
        ("torch", "m.set_num_threads(2); m.ones(2000, 2000).sum()"),
    ],
)
def test_what_is_accounted_for_still_gives_a_fork(run, library, before):
    pytest.importorskip(library)
    if library == "pandas":
        pytest.importorskip("pyarrow")
    source = f"""
    import calendar, {library} as m
    calendar.setfirstweekday(3)
    {before}
    with Pool(1) as pool: print(pool, pool.apply(lambda: calendar.firstweekday()))
    """
    assert run(source).endswith("workers forked from the script, since a fork is safe> 3\n")


def test_the_way_is_logged_but_not_into_the_programs_own_output(tmp_path):
    source = """
    import logging, sys, safepickle
    logging.basicConfig(level="INFO", handlers=list(map(logging.StreamHandler, [sys.stdout, None])))
    safepickle.Pool(1).terminate()
    logging.getLogger("safepickle").setLevel("INFO")
    safepickle.ProcessPoolExecutor(1, "spawn").shutdown()
    """
    write_files(tmp_path, {"script.py": source})
    done = run_python("script.py", cwd=tmp_path)
    assert done.stderr.count("forked from the script") == done.stderr.count("spawned") == 1
    assert "forked" not in done.stdout and done.stdout.count("spawned") == 1


def test_a_replacement_is_like_the_first_worker_even_if_the_server_was_killed(run):
    source = """
    import calendar, signal
    calendar.setfirstweekday(3)
    with Pool(1, maxtasksperchild=1) as pool:
        calendar.setfirstweekday(4)
        for _ in range(2):
            pool.apply(abs, (1,))
            os.kill(pool.apply(os.getppid), signal.SIGKILL)
            print(pool.map(lambda _: calendar.firstweekday(), "ab", 1))
    """
    assert run(source) == "[3, 3]\n" * 2


def test_no_lock_is_found_held(run):
    source = """
    import tempfile
    plain, reentrant = threading.Lock(), threading.RLock()
    def take():
        got = [tempfile._once_lock.acquire(timeout=5), plain.acquire(timeout=5)]
        other = threading.Thread(target=lambda: got.append(reentrant.acquire(timeout=5)))
        other.start(), other.join()
        return got
    with plain, reentrant, tempfile._once_lock, Pool(1) as pool:
        print(pool.apply(take), plain.locked())
    """
    assert run(source) == "[True, True, True] True\n"


@pytest.mark.parametrize("mode", ["rb", "r+b", "w+b", "a+b"])
def test_a_file_that_tasks_seek_in_has_a_position_in_each_worker(run, mode):
    source = f"""
    records = b"".join(b"%03d" % n for n in range(40))
    with open("data", "wb") as file: file.write(records)
    data = open("data", {mode!r}, buffering=0)
    if "w" in {mode!r}: data.write(records)
    def read(n):
        data.seek(3 * n)
        time.sleep(0.002)
        return int(data.read(3))
    before = data.tell()
    with Pool(2) as pool:
        print(pool.map(read, range(40), 1) == list(range(40)), data.tell() == before)
        assert "forked" in repr(pool)
    """
    assert run(source) == "True True\n"


@pytest.mark.parametrize("before", ["pass", "import gc; gc.freeze()"])
def test_what_the_parent_had_not_flushed_is_written_once(run, before):
    source = f"""
    out = open("out", "w")
    out.write("head "), print("printed", end=" ")
    {before}
    with Pool(2) as pool:
        pool.map(lambda _: (out.write("row "), sys.stdout.flush()), range(2), 1)
    out.write("tail"), out.close()
    print(open("out").read())
    """
    assert run(source) == "printed head row row tail\n"


def test_what_is_inherited_and_unchanged_is_never_sent(run):
    source = """
    class Model:
        calls = 0
        def __init__(self): self.table, self.rows = {1: 2}, (row for row in "ab")
        def __getstate__(self): return {**vars(self), "table": {}}
        def __setstate__(self, state): vars(self).update(state)
    model, options = Model(), {"rate": 1}
    def look(): return id(model), model.table, next(model.rows), options["rate"], Model.calls
    with Pool(1) as pool:
        options["rate"], Model.calls = 2, 3
        print(pool.apply(look) == (id(model), {1: 2}, "a", 2, 3))
        model.extra = 1  # now it is sent, but for the part that cannot be
        print(pool.apply(lambda: (model.extra, next(model.rows))))
        model.rows = (row for row in "xy")
        try:
            pool.apply(look)
        except UnpicklableError as error:
            print(error.culprits[0].path)
    """
    assert run(source) == "True\n(1, 'b')\nmodel.rows\n"


def test_the_scripts_handler_does_not_run_when_a_worker_is_terminated(run):
    source = """
    import signal
    signal.signal(signal.SIGTERM, lambda *_: print("saving", flush=True))
    signal.signal(signal.SIGUSR1, lambda *_: print("handled", flush=True))
    with Pool(1) as pool:
        pool.apply(signal.raise_signal, (signal.SIGUSR1,))
        pool.apply_async(time.sleep, (60,)).wait(0.2)
    try:
        os.wait()
    except ChildProcessError:
        print("no child is left")
    """
    assert run(source) == "handled\nno child is left\n"


def test_a_round_trip_in_any_forked_process_leaves_a_class_alone(run):
    source = """
    import safepickle
    RATE = 1
    class Price:
        table = []
        def total(self): return RATE
    if os.fork():
        sys.exit(os.wait()[1])
    table = Price.table
    safepickle.copy(Price())
    RATE = 2
    print(Price().total(), Price.table is table)
    """
    assert run(source) == "2 True\n"


def test_an_inherited_object_that_would_give_a_wrong_result_is_refused(run):
    source = """
    import gzip
    packed, numbers = gzip.open("rows.gz", "wt"), (n for n in range(9))
    with Pool(1) as pool:
        next(numbers)
        for task in (lambda: packed.write("row"), lambda: next(numbers)):
            try:
                pool.apply(task)
            except UnpicklableError as error:
                print(error.culprits[0].path)
    """
    assert run(source) == "packed\nnumbers\n"


def test_the_pool_keeps_no_file_open_and_no_pipe_changed(run):
    source = """
    import multiprocess, socket
    ends, out = multiprocess.Pipe(), open("out", "w")
    socket.setdefaulttimeout(5)
    with Pool(1):
        out.write("data")
        del out
        print(open("out").read(), os.get_blocking(ends[0].fileno()))
    """
    assert run(source) == "data True\n"


def test_a_patched_pools_workers_keep_the_scripts_signal_handlers(run):
    source = """
    import multiprocess, safepickle, signal
    signal.signal(signal.SIGUSR1, lambda *_: print("handled", flush=True))
    with safepickle.patch(), multiprocess.get_context("fork").Pool(1) as pool:
        pool.apply(signal.raise_signal, (signal.SIGUSR1,))
    """
    assert run(source) == "handled\n"


def test_asking_what_was_inherited_writes_to_no_file(run):
    source = """
    import gzip
    def prepare():
        global out
        out = None
    with gzip.open("rows.gz", "wt") as out:
        out.write("head")
        Pool(1, prepare).apply(abs, (1,))
    print(gzip.open("rows.gz", "rt").read())
    """
    assert run(source) == "head\n"


def test_a_file_lock_gives_clean_workers_that_can_take_it(run):
    pytest.importorskip("filelock")
    source = """
    import filelock
    lock = filelock.FileLock("lock")
    print(Pool(1).apply(lambda: lock.acquire() and lock.is_locked))
    """
    assert run(source) == "True\n"


@pytest.mark.parametrize("closed", ["first", "last"])
def test_a_descriptor_may_close_while_the_pool_looks(run, closed):
    source = f"""
        first, middle, last = (open(__file__) for _ in range(3))

        def as_another_thread_might(event, arguments):
            if event == "open" and arguments[0] == f"/proc/self/fdinfo/{{middle.fileno()}}":
                {closed}.close()

        sys.addaudithook(as_another_thread_might)
        with Pool(1) as pool:
            print({closed}.closed, pool.apply(lambda: middle.read(6)), middle.tell())
    """
    assert run(source) == "True import 0\n"


REOPENED = """
    for name in ("old", "new"):
        with open(name, "w") as file: file.write(name + " rows")
    fd, parent = os.open("old", os.O_RDONLY), os.getpid()

    def reopen():
        os.close(fd)
        assert os.open({name!r}, os.{access}) == fd

    def in_another_thread():
        if os.getpid() == parent:
            (thread := threading.Thread(target=reopen)).start(), thread.join()

    os.register_at_fork(before=in_another_thread)
    with Pool(1, context="fork") as pool:
        print(pool.apply(lambda: {task}), os.lseek(fd, 0, os.SEEK_CUR))
"""


@pytest.mark.parametrize("name", ["old", "new"])
def test_a_file_reopened_just_before_the_fork_is_read_at_the_workers_own_position(run, name):
    source = REOPENED.format(name=name, access="O_RDONLY", task="os.read(fd, 3).decode()")
    assert run(source) == f"{name} 0\n"


def test_a_file_reopened_for_writing_just_before_the_fork_shares_its_position(run):
    source = REOPENED.format(name="old", access="O_WRONLY", task="os.write(fd, b'row')")
    assert run(source) == "3 3\n"


def test_a_lock_that_a_fork_hook_takes_in_the_worker_stays_held(run):
    source = """
        import fcntl

        def lock():
            global held
            held = open(str(os.getpid()), opener=lambda name, flags: os.open(name, os.O_CREAT))
            fcntl.flock(held, fcntl.LOCK_SH)

        def is_locked():
            with open(str(os.getpid())) as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    return True

        os.register_at_fork(after_in_child=lock)
        with Pool(1, context="fork") as pool:
            print(pool.apply(is_locked))
    """
    assert run(source) == "True\n"


def test_an_open_file_of_a_process_that_has_ended_fails_no_task(run):
    source = """
        import subprocess

        with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as child:
            fd = os.open(f"/proc/{child.pid}/maps", os.O_RDONLY)
        with Pool(1, context="fork") as pool:
            print(pool.apply(abs, (-1,)))
    """
    assert run(source) == "1\n"


def test_a_file_that_is_still_being_opened_fails_no_task(run):
    source = """
        import io

        def set_up():
            asked = threading.Event()

            class Slow(io.BufferedWriter):
                def seekable(self):  # a TextIOWrapper asks this last, as it is made
                    asked.set()
                    time.sleep(60)

            buffer = Slow(io.FileIO("log", "w"))
            threading.Thread(target=io.TextIOWrapper, args=[buffer], daemon=True).start()
            asked.wait()

        with Pool(1, set_up) as pool:
            print(pool.map(abs, [-1, -2]))
    """
    assert run(source) == "[1, 2]\n"
