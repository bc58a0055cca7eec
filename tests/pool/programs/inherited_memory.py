"""Uses a lock and shared memory, which only a forked worker can have."""

import multiprocess
import numpy as np

from safepickle import Pool, UnpicklableError

lock, large = multiprocess.Lock(), np.ones(2_000_000)
shared = np.frombuffer(multiprocess.RawArray("d", 2))


def write(index):
    with lock:
        shared[index] += 1
    return large.ctypes.data


with Pool(2, context="fork") as pool:
    for _ in range(2):
        assert pool.map(write, [0, 1]) == [large.ctypes.data] * 2
print(shared)
with Pool(1, context="forkserver") as pool:
    for task in (lambda: lock, lambda: shared):
        try:
            pool.apply(task)
        except UnpicklableError as error:
            print(error.culprits[0].path, error.culprits[0].reason)
