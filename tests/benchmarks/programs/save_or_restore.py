"""Times one step for other_work.py. The arguments are the library, the action and the rows."""

import os
import sys
import time

import numpy as np
import pandas as pd


def step(library, action, rows):
    library = __import__(library)
    work = getattr(library, f"{action}_module")
    if action == "dump":
        for number in range(10):
            generator = np.random.default_rng(number)
            columns = {f"x{i}": generator.random(rows) for i in range(8)}
            columns["id"] = np.arange(rows)
            columns["time"] = pd.date_range("2020", periods=rows, freq="s")
            globals()[f"frame_{number}"] = pd.DataFrame(columns)
        if library.__name__ == "safepickle":
            globals()["batches"] = (row for row in frame_0.itertuples())  # noqa: F821
    start = time.perf_counter()
    work("state")
    with open("state", "rb+") as file:
        os.fsync(file.fileno())
    assert len(frame_9) == rows  # noqa: F821
    print(time.perf_counter() - start)


step(sys.argv[1], sys.argv[2], int(sys.argv[3]))
