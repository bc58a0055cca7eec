"""What the benchmarks share: rounds that take turns, and Markdown tables.

Import it before any client library, which reads the environment.
"""

import collections
import functools
import gc
import os
import sys
import time

os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    AWS_ACCESS_KEY_ID="test",
    AWS_SECRET_ACCESS_KEY="test",
    AWS_DEFAULT_REGION="us-east-1",
    NO_GCE_CHECK="true",
    GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT="false",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    HF_DATASETS_OFFLINE="1",
    DO_NOT_TRACK="1",
)
QUICK = "--quick" in sys.argv
TOKENIZER = "sentence-transformers/all-MiniLM-L6-v2"
ROUND_SECONDS = 0.01


def sized(count):
    """The size of a workload, which `--quick` shrinks."""
    return max(1, count // 100) if QUICK else count


def take_turns(measures, rounds):
    """The least result of each named measure, over rounds in rotating order."""
    best = dict.fromkeys(measures, float("inf"))
    order = collections.deque(measures)
    for _ in range(sized(rounds)):
        order.rotate()
        for name in order:
            best[name] = min(best[name], measures[name]())
    return best


def wall_seconds(call):
    gc.collect(0)
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def cpu_seconds(call, repeats):
    """The CPU time of one warm call, with the collector off."""
    gc.collect(0)
    gc.disable()
    call()  # warms the caches that the peer before it left cold
    start = time.process_time()
    for _ in range(repeats):
        call()
    seconds = time.process_time() - start
    gc.enable()
    return seconds / repeats


def best_cpu_times(calls, round_seconds=ROUND_SECONDS):
    """The least CPU time of each named call. A short call is repeated to fill a round."""
    measures = {}
    for name, call in calls.items():
        repeats = max(1, int(round_seconds / max(cpu_seconds(call, 2), 1e-7)))
        measures[name] = functools.partial(cpu_seconds, call, repeats)
    return take_turns(measures, 11)


def cell(value):
    if isinstance(value, str):
        return value
    return f"{value:.0f}" if value >= 10 else f"{value:.2f}" if value >= 0.01 else "<0.01"


def print_table(header, rows):
    print("|", " | ".join(header), "|")
    print("|" + "---|" * len(header))
    for row in rows:
        print("|", " | ".join(map(cell, row)), "|", flush=True)
