"""Time files, notebooks, fingerprints, diagnosis and hard objects, each beside a peer."""

import os
import pickle
import shutil
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

from timing import TOKENIZER, print_table, sized, take_turns, wall_seconds

# isort: split
import cloudpickle
import hard_objects as hard
import numpy as np
from datasets.fingerprint import Hasher
from growth import records
from transformers import AutoTokenizer

import safepickle

STEP = Path(__file__).parent / "programs" / "save_or_restore.py"


def ratio(ours, peer, clock=wall_seconds):
    best = take_turns({"ours": partial(clock, ours), "peer": partial(clock, peer)}, 3)
    return best["ours"] / best["peer"]


def file_rows(folder):
    array = np.random.default_rng(0).random(sized(32_000_000))
    ours, theirs = folder / "ours", folder / "theirs"

    def dump_plainly():
        with theirs.open("wb") as file:
            pickle.dump(array, file, 5)
            file.flush()
            os.fsync(file.fileno())

    def load_plainly():
        with theirs.open("rb") as file:
            return pickle.load(file)

    load = partial(safepickle.load, ours)
    yield (
        "`save`, 256 MB array",
        "pickle",
        ratio(partial(safepickle.save, array, ours), dump_plainly),
    )
    yield "`load`, that file", "pickle", ratio(load, load_plainly)
    yield "`show`, that file", "`load`", ratio(partial(safepickle.show, ours), load)


def notebook_row(folder):
    def save_and_restore(library):
        with tempfile.TemporaryDirectory(dir=folder) as place:
            command = [sys.executable, "-W", "ignore", shutil.copy(STEP, place), library]
            return sum(
                float(subprocess.check_output([*command, action, str(sized(320_000))], cwd=place))
                for action in ("dump", "load")
            )

    title = "Saving and restoring a 256 MB notebook"
    return title, "dill", ratio("safepickle", "dill", clock=save_and_restore)


def inspection_rows():
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)

    def encode(batch):
        return tokenizer(batch["text"], truncation=True)

    hashers = partial(safepickle.fingerprint, encode), partial(Hasher.hash, encode)
    yield "`fingerprint`, tokenizing function", "datasets", ratio(*hashers)
    rows = records(sized(50_000))
    calls = partial(safepickle.explain, rows), partial(safepickle.dumps, rows)
    yield "`explain`, 50,000 dicts", "`dumps`", ratio(*calls)


def hard_rows():
    """cloudpickle is given like data without the trouble: no proxy, no depth, no context."""
    count, depth, errors = sized(50_000), sized(10_000), range(sized(2_000))
    work = {
        "50,000 dicts and a weak proxy": (hard.with_weak_proxy(count), records(count)),
        "Lists nested 10,000 deep": (hard.nested_lists(depth), [[] for _ in range(depth)]),
        "2,000 errors with unpicklable contexts": (
            [hard.error_whose_context_stays() for _ in errors],
            [ValueError() for _ in errors],
        ),
    }
    for title, (difficult, easy) in work.items():
        calls = partial(safepickle.dumps, difficult), partial(cloudpickle.dumps, easy)
        yield title, "cloudpickle", ratio(*calls)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        rows = [*file_rows(Path(name)), notebook_row(name), *inspection_rows(), *hard_rows()]
    print_table(["Work", "Beside", "Ratio"], rows)
