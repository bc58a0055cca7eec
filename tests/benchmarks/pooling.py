"""Time a two-worker Pool beside multiprocessing's and multiprocess's, and check the targets.

    python tests/benchmarks/pooling.py [--first] [--model] [--huge] [--soak]

A figure is the best of several rounds of wall time, in rotating order. A target is the most time
allowed, as a multiple of the faster peer's. Needs numpy, and pandas for the last row.
"""

import argparse
import collections
import contextlib
import functools
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import multiprocess
import numpy as np
import pooling_workloads as work

import safepickle

ROUNDS = 6
WORKERS = 2
MAKERS = {
    "safepickle": safepickle.Pool,
    "multiprocessing": multiprocessing.get_context("fork").Pool,
    "multiprocess": multiprocess.get_context("fork").Pool,
}


def warm_jobs():
    """Each is a title, a function of the pool, its right result and its target."""
    batches = [[{"id": i, "text": str(i)} for i in range(2000)] for _ in range(20)]
    arrays = [np.full(4_000_000, float(i)) for i in range(4)]
    look_up = functools.partial(work.look_up, {i: str(i) for i in range(10_000)})

    def round_trips(pool):
        return sum(pool.apply(work.increment, (i,)) for i in range(1000))

    def there_and_back(pool):
        return sum(map(work.corners, pool.map(work.echo, arrays, 1)))

    return [
        ("1000 round trips", round_trips, 500_500, 1.0),
        ("5000 tiny tasks", lambda p: sum(p.imap(work.increment, range(5000))), 12_502_500, 0.7),
        ("20 batches of records", lambda p: sum(p.map(len, batches, 1)), 40_000, 1.2),
        ("4 x 32 MB to workers", lambda p: sum(p.map(work.corners, arrays, 1)), 12.0, 0.3),
        ("4 x 32 MB there and back", there_and_back, 12.0, 0.3),
        ("heavy function, 40 tasks", lambda p: len(p.map(look_up, range(40), 1)), 40, 0.25),
    ]


def compare(title, measure, target, peers=("multiprocessing", "multiprocess")):
    """Print a row, and tell whether it meets its target. `measure` gives a pool's seconds."""
    best = dict.fromkeys(MAKERS, float("inf"))
    order = collections.deque(MAKERS)
    for _ in range(ROUNDS):
        order.rotate()
        for name in order:
            best[name] = min(best[name], measure(name))
    ratio = best["safepickle"] / min(map(best.get, peers))
    row = "  ".join(f"{name} {seconds * 1e3:.0f}" for name, seconds in best.items())
    print(f"{title:25} {ratio:5.2f}x (target {target:<4})  ms: {row}", flush=True)
    return ratio <= target


def time_job(pools, job, expected, name):
    start = time.perf_counter()
    result = job(pools[name])
    seconds = time.perf_counter() - start
    assert result == expected, (name, result)
    return seconds


def time_first_result(name):
    start = time.perf_counter()
    with MAKERS[name](WORKERS) as pool:
        assert pool.apply(work.total_with_pandas, (5,)) == 10
        return time.perf_counter() - start


FIRST_POOL = """
import time, multiprocess, pandas, safepickle, torch
start = time.perf_counter()
with {library}.Pool(2) as pool:
    assert pool.apply(lambda: float(torch.tensor(pandas.Series([1]).sum()))) == 1
    print(time.perf_counter() - start)
"""


def first():
    """The first result of a program's first pool, which includes the import of the pool's code."""
    times = {"safepickle": [], "multiprocess": []}
    for library in [*times] * 4:
        command = [sys.executable, "-c", FIRST_POOL.format(library=library)]
        times[library].append(float(subprocess.check_output(command)))
    ours, theirs = map(min, times.values())
    row = f"safepickle {ours * 1e3:.0f}  multiprocess {theirs * 1e3:.0f}"
    print(f"first result beside torch and pandas {ours / theirs:5.2f}x (target 3)  ms: {row}")
    return ours <= 3 * theirs


def model():
    """1,000 calls that use a 1 GB model in a module, on a new pool: its first look counts too."""
    work.MODEL.update({layer: np.ones(2**27 // 64) for layer in range(64)})

    def time_calls(name):
        with MAKERS[name](WORKERS) as pool:
            pool.apply(abs, (0,))
            start = time.perf_counter()
            results = [pool.apply_async(work.predict, (n,)) for n in range(1000)]
            assert sum(result.get() for result in results) == 1000
            return time.perf_counter() - start

    return compare("1000 calls, 1 GB model", time_calls, 2.0, peers=["multiprocess"])


def speed():
    with contextlib.ExitStack() as stack:
        pools = {name: stack.enter_context(make(WORKERS)) for name, make in MAKERS.items()}
        met = [
            compare(title, functools.partial(time_job, pools, job, expected), target)
            for title, job, expected, target in warm_jobs()
        ]
    work.total_with_pandas(1)  # so that a forked worker inherits it
    met.append(compare("a later pool, with pandas", time_first_result, 3.0))
    print(f"{sum(met)}/{len(met)} targets met")
    return all(met)


def huge(size=4_500_000_000):
    with safepickle.Pool(1) as pool:
        start = time.perf_counter()
        ramp = pool.apply(work.ramp, (size,))
        seconds = time.perf_counter() - start
    count = size // 8
    print(f"a result of {ramp.nbytes / 1e9:.1f} GB came back in {seconds:.1f} s")
    return len(ramp) == count and ramp[-1] == count - 1 and ramp.sum() == count * (count - 1) // 2


def kill_at_random(pool, stop):
    dice = random.Random(0)
    while not stop.wait(dice.uniform(0, 0.1)):
        with contextlib.suppress(ProcessLookupError):
            os.kill(dice.choice(list(pool._pool)).pid, signal.SIGKILL)


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20


def soak(count=100_000):
    stop, died, memory = threading.Event(), 0, []
    with safepickle.Pool(WORKERS) as pool:
        threading.Thread(target=kill_at_random, args=(pool, stop), daemon=True).start()
        results = pool.imap(work.echo_or_nap, range(count))
        for number in range(count):
            try:
                assert next(results) == number
            except safepickle.WorkerDiedError:
                died += 1
            if (number + 1) % (count // 5) == 0:
                memory.append(resident_megabytes())
        stop.set()
        assert list(results) == []
    print(f"{count - died:,} results and {died} deaths; resident MB at each fifth: {memory}")
    return died > 0 and memory[-1] - memory[0] <= 5


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--first", action="store_true", help="the first pool; needs torch")
    parser.add_argument("--model", action="store_true", help="a 1 GB model in a module")
    parser.add_argument("--huge", action="store_true", help="a 4.5 GB result; needs 10 GB free")
    parser.add_argument("--soak", action="store_true", help="100,000 tasks among random kills")
    asked = parser.parse_args()
    checks = [check for check in (first, model, huge, soak) if getattr(asked, check.__name__)]
    return 0 if all([check() for check in checks or [speed]]) else 1  # noqa: C419 - run them all


if __name__ == "__main__":
    sys.exit(main())
