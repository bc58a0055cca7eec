"""Raises from a signal handler at seeded moments of `start` or `submit`, and checks the outcome."""

import gc
import os
import random
import signal
import sys
import threading
import time

import multiprocess

import safepickle

SCALE = [1]
fired = []


def scaled(data):
    return len(data) * SCALE[0]


def start(pool):
    with safepickle.Pool(2) as inner:
        inner.apply(scaled, ("a",))


def submit(pool):
    SCALE[0] += 1
    for size in (1, 2 << 20, 1):
        pool.apply_async(scaled, (bytes(size),))
    list(pool.imap(scaled, "ab"))


def is_swallowed(work, pool, error, delay):
    def handler(number, frame):
        if not fired:
            fired.append(error)
            raise error

    fired.clear()
    signal.signal(signal.SIGALRM, handler)
    try:
        try:
            signal.setitimer(signal.ITIMER_REAL, delay)
            work(pool)
            return fired == [error]
        finally:
            fired.append(None)
            signal.setitimer(signal.ITIMER_REAL, 0)
    except error:
        return False


def main(work):
    sys.unraisablehook = lambda _: fired.append(None)  # Python drops what a finalizer raises
    dice, pool = random.Random(0), safepickle.Pool(1)
    for _ in range(2):
        began = time.perf_counter()
        work(pool)
    span = time.perf_counter() - began
    for _ in range(60):
        error = dice.choice([KeyboardInterrupt, TimeoutError])
        assert not is_swallowed(work, pool, error, 1e-5 + dice.random() * span)
        assert pool.apply(scaled, ("a",)) == SCALE[0]
    pool.close()
    pool.join()
    deadline = time.monotonic() + 10
    while threading.active_count() > 1 or multiprocess.active_children():
        assert time.monotonic() < deadline, threading.enumerate()
        gc.collect()
        time.sleep(0.05)
    assert len(os.listdir("/dev/fd")) < 16


if __name__ == "__main__":
    main({"start": start, "submit": submit}[sys.argv[1]])
