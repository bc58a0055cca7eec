import copy
import gc
import pickle
import threading
import weakref

import pytest

import safepickle
from safepickle import Registry


class Base:
    pass


class Child(Base):
    pass


class Hooked(Base):
    def __reduce__(self):
        return str, ("own",)


def says(text):
    return lambda obj: (str, (text,))


def through(obj, registry, **options):
    return pickle.loads(safepickle.dumps(obj, registry=registry, **options))


@pytest.mark.parametrize("backend", ["cloudpickle", "dill"])
@pytest.mark.parametrize("target", [Base, f"{__name__}.Base"])
def test_exact_type_or_name(target, backend):
    registry = Registry()
    registry.register(target, says("base"))
    assert through(Base(), registry, backend=backend) == "base"
    assert registry.lookup(Child) is None


def test_most_specific_wins_in_any_order_and_across_parents():
    parent = Registry(None)
    child = Registry(parent)
    parent.register(Child, says("child"))
    child.register(Base, says("base"), subclasses=True)
    assert through([Base(), Child()], child) == ["base", "child"]


def test_own_hook_keeps_its_effect_unless_mended():
    registry = Registry()
    registry.register(Base, says("base"), subclasses=True)
    assert through(Hooked(), registry) == "own"
    registry.register(Base, says("base"), subclasses=True, over_hooks=True)
    assert through(Hooked(), registry) == "base"


def test_decorator_list_copy_and_unregister():
    registry = Registry()

    @registry.register(Base)
    def reduce_base(obj):
        return int, ()

    twin = copy.copy(registry)
    assert [(entry.target, entry.reducer) for entry in registry] == [(Base, reduce_base)]
    assert registry.lookup(Base) is reduce_base
    registry.unregister(Base)
    assert registry.lookup(Base) is None and Base not in registry
    assert twin.lookup(Base) is reduce_base and len(twin) == 1
    with pytest.raises(KeyError, match="Base"):
        registry.unregister(Base)


def test_default_registry_reaches_every_dump_and_overrides_built_ins():
    lock = threading.Lock()
    safepickle.register(type(lock), says("lock"))
    try:
        assert safepickle.copy(lock) == through(lock, Registry()) == "lock"
        assert through(lock, Registry(None)) != "lock"
    finally:
        safepickle.unregister(type(lock))
    assert type(safepickle.copy(lock)) is type(lock)


def test_not_implemented_leaves_it_to_pickle():
    registry = Registry()
    registry.register(range, lambda obj: NotImplemented)
    assert through(range(3), registry) == range(3)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((Base(), len), TypeError, "class or its dotted name"),
        (("Base", len), ValueError, "module.Class"),
        ((Base, 3), TypeError, "callable"),
        ((dict, len), ValueError, "asks no reducer"),
    ],
)
def test_bad_registrations(arguments, error, words):
    with pytest.raises(error, match=words):
        Registry().register(*arguments)


def test_answers_follow_a_changed_class_and_keep_none_alive():
    registry = Registry()
    registry.register(Base, len, subclasses=True)

    class Other:
        pass

    class Moving(Other):
        pass

    assert registry.lookup(Moving) is None
    Moving.__bases__ = (Base,)
    assert registry.lookup(Moving) is len
    Moving.__reduce__ = Hooked.__reduce__
    assert registry.lookup(Moving) is None
    alive = weakref.ref(Moving)
    del Moving
    gc.collect()
    assert alive() is None


def test_threads_see_their_own_changes():
    registry, wrong = Registry(), []

    def work():
        cls = type("Own", (), {})
        for _ in range(500):
            reducer = registry.register(cls, says(""))
            found = registry.lookup(cls), list(registry)
            registry.unregister(cls)
            if found[0] is not reducer or registry.lookup(cls):
                wrong.append(found)

    threads = [threading.Thread(target=work) for _ in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong and not len(registry)


def test_a_dill_saver_is_refused_at_once():
    with pytest.raises(TypeError, match=r"dill\.register"):
        safepickle.Registry().register(range, lambda pickler, obj: None)
