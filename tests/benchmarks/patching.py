"""Time work that needs no patch, patched as a ratio to unpatched.

For dask and joblib, each side has a process and warm workers of its own. Both run at once, so that
a change in the machine's speed meets them alike. A figure is the median round's ratio of CPU
times, each summed over a process and its workers. The tasks do nothing.
"""

import contextlib
import copy
import functools
import logging
import operator
import pickle
import statistics
import subprocess
import sys
import time

import psutil
from timing import QUICK, cpu_seconds, print_table, sized, take_turns

TASKS = 200 if QUICK else 2_000
FUNCTIONS = {"imported function": operator.neg, "script's lambda": lambda n: -n}


def cpu_time():
    workers = psutil.Process().children(recursive=True)
    return time.process_time() + sum(sum(worker.cpu_times()[:2]) for worker in workers)


@contextlib.contextmanager
def dask_graph():
    from distributed import Client

    options = {"n_workers": 2, "threads_per_worker": 1, "silence_logs": logging.ERROR}
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0"}  # two run at once
    with Client(host="127.0.0.1", dashboard_address=None, **options) as client:
        yield lambda function: client.gather(client.map(function, range(TASKS), pure=False))


@contextlib.contextmanager
def joblib_run():
    from joblib import Parallel, delayed

    with Parallel(2, batch_size=1) as parallel:
        yield lambda function: parallel(map(delayed(function), range(TASKS)))


JOBS = {"dask": dask_graph, "joblib": joblib_run}


def serve(job, side):
    """Run the function that each input line names, and print its CPU time."""
    if side == "patched":
        import safepickle

        safepickle.patch()
    with JOBS[job]() as run:
        for line in sys.stdin:
            cpu = cpu_time()
            results = run(FUNCTIONS[line.strip()])
            print(cpu_time() - cpu, flush=True)
            assert list(results) == [-n for n in range(len(results))]


def ratio(sides, function):
    for side in sides.values():
        print(function, file=side.stdin, flush=True)
    stock, patched = (float(sides[name].stdout.readline()) for name in ("stock", "patched"))
    return patched / stock


def host_rows(job):
    with contextlib.ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = [sys.executable, __file__, *sys.argv[1:], "--serve", job]
        sides = {
            side: stack.enter_context(subprocess.Popen([*command, side], **pipes))
            for side in ("stock", "patched")
        }
        ratio(sides, next(iter(FUNCTIONS)))  # warms the workers
        for function in FUNCTIONS:
            ratios = [ratio(sides, function) for _ in range(sized(3))]
            yield f"{job}, {function}", statistics.median(ratios)


def standard_library_rows():
    import safepickle

    def measure(call, repeats, patched):
        if patched:
            safepickle.patch("copy", "pickle")
        seconds = cpu_seconds(call, repeats)
        safepickle.unpatch()
        return seconds

    dicts = [{"number": n, "name": str(n), "tags": [n]} for n in range(2000)]
    # Each call looks its function up anew, since the patch replaces it.
    for title, call, repeats in [
        ("`deepcopy`, one number", lambda: copy.deepcopy(1), 5000),
        ("`deepcopy`, 2,000 dicts", lambda: copy.deepcopy(dicts), 2),
        ("`pickle.dumps`, one number", lambda: pickle.dumps(1), 5000),
        ("`pickle.dumps`, 2,000 dicts", lambda: pickle.dumps(dicts), 10),
    ]:
        sides = {side: functools.partial(measure, call, repeats, side) for side in (False, True)}
        best = take_turns(sides, 11)
        yield title, best[True] / best[False]


if __name__ == "__main__":
    if "--serve" in sys.argv:
        serve(*sys.argv[-2:])
    else:
        rows = [*host_rows("dask"), *host_rows("joblib"), *standard_library_rows()]
        print_table(["Work", "Ratio"], rows)
