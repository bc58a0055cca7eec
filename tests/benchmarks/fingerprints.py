"""Time `fingerprint` beside datasets' hasher, and check the targets.

    python tests/benchmarks/fingerprints.py [--scale]

Needs datasets and transformers, and downloads a tokenizer. `--scale` instead measures growth at
10 and 100 times the sizes.
"""

import functools
import sys

import numpy as np
from growth import Row, chain, compare, grows_linearly, peak_bytes, records

from safepickle import fingerprint


def closure_over(tokenizer):
    return lambda batch: tokenizer(batch["text"], truncation=True)


def beside_datasets():
    from datasets.fingerprint import Hasher
    from transformers import AutoTokenizer

    array = np.random.default_rng(0).random(12_500_000)
    tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    work = {
        "100 MB array": array,
        "10,000 records": records(10_000),
        "closure over a tokenizer": closure_over(tokenizer),
    }
    for title, obj in work.items():
        calls = (functools.partial(hasher, obj) for hasher in (fingerprint, Hasher.hash))
        yield compare(title, *calls, target=1.0)
    extra = peak_bytes(lambda: fingerprint(array))
    print(f"extra memory for the array: {extra / 1e6:.2f} MB")
    yield extra < array.nbytes / 100


def at_scale():
    work = {
        "10,000 records": (records, 10_000),
        "set of 3,000 instances": (lambda count: set(map(Row, range(count))), 3_000),
        "chain of 3,000 instances": (chain, 3_000),
        # The rows are one row seen many times, so 10 GB are hashed without being held.
        "100 MB array view": (lambda rows: np.broadcast_to(np.ones(125_000), (rows, 125_000)), 100),
    }
    for title, (make, size) in work.items():
        yield grows_linearly(
            title, lambda n, make=make: functools.partial(fingerprint, make(n)), size
        )


if __name__ == "__main__":
    met = list(at_scale() if "--scale" in sys.argv else beside_datasets())
    print(f"{sum(met)}/{len(met)} targets met")
    sys.exit(not all(met))
