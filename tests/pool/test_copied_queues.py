"""Queues and events for threads, of which a worker gets only a copy."""

import logging
import queue
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from logging.handlers import QueueHandler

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


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_an_inherited_queue_handler_with_a_filter_gets_its_records(monkeypatch):
    log, handler = logging.getLogger("queued"), QueueHandler(queue.Queue())
    handler.addFilter(lambda record: record.msg == "kept")
    monkeypatch.setattr(log, "handlers", [handler])
    monkeypatch.setattr(log, "propagate", False)
    with Pool(1, context="fork") as pool:
        pool.map(log.warning, ["dropped", "kept"])
        assert handler.queue.get(timeout=5).msg == "kept"
