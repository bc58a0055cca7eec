"""A class's data counts as changed when its payload does, and only then."""

import collections
import pickle
import queue
import threading

import pytest

import safepickle
from safepickle.dumping.context import DumpContext
from safepickle.rebuild import tracking
from safepickle.reducers.definitions.data_digests import DataDigests, stamp

numpy = pytest.importorskip("numpy")


class Quantity(numpy.ndarray):
    pass


class Hooked(numpy.ndarray):
    def __reduce__(self):
        return super().__reduce__()


class Tally(collections.Counter):
    pass


class Recent(collections.deque):
    __slots__ = ("label",)


def relabel(value):
    value.label = "new"


CHANGES = {
    "array's attribute": (lambda: numpy.ones(2).view(Quantity), relabel),
    "array's flag": (lambda: numpy.ones(2), lambda array: array.setflags(write=False)),
    "array behind a hook": (lambda: numpy.ones(2).view(Hooked), lambda array: array.fill(2)),
    "counter's attribute": (Tally, relabel),
    "deque's slot": (Recent, relabel),
    "error's cause": (KeyError, lambda error: setattr(error, "__cause__", OSError())),
    "queue": (queue.Queue, lambda jobs: jobs.put(1)),
    "thread-local": (threading.local, relabel),
}


@pytest.mark.parametrize("case", CHANGES)
@pytest.mark.parametrize(
    "digest", [lambda v: stamp(v, DumpContext()), lambda v: DataDigests().read(v).digest]
)
def test_a_digest_follows_the_payload(case, digest):
    make, change = CHANGES[case]
    value = make()
    before = digest(value)
    assert before is not None and digest(value) == before
    change(value)
    assert digest(value) not in (before, None)


def test_a_copy_keeps_its_own_changes_until_the_origin_makes_one():
    class Settings:
        jobs, tally = queue.Queue(), Tally()

    first = safepickle.dumps(Settings)
    Settings.tally.label = "new"
    second = safepickle.dumps(Settings)
    record = tracking._record_of(Settings)
    record.is_copy = True  # as in a worker
    pickle.loads(first).jobs.put("the worker's")
    assert not hasattr(Settings.tally, "label")
    assert pickle.loads(second).tally.label == "new"
    assert Settings.jobs.get_nowait() == "the worker's"


def test_class_data_with_cycles_through_sets_is_read_once():
    class Node:
        pass

    class Graph:
        nodes = frozenset(Node() for _ in range(30))

    for node in Graph.nodes:
        node.peers = set(Graph.nodes)
    assert safepickle.loads(safepickle.dumps(Graph)) is Graph
