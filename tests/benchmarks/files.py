"""Time `save` and `load` beside joblib, torch and pickle, measure their memory, and check targets.

    python tests/benchmarks/files.py [WORK ...]      # forest, array or transformer

Every file is synced, and is read from the page cache. The transformer is downloaded from
huggingface.co. Memory is read from /proc, so this runs on Linux.
"""

import os
import pickle
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import joblib
import numpy as np
import torch
from growth import seconds

import safepickle

ROUNDS = 5
MOST_TIME, MOST_TO_SAVE, MOST_TO_LOAD = 1.5, 0.1, 1.1


def forest():
    from sklearn.ensemble import RandomForestRegressor

    chance = np.random.default_rng(0)
    model = RandomForestRegressor(100, max_features=1, random_state=0, n_jobs=-1)
    return model.fit(chance.random((30_000, 4)), chance.random(30_000))


def array():
    return np.random.default_rng(0).random(125_000_000)


def transformer():
    from transformers import AutoModel

    model = AutoModel.from_pretrained("distilbert/distilbert-base-uncased")
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def synced(write):
    def save(obj, path):
        with open(path, "wb") as file:
            write(obj, file)
            file.flush()
            os.fsync(file.fileno())

    return save


def unpickle(path):
    with open(path, "rb") as file:
        return pickle.load(file)


WAYS = {
    "safepickle": (safepickle.save, safepickle.load),
    "pickle": (synced(lambda obj, file: pickle.dump(obj, file, 5)), unpickle),
    "joblib": (synced(joblib.dump), joblib.load),
    "torch": (
        synced(lambda obj, file: torch.save(obj, file, pickle_protocol=5)),
        lambda path: torch.load(path, weights_only=False),
    ),
}


def best_times(obj, path):
    """For each way, the best seconds to save and to load. The ways take turns."""
    times = {name: ([], []) for name in WAYS}
    for _ in range(ROUNDS):
        for name, (save, load) in WAYS.items():
            kept = []  # so that freeing the copy is not timed
            times[name][0].append(seconds(lambda: save(obj, path)))  # noqa: B023
            for _ in range(2):  # a virtual machine's memory is slow until it has been used
                times[name][1].append(seconds(lambda: kept.append(load(path))))  # noqa: B023
                kept.clear()
            os.unlink(path)
    return {name: tuple(map(min, pair)) for name, pair in times.items()}


def memory_shares(path):
    """In a fresh process: the peak memory that each call adds, as a share of the file's size."""
    import sklearn.ensemble  # noqa: F401  (what the load imports is not its memory)

    def added(call):
        def read(field):
            return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

        Path("/proc/self/clear_refs").write_text("5")
        before = read("VmRSS")
        call()
        return (read("VmHWM") - before) * 1024 / os.path.getsize(path)

    kept = []
    load = added(lambda: kept.append(safepickle.load(path)))
    save = added(lambda: safepickle.save(kept[0], path))
    dump = added(lambda: safepickle.dump(kept[0], path))
    print(save, dump, load)


def measure(make, folder):
    obj, path = make(), os.path.join(folder, "file")
    times = best_times(obj, path)
    safepickle.save(obj, path)
    del obj
    print(f"{make.__name__}, {os.path.getsize(path) / 1e6:.0f} MB")
    ours, met = times.pop("safepickle"), []
    for index, step in enumerate(("save", "load")):
        ratio = ours[index] / min(pair[index] for pair in times.values())
        peers = ", ".join(f"{name} {pair[index]:.2f} s" for name, pair in times.items())
        print(f"  {step}  {ratio:.2f}x (target {MOST_TIME})  {ours[index]:.2f} s beside {peers}")
        met.append(ratio <= MOST_TIME)
    mapped = min(seconds(lambda: safepickle.load(path, mmap_mode="r")) for _ in range(ROUNDS))
    print(f"  load with mmap_mode  {mapped * 1e3:.1f} ms")
    command = [sys.executable, __file__, "--memory", path]
    save, dump, load = map(float, subprocess.check_output(command).split())
    print(f"  added memory  save {save:.0%}, dump {dump:.0%}, load {load:.0%}", flush=True)
    return all(met) and max(save, dump) < MOST_TO_SAVE and load < MOST_TO_LOAD


def main(arguments):
    if arguments[:1] == ["--memory"]:
        return memory_shares(arguments[1])
    chosen = [w for w in (forest, array, transformer) if w.__name__ in (arguments or [w.__name__])]
    with tempfile.TemporaryDirectory() as folder:
        met = [measure(make, folder) for make in chosen]
    return not (met and all(met))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
