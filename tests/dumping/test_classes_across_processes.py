"""Which class a payload stands for, and when a copy is updated."""

import gc
import linecache
import os
import pickle
import textwrap
import traceback
import weakref

import pytest
from support import run_script, write_files

import safepickle

SERVER = """
    import sys, safepickle, {pickler} as way_back
    while task := safepickle.load(sys.stdin.buffer):
        way_back.dump(task(), sys.stdout.buffer)
        sys.stdout.flush()
"""
CLIENT = """
        import subprocess, sys, safepickle
        worker = subprocess.Popen([sys.executable, "server.py"], stdin=-1, stdout=-1)
        def remote(task):
            safepickle.dump(task, worker.stdin)
            worker.stdin.flush()
            return task and safepickle.load(worker.stdout)
"""


def with_worker(script, folder, way_back="safepickle"):
    write_files(folder, {"server.py": SERVER.format(pickler=way_back)})
    run_script(textwrap.dedent(CLIENT + script) + "remote(None)", folder)


def test_a_class_that_comes_home_is_never_rewritten():
    class Model:
        limit = 1

        def run(self): ...

    run, data = Model.run, safepickle.dumps(Model())
    Model.limit = 2
    assert type(pickle.loads(data)) is Model and (Model.limit, Model.run) == (2, run)


def test_a_copy_keeps_its_state_until_its_origin_changes(tmp_path):
    script = """
        SCALE = 1
        class Model:
            calls, seen, rate, gone = 0, [], 1, None
            def run(self):
                Model.calls += 1
                Model.seen.append(0)
                return Model.calls, len(Model.seen), self.rate * SCALE, hasattr(self, "gone")
        assert remote(Model().run) == (1, 1, 1, True)
        assert remote(Model().run) == (2, 2, 1, True)
        Model.rate, SCALE = 2, 10
        Model.seen += [1, 2, 3, 4]
        del Model.gone
        assert remote(Model().run) == (1, 5, 20, False)
        assert type(remote(Model)) is Model and Model.calls == 0
    """
    with_worker(script, tmp_path)


def test_sentinels_and_type_variables_come_home(tmp_path):
    script = """
        import enum, typing
        UNSET, T = object(), typing.TypeVar("T")
        Kind = enum.Enum("Kind", {"ODD": object()})
        assert remote(lambda: (UNSET, T, Kind.ODD)) == (UNSET, T, Kind.ODD)
    """
    with_worker(script, tmp_path)


def test_a_copy_dumps_to_the_same_bytes_as_its_origin(tmp_path):
    script = """
        def build():
            class Model:
                "Names that are also interned strings."
                join, label, pair = "join", "Model", ("a", "a")
                def run(self, join=1):
                    return self.join
            return Model
        Local = build()
        def extend():
            class Top(Local):
                size = 1
                def more(self): return super().run()
            return Top
        for obj in (extend(), Local, build):
            assert remote(lambda: safepickle.dumps(obj)) == safepickle.dumps(obj), obj
    """
    with_worker(script, tmp_path)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize(
    ("loader", "expected"), [("pickle", "True 2 2 child"), ("safepickle", "False 2 1 parent")]
)
def test_a_forked_child_gets_what_the_parent_has_changed(tmp_path, loader, expected):
    script = """
        import os, pickle, sys, safepickle
        class Model:
            rate, mine = 1, "parent"
        reading, writing = os.pipe()
        if os.fork() == 0:
            Model.mine = "child"
            got = sys.modules[sys.argv[1]].load(open(reading, "rb"))
            print(type(got) is Model, got.rate, Model.rate, got.mine, flush=True)
            os._exit(0)
        Model.rate = 2
        with open(writing, "wb") as file:
            safepickle.dump(Model(), file)
        os.wait()
    """
    assert run_script(script, tmp_path, loader).strip() == expected


def test_dumps_sees_every_change_and_keeps_nothing_alive():
    scope = {"RATE": 1}
    exec("def rate(): return RATE", scope)

    class Model:
        def run(self):
            return super().__repr__()

    model = Model()
    model.x = 1
    assert safepickle.copy(scope["rate"])() == safepickle.copy(model).x == 1
    scope["RATE"], Model.__reduce__ = 2, lambda self: (int, (2,))
    assert safepickle.copy(scope["rate"])() == safepickle.copy(model) == 2
    alive = [weakref.ref(obj) for obj in (Model, model, scope["rate"], scope["rate"].__code__)]
    del Model, model, scope
    gc.collect()
    assert [ref() for ref in alive] == [None] * 4


def test_a_class_comes_home_through_cloudpickle(tmp_path):
    script = """
        class Model: pass
        assert type(remote(Model)) is Model
    """
    with_worker(script, tmp_path, way_back="cloudpickle")


def test_a_notebooks_payload_is_the_same_in_every_kernel():
    def define(kernel):
        name = f"/tmp/ipykernel_{kernel}/77.py"
        linecache.cache[name] = 0, None, ["lambda: (lambda: 1 / 0)()\n"], name
        return eval(compile(linecache.getline(name, 1), name, "eval"), {})

    assert safepickle.dumps(define(1)) == safepickle.dumps(define(2))
    with pytest.raises(ZeroDivisionError) as caught:
        safepickle.copy(define(1))()
    assert traceback.extract_tb(caught.tb)[-1].line == "lambda: (lambda: 1 / 0)()"


def test_a_class_that_its_module_keeps_under_a_name_with_dots(tmp_path):
    """pydantic keeps its generic models so. pickle would split the name, and not find them."""
    module = """
        def make(name):
            cls = globals()[name] = type(name, (), {"size": 3})
            return cls()
    """
    source = """
        import safepickle, shapes

        for name in "Box[a.b]", "make.<locals>.Box":
            print(safepickle.copy(shapes.make(name)).size)
    """
    write_files(tmp_path, {"shapes.py": module})
    assert run_script(source, tmp_path) == "3\n3\n"
