"""Time a 10,000-task dask graph and a joblib run with and without the patch.

    python tests/benchmarks/patching.py [--rounds N]

Each side has a process and warm workers of its own, and they take turns. A figure is the best
round's CPU time, summed over the process and its workers, which other load disturbs less than it
does wall time. The target is at most 5% more. The tasks do nothing, which is the worst case.
"""

import argparse
import contextlib
import logging
import operator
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
    """Run the function that each input line names, and print the CPU and wall times."""
    if side == "patched":
        import safepickle

        safepickle.patch()
    with JOBS[job]() as run:
        for line in sys.stdin:
            cpu, wall = cpu_time(), time.perf_counter()
            results = run(FUNCTIONS[line.strip()])
            print(cpu_time() - cpu, time.perf_counter() - wall, flush=True)
            assert list(results) == [-n for n in range(len(results))]


def measure(sides, function, rounds):
    """The best CPU time and the best wall time of each side."""
    times = {side: [] for side in sides}
    for number in range(rounds):
        for side in sorted(sides, reverse=bool(number % 2)):
            print(function, file=sides[side].stdin, flush=True)
            times[side].append([float(word) for word in sides[side].stdout.readline().split()])
    return [list(map(min, zip(*times[side], strict=True))) for side in ("stock", "patched")]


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
                (cpu, wall), (our_cpu, our_wall) = measure(sides, function, rounds)
                met &= our_cpu <= TARGET * cpu
                print(
                    f"{job:22} {function:21} CPU {cpu:6.2f} s -> {our_cpu:6.2f} s "
                    f"({our_cpu / cpu:.2f})   wall {wall:6.2f} s -> {our_wall:6.2f} s "
                    f"({our_wall / wall:.2f})",
                    flush=True,
                )
    return 0 if met else 1


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", default="", help="dask or joblib")
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    chosen = [job for job in JOBS if job.startswith(arguments.only)]
    sys.exit(serve(*arguments.serve) if arguments.serve else main(arguments.rounds, chosen))
