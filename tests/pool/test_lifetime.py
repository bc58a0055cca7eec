"""Nothing outlives its pool or its parent, and Ctrl-C is prompt."""

import contextlib
import gc
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from pool.chores import echo, is_alive, wait_for
from support import ROOT, run_script, write_files

from safepickle import Pool

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


@contextlib.contextmanager
def started(source, folder, *arguments):
    """A script in a process group of its own."""
    write_files(folder, {"script.py": source})
    with subprocess.Popen(
        [sys.executable, "script.py", *arguments],
        cwd=folder,
        env={**os.environ, "PYTHONPATH": str(ROOT / "tests")},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as script:
        try:
            yield script
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(script.pid, signal.SIGKILL)


def group_members(leader):
    found = []
    for pid in map(int, filter(str.isdigit, os.listdir("/proc"))):
        with contextlib.suppress(OSError):
            if os.getpgid(pid) == leader and is_alive(pid):
                found.append(pid)
    return found


def usage():
    return {
        "descriptors": set(os.listdir("/proc/self/fd")),
        "threads": set(threading.enumerate()),
        "mappings": Path("/proc/self/maps").read_text().count("/dev/shm/"),
    }


@pytest.mark.parametrize("context", [None, "fork", "spawn"])
def test_nothing_outlives_the_pool(context):
    Pool(1).terminate()  # the fork server stays
    gc.collect()
    before, payload = usage(), bytes(5 << 20)
    with Pool(2, echo, (payload,), context=context, stall_warning=60) as pool:
        results = pool.map(echo, [payload] * 2)
        unfinished = pool.map_async(echo, [payload] * 20, 1)
    after = usage()
    assert all(after[kind] <= before[kind] for kind in before), (before, after)
    assert not any(os.path.exists(f"/proc/{process.pid}") for process in pool._pool)
    assert results == [payload] * 2
    assert unfinished.ready()


@pytest.mark.parametrize("context", ["forkserver", "fork", "spawn"])
def test_nothing_outlives_a_killed_parent(tmp_path, context):
    source = """
        import sys
        from pool.chores import stick_in_c
        from safepickle import Pool

        def nest():
            Pool(1, context="fork").apply(stick_in_c, ("stuck",))

        Pool(2, context=sys.argv[1]).apply(nest)
    """
    with started(source, tmp_path, context) as script:
        assert wait_for((tmp_path / "stuck").exists, 60)
        script.kill()
        assert wait_for(lambda: not group_members(script.pid))


def test_ctrl_c_drops_the_interrupted_map_and_nothing_else(tmp_path):
    source = """
        import os, signal, time
        from pool.chores import stick_in_c, wait_for
        from safepickle import Pool

        signal.signal(signal.SIGINT, signal.default_int_handler)
        pool = Pool(2)
        other = pool.apply_async(lambda: wait_for(lambda: os.path.exists("caught"), 60))
        try:
            pool.map(stick_in_c, ["stuck"] * 100, 1)
        except KeyboardInterrupt:
            open("caught", "w").close()
        print(other.get(), pool.map(abs, [-1, -2]))
        pool.close()
        pool.join()
    """
    with started(source, tmp_path) as script:
        assert wait_for((tmp_path / "stuck").exists, 60)
        os.killpg(script.pid, signal.SIGINT)
        assert script.communicate(timeout=60) == ("True [1, 2]\n", "")


@pytest.mark.parametrize(
    "call",
    [
        "Pool(2).apply_async(stick_in_c, ('stuck',)).get()",
        "ProcessPoolExecutor(2).submit(stick_in_c, 'stuck').result()",
        "with ProcessPoolExecutor(2) as executor: executor.submit(stick_in_c, 'stuck')",
    ],
)
def test_an_uncaught_ctrl_c_ends_everything(tmp_path, call):
    source = f"""
        import signal
        from pool.chores import stick_in_c
        from safepickle import Pool, ProcessPoolExecutor

        signal.signal(signal.SIGINT, signal.default_int_handler)
        {call}
    """
    with started(source, tmp_path) as script:
        assert wait_for((tmp_path / "stuck").exists, 60)
        os.killpg(script.pid, signal.SIGINT)
        assert script.communicate(timeout=60)[1].count("KeyboardInterrupt") == 1
        assert wait_for(lambda: not group_members(script.pid))


def test_a_pool_left_open_ends_with_the_script(tmp_path):
    source = """
        import multiprocessing, time
        from safepickle import Pool

        pools = [Pool(1, context=multiprocessing.get_context("fork")), Pool(1)]
        results = [pool.apply_async(time.sleep, (600,)) for pool in pools]
    """
    with started(source, tmp_path) as script:
        assert script.communicate(timeout=60) == ("", "")
        assert wait_for(lambda: not group_members(script.pid))


def test_a_program_with_its_own_ideas_about_signals_and_files(tmp_path):
    source = """
        import os, resource, signal, socket
        from safepickle import Pool, WorkerDiedError

        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        socket.setdefaulttimeout(0.001)
        resource.setrlimit(resource.RLIMIT_NOFILE, (40, 4096))
        for context in (None, "fork"):
            with Pool(10, context=context) as pool:
                try:
                    pool.apply(os._exit, (1,))
                except WorkerDiedError:
                    print(pool.map(abs, [-1, -2]), flush=True)
    """
    assert run_script(source, tmp_path) == "[1, 2]\n" * 2
