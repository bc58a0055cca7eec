"""What patched libraries wrote: `python - FOLDER < write.py`, which leaves no path in them.

A sample that exists is never replaced. test_hosts.py has the check of each.
"""

import multiprocessing
import queue
import sys
import threading
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import cloudpickle
import dill

import safepickle
from safepickle.rebuild import unshared

RATE = 3


class Model:
    scale = 2

    def __init__(self):
        self.lock = threading.Lock()

    def predict(self, x):
        return self.scale * RATE * x


def failure():
    error = ValueError("bad row")
    error.__cause__ = KeyError(Model())
    return error


def send_on(copy):
    """The payload of a worker's copy, without this machine's name."""
    vars(copy)[unshared.HOMES] = []
    return bytes(ForkingPickler.dumps(copy))


def store(name, payload):
    path = Path(sys.argv[1], f"{name}.pickle")
    if not path.exists():
        path.write_bytes(payload)


if __name__ == "__main__":
    safepickle.patch()
    store("dill", dill.dumps([Model(), failure()]))
    store("cloudpickle", cloudpickle.dumps([Model(), failure()]))
    with multiprocessing.get_context("fork").Pool(1):
        LATE = 5

        def late():
            return LATE

        Model.predict = lambda self, x: LATE * x
        with multiprocessing.get_context("fork").Pool(1):
            store("pipe", ForkingPickler.dumps([late, Model, lambda: LATE]))
    with multiprocessing.get_context("fork").Pool(1) as pool:
        store("queue", pool.apply(send_on, (queue.Queue(),)))
