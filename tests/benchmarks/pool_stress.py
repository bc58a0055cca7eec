"""Pass a 4.5 GB result through the pool, and run 100,000 tasks among random kills.

python tests/benchmarks/pool_stress.py      # needs Linux and 10 GB of free memory
"""

import contextlib
import os
import random
import signal
import sys
import threading
import time
from pathlib import Path

import pooling_workloads as work

import safepickle

WORKERS = 2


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


if __name__ == "__main__":
    sys.exit(not all([huge(), soak()]))
