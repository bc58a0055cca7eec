"""Maps, filters and saves a dataset in workers. The arguments are the hosts to patch."""

import logging
import pickle
import sqlite3
import sys
import threading
from pathlib import Path

import datasets
import dill
import multiprocess
from datasets.fingerprint import Hasher

import safepickle

DATABASE = sqlite3.connect(":memory:")  # workers inherit it; it cannot be sent


class Counter:
    def __init__(self, offset=0):
        self.offset, self.lock = offset, threading.Lock()
        self.log = logging.Logger("counter", logging.ERROR)

    def count(self, row):
        return {"n": len(row["text"]) + self.offset, "level": self.log.level}

    def rows(self, texts):
        return map(self.count, ({"text": text} for text in texts))


def hashes(values=(lambda row: row, threading.Lock(), logging.getLogger("known"), Counter)):  # noqa: B008
    return [Hasher.hash(value) for value in values]


if __name__ == "__main__":
    before = hashes()
    texts = ["a", "bb", "ccc"]
    datasets.Dataset.from_dict({"text": texts}).save_to_disk("saved")
    data = datasets.load_from_disk("saved")
    with safepickle.patch(*sys.argv[1:]):
        assert hashes() == before
        first, again, other = (data.map(Counter(n).count, num_proc=2) for n in (0, 0, 10))
        assert first[:] == {"text": texts, "n": [1, 2, 3], "level": [40] * 3}
        assert first.cache_files != again.cache_files and other[0]["n"] == 11
        assert len(data.filter(lambda row: bool(DATABASE), num_proc=2)) == 3
        counter = Counter()
        made = datasets.Dataset.from_generator(
            counter.rows, gen_kwargs={"texts": texts}, num_proc=2
        )
        assert list(made["n"]) == [1, 2, 3]
        transformed = data.with_transform(lambda batch: counter and batch)
        transformed.to_json("rows.json", num_proc=2, batch_size=1)
        assert len(Path("rows.json").read_text().splitlines()) == 3
        if sys.argv[1:]:
            assert not dill.pickles(counter)
            with multiprocess.Pool(1) as pool:
                assert type(pool) is multiprocess.pool.Pool
        else:
            first.save_to_disk("spawned", num_proc=1)
            assert datasets.load_from_disk("spawned")[:] == first[:]
    try:
        data.map(Counter(1).count, num_proc=2)
    except pickle.PicklingError as error:
        print(error)
