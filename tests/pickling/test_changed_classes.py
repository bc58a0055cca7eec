"""What one dump learned of a class never outlasts a change to it, and never keeps it alive."""

import gc
import weakref

import pytest

import safepickle


@pytest.fixture(autouse=True)
def without_collections():
    """A collection would discard the notes that these tests try to outdate."""
    gc.disable()
    yield
    gc.enable()


def family():
    class Base:
        spare = None

    class Child(Base):
        def __init__(self):
            self.value = 1

    return Base, Child


def warm(obj):
    for _ in range(3):  # the first dump adds `__slotnames__` to the class
        safepickle.dumps(obj)


def forward(self, name):
    return getattr(self.value, name)


@pytest.mark.parametrize("place", [0, 1])
def test_hook_gained_in_place_of_another_attribute(place):
    classes = family()
    classes[1].spare = None
    obj = classes[1]()
    warm(obj)
    del classes[place].spare
    classes[place].__getattr__ = forward  # pickle's own load would recurse
    assert safepickle.loads(safepickle.dumps(obj)).real == 1


def test_hook_gained_with_new_bases():
    obj = family()[1]()
    warm(obj)
    type(obj).__bases__ = (type("Forwarding", (), {"__getattr__": forward}),)
    assert safepickle.loads(safepickle.dumps(obj)).real == 1


def test_hash_replaced_by_one_that_reads_state():
    base, child = family()
    base.__hash__ = lambda self: id(self)
    obj = child()
    obj.peers = {obj}
    warm(obj)
    base.__hash__.__code__ = (lambda self: self.value).__code__
    obj.peers = {obj}
    copy = safepickle.loads(safepickle.dumps(obj))
    assert copy in copy.peers


def test_hook_lost():
    base, child = family()
    base.__getattr__ = forward
    warm(child())
    del base.__getattr__
    assert safepickle.loads(safepickle.dumps(child())).value == 1


def test_no_class_outlives_a_collection():
    child = family()[1]
    warm(child())
    watcher = weakref.ref(child)
    del child
    gc.collect()
    assert watcher() is None
