"""A weak reference keeps its target, unless the payload is sure to."""

import gc
import io
import pickle
import socket
import weakref

import pytest

import safepickle


class Node:
    def __init__(self, **attributes):
        vars(self).update(attributes)

    def itself(self):
        return self


class Forgetful(Node):
    def __getstate__(self):
        return {"link": self.link}


class Picky(Node):
    def __setstate__(self, state):
        self.link = state["link"]


class Labelled(weakref.ref):
    pass


class LabelledMethod(weakref.WeakMethod):
    pass


# How each kind of link is made, and followed.
LINKS = {
    "ref": (weakref.ref, lambda link: link()),
    "subclass": (Labelled, lambda link: link()),
    "proxy": (weakref.proxy, lambda link: link.itself()),
    "method": (lambda node: weakref.WeakMethod(node.itself), lambda link: link()()),
}


@pytest.mark.parametrize("kind", LINKS)
@pytest.mark.parametrize(
    "holder",
    [
        lambda link, target: Node(link=link),
        lambda link, target: Forgetful(link=link, target=target),
        lambda link, target: Picky(link=link, target=target),
        lambda link, target: Node(link=link, later=Forgetful(link=None, target=target)),
        lambda link, target: Node(link=link, members=weakref.WeakSet([target])),
        lambda link, target: Node(link=link, error=KeyError([target, (n for n in ())])),
    ],
)
def test_a_target_that_the_copy_does_not_hold_is_kept(kind, holder):
    (make, follow), target = LINKS[kind], Node(name="root")
    copy = safepickle.copy(safepickle.copy(holder(make(target), target)))
    gc.collect(0)
    assert follow(copy.link).name == "root"


@pytest.mark.parametrize("kind", LINKS)
def test_a_target_that_the_copy_holds_can_die(kind):
    (make, follow), target = LINKS[kind], Node()
    link, holder = safepickle.copy((make(target), Node(deep=[{"target": target}])))
    watcher = weakref.ref(follow(link))
    assert watcher() is holder.deep[0]["target"]
    del holder
    assert watcher() is None


def test_a_function_is_kept():
    def double(n):
        return 2 * n

    assert safepickle.copy(weakref.ref(double))()(2) == 4


def test_a_target_that_cannot_be_copied_is_refused():
    with socket.socket() as target, pytest.raises(safepickle.UnpicklableError, match=r"\.link"):
        safepickle.dumps(Node(link=weakref.ref(target)))


def test_a_weak_method_keeps_its_class_attributes_and_callback():
    node, calls = Node(), []
    method = LabelledMethod(node.itself, calls.append)
    method.label = "saved"
    node, method, calls = safepickle.copy((node, method, calls))
    assert (type(method), method.label) == (LabelledMethod, "saved")
    del node
    assert len(calls) == 1 and calls[0] is method


def test_what_a_persistent_id_names_holds_nothing():
    target, file = Node(name="root"), io.BytesIO()
    store = Node(target=target)
    pickler = safepickle.Pickler(file)
    pickler.persistent_id = lambda obj: "store" if obj is store else None
    pickler.dump((store, weakref.ref(target)))

    class Loader(pickle.Unpickler):
        def persistent_load(self, name):
            return name

    _, link = Loader(io.BytesIO(file.getvalue())).load()
    assert link().name == "root"


def test_a_container_keeps_only_the_targets_that_the_copy_does_not_hold():
    held, outside = Node(name="held"), Node(name="outside")
    containers = (
        weakref.WeakSet([held, outside]),
        weakref.WeakKeyDictionary({held: 1, outside: 2}),
        weakref.WeakValueDictionary(a=held, b=outside),
    )
    holder, copies = safepickle.copy(safepickle.copy(([held], containers)))
    gc.collect(0)
    assert [len(container) for container in copies] == [2, 2, 2]
    holder.clear()
    gc.collect()
    assert [len(container) for container in copies] == [1, 1, 1]
    assert copies[2]["b"].name == "outside"
