"""What the benchmarks of fingerprints and diagnosis share: ratios, and growth with size."""

import gc
import time
import tracemalloc

MOST_GROWTH = 2.0  # of the cost for each item; quadratic growth would be 10 at each step


def seconds(call):
    gc.collect()
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def peak_bytes(call):
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def compare(title, ours, peer, target, rounds=5):
    """Print the ratio of the best wall times, and tell whether it meets its target."""
    ours_best, peer_best = map(
        min, zip(*((seconds(ours), seconds(peer)) for _ in range(rounds)), strict=True)
    )
    ratio = ours_best / peer_best
    times = f"{ours_best * 1e3:.1f} ms beside {peer_best * 1e3:.1f} ms"
    print(f"{title:34} {ratio:5.2f}x (target {target})  {times}", flush=True)
    return ratio <= target


def grows_linearly(title, call_for, size):
    """Print the time and memory at 1, 10 and 100 times `size`. `call_for(size)` sets up a call."""
    costs = []
    for factor in 1, 10, 100:
        call = call_for(size * factor)
        best = min(seconds(call) for _ in range(3 if factor < 100 else 1))
        costs.append((best, peak_bytes(call)))
        del call
    row = "  ".join(f"{best:7.3f} s {peak / 1e6:7.1f} MB" for best, peak in costs)
    growth = [last / before / 10 for before, last in zip(*costs[1:], strict=True)]
    print(
        f"{title:34} {row}  last step: {growth[0]:.2f}x time, {growth[1]:.2f}x memory an item",
        flush=True,
    )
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
