"""A saved class with the data that it uses: in a later run, on a server, and by name."""

import pytest
from support import read_program, run_python, run_script, write_files

import safepickle

MODEL = """
import sys, threading, warnings, safepickle
warnings.simplefilter("error")
STATS, STOP_WORDS, LOCK = {"mean": 0}, {"a", "the", "of", "in"}, threading.Lock()
def mean(): return STATS["mean"]
class Model:
    def predict(self):
        with LOCK:
            return mean() if STOP_WORDS else None
    def refit(self, value): STATS["mean"] = value
"""
SAVE = """
for fold in 1, 2:
    STATS["mean"] = fold
    safepickle.save(Model(), f"fold{fold}.zip")
STATS["mean"] = 3
safepickle.save(Model(), "alone.zip")
safepickle.save((Model(), mean), "beside.zip")
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("folds")
    run_script(MODEL + SAVE, folder)
    return folder


def test_a_later_run_is_told_which_globals_differ(folder):
    check = """
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert type(safepickle.load("fold1.zip")) is Model
(warning,) = caught
print(warning.category.__name__, warning.message)
saved = safepickle.load("fold1.zip", classes="saved")
assert saved.predict() == 1 and STATS == {"mean": 0}
STATS["mean"] = 2
assert type(safepickle.load("fold2.zip")) is Model and saved.predict() == 1
"""
    printed = run_script(MODEL + check, folder)
    assert printed.startswith("LoadWarning")
    assert 'saved for STATS. Load with classes="saved"' in printed


def test_another_script_with_the_same_code_and_other_data_gets_the_saved_class(folder):
    check = """
assert safepickle.load("fold1.zip").predict() == 1
STATS["mean"] = 2
assert type(safepickle.load("fold2.zip")) is Model
"""
    run_script(MODEL + check, folder, name="server.py")


@pytest.mark.parametrize("options", [{}, {"classes": "saved"}])
def test_one_load_leaves_the_objects_of_another_alone(folder, options):
    first, second = (safepickle.load(folder / f"fold{n}.zip", **options) for n in (1, 2))
    assert (first.predict(), second.predict()) == (1, 2)
    first.refit(9)
    assert (safepickle.load(folder / "fold1.zip", **options).predict(), first.predict()) == (1, 9)


def test_loads_of_one_class_share_it(folder):
    assert len({type(safepickle.load(folder / "fold2.zip")) for _ in range(3)}) == 1


def test_a_function_shares_its_globals_with_a_class_that_came_earlier(folder):
    first, (second, mean) = (safepickle.load(folder / n) for n in ("alone.zip", "beside.zip"))
    second.refit(9)
    assert type(first) is type(second) and mean() == 9


def test_a_later_run_is_told_of_a_class_of_settings(tmp_path):
    script = """
        import os, warnings, safepickle
        class Config:
            rate, depth = 0.1, 3
        class Model:
            def step(self): return Config.rate * Config.depth
        if not os.path.exists("model.zip"):
            Config.rate = 0.5
            safepickle.save(Model(), "model.zip")
        with warnings.catch_warnings(record=True) as caught:
            safepickle.load("model.zip")
        print(*(warning.message for warning in caught))
    """
    assert run_script(script, tmp_path).strip() == ""
    assert "saved for Config.rate. " in run_script(script, tmp_path)


def test_a_spawned_worker_gets_the_globals_that_the_script_went_on_to_set(tmp_path):
    check = """
def predict(payload): return safepickle.loads(payload).predict()
if __name__ == "__main__":
    import multiprocessing
    STATS["mean"] = 5
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(predict, [safepickle.dumps(Model())]) == 5
"""
    run_script(MODEL + check, tmp_path)


def test_byref_sends_the_scripts_definitions_by_name(tmp_path):
    script = """
        import io, pickle, safepickle
        DATASET = bytes(1_000_000)
        class State:
            def size(self): return len(DATASET)
        def step(): return len(DATASET)
        named = State(), step
        for backend in "cloudpickle", "dill":
            payload = safepickle.dumps(named, byref=True, backend=backend)
            assert len(payload) < 100 and pickle.loads(payload)[1] is step
        for write in safepickle.save, safepickle.dump:
            write([named, lambda: 3], "file", byref=True)
            assert len(open("file", "rb").read()) < 2000 and safepickle.load("file")[1]() == 3
        for pickler in safepickle.Pickler, safepickle.DillPickler:
            pickler(file := io.BytesIO(), byref=True).dump(named)
            assert file.tell() < 100
        assert len(safepickle.dumps(named)) > 1_000_000
    """
    run_script(script, tmp_path)


@pytest.mark.parametrize(("library", "program"), [("sklearn", "pipeline"), ("torch", "network")])
def test_a_model_is_trained_saved_edited_resumed_and_served(tmp_path, library, program):
    pytest.importorskip(library)
    source = read_program(__file__, f"train_{program}")
    mended = source.replace("  # a bug", " * 2")
    assert mended != source

    def train(script):
        write_files(tmp_path, {"train.py": script})
        return run_python("-W", "error::UserWarning", "train.py", cwd=tmp_path).stdout.split()

    started, (rounds, on_arrival, trained) = train(source), train(mended)
    assert (started[0], rounds) == ("1", "2")
    assert float(on_arrival) == pytest.approx(2 * float(started[2]))
    served = "import safepickle; print(safepickle.load('model.zip')['model'].score_of([1.0, 2.0]))"
    assert run_python("-c", served, cwd=tmp_path).stdout.strip() == trained


USES = {
    "proxy": ("G = types.MappingProxyType({'a': V})", "G['a']"),
    "chosen class": ("G = [int, float][V]", "G(1)"),
    "chosen function": ("G = [statistics.mean, statistics.median][V]", "G([1, 2, 9])"),
    "factory": ("def make(w): return lambda: w[0]\nG = make([V])", "G()"),
    "dispatch": (
        "L = [V]\nG = functools.singledispatch(lambda x: 0)\nG.register(int, lambda x: L[0])",
        "G(1)",
    ),
    "partial method": ("L = [V]\nclass G: f = functools.partialmethod(lambda _: L[0])", "G().f()"),
}
UNWARNED_USES = {
    "module": ("G = [math, cmath][V]", "G.sqrt(4)"),
    "attribute": ("def G(): return G.k\nG.k = V", "G()"),
    "unreadable": ("G = threading.local(); G.x = V", "G.x"),
}


@pytest.mark.parametrize("name", ["script.py", "server.py"])
def test_data_counts_however_a_method_reaches_it(tmp_path, name):
    start = f"""
import cmath, functools, math, statistics, threading, types, warnings, safepickle
USES, WARNED = {USES | UNWARNED_USES!r}, {list(USES)!r}
def define(use, value):
    globals()["V"] = value
    exec("%s\\nclass Model:\\n def get(self): return repr(%s)" % USES[use], globals())
"""
    save = """
for use in USES:
    define(use, 1)
    safepickle.save((Model(), Model().get()), use)
"""
    check = """
for use in USES if "server" in __file__ else WARNED:
    define(use, 0)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model, answer = safepickle.load(use)
    assert model.get() == answer if "server" in __file__ else caught, use
"""
    run_script(start + save, tmp_path, name="script.py")
    run_script(start + check, tmp_path, name=name)


def test_files_with_other_values_in_a_module_that_went_along_share_no_class(tmp_path):
    write_files(tmp_path, {"config.py": "LIMIT = 0"})
    script = """
        import config, safepickle
        class Model:
            def limit(self): return config.LIMIT
        for config.LIMIT in 1, 2:
            safepickle.save(Model(), f"{config.LIMIT}.zip", by_value=["config"])
    """
    run_script(script, tmp_path)
    models = [safepickle.load(tmp_path / f"{limit}.zip") for limit in (1, 2)]
    assert [model.limit() for model in models] == [1, 2]


def test_a_dump_runs_the_users_code_only_for_the_payload(tmp_path):
    script = """
        import copyreg, safepickle
        calls = []
        class Handle: pass
        copyreg.pickle(Handle, lambda _: calls.append("reducer") or (Handle, ()))
        class Rows(list):
            def __iter__(self): return calls.append("rows") or super().__iter__()
        DATA = Handle(), Rows([1])
        class Model:
            def data(self): return DATA
        safepickle.dumps(DATA)
        alone = calls.copy()
        calls.clear()
        safepickle.dumps(Model())
        assert calls == alone
    """
    run_script(script, tmp_path)
