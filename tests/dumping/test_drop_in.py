import collections
import copyreg
import dataclasses
import inspect
import io
import pickle
import sys
import threading

import cloudpickle
import pytest
from support import run_python, run_script

import safepickle
from safepickle.rebuild import bytecode

PICKLERS = [safepickle.Pickler, safepickle.DillPickler]


class Thing:
    pass


def nested(depth=20_000):
    deep = []
    for _ in range(depth):
        deep = [deep]
    return deep


def dumped(pickler_class, obj, **options):
    file = io.BytesIO()
    pickler_class(file, **options).dump(obj)
    return file.getvalue()


def test_names_of_the_peers():
    for name in [*pickle.__all__, *cloudpickle.__all__, "copy", "pickles"]:
        assert hasattr(safepickle, name), name
    assert issubclass(safepickle.CloudPickler, cloudpickle.Pickler)


def test_signatures_of_the_peers():
    assert safepickle.loads(safepickle.dumps(1, 2, fix_imports=False)) == 1
    assert safepickle.loads(safepickle.dumps(1, 4, True, 0, True), ignore=True) == 1
    assert safepickle.copy(lambda: 2, byref=False, fmode=0, recurse=True, ignore=False)() == 2
    assert safepickle.pickles(lambda: 2) and not safepickle.pickles(x for x in ())
    assert safepickle.pickles([1], exact=True) and not safepickle.pickles(object(), exact=True)
    assert safepickle.dumps(1, -1) == pickle.dumps(1, -1)
    with pytest.raises(ValueError, match="protocol"):
        safepickle.dumps(1, 99)
    with pytest.raises(ValueError, match="backend"):
        safepickle.dumps(1, backend="other")
    with pytest.raises(TypeError, match="write"):
        safepickle.dump(1, 2)


@pytest.mark.parametrize("protocol", range(6))
def test_plain_data_is_written_as_pickle_writes_it(protocol):
    data = [1, "a", {"k": (2.0, b"b", {3})}, collections.OrderedDict(a=1), range(2)]
    assert safepickle.dumps(data, protocol) == pickle.dumps(data, protocol)


@pytest.mark.parametrize("pickler_class", PICKLERS)
@pytest.mark.parametrize("beside", [None, nested], ids=["fast", "walked"])
def test_out_of_band_buffers_are_handed_over_once(pickler_class, beside):
    first, second, buffers = bytearray(b"one"), b"two", []
    obj = pickle.PickleBuffer(first), beside and beside(), pickle.PickleBuffer(second)
    data = dumped(pickler_class, obj, protocol=5, buffer_callback=buffers.append)
    assert [bytes(buffer) for buffer in buffers] == [b"one", b"two"] and b"one" not in data
    got = pickle.loads(data, buffers=buffers)
    assert (bytes(got[0]), bytes(got[2])) == (b"one", b"two")


@pytest.mark.parametrize("base", PICKLERS)
@pytest.mark.parametrize("beside", [None, nested], ids=["fast", "walked"])
def test_hooks_of_subclasses_come_first(base, beside):
    lock = threading.Lock()

    class Custom(base):
        dispatch_table = collections.ChainMap(  # noqa: RUF012
            {type(lock): lambda _: (str, ("table",))}, safepickle.Pickler.dispatch_table
        )

        def reducer_override(self, obj):
            return (str, ("override",)) if type(obj) is Thing else super().reducer_override(obj)

        def persistent_id(self, obj):
            return "id" if obj is sys.stdin else None

    class Reader(safepickle.Unpickler):
        def persistent_load(self, name):
            return name

    data = dumped(Custom, [lock, Thing(), sys.stdin, lambda: 1, beside and beside()])
    got = Reader(io.BytesIO(data)).load()
    assert got[:3] == ["table", "override", "id"] and got[3]() == 1


@pytest.mark.parametrize("pickler_class", PICKLERS)
def test_table_set_on_an_instance(pickler_class):
    file = io.BytesIO()
    pickler = pickler_class(file)
    pickler.dispatch_table = {Thing: lambda _: (int, ())}
    pickler.dump([Thing(), 1j])
    assert pickle.loads(file.getvalue()) == [0, 1j]


@pytest.mark.parametrize("pickler_class", PICKLERS)
@pytest.mark.parametrize("protocol", [2, 5])
def test_one_pickler_keeps_identity_across_dumps_and_failures(pickler_class, protocol):
    shared, late, file = [1], [2], io.BytesIO()
    pickler = pickler_class(file, protocol)
    pickler.dump(shared)
    written = file.getvalue()
    with pytest.raises(pickle.PicklingError):
        pickler.dump([late, b"x" * 200_000, (x for x in ())])
    assert file.getvalue() == written
    pickler.dump([shared, nested(), late])
    pickler.dump([late, shared])
    file.seek(0)
    reader = pickle.Unpickler(file)
    first, second, third = reader.load(), reader.load(), reader.load()
    assert first is second[0] is third[1] and second[2] is third[0] == [2]


def test_copyreg_entries_keep_their_effect(monkeypatch):
    lock = threading.Lock()
    assert type(safepickle.copy(lock)) is type(lock)
    monkeypatch.setitem(copyreg.dispatch_table, type(lock), lambda _: (str, ("mine",)))
    assert safepickle.copy(lock) == "mine"


def test_dill_entries_keep_their_effect(tmp_path):
    script = """
        import dill, safepickle
        class Reduced: pass
        class Written: pass
        @dill.register(Reduced)
        def save_reduced(pickler, obj):
            pickler.save_reduce(str, ("reduced",), obj=obj)
        @dill.register(Written)
        def save_written(pickler, obj):
            pickler.save("written")
        for backend in ("cloudpickle", "dill"):
            print(*safepickle.copy([Reduced(), Written()], backend=backend))
    """
    assert run_script(script, tmp_path).split() == ["reduced", "written"] * 2


def test_untouched_payloads_name_nothing_of_ours():
    thing = Thing()
    thing.parts = [inspect.signature, ValueError("x"), collections.Counter("aa").most_common]
    assert b"safepickle" not in safepickle.dumps(thing)


def test_importing_changes_nothing_elsewhere(tmp_path):
    script = """
        import copyreg, pickle, sys, cloudpickle
        def snapshot():
            tables = pickle._Pickler.dispatch, copyreg.dispatch_table, cloudpickle.Pickler.dispatch
            return [dict(part) for part in (*tables, vars(pickle), vars(cloudpickle))]
        before = snapshot()
        import safepickle
        safepickle.copy(lambda: sys)
        assert not {"dill", "multiprocess", "numpy"} & set(sys.modules)
        assert snapshot() == before
        safepickle.DillPickler
        assert "dill" in sys.modules and snapshot() == before
    """
    run_script(script, tmp_path)


def test_a_dead_code_objects_facts_are_not_given_to_a_new_one(monkeypatch):
    old, new = compile("first", "", "eval"), compile("second", "", "eval")
    monkeypatch.setitem(bytecode._FACTS, id(new), bytecode.facts_of(old))
    assert bytecode.facts_of(new).names == ("second",)


@pytest.mark.skipif(sys.platform == "win32", reason="the working folder cannot be removed")
def test_a_dump_works_once_the_working_folder_is_removed(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", ["", *sys.path])
    monkeypatch.chdir(tmp_path)
    tmp_path.rmdir()
    function = test_a_dump_works_once_the_working_folder_is_removed
    assert safepickle.copy(function) is function


@pytest.mark.parametrize("protocol", [0, 1])
@pytest.mark.parametrize("slots", [False, True])
def test_dataclass_by_value_under_the_oldest_protocols(protocol, slots, tmp_path):
    point = dataclasses.make_dataclass("Point", ["x"], slots=slots)(2)
    check = "import pickle, sys; print(pickle.loads(bytes.fromhex(sys.argv[1])))"
    done = run_python("-c", check, safepickle.dumps(point, protocol).hex(), cwd=tmp_path)
    assert done.stdout.strip() == "Point(x=2)"
