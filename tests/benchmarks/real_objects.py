"""Time `dumps` beside cloudpickle's on objects that other projects designed.

    python tests/benchmarks/real_objects.py

A figure is the best of several rounds of CPU time, warm. Needs the extra `test-all`.
"""

import functools
import gc
import statistics
import sys
import time

import cloudpickle
import networkx
import numpy as np
import pandas as pd
import pydantic
import sympy
import torch
from sklearn import ensemble, linear_model, pipeline, preprocessing

import safepickle

WORST, MEAN = 1.5, 0.7  # targets, as multiples of cloudpickle's time
ROUNDS, ROUND_SECONDS = 7, 0.02


class Order(pydantic.BaseModel):
    number: int
    items: list[str]


def objects():
    rows = np.random.default_rng(0).normal(size=(500, 8))
    labels = rows[:, 0] > 0
    steps = preprocessing.StandardScaler(), linear_model.LogisticRegression()
    forest = ensemble.RandomForestClassifier(20, random_state=0)
    x = sympy.Symbol("x")
    return {
        "fitted pipeline": pipeline.make_pipeline(*steps).fit(rows, labels),
        "fitted forest": forest.fit(rows, labels),
        "torch transformer layer": torch.nn.TransformerEncoderLayer(64, 4, 128),
        "small DataFrame": pd.DataFrame({"a": range(10), "b": list("abcdefghij")}),
        "large DataFrame": pd.DataFrame({"a": range(500_000), "b": 1.0}),
        "sympy polynomial": sympy.expand((x + sympy.sin(x) + 1) ** 8),
        "networkx graph": networkx.gnm_random_graph(2000, 6000, seed=0),
        "1,000 pydantic models": [Order(number=n, items=[str(n)]) for n in range(1000)],
    }


def seconds_each(call, repeats):
    start = time.process_time()
    for _ in range(repeats):
        call()
    return (time.process_time() - start) / repeats


def ratio(obj):
    calls = [functools.partial(module.dumps, obj, 5) for module in (safepickle, cloudpickle)]
    for call in calls:
        call()
    repeats = max(1, int(ROUND_SECONDS / seconds_each(calls[1], 2)))
    rounds = [[seconds_each(call, repeats) for call in calls] for _ in range(ROUNDS)]
    ours, theirs = map(min, zip(*rounds, strict=True))
    return ours / theirs


def main():
    work, ratios = objects(), []
    gc.disable()
    for name, obj in work.items():
        ratios.append(ratio(obj))
        print(f"{name:26} {ratios[-1]:5.2f}x cloudpickle (target {WORST})", flush=True)
    mean = statistics.geometric_mean(ratios)
    print(f"{'geometric mean':26} {mean:5.2f}x cloudpickle (target {MEAN})")
    return max(ratios) > WORST or mean > MEAN


if __name__ == "__main__":
    sys.exit(main())
