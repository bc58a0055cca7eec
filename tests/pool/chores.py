"""Tasks that any worker can import, and what the pool's tests check with."""

import ctypes
import importlib
import logging
import os
import signal
import threading
import time
from pathlib import Path

IS_POSIX = os.name == "posix"
CONTEXTS = [None, "fork", "forkserver", "spawn"] if IS_POSIX else [None]
FORK = "fork" if IS_POSIX else "spawn"  # where a test wants only a quick start
KILL = signal.SIGKILL if IS_POSIX else signal.SIGTERM
KILLED = "SIGKILL" if IS_POSIX else "status 15"
kept = []


def square(x, delay=0):
    time.sleep(delay)
    return x * x


def echo(value):
    return value


def keep(*values):
    kept.extend(values)


def call_kept(index, method, *args):
    return getattr(kept[index], method)(*args)


def fail(error):
    raise error


def invert(x):
    return 1 / x


def die(signum=KILL):
    os.kill(os.getpid(), signum)
    time.sleep(60)


def die_at(fatal, x):
    return die() if x == fatal else x


def segfault():
    importlib.import_module("faulthandler").disable()
    importlib.import_module("resource").setrlimit(4, (0, 0))  # RLIMIT_CORE
    ctypes.string_at(0)


def stick_in_c(marker=None):
    """Holds the GIL, and outlasts any signal that can be caught."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    threading.Thread(target=wait_in_thread, daemon=True).start()
    time.sleep(0.02)
    if marker:
        Path(marker).write_text(str(os.getpid()))
    if not IS_POSIX:
        ctypes.PyDLL("kernel32").Sleep(-1)  # for ever
    mutex = ctypes.create_string_buffer(128)
    lock = ctypes.PyDLL(None).pthread_mutex_lock
    lock(mutex)
    lock(mutex)  # for ever


def wait_in_thread():
    time.sleep(60)


def meet(folder, count=2):
    """Returns only once `count` workers are in here together."""
    Path(folder, str(os.getpid())).touch()
    assert wait_for(lambda: len(os.listdir(folder)) >= count)
    return os.getpid()


def log(name, level, message, *args):
    logging.getLogger(name).log(level, message, *args)


class Reduces:
    """Loads as the result of a call."""

    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call[0], self.call[1:]


class Refuses:
    """Makes a call when it is pickled."""

    def __init__(self, *call):
        self.call = call

    def __reduce__(self):
        return self.call[0](*self.call[1:])


def wait_for(condition, seconds=20):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)
    return condition()


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def still_works(pool):
    assert pool.map(square, range(4)) == [0, 1, 4, 9]
    pool.close()
    pool.join()
