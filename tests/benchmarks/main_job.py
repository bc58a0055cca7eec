"""Time a tokenizer in `Dataset.map(num_proc=2)`, patched beside unpatched.

Each run is a new process, forked once datasets and transformers are imported. Its clock covers
importing safepickle, `patch()`, loading the tokenizer and the file, and the map.
"""

import functools
import hashlib
import os
import random
import tempfile
import time
import traceback
from pathlib import Path
from pydoc_data.topics import topics

from timing import TOKENIZER, print_table, sized, take_turns

# isort: split
import datasets
from transformers import AutoTokenizer

ROWS = sized(100_000)


def write_text(path):
    words, dice = " ".join(topics.values()).split(), random.Random(0)
    starts = (dice.randrange(len(words) - 30) for _ in range(ROWS))
    path.write_text("\n".join(" ".join(words[at : at + 30]) for at in starts), "utf-8")


def job(folder, patched):
    """The seconds that the job takes with an empty cache, and a digest of its tokens."""
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        if patched:
            import safepickle

            safepickle.patch()
        tokenizer = AutoTokenizer.from_pretrained(folder / "tokenizer")
        rows = datasets.Dataset.from_text(str(folder / "rows.txt"), cache_dir=cache)
        encoded = rows.map(
            lambda batch: tokenizer(batch["text"], truncation=True), batched=True, num_proc=2
        )
        seconds = time.perf_counter() - start
        assert len(encoded) == ROWS
        tokens = encoded.data["input_ids"].combine_chunks().flatten().to_numpy()
        return seconds, hashlib.sha256(tokens).hexdigest()


def run_forked(folder, patched):
    """Run the job in a bare fork, since safepickle would take a pool's process for a worker."""
    result = folder / "result"
    child = os.fork()
    if not child:
        try:
            result.write_text("{} {}".format(*job(folder, patched)))
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0, "the job failed"
    seconds, digest = result.read_text().split()
    return float(seconds), digest


def main(folder):
    datasets.disable_progress_bars()
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder / "tokenizer")
    write_text(folder / "rows.txt")
    digests = set()

    def measure(patched):
        seconds, digest = run_forked(folder, patched)
        digests.add(digest)
        return seconds

    best = take_turns({side: functools.partial(measure, side) for side in (False, True)}, 5)
    assert len(digests) == 1, "the runs gave different tokens"
    row = f"{ROWS:,}", f"{best[False]:.2f} s", f"{best[True]:.2f} s", best[True] / best[False]
    print_table(["Rows", "Unpatched", "Patched", "Ratio"], [row])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        main(Path(name))
