"""Time `show` beside the load on files of 1 GB of arrays, and check the targets.

python tests/benchmarks/showing.py
"""

import functools
import pathlib
import pickle
import sys
import tempfile

import joblib
import numpy as np
from growth import compare, peak_bytes

import safepickle

MOST_MEMORY = 10e6


def dump_plainly(obj, path):
    with path.open("wb") as file:
        pickle.dump(obj, file, 5)


def measure(title, write, path):
    layer = np.arange(1_250_000.0)
    write({f"layer {index}": layer[:] for index in range(100)}, path)
    show, load = (functools.partial(read, path) for read in (safepickle.show, safepickle.load))
    is_quick = compare(title, show, load, target=0.1, rounds=2)
    peak = peak_bytes(show)
    print(f"  {path.stat().st_size / 1e9:.2f} GB, shown in {peak / 1e6:.2f} MB of memory")
    path.unlink()
    return is_quick and peak < MOST_MEMORY


if __name__ == "__main__":
    writers = {"pickle": dump_plainly, "joblib": joblib.dump, "archive": safepickle.save}
    with tempfile.TemporaryDirectory() as folder:
        met = [measure(*writer, pathlib.Path(folder, "arrays")) for writer in writers.items()]
    print(f"{sum(met)}/{len(met)} targets met")
    sys.exit(not all(met))
