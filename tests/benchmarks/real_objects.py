"""Time `dumps` beside cloudpickle's on objects that were not designed for a benchmark.

    python tests/benchmarks/real_objects.py [--no-corpus]

They are other projects' objects, and the cases of the corpus that cloudpickle carries rightly.
A figure is the best of several rounds of CPU time, warm. Needs the extra `test-all`, and `fork`.
"""

import contextlib
import gc
import importlib
import io
import statistics
import sys
import tempfile
from pathlib import Path

import networkx
import numpy as np
import pandas as pd
import pydantic
import pytest
import sympy
import torch
from sklearn import ensemble, linear_model, pipeline, preprocessing
from warm_ratio import best_times

sys.path.append(str(Path(__file__).parent.parent))

import cases
import warm
from corpus import test_corpus, ways

WORST, MEAN = 1.5, 0.7  # targets, as multiples of cloudpickle's time
TIMER = "__import__('benchmarks.warm_ratio').warm_ratio.time_case()"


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


def library_times():
    work = objects()
    gc.disable()
    for name, obj in work.items():
        yield name, best_times(obj, 0.02)
    gc.enable()


def is_carried(case):
    """Whether the case's check passes after unpatched cloudpickle has sent it."""
    if case.get("expect") == "refuse":
        return False
    failures = pytest.skip.Exception, AssertionError  # a library is missing; cloudpickle crashed
    with contextlib.suppress(*failures), contextlib.redirect_stderr(io.StringIO()):
        return test_corpus.travel(case, "cloudpickle", "unpatched") == ways.PASSED
    return False


def corpus_times():
    importlib.import_module("conftest")  # it keeps client libraries on this machine
    for case in filter(is_carried, sorted(cases.CASES, key=test_corpus.needs)):
        with tempfile.TemporaryDirectory() as folder:
            cases.prepare(case, folder)
            preload = test_corpus.sender_preload(case)
            done = warm.run("-c", TIMER, cwd=folder, preload=preload)
            assert done.status == 0, f"{case['name']} could not be timed:\n{done.stderr}"
            yield case["name"], tuple(map(float, Path(folder, "times").read_text().split()))


def report(title, times):
    """Print a row for each object and a summary, and return the ratios."""
    ratios = []
    for name, (ours, theirs) in times:
        ratios.append(ours / theirs)
        print(f"{name:64} {ratios[-1]:6.2f}x  {ours * 1e6:.0f} us", flush=True)
    summarise(title, ratios)
    return ratios


def summarise(title, ratios):
    mean, over = statistics.geometric_mean(ratios), sum(ratio > WORST for ratio in ratios)
    print(
        f"{title}: geometric mean {mean:.2f} (target {MEAN}), best {min(ratios):.2f}, "
        f"worst {max(ratios):.2f}, {over} of {len(ratios)} above {WORST}\n"
    )


def main():
    ratios = report("libraries", library_times())
    if "--no-corpus" not in sys.argv:
        ratios += report("corpus", corpus_times())
        summarise("all", ratios)
    return max(ratios) > WORST or statistics.geometric_mean(ratios) > MEAN


if __name__ == "__main__":
    sys.exit(main())
