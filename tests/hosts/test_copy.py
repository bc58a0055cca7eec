"""`copy.deepcopy` under `patch("copy")`."""

import copy
import logging
import os
import queue
import socket
import threading
import types
from copy import deepcopy

import pytest

import safepickle


@pytest.fixture(autouse=True)
def patched():
    with safepickle.patch("copy"):
        yield


class Box:
    def __init__(self, **parts):
        vars(self).update(parts)


class Hooked(Box):
    def __deepcopy__(self, memo):
        twin = memo[id(self)] = Hooked(shared=self.shared)
        twin.own = deepcopy(self.own, memo)
        return twin


def test_it_is_only_patched_by_name_and_unpatch_undoes_it():
    assert deepcopy(threading.Lock()).acquire(False)
    safepickle.unpatch("copy")
    with safepickle.patch(), pytest.raises(TypeError, match="cannot pickle '_thread"):
        deepcopy([threading.Lock()])
    assert copy._deepcopy_list.__defaults__ == (deepcopy,)


def test_code_is_shared_and_data_is_copied():
    class Local:
        pass

    box = Box(items=[1], lock=threading.Lock(), call=lambda: 1, local=Local(), module=os)
    box.me, box.again = box, (box.lock, box.items)
    with box.lock:
        twin = deepcopy(box)
    assert twin.call is box.call and type(twin.local) is Local and twin.module is os
    assert twin.me is twin and twin.again[0] is twin.lock and twin.again[1] is twin.items
    assert twin.lock is not box.lock and not twin.lock.locked()
    assert twin.items == [1] and twin.items is not box.items


def test_hooks_and_the_memo_are_honoured():
    lock, kept, items = threading.Lock(), threading.Lock(), [1]
    memo = {id(kept): kept}
    first = deepcopy(items, memo)
    hooked, *rest = deepcopy([Hooked(shared=lock, own=[lock]), lock, kept, items], memo)
    assert hooked.shared is lock and hooked.own[0] is rest[0] is memo[id(lock)] is not lock
    assert rest[1] is kept and rest[2] is first


def test_nested_hooks_that_drop_the_memo_do_not_double_the_work():
    calls = []

    class Node(Box):
        def __deepcopy__(self, memo):
            calls.append(1)
            return Node(**deepcopy(vars(self)))

    node = None
    for _ in range(12):
        node = Node(child=node, lock=threading.Lock())
    assert deepcopy(node).child.lock is not node.child.lock and len(calls) <= 12 * 12


def test_a_shallow_copy_is_untouched():
    with pytest.raises(TypeError):
        copy.copy(threading.Lock())


def test_a_method_of_a_lock_follows_the_lock():
    lock = threading.Lock()
    acquire, twin, condition = deepcopy([lock.acquire, lock, threading.Condition(lock)])
    assert acquire(False) and twin.locked() and not lock.locked()
    condition.release()
    assert not twin.locked()


def test_a_condition_follows_a_lock_that_a_hook_has_copied():
    lock = threading.Lock()
    hooked, condition = deepcopy([Hooked(shared=1, own=lock), threading.Condition(lock)])
    assert condition.acquire(False) and hooked.own.locked() and not lock.locked()


def test_a_copied_queue_works_between_threads():
    jobs = queue.Queue()
    jobs.put(1)
    twin = deepcopy(jobs)
    timer = threading.Timer(0.01, twin.put, [2])
    timer.start()
    assert [twin.get(timeout=9), twin.get(timeout=9), jobs.qsize()] == [1, 2, 1]
    timer.join()


def test_other_objects_that_deepcopy_fails_on(tmp_path):
    (tmp_path / "text").write_text("abc")
    local, table = threading.local(), {"a": [1]}
    local.number, local.running = 3, (n for n in ())
    with open(tmp_path / "text") as file:
        file.read(1)
        parts = [file, local, table, types.MappingProxyType(table), logging.Logger("own", 40)]
        twin, local, table, view, log = deepcopy(parts)
        with twin:
            assert twin.read() == file.read() == "bc"
    assert vars(local) == {"number": 3} and view["a"] is table["a"] and log.level == 40


@pytest.mark.parametrize("make", [lambda: (n for n in ()), threading.Thread, socket.socket])
def test_a_refusal_has_the_path(make):
    culprit, memo = make(), {}
    agent = Box(lock=threading.Lock(), tools={"a": Hooked(shared=1, own=[culprit])})
    with pytest.raises(TypeError, match="cannot copy agent") as caught:
        deepcopy(agent, memo)
    assert [found.path for found in caught.value.culprits] == ["agent.tools['a'].own[0]"]
    assert not memo
    getattr(culprit, "close", int)()


def test_an_error_of_the_users_hook_is_raised_as_it_is():
    calls = []

    class Refuses:
        def __deepcopy__(self, memo):
            calls.append(1)
            raise TypeError("mine")

    for obj in [Refuses()], [threading.Lock(), Refuses()]:
        with pytest.raises(TypeError, match=r"^mine$"):
            deepcopy(obj)
    assert len(calls) == 2


def test_a_registered_reducer_takes_only_what_fails():
    registry = safepickle.default_registry
    registry.register(Box, lambda box: (str, ("reduced",)))
    try:
        plain, hard = deepcopy([Box(a=1), Box(a=(n for n in ()))])
    finally:
        registry.unregister(Box)
    assert (plain.a, hard) == (1, "reduced")


def test_scikit_learns_clone():
    base = pytest.importorskip("sklearn.base")
    from sklearn.preprocessing import FunctionTransformer

    step = FunctionTransformer(kw_args={"client": Box(lock=threading.Lock(), url="a")})
    client = base.clone(step).kw_args["client"]
    assert client.url == "a" and client.lock is not step.kw_args["client"].lock
