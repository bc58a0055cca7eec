"""Time a two-worker Pool beside multiprocessing's, multiprocess's, loky's and mpire's."""

import contextlib
import functools
import importlib
import subprocess
import sys
import time

import numpy as np
import pooling_workloads as work
from timing import print_table, sized, take_turns, wall_seconds

WORKERS = 2
PEERS = "multiprocessing", "multiprocess", "loky", "mpire"
LIBRARIES = "safepickle", *PEERS


@contextlib.contextmanager
def open_pool(name):
    """A pool as two functions: one makes a single call, and one maps with a task for each item."""
    library = importlib.import_module(name)
    if name == "loky":
        with library.ProcessPoolExecutor(WORKERS) as pool:
            yield lambda function, item: pool.submit(function, item).result(), pool.map
    elif name == "mpire":
        with library.WorkerPool(WORKERS, keep_alive=True) as pool:
            yield (
                lambda function, item: pool.apply(function, (item,)),
                # mpire would take an item that is a list for several arguments. Its ordered
                # `imap` fails on workers that `apply` started.
                lambda function, items: pool.imap_unordered(function, [*zip(items)], chunk_size=1),
            )
    else:
        context = library if name == "safepickle" else library.get_context("fork")
        with context.Pool(WORKERS) as pool:
            yield lambda function, item: pool.apply(function, (item,)), pool.imap


def warm_jobs():
    """Jobs by title: a function of a pool's `call` and `each`, and the sum of its results."""
    trips, tasks = sized(500), sized(5000)
    batches = [[{"id": i, "text": str(i)} for i in range(2000)] for _ in range(20)]
    arrays = [np.full(sized(4_000_000), float(i)) for i in range(4)]
    look_up = functools.partial(work.look_up, {i: str(i) for i in range(10_000)})
    return {
        "500 round trips": (lambda call, _: [call(work.increment, 0) for _ in range(trips)], trips),
        "5,000 tiny tasks": (lambda _, each: each(work.increment, [0] * tasks), tasks),
        "20 batches of dicts": (lambda _, each: each(len, batches), 40_000),
        "32 MB arrays, both ways": (lambda _, each: map(work.corners, each(work.echo, arrays)), 12),
        "Large function, 40 tasks": (lambda _, each: map(int, each(look_up, range(40))), 780),
    }


def time_job(pool, job, expected):
    def run():
        assert sum(job(*pool)) == expected

    return wall_seconds(run)


def print_first_result_time(name):
    """Run in a new interpreter that has pandas loaded, as a user's script would."""
    work.total_with_pandas(1)
    importlib.import_module(name)
    start = time.perf_counter()
    with open_pool(name) as (call, _):
        assert call(work.total_with_pandas, 5) == 10
        print(time.perf_counter() - start)


def time_first_result(name):
    return float(subprocess.check_output([sys.executable, __file__, "--first", name]))


def compare(title, measures):
    best = take_turns(measures, 4)
    return [title, *(best["safepickle"] / best[peer] for peer in PEERS)]


def rows():
    with contextlib.ExitStack() as stack:
        pools = {name: stack.enter_context(open_pool(name)) for name in LIBRARIES}
        for title, job in warm_jobs().items():
            yield compare(title, {n: functools.partial(time_job, pools[n], *job) for n in pools})
    yield compare("First result", {n: functools.partial(time_first_result, n) for n in LIBRARIES})


if __name__ == "__main__":
    if "--first" in sys.argv:
        print_first_result_time(sys.argv[-1])
    else:
        print_table(["Work", *PEERS], rows())
