"""Recipes that use a pool's private names. With an argument, they run patched."""

import sys
import time

import multiprocess.pool as pools


def istarmap(self, func, iterable, chunksize=1):
    batches = pools.Pool._get_tasks(func, iterable, chunksize)
    result = pools.IMapIterator(self)
    tasks = self._guarded_task_generation(result._job, pools.starmapstar, batches)
    self._taskqueue.put((tasks, result._set_length))
    return (item for chunk in result for item in chunk)


pools.Pool.istarmap = istarmap
if sys.argv[1:]:
    import safepickle.auto  # noqa: F401
with pools.Pool(2) as pool:
    print(list(pool.istarmap(pow, [(n, 2) for n in range(7)], 3)), list(pool.istarmap(pow, [])))
    try:
        list(pool.istarmap(divmod, [(1, 1), (1, 0)]))
    except ZeroDivisionError:
        print("raised")
    for n in range(20):
        while pool._taskqueue.qsize() > 2:
            time.sleep(0.001)
        last = pool.apply_async(abs, (-n,))
    lazy, whole = pool.imap_unordered(abs, range(5)), pool.map_async(abs, range(8), 2)
    while lazy._index != lazy._length or whole._number_left:
        time.sleep(0.001)
    print(last.get(), lazy._length)
