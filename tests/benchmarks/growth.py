"""Measures of memory and of growth with size, and plain data of any size."""

import multiprocessing
import resource
import time
import tracemalloc

MOST_GROWTH = 2.0  # of the cost for each item; quadratic growth would be 10 at each step
MEMORY_NOISE = 10e6


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def cost(call_for, size, results, traced):
    """The CPU seconds of one call, and the bytes by which it raises the peak memory (on Linux)."""
    call_for(1)()
    call = call_for(size)
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.process_time()
    call()
    took = time.process_time() - start
    added = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) * 1024
    results.put((took, peak_bytes(call) if traced else added))


def grows_linearly(title, call_for, size, traced=False, rounds=1):
    """Print the time and memory at 1, 10 and 100 times `size`. `call_for(size)` sets up a call.

    `traced` counts allocations instead, for a call whose set-up has already raised the peak.
    """
    context = multiprocessing.get_context("fork")

    def measure(factor):
        results = context.Queue()
        child = context.Process(target=cost, args=(call_for, size * factor, results, traced))
        child.start()
        child.join()
        return results.get(timeout=1)

    tries = [[measure(factor) for factor in (1, 10, 100)] for _ in range(rounds)]
    costs = list(map(min, zip(*tries, strict=True)))
    row = "  ".join(f"{took:6.2f} s {peak / 1e6:5.0f} MB" for took, peak in costs)
    (took, peak), (last_took, last_peak) = costs[1:]
    growth = last_took / took / 10, last_peak / max(peak, MEMORY_NOISE) / 10
    print(f"{title:34} {row}  for each item: {growth[0]:.2f}x, {growth[1]:.2f}x", flush=True)
    return max(growth) <= MOST_GROWTH


def records(count):
    return [{"id": i, "text": str(i), "v": [1.0, i]} for i in range(count)]


class Row:
    def __init__(self, key, following=None):
        self.key, self.label, self.following = key, str(key), following


def chain(count):
    row = None
    for key in range(count):
        row = Row(key, row)
    return row
