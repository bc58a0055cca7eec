"""What patched libraries wrote: `python write.py FOLDER`, with the safepickle that is to be pinned.

A sample that exists is never replaced. test_hosts.py has the check of each.
"""

import multiprocessing
import sys
import threading
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import cloudpickle
import dill

import safepickle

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
