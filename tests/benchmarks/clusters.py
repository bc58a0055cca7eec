"""Time Ray and Spark with and without the patch.

    tests/ray_and_spark/isolated python tests/benchmarks/clusters.py [--rounds N] [--only ray|spark]

Each side has a driver and a warm local cluster of its own. They take turns, and each goes first in
every other round. A figure is the median round's ratio of wall times, and beside it that of CPU
times, summed over the driver and all that it started. The target for Ray is at most 5% more time.
"""

import argparse
import contextlib
import statistics
import subprocess
import sys
import time
from pathlib import Path

import psutil

sys.path.append(str(Path(__file__).parent.parent / "ray_and_spark"))
from starting import require_loopback, start_ray, start_spark

TARGET = 1.05
ANSWER = "answer:"  # the hosts print too


@contextlib.contextmanager
def ray_jobs():
    import numpy as np
    import ray

    array = np.ones(12_500_000)
    nothing, echo = ray.remote(lambda: None), ray.remote(lambda value: value)

    def empty_tasks():
        assert len(ray.get([nothing.remote() for _ in range(10_000)])) == 10_000

    def arrays():
        for _ in range(20):
            assert ray.get(echo.remote(ray.put(array))).nbytes == 100_000_000

    def small_objects():
        assert ray.get([echo.remote((n, range(n))) for n in range(5_000)])[-1][0] == 4_999

    with start_ray(object_store_memory=1_000_000_000):
        yield empty_tasks, arrays, small_objects


@contextlib.contextmanager
def spark_jobs():
    from pyspark.sql import Row

    def empty_tasks():
        assert spark.sparkContext.parallelize([], 100).count() == 0

    def rows():
        made = spark.sparkContext.range(200_000, numSlices=2).map(lambda n: Row(n=n))
        assert len(made.collect()) == 200_000

    with start_spark() as spark:
        yield empty_tasks, rows


HOSTS = {"ray": ("ray", ray_jobs), "spark": ("pyspark", spark_jobs)}
# Each job's title, and whether it has the target.
JOBS = {
    "ray": {
        "10,000 empty tasks": True,
        "a 100 MB array there and back, 20 times": True,
        "5,000 tasks with a pickled argument and result": False,
    },
    "spark": {"100 empty tasks": False, "collecting 200,000 Rows": False},
}


def cpu_time():
    cpu = time.process_time()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            cpu += sum(process.cpu_times()[:4])
    return cpu


def serve(host, side):
    """Run the job whose number each input line gives, and print its two times."""
    name, start = HOSTS[host]
    if side == "patched":
        import safepickle

        safepickle.patch(name)
    with start() as jobs:
        for line in sys.stdin:
            cpu, began = cpu_time(), time.perf_counter()
            jobs[int(line)]()
            wall = time.perf_counter() - began
            print(ANSWER, wall, cpu_time() - cpu, flush=True)


def timed(side, job):
    print(job, file=side.stdin, flush=True)
    answer = next(line for line in side.stdout if ANSWER in line)
    return [float(word) for word in answer.partition(ANSWER)[2].split()]


def compare(host, rounds):
    met = True
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, __file__, "--serve", host]
    with (
        subprocess.Popen([*command, "stock"], **pipes) as stock,
        subprocess.Popen([*command, "patched"], **pipes) as patched,
    ):
        for job, (title, has_target) in enumerate(JOBS[host].items()):
            ratios = []
            for turn in range(1 + rounds):
                order = (stock, patched) if turn % 2 else (patched, stock)
                times = {side: timed(side, job) for side in order}
                ratios.append([a / b for a, b in zip(times[patched], times[stock], strict=True)])
            walls, cpus = zip(*ratios[1:], strict=True)  # the first round warms the workers
            wall, cpu = statistics.median(walls), statistics.median(cpus)
            met &= wall <= TARGET or not has_target
            each = " ".join(map("{:.2f}".format, walls))
            print(f"{host:6}{title:48}{wall:.2f}x, CPU {cpu:.2f}x (rounds: {each})", flush=True)
    return met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=6)
    parser.add_argument("--only", choices=HOSTS)
    parser.add_argument("--serve", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    require_loopback()
    if arguments.serve:
        sys.exit(serve(*arguments.serve))
    verdicts = [compare(host, arguments.rounds) for host in HOSTS if arguments.only in (None, host)]
    sys.exit(0 if all(verdicts) else 1)
