"""Queues and events for threads, of which a worker gets only a copy."""

import collections
import logging
import os
import queue
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from logging.handlers import QueueHandler, QueueListener

import pytest

from safepickle import Pool


class Holder:
    def __init__(self, part):
        self.part = part

    def run(self):
        return 1


class Forgetful(Holder):
    def __getstate__(self):
        return {"part": None}


class OwnExecutor(ThreadPoolExecutor):
    pass


@pytest.mark.parametrize("kind", [queue.Queue, queue.SimpleQueue, threading.Event])
def test_one_inside_an_object_warns(pool, kind):
    with pytest.warns(RuntimeWarning, match="is a copy"):
        pool.apply(id, (Holder({"a": [Holder(kind())]}),))
    with pytest.warns(RuntimeWarning, match="is a copy"):
        pool.apply(Holder(kind()).run)


Job = collections.namedtuple("Job", "part")


@pytest.mark.parametrize(
    "hold", [Job, lambda part: collections.OrderedDict(a=part), lambda part: frozenset([part])]
)
def test_one_inside_a_container_warns(pool, hold):
    with pytest.warns(RuntimeWarning, match="is a copy"):
        pool.apply(id, (hold(threading.Event()),))


def test_one_inside_initargs_warns():
    with pytest.warns(RuntimeWarning, match="is a copy"):
        Pool(1, id, (Holder(queue.Queue()),)).terminate()


def test_a_queue_handler_warns(pool):
    with pytest.warns(RuntimeWarning, match="is a copy"):
        pool.apply(id, (QueueHandler(queue.Queue()),))


def test_a_librarys_queue_and_one_left_behind_do_not_warn(pool):
    parts = [ThreadPoolExecutor(1), OwnExecutor(1), Forgetful(queue.SimpleQueue())]
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        assert pool.apply(Holder(parts).run) == 1


@pytest.fixture
def queued(monkeypatch):
    """A logger whose only handler feeds a queue."""
    if sys.platform != "linux":
        pytest.skip("needs fork")
    log, handler = logging.getLogger("queued"), QueueHandler(queue.Queue())
    monkeypatch.setattr(log, "handlers", [handler])
    monkeypatch.setattr(log, "propagate", False)
    return log, handler


def test_an_inherited_queue_handler_filters_in_the_worker_and_feeds_the_parent(queued):
    log, handler = queued

    def tag(record):
        record.filtered_by = os.getpid()
        return record.msg != "dropped"

    def set_up():
        own = logging.getLogger("queued").handlers[0]
        own.setFormatter(logging.Formatter("%(filtered_by)s %(message)s"))

    handler.addFilter(tag)
    with Pool(1, set_up, context="fork") as pool:
        pool.map(log.warning, ["dropped", "first", "second"])
        worker = pool.apply(os.getpid)
        for text in "first", "second":
            assert handler.queue.get(timeout=5).getMessage() == f"{worker} {text}"
    assert handler.queue.empty()


@pytest.mark.parametrize("filters", [[], [bool]])
def test_a_listener_in_the_worker_gets_its_records(queued, filters, tmp_path):
    _, handler = queued
    handler.filters, path = filters, tmp_path / "log"

    def work():
        log = logging.getLogger("queued")
        listener = QueueListener(log.handlers[0].queue, logging.FileHandler(path))
        listener.start()
        log.warning("heard")
        listener.stop()

    with Pool(1, context="fork") as pool:
        pool.apply(work)
    assert path.read_text() == "heard\n" and handler.queue.empty()
