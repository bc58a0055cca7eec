"""Write each kind of file that the imported safepickle can, into a new folder beside this one.

PYTHONPATH=CHECKOUT/src python tests/stored/releases/write.py COMMIT
"""

import dataclasses
import enum
import os
import sys
import threading
from string import digits

import numpy as np

import safepickle

RATE = 2


class Kind(enum.Enum):
    LINEAR = 1


@dataclasses.dataclass
class Model:
    kind: Kind
    weights: object

    def predict(self, x):
        with self.lock:
            return self.activation(x) * RATE + int(self.weights[-1])


def write(folder):
    os.mkdir(folder)  # what a release wrote is never replaced
    os.chdir(folder)
    safepickle.dump(model, "default.pickle")
    safepickle.dump(model, "portable.pickle", portable=True)
    safepickle.dump(model, "dill.pickle", backend="dill")
    if not hasattr(safepickle, "save"):
        return
    model.weights = np.tile(model.weights, 256)  # large enough for a member of its own
    for suffix in "gz", "bz2", "xz", "zst":
        safepickle.dump(model, f"default.pickle.{suffix}")
    safepickle.dump(model, "standalone.pickle.gz", standalone=True)
    safepickle.save(model, "standalone.zip", standalone=True, compress=True)
    safepickle.save(model, "portable.zip", portable=True, compress=True)
    safepickle.save(model, "stored.zip")
    for codec in "deflate", "bz2", "xz", "zstd":
        safepickle.save(model, f"signed-{codec}.zip", compress=codec, key="stored")
    options = {"compress": True, "exclude": "write", "strict": True}
    safepickle.dump_module("signed.module", key="stored", **options)
    safepickle.dump_module("portable.module", portable=True, **options)


model = Model(Kind.LINEAR, np.arange(8))
model.lock, model.itself, model.alphabet = threading.Lock(), model, digits
model.activation = lambda x: max(x, 0)
write(os.path.join(os.path.dirname(__file__), sys.argv[1]))
