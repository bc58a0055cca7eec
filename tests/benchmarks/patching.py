"""Time a 10,000-task dask graph and a joblib run with and without the patch.

    python tests/benchmarks/patching.py [--rounds N]

Each side has a process and warm workers of its own. Both run at once, so that a change in the
machine's speed meets them alike. A figure is the median round's ratio of CPU times, each summed
over a process and its workers. The target is at most 5% more. The tasks do nothing.
"""

import argparse
import contextlib
import logging
import operator
import statistics
import subprocess
import sys
import time

import psutil

TARGET = 1.05
TASKS = 10_000
FUNCTIONS = {"an imported function": operator.neg, "a script's lambda": lambda n: -n}


def cpu_time():
    workers = psutil.Process().children(recursive=True)
    return time.process_time() + sum(sum(worker.cpu_times()[:2]) for worker in workers)


@contextlib.contextmanager
def dask_graph():
    from distributed import Client

    options = {"n_workers": 2, "threads_per_worker": 1, "silence_logs": logging.ERROR}
    with Client(host="127.0.0.1", dashboard_address=None, **options) as client:
        yield lambda function: client.gather(client.map(function, range(TASKS), pure=False))


@contextlib.contextmanager
def joblib_run():
    from joblib import Parallel, delayed

    with Parallel(2, batch_size=1) as parallel:
        yield lambda function: parallel(map(delayed(function), range(TASKS)))


JOBS = {"dask, 10,000 tasks": dask_graph, "joblib, 10,000 tasks": joblib_run}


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


def main(rounds, jobs):
    met = True
    for job in jobs:
        with contextlib.ExitStack() as stack:
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
            sides = {
                side: stack.enter_context(
                    subprocess.Popen([sys.executable, __file__, "--serve", job, side], **pipes)
                )
                for side in ("stock", "patched")
            }
            for function in FUNCTIONS:
                ratios = [ratio(sides, function) for _ in range(rounds)]
                median, each = statistics.median(ratios), " ".join(map("{:.2f}".format, ratios))
                met &= median <= TARGET
                print(f"{job:22} {function:21} {median:.2f}x (rounds: {each})", flush=True)
    return 0 if met else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="dask or joblib")
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    chosen = [job for job in JOBS if job.startswith(arguments.only)]
    sys.exit(serve(*arguments.serve) if arguments.serve else main(arguments.rounds, chosen))
