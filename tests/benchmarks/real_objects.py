"""Time `dumps` beside cloudpickle's on library objects, and on the corpus's cases that it carries.

    python tests/benchmarks/real_objects.py [--no-corpus]

The corpus takes minutes, so run.py leaves it out. Needs the extra `test-all`, and `fork`.
"""

import contextlib
import importlib
import io
import statistics
import sys
import tempfile
from pathlib import Path

import pytest
from pickling_workloads import library_objects
from warm_ratio import best_times

sys.path.append(str(Path(__file__).parent.parent))

import cases
import warm
from corpus import test_corpus, ways

TIMER = "__import__('benchmarks.warm_ratio').warm_ratio.time_case()"


def library_times():
    for name, (obj, _) in library_objects().items():
        yield name, best_times(obj, 0.02)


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
    mean = statistics.geometric_mean(ratios)
    print(f"{title}: geometric mean {mean:.2f} of {len(ratios)}, worst {max(ratios):.2f}\n")


if __name__ == "__main__":
    ratios = report("libraries", library_times())
    if "--no-corpus" not in sys.argv:
        summarise("all", ratios + report("corpus", corpus_times()))
