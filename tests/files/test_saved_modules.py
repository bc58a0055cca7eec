"""Saving a module's variables and restoring them, in this process and in a fresh one."""

import errno
import importlib
import io
import json
import os
import pickle
import re
import socket
import sys
import textwrap
import threading
import types
import warnings
import zipfile
from pathlib import Path

import pytest
from support import needs_dill, other_python, own_warnings, read_program, run_script, write_files

import safepickle
from safepickle import LoadError, UnpicklableError, dump_module, load_module
from safepickle.files import streams

SAMPLE = Path(__file__).parent.parent / "stored" / "saved_module"
PATHS = os.pathsep + os.environ.get("PYTHONPATH", "")


def module_with(source, name="notes"):
    module = types.ModuleType(name)
    exec(textwrap.dedent(source), vars(module))
    return module


def saved(module, **options):
    file = io.BytesIO()
    dump_module(file, module, **options)
    file.seek(0)
    return file


def in_two_processes(folder, first, second, between=lambda: None, save="", load="", **options):
    """`first` runs and is saved. `second` runs after the restore, with its `report`."""
    head = "import safepickle\n"
    run_script(f"{head}{textwrap.dedent(first)}\nsafepickle.dump_module('state', {save})", folder)
    between()
    restore = f"report = safepickle.load_module('state', {load})\n"
    return run_script(head + restore + textwrap.dedent(second), folder, name="next.py", **options)


@pytest.mark.parametrize("save", ["", "portable=True", "compress=True"])
def test_a_script_goes_on_in_another_process(tmp_path, save):
    first = read_program(__file__, "state_of_a_script")
    second = """
        RATE = 100
        assert (row.total(), calls, cached()) == (300, 1, 100)
        assert row.cells is cells is holder["cells"] and holder["scale"] is scale
        assert type(row) is Row and REGISTRY == [Row] and color is Color.RED
        assert namespace is globals() is vars(me) and __file__.endswith("next.py")
        assert xml.dom.minidom.parseString("<a/>") and not report.skipped
    """
    in_two_processes(tmp_path, first, second, save=save)


def test_a_portable_file_loads_in_another_python(tmp_path):
    python = other_python("3.13" if sys.version_info[:2] != (3, 13) else "3.11")
    first = "RATE = 2\nclass A:\n    def f(self): return RATE\na = A()"
    second = "RATE = 3; assert a.f() == 3"
    in_two_processes(tmp_path, first, second, save="portable=True", python=python)


def test_imported_names_go_by_reference(tmp_path):
    pytest.importorskip("numpy")
    helpers = "TABLE = list(range(10))\ndouble = lambda x: 2 * x\nmodel = None"
    write_files(tmp_path, {"helpers.py": helpers})
    first = """
        from numpy import *
        from numpy.random import rand
        from helpers import TABLE, double
        import helpers
        holder = [TABLE, r_]
        model = helpers.model = extra = helpers.extra = [1]
    """
    second = """
        import numpy
        assert r_ is numpy.r_ is holder[1] and nan is numpy.nan and rand is numpy.random.rand
        assert TABLE is helpers.TABLE is holder[0] and double is helpers.double
        assert model == [1] and extra is model and not report.skipped
    """
    in_two_processes(tmp_path, first, second, env={"PYTHONWARNINGS": "error::UserWarning"})
    assert (tmp_path / "state").stat().st_size < 100_000


def test_changed_data_is_restored_or_else_named_at_the_load(tmp_path):
    config = "SETTINGS = {'rate': 1}\nOTHER = {}\nclass Net:\n  def __call__(s): pass\nnet = Net()"
    write_files(tmp_path, {"config.py": config})
    first = """
        from config import *
        from keyword import kwlist, softkwlist
        SETTINGS["rate"] = net.weight = 2
        kwlist.append("mine")
    """
    second = """
        import warnings
        with warnings.catch_warnings(record=True) as caught:
            safepickle.load_module("state")
        assert SETTINGS["rate"] == net.weight == 2
        print(*(warning.message for warning in caught))
    """
    assert in_two_processes(tmp_path, first, second).endswith("saved: kwlist\n")


def test_a_name_that_another_module_has_too_keeps_its_value(tmp_path):
    helpers = "dtype = float\ndef clean(): pass\ndef load(): pass\nclass Row: pass"
    write_files(tmp_path, {"helpers.py": helpers})
    first = """
        import functools, helpers, shlex
        dtype = float
        def clean(): return "mine"
        load = functools.cache(lambda: "mine")
        class Row: kind = "mine"
        @functools.wraps(shlex.quote)
        def quote(): return "mine"
        helpers.clean, helpers.load, helpers.Row, shlex.quote = clean, load, Row, quote
    """
    second = "assert dtype is float and clean() == load() == Row.kind == quote() == 'mine'"
    edited = {"helpers.py": helpers.replace("float", "int")}
    in_two_processes(tmp_path, first, second, lambda: write_files(tmp_path, edited))


def test_what_cannot_be_carried_is_skipped_and_named():
    module = module_with("""
        class Stubborn:
            def __getstate__(self): raise RuntimeError("not me")
        shared = [1]
        def next_row(): return next(rows)
        rows = (row for row in "ab")
        job = {"shared": shared, "blob": bytearray(100_000)}
        same_job, odd, later = job, [Stubborn()], job["blob"]
    """)
    file = io.BytesIO()
    with socket.socket() as module.job["link"], pytest.warns(RuntimeWarning) as caught:
        report = dump_module(file, module)
    paths = {name: reason.split()[0] for name, reason in report.skipped.items()}
    assert paths == {
        "rows": "rows",
        "job": "job['link']",
        "same_job": "same_job['link']",
        "odd": "odd[0]",
    }
    (warning,) = own_warnings(caught)
    assert warning.filename == __file__
    assert all(reason in str(warning.message) for reason in report.skipped.values())
    assert "RuntimeError: not me" in report.skipped["odd"]
    assert report.largest[0].name == "later" and 100_000 < report.largest[0].size < 101_000
    file.seek(0)
    copy = load_module(file)
    assert (copy.shared, copy.later) == ([1], bytearray(100_000)) and not hasattr(copy, "job")
    copy.rows = iter("z")
    assert copy.next_row() == "z"


def test_a_skipped_variable_leaves_no_buffer_behind():
    pytest.importorskip("numpy")
    module = module_with("""
        import numpy as np
        bad = [np.zeros(10_000), np.ones(10_000), (x for x in "a")]
        good, other = bad[1], np.full(10_000, 2.0)
    """)
    with pytest.warns(RuntimeWarning):
        file = saved(module)
    assert len(json.loads(zipfile.ZipFile(file).read("manifest.json"))["buffers"]) == 2
    file.seek(0)
    copy = load_module(file)
    assert (copy.good.sum(), copy.other.sum()) == (10_000, 20_000)


def test_a_variable_of_many_parts_is_written_after_the_others():
    module = module_with("many = [[n] for n in range(20_000)]\nfew = [many[0]]\nlast = [1]")
    copy = load_module(saved(module))
    assert list(vars(copy))[-3:] == ["few", "last", "many"] and copy.few[0] is copy.many[0]


def test_each_save_warns_again():
    module = module_with("rows = (row for row in 'ab')")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        for _ in range(2):
            saved(module)
    assert len(own_warnings(caught)) == 2


def test_strict_raises_and_keeps_the_old_file(tmp_path):
    (tmp_path / "state").write_text("old")
    module = module_with("a = (x for x in 'a')\nb = [a]\nc = 1")
    with pytest.raises(UnpicklableError) as refusal:
        dump_module(tmp_path / "state", module, strict=True)
    assert [culprit.path for culprit in refusal.value.culprits] == ["a", "b[0]"]
    assert (tmp_path / "state").read_text() == "old"


def test_a_write_that_the_disk_lost_early_keeps_the_old_file(tmp_path, monkeypatch):
    """A large file is synced while it is written, and only the first sync hears of an error."""
    failed, write = threading.Event(), streams.write_all

    def fsync(descriptor):
        if threading.current_thread() is not threading.main_thread():
            failed.set()
            raise OSError(errno.EIO, "lost")

    module = module_with("data = bytes(1 << 25)")
    dump_module(tmp_path / "state", module)
    module.data += b"more"
    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(streams, "write_all", lambda *what: failed.wait(30) and write(*what))
    with pytest.raises(OSError, match="lost"):
        dump_module(tmp_path / "state", module)
    assert len(load_module(tmp_path / "state").data) == 1 << 25


def test_exclude_takes_names_patterns_and_types():
    module = module_with("a, ab, tmp_1, rows, kept = 1, 2, 3, (x for x in 'a'), 5")
    exclude = ["a", re.compile(r"tmp_\d"), types.GeneratorType]
    report = dump_module(io.BytesIO(), module, exclude=exclude)
    assert (report.left_out, report.skipped) == (["a", "rows", "tmp_1"], {})
    assert dump_module(io.BytesIO(), module_with("a = ab = 1"), exclude="ab").left_out == ["ab"]
    with pytest.raises(TypeError, match="exclude takes"):
        dump_module(io.BytesIO(), module, exclude=[1])


def test_deep_and_cyclic_variables_share_with_the_others():
    module = module_with("""
        core = deep = [0]
        for _ in range(5000): deep = [deep]
        class Key:
            def __hash__(self): return hash(self.name)
        key = Key(); key.name = "k"; key.peers = {key}
        after = [core, key]
    """)
    copy = load_module(saved(module))
    inner = copy.deep
    for _ in range(5000):
        inner = inner[0]
    assert inner is copy.core is copy.after[0] and copy.after[1] in copy.key.peers


def test_a_hook_finds_the_globals_that_it_uses():
    module = module_with("""
        class Model:
            def __getstate__(self): return "k"
            def __setstate__(self, key): self.value = Model.factor * look_up(key)
            factor = 2
        models = [Model()]
        def look_up(key): return TABLE[key]
        TABLE = {"k": 21}
    """)
    assert load_module(saved(module)).models[0].value == 42


def test_restoring_in_place_rolls_back_and_leaves_other_names():
    module = module_with("class Config: rate = 1\nrows = [1]")
    file = saved(module)
    module.Config.rate, module.newer = 2, "mine"
    module.rows.append(2)
    assert "rows" in load_module(file, module).variables
    assert (module.Config.rate, module.rows, module.newer) == (1, [1], "mine")


def test_a_restored_class_is_not_changed_by_a_copy_that_comes_back():
    copy = load_module(saved(module_with("class Config: rate = 1")))
    earlier = safepickle.dumps(copy.Config)
    copy.Config.rate = 2
    later = safepickle.dumps(copy.Config)
    assert safepickle.loads(later) is safepickle.loads(earlier) is copy.Config
    assert copy.Config.rate == 2


def test_an_importable_module(tmp_path):
    store = "COUNT, ITEMS = 0, []\nclass Item:\n    def count(self): return COUNT"
    write_files(tmp_path, {"store.py": store, "user.py": "from store import *"})
    first = "import store, user\nstore.COUNT = 5\nstore.ITEMS.append(store.Item())"
    second = """
        import store
        assert report is store and type(store.ITEMS[0]) is store.Item and store.COUNT == 5
        store.COUNT = 6
        assert store.ITEMS[0].count() == 6
    """
    in_two_processes(tmp_path, first, second, save="'store'")


GONE = """
import gone
from gone import Thing
shared = [1]
class Node: pass
first = Node()
first.peer = Node()
first.peer.back, first.shared, first.text, first.thing = first, shared, "some text", Thing()
peer, text, keyed = first.peer, first.text, {frozenset([first.thing]): 1}
class Child(Thing): pass
child = Child()
def with_default(thing=first.thing): pass
callbacks = [with_default]
def uses(): return gone.Thing
holder, node = {"shared": shared}, Node()
from json import JSONEncoder
dotted = [JSONEncoder.encode, int]
"""
LOST = {"gone", "Thing", "first", "peer", "keyed", "Child", "child", "with_default", "callbacks"}


@pytest.mark.parametrize("writer", ["safepickle", pytest.param("dill", marks=needs_dill)])
def test_variables_whose_library_is_gone_are_reported(tmp_path, writer):
    write_files(tmp_path, {"site-packages/gone.py": "class Thing: pass"})
    script = f"import {writer}\n{GONE}\n{writer}.dump_module('state')"
    run_script(script, tmp_path, env={"PYTHONPATH": f"site-packages{PATHS}"})
    script = f"""
        import safepickle, warnings
        peer = "mine"
        before = {{**globals(), "before": 0}}.keys()
        try:
            safepickle.load_module("state", strict=True)
        except safepickle.LoadError:
            assert globals().keys() == before
        with warnings.catch_warnings(record=True) as caught:
            report = safepickle.load_module("state")
        assert report.skipped.keys() == {LOST}, report
        assert all("No module named 'gone'" in why for why in report.skipped.values())
        assert len(caught) == 1 and "with_default" in str(caught[0].message)
        assert holder["shared"] is shared == [1] and text == "some text" and type(node) is Node
        assert peer == "mine" and "first" not in globals() and uses.__globals__ is globals()
    """
    run_script(script, tmp_path)


def test_a_variable_whose_own_hook_fails_is_reported():
    module = module_with("""
        class Broken:
            def __getstate__(self): return 1
            def __setstate__(self, state): raise OSError("no device")
        device, fine = {"all": [Broken()]}, [1]
    """)
    target = module_with("")
    with pytest.warns(safepickle.LoadWarning, match="device: OSError: no device"):
        load_module(saved(module), target)
    assert target.fine == [1] and not hasattr(target, "device")


@pytest.mark.parametrize("key", [None, "a secret"])
@pytest.mark.parametrize("can_seek", [True, False])
def test_the_second_pass_gets_the_data_as_it_was_saved(key, can_seek):
    module = module_with("""
        import pickle
        class Packed:
            def __getstate__(self): return pickle.PickleBuffer(bytearray(100_000))
            def __setstate__(self, data):
                self.data = memoryview(data)
                self.data[0] += 1
        class Broken:
            def __reduce__(self): return int, ("no number",)
        packed, broken = Packed(), Broken()
    """)
    file = saved(module, key=key)
    stream = file if can_seek else types.SimpleNamespace(read=file.read)
    with pytest.warns(safepickle.LoadWarning, match="broken"):
        assert load_module(stream, key=key).packed.data[0] == 1


def test_an_interrupted_load_changes_nothing():
    module = module_with("""
        class Stop:
            def __getstate__(self): return 1
            def __setstate__(self, state): raise KeyboardInterrupt
        rate, stop = 1, Stop()
    """)
    target = module_with("rate = 5")
    before = vars(target).copy()
    with pytest.raises(KeyboardInterrupt):
        load_module(saved(module), target)
    assert vars(target) == before


@pytest.mark.parametrize("writer", ["safepickle", pytest.param("dill", marks=needs_dill)])
def test_a_cut_file_changes_nothing(writer):
    file = io.BytesIO()
    importlib.import_module(writer).dump_module(file, module_with("a = [1]\ndef f(): return a"))
    data, target = file.getvalue(), module_with("a = 5")
    before = vars(target).copy()
    for size in range(0, len(data), 7):
        with pytest.raises(pickle.UnpicklingError):
            load_module(io.BytesIO(data[:size]), target)
        assert vars(target) == before


@pytest.mark.parametrize("write", [safepickle.save, safepickle.dump])
def test_another_kind_of_file_is_refused(tmp_path, write):
    write({"a": 1}, tmp_path / "file")
    with pytest.raises(LoadError, match="no saved module"):
        load_module(tmp_path / "file")


def test_a_key_signs_the_file_and_is_not_in_it():
    module = module_with("KEY, rate = b'a secret', 1")
    data = saved(module, key=module.KEY).getvalue()
    assert module.KEY not in data and load_module(io.BytesIO(data), key=module.KEY).rate == 1
    for file in io.BytesIO(data), saved(module):
        with pytest.raises(LoadError, match="signature"):
            load_module(file, key="another")


def test_load_reads_it_without_touching_main(tmp_path):
    dump_module(tmp_path / "state", module_with("rate = 1\nf = lambda: rate", "__main__"))
    copy = safepickle.load(tmp_path / "state")
    assert copy.f() == 1 and copy is not sys.modules["__main__"]


def test_dills_names_and_arguments(tmp_path):
    module, target = module_with("rate = 1"), module_with("")
    with open(tmp_path / "state", "wb") as module.file:
        safepickle.dump_session(filename=module.file, main=module, byref=True, protocol=4)
    safepickle.load_session(filename=tmp_path / "state", main=target, ignore=True)
    assert target.rate == 1 and not hasattr(target, "file")
    with pytest.raises(TypeError, match="exlude"):
        dump_module(io.BytesIO(), module, exlude=["rate"])
    with pytest.raises(TypeError, match="must be a module"):
        dump_module(io.BytesIO(), {"rate": 1})


@needs_dill
@pytest.mark.parametrize("how", ["", "refimported=True", "patched"])
def test_dills_own_file(tmp_path, how):
    write_files(tmp_path, {"config.py": "WIDTH = 1"})
    first = f"""
        import dill, config, os.path as paths
        from collections import OrderedDict as Table
        {"import safepickle; safepickle.patch(); del safepickle" if how == "patched" else ""}
        config.WIDTH, RATE = 2, 2
        class Row:
            def total(self): return RATE
        row = Row()
        dill.dump_module("state", {how.replace("patched", "")})
    """
    run_script(first, tmp_path)
    second = f"""
        import safepickle
        report = safepickle.load_module("state")
        RATE = 100
        assert row.total() == 100 and type(row) is Row and not report.skipped
        assert Table() == {{}} and paths.join and __file__.endswith("next.py")
        assert config.WIDTH == {1 if how.startswith("ref") else 2}
    """
    run_script(second, tmp_path, name="next.py")


def test_functions_keep_their_fingerprints_through_a_portable_file(tmp_path):
    first = """
        import math
        class Circle:
            def radius(self, area): return math.sqrt(area / math.pi)
        def outer(): return Circle().radius(2), math.sqrt(*[2])
        before = safepickle.fingerprint(outer)
    """
    second = "assert safepickle.fingerprint(outer) == before"
    in_two_processes(tmp_path, first, second, save="portable=True")


def test_fingerprints_are_the_same_after_a_restore(tmp_path):
    first = read_program(__file__, "fingerprinted_classes")
    in_two_processes(tmp_path, first, "assert safepickle.fingerprint(outer) == before")


def test_the_stored_sample_loads():
    """`write.py` beside it wrote both files, with Python 3.11."""
    names = ["portable.zip", *["default.zip"] * (sys.version_info[:2] == (3, 11))]
    for name in names:
        module = module_with("", "__main__")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", safepickle.LoadWarning)  # of another Python
            report = load_module(SAMPLE / name, module, strict=True)
        module.RATE = 100
        assert module.row.total() == 300 and module.row.cells is module.cells
        assert module.OrderedDict.__name__ == "OrderedDict" and report.left_out == ["rows"]
