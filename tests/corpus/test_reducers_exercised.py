"""Every built-in reducer is exercised by some case."""

import collections
import importlib.util
import os
import sys
import tempfile
from pathlib import Path

import cases
import pytest
import warm
from corpus.test_corpus import needs, preload_for

import safepickle

LIBRARIES = {name for case in cases.CASES for name in needs(case)}


def can_run(case):
    return sys.version_info >= tuple(map(int, case.get("python", "3").split(".")))


def targets_met(case):
    with tempfile.TemporaryDirectory() as folder:
        cases.prepare(case, folder)
        arguments = "-c", cases.RUNNER, "reducers_called", "default"
        done = warm.run(*arguments, cwd=folder, preload=preload_for(needs(case)))
        assert done.status == 0, done.stderr
        return Path(folder, "outcome").read_text().splitlines()


@pytest.mark.timeout(900)
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.skipif(os.environ.get("SAFEPICKLE_WAYS") is None, reason="it makes every case again")
@pytest.mark.skipif(not all(map(importlib.util.find_spec, LIBRARIES)), reason="needs every library")
def test_some_case_exercises_each_reducer():
    runnable = sorted(filter(can_run, cases.CASES), key=needs)
    met = {target for case in runnable for target in targets_met(case)}
    targets = collections.defaultdict(set)
    for entry in safepickle.builtin_registry:
        targets[entry.reducer].add(str(entry.target))
    if sys.version_info < (3, 12):
        met.add("typing.TypeAliasType")  # there is no such type yet
    unmet = [min(own) for own in targets.values() if met.isdisjoint(own)]
    assert not unmet, f"no case has any of: {unmet}"
