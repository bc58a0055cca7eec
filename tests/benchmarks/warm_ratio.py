"""The time of a warm `dumps` as a multiple of cloudpickle's. Imports no other library."""

import functools
import gc
import os
import time
from pathlib import Path

import cloudpickle

import safepickle

ROUNDS = 9


def seconds_each(call, repeats):
    start = time.process_time()
    for _ in range(repeats):
        call()
    return (time.process_time() - start) / repeats


def best_times(obj, round_seconds):
    """Our least CPU time and cloudpickle's, from rounds that take turns."""
    gc.disable()
    calls = [functools.partial(module.dumps, obj, 5) for module in (safepickle, cloudpickle)]
    for call in calls:
        seconds_each(call, 2)
    repeats = max(1, int(round_seconds / max(seconds_each(call, 2) for call in calls)))
    rounds = [[seconds_each(call, repeats) for call in calls] for _ in range(ROUNDS)]
    gc.enable()
    return tuple(map(min, zip(*rounds, strict=True)))


def time_case():
    """Run in a case's own interpreter and folder. Writes the two times to the file `times`."""
    from corpus import ways

    ways.run_script("make")
    Path("times").write_text("{} {}".format(*best_times(ways.made_object(), 0.003)))
    os._exit(0)  # a case may leave threads running
