"""What one dump learned of a class never outlasts a change to it, and never keeps it alive."""

import argparse
import copyreg
import gc
import io
import json
import pickle
import sys
import types
import weakref

import cloudpickle
import pytest

import safepickle
from safepickle.reducers.class_cache import cached_for_libraries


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


def with_inherited_hook():
    """A base whose hook names what it keeps, and a subclass with an attribute besides."""
    module = {"__name__": __name__, "pick": lambda obj: {"value": obj.value}}
    exec("def state(self): return pick(self)", module)

    class Base:
        __getstate__ = module["state"]
        listed = ["value"]  # noqa: RUF012

        def reset(self):
            pass

    class Child(Base):
        def __init__(self):
            self.value, self.cache = 1, 2

    return Child(), Base, module


def clear_cache(self):
    self.cache = None


def pick_from_all(obj):
    return {"value": vars(obj)["value"]}


# After each, the base knows of `cache`, and so leaves it out on purpose.
LESSONS = {
    "method": lambda base, module: setattr(base, "reset", clear_cache),
    "code": lambda base, module: setattr(base.reset, "__code__", clear_cache.__code__),
    "list": lambda base, module: base.listed.append("cache"),
    "hook": lambda base, module: setattr(base, "__getstate__", pick_from_all),
    "hook's code": lambda base, module: setattr(
        base.__getstate__, "__code__", pick_from_all.__code__
    ),
    "helper": lambda base, module: module.update(pick=pick_from_all),
}


@pytest.mark.parametrize("lesson", LESSONS)
def test_what_an_inherited_hook_knows_is_read_again(lesson):
    obj, base, module = with_inherited_hook()
    warm(obj)
    assert vars(safepickle.copy(obj)) == {"value": 1, "cache": 2}
    LESSONS[lesson](base, module)
    assert vars(safepickle.copy(obj)) == {"value": 1}


def test_constructor_of_a_base_replaced():
    base, child = family()
    base.__new__ = lambda cls, name=None: object.__new__(cls)
    obj = child()
    warm(obj)
    base.__new__ = lambda cls, name=None: object.__new__(cls) if name else "another object"
    assert safepickle.copy(obj).value == 1


def test_constructor_loses_its_defaults():
    base, child = family()
    base.__new__ = lambda cls, unused=None: object.__new__(cls)
    obj = child()
    warm(obj)
    base.__new__.__defaults__ = None
    assert safepickle.copy(obj).value == 1


def test_reducer_registered_and_withdrawn():
    child = family()[1]
    warm(child())
    for table in copyreg.dispatch_table, safepickle.Pickler.dispatch_table:
        table[child] = lambda obj: (int, ("7",))
        try:
            assert safepickle.loads(safepickle.dumps(child())) == 7
        finally:
            del table[child]
        assert safepickle.loads(safepickle.dumps(child())).value == 1


def test_librarys_class_changed(monkeypatch):
    obj = argparse.Namespace(value=1)
    warm(obj)
    monkeypatch.setattr(argparse.Namespace.__base__, "__getattr__", forward, raising=False)
    assert safepickle.loads(safepickle.dumps(obj)).real == 1


def test_librarys_class_loses_a_hook(monkeypatch):
    obj = argparse.Namespace(value=1)
    with monkeypatch.context() as patch:
        patch.setattr(argparse.Namespace, "__reduce__", lambda self: (int, ("7",)), raising=False)
        warm(obj)
        assert safepickle.copy(obj) == 7
    assert safepickle.copy(obj) == obj


def test_only_a_librarys_class_is_cached_and_only_until_an_import(monkeypatch):
    computed = []
    cached = cached_for_libraries(computed.append)
    users = family()[1]
    for cls in argparse.Namespace, users, argparse.Namespace, users:
        cached(cls)
    assert computed == [argparse.Namespace, users, users]
    monkeypatch.setitem(sys.modules, "newly_imported", types.ModuleType("newly_imported"))
    cached(argparse.Namespace)
    assert computed[3:] == [argparse.Namespace]


class Interned:
    made = {}  # noqa: RUF012

    def __new__(cls, name):
        return cls.made.setdefault(name, super().__new__(cls))

    def __init__(self, name):
        self.name = name


def test_a_picklers_next_dump_sees_what_has_changed():
    file = io.BytesIO()
    pickler = safepickle.Pickler(file)
    for name in "ab":
        pickler.dump(Interned(name))
    file.seek(0)
    unpickler = safepickle.Unpickler(file)
    assert [unpickler.load(), unpickler.load()] == [Interned("a"), Interned("b")]


def test_hook_of_one_instance_among_others():
    child = family()[1]
    objects = [child(), child()]
    objects[1].__reduce_ex__ = lambda protocol: (int, ("7",))
    assert safepickle.loads(safepickle.dumps(objects))[1] == 7


def test_replaced_class_attribute_is_not_kept_alive():
    obj, base, _ = with_inherited_hook()
    base.data = {1}
    watcher = weakref.ref(base.data)
    warm(obj)
    base.data = None
    assert watcher() is None


def test_no_class_outlives_a_collection():
    child = family()[1]
    warm(child())
    watcher = weakref.ref(child)
    del child
    gc.collect()
    assert watcher() is None


class Busy:
    seen = {"a", "b"}  # noqa: RUF012

    def __init__(self, value):
        self.value = value

    def __reduce__(self):
        return type(self), (self.value,)


class Busier(Busy):
    __slots__ = ("extra",)

    def __init__(self, value):
        self.value, self.extra = value, 2


@pytest.mark.parametrize("change", ["set", "body"])
def test_a_class_may_change_while_it_is_read(change):
    def as_another_thread(frame, event, _):
        if change == "set":
            Busy.seen.symmetric_difference_update({"c"})
        elif event == "call" and frame.f_code.co_name == "is_dunder":  # in a loop over its names
            setattr(Busier, f"spare{len(vars(Busier))}", None)

    sys.setprofile(as_another_thread)
    try:
        data = safepickle.dumps(Busier(1))
    finally:
        sys.setprofile(None)
    assert safepickle.loads(data).extra == 2


@pytest.mark.parametrize("name", ["JSONDecoder", "py_scanstring"])
@pytest.mark.parametrize("change", ["replaced", "renamed", "moved", "unloaded", "by value"])
def test_librarys_definition_loses_its_name(name, change, monkeypatch, request):
    module = json.decoder
    definition = getattr(module, name)
    warm(definition)
    by_name = pickle.dumps(definition, 5)
    assert safepickle.dumps(definition) == by_name
    with monkeypatch.context() as patch:
        if change == "replaced":
            patch.setattr(module, name, None)
        elif change == "renamed":
            request.addfinalizer(lambda: setattr(definition, "__qualname__", name))
            definition.__qualname__ = "Other"
        elif change == "moved":
            patch.setattr(definition, "__module__", "__main__")
        elif change == "unloaded":
            patch.setitem(sys.modules, module.__name__, types.ModuleType(module.__name__))
        else:
            patch.setattr(cloudpickle.cloudpickle, "_PICKLE_BY_VALUE_MODULES", {"json"})
        data = safepickle.dumps(definition)
        assert data != by_name and safepickle.loads(data).__doc__ == definition.__doc__


def test_librarys_class_gains_a_hook_that_no_base_had(monkeypatch):
    obj = argparse.Namespace(value=1)
    warm(obj)
    asked = []

    def state(self):
        asked.append(self)
        return (1,)

    monkeypatch.setattr(argparse.Namespace, "__getnewargs__", state, raising=False)
    with pytest.raises(safepickle.UnpicklableError):  # the later passes must not ask again
        safepickle.dumps([obj, (n for n in ())])
    assert len(asked) == 1
