"""A saved module keeps the data that it imported, and replaces no file that has more than it."""

import importlib
import io
import os
import stat
import sys
import textwrap
import threading
import types
import warnings
from pathlib import Path

import pytest
from support import needs_dill, write_files

import safepickle
from safepickle import LoadError, LoadWarning, UnpicklableError, dump_module, load_module

SAMPLES = Path(__file__).parent.parent / "stored" / "saved_module"
PROJECT = """
import collections, random, sqlite3
class Model:
    def __init__(self): self.weights, self.me, self.spare = [], self, 1
class Slotted:
    __slots__ = ("a", "b")
class Tracker:
    def __init__(self): self.scores, self.db = [], sqlite3.connect(":memory:")
    def __del__(self): self.db.close() if vars(self) else None
class Hooked(Tracker):
    def __getstate__(self): return {**vars(self), "db": None}
RESULTS, ROWS, SEEN, RAW = {"old": 0}, [0], {0}, bytearray(b"a")
SETTINGS = {"rate": 1}
COUNTS, ORDER = collections.defaultdict(list), collections.OrderedDict(a=1, b=2)
RECENT, PAIR, rng = collections.deque([0], 2), ([], 1), random.Random(0)
model, slotted, tracker, hooked = Model(), Slotted(), Tracker(), Hooked()
optimizer = {"weights": model.weights}
"""


class Project:
    """A module `project`, and notebooks that import it."""

    def __init__(self, folder):
        self.folder, self.file = folder, folder / "state.zip"

    def write(self, source):
        write_files(self.folder, {"project.py": source})
        importlib.invalidate_caches()

    def save(self, cells, **options):
        self.notebook = types.ModuleType("notes")
        exec(textwrap.dedent(cells), vars(self.notebook))
        return dump_module(self.file, self.notebook, **options)

    def restart(self):
        sys.modules.pop("project", None)
        return importlib.import_module("project")


@pytest.fixture
def project(tmp_path, monkeypatch, request):
    folder = tmp_path / getattr(request, "param", "own")
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    project = Project(folder)
    project.write(PROJECT)
    with warnings.catch_warnings():
        warnings.simplefilter("error", LoadWarning)
        warnings.simplefilter("error", RuntimeWarning)
        yield project
    sys.modules.pop("project", None)


anywhere = pytest.mark.parametrize("project", ["own", "site-packages"], indirect=True)
CHANGES = {
    "RESULTS": ("x.clear(); x['me'] = x", "list(x) == ['me'] and x['me'] is x"),
    "ROWS": ("x.append(1)", "x == [0, 1]"),
    "SEEN": ("x ^= {0, 1}", "x == {1}"),
    "RAW": ("x += b'b'", "x == b'ab'"),
    "COUNTS": ("x['a'].append(1)", "x == {'a': [1]} and x['b'] == []"),
    "ORDER": ("x.move_to_end('a')", "list(x) == ['b', 'a']"),
    "RECENT": ("x += [1, 2]", "list(x) == [1, 2]"),
    "model": ("x.weights += [1]; del x.spare", "vars(x) == {'weights': [1], 'me': x}"),
    "slotted": ("x.a = 1", "x.a == 1 and not hasattr(x, 'b')"),
    "tracker": ("x.scores += [1]", "x.scores == [1] and x.db.execute('select 1')"),
    "hooked": ("x.scores += [1]", "x.scores == [1] and x.db.execute('select 1')"),
}


@anywhere
@pytest.mark.parametrize("name", CHANGES)
def test_changed_data_is_restored_in_place_under_any_name(project, name):
    change, check = CHANGES[name]
    project.save(f"from project import {name}, {name} as x\n{change}\nheld = [x]")
    own = getattr(project.restart(), name)
    copy = load_module(project.file)
    assert own is copy.x is copy.held[0] is getattr(copy, name)
    assert eval(check, {"x": own})


@pytest.mark.parametrize("name", CHANGES)
@pytest.mark.parametrize("rest", ["del x", "held = {'in': [x]}; del x, project"])
def test_data_that_no_variable_names_is_restored_too(project, name, rest):
    change, check = CHANGES[name]
    project.save(f"import project\nx = project.{name}\n{change}\n{rest}")
    own = getattr(project.restart(), name)
    copy = load_module(project.file)
    assert eval(check, {"x": own}) and (rest == "del x" or copy.held["in"][0] is own)


def test_what_cannot_be_changed_in_place_is_replaced_in_its_module(project):
    project.save("from project import PAIR, rng as r\nPAIR[0].append(1)\nr.random()")
    fresh = project.restart()
    copy = load_module(project.file)
    assert copy.PAIR is fresh.PAIR == ([1], 1) and copy.r is fresh.rng
    assert copy.r.random() == project.notebook.r.random()


def test_arrays_and_frames(project):
    pytest.importorskip("pandas")
    project.write(
        "import numpy as np, pandas as pd\n"
        "small, large, grown = np.zeros(2), np.zeros((100, 100)), np.zeros(1)\n"
        "frame = pd.DataFrame({'a': [1]})"
    )
    project.save("""
        from project import small, large, grown, frame
        small += 1; large += 2; grown.resize(3, refcheck=False); frame["b"] = 2
    """)
    fresh = project.restart()
    small, large, frame = fresh.small, fresh.large, fresh.frame
    copy = load_module(project.file)
    assert copy.small is small and copy.large is large and copy.frame is frame
    assert (small.sum(), large.sum(), frame["b"][0]) == (2, 20_000, 2)
    assert copy.grown is fresh.grown and len(copy.grown) == 3


def test_a_global_that_shares_a_part_goes_on_sharing_it(project):
    project.save("from project import model\nmodel.weights.append(1)")
    fresh = project.restart()
    load_module(project.file)
    assert fresh.optimizer["weights"] is fresh.model.weights == [1]


STATEFUL = """
import io, queue, sqlite3
from math import *
RATE = 0.1
STEPS = 10 * 10
MODEL = None
CFG = {"train": {"rate": 1}}
TEXT, JOBS, DB = io.StringIO(), queue.Queue(), sqlite3.connect(":memory:")
class Config:
    rate = 0.1
    tags = []
def fit():
    global MODEL, EXTRA
    MODEL, EXTRA = {"w": 1}, 2
"""


@pytest.mark.parametrize(
    ("cells", "check"),
    [
        ("import project; project.RATE = 0.5", "RATE == 0.5"),
        ("from project import fit; fit()", "(MODEL, EXTRA) == ({'w': 1}, 2)"),
        ("from project import fit; fit(); held = [fit]; del fit", "MODEL == {'w': 1}"),
        ("from project import Config as C; C.rate = 1; C.new = 2", "Config.rate + Config.new == 3"),
        ("from project import Config as C; t = C.tags; t += [1]", "Config.tags is copy.t == [1]"),
        ("from project import CFG; t = CFG['train']; del CFG", "CFG['train'] is copy.t"),
    ],
)
def test_all_the_state_of_a_module_that_is_reached_is_restored(project, cells, check):
    project.write(STATEFUL)
    project.save(cells)
    fresh = project.restart()
    copy = load_module(project.file)
    assert eval(check, {**vars(fresh), "copy": copy})


def test_an_edit_wins_over_settings_that_were_not_changed(project):
    project.write(STATEFUL)
    project.save("from project import fit; fit()")
    project.write(STATEFUL.replace("0.1", "0.2").replace("10 * 10", "10 * 20"))
    fresh = project.restart()
    with pytest.warns(LoadWarning, match="STEPS: has what the edited module makes"):
        load_module(project.file)
    assert (fresh.RATE, fresh.Config.rate, fresh.STEPS, fresh.MODEL) == (0.2, 0.2, 200, {"w": 1})


def test_a_changed_setting_that_is_no_literal_is_restored_with_a_warning(project):
    project.write(STATEFUL)
    project.save("import project; project.pi, project.STEPS = 3, 4")
    fresh = project.restart()
    with pytest.warns(LoadWarning, match="pi: has its saved value"):
        load_module(project.file)
    assert (fresh.pi, fresh.STEPS) == (3, 4)


def test_contents_that_an_import_would_lose_are_named_at_the_dump(project):
    project.write(STATEFUL)
    with pytest.warns(RuntimeWarning):
        report = project.save("""
            from project import TEXT, JOBS, DB
            TEXT.write("a"); JOBS.put(1); DB.execute("create table t(a)")
        """)
    assert set(report.skipped) == {"project.TEXT", "project.JOBS", "project.DB"}


def test_a_load_in_the_same_process_rolls_back(project):
    project.save("from project import SETTINGS")
    project.notebook.SETTINGS["rate"] = 2
    load_module(project.file, project.notebook)
    assert sys.modules["project"].SETTINGS == {"rate": 1}


def test_an_edit_wins_over_a_literal_that_was_not_changed(project):
    project.write("SETTINGS = {'rate': 1}")
    project.save("from project import SETTINGS")
    project.write("SETTINGS = {'rate': 2}")
    assert project.restart().SETTINGS is load_module(project.file).SETTINGS == {"rate": 2}


@pytest.mark.parametrize("edited", ["SETTINGS = {'rate': 2}", "SETTINGS = None", ""])
def test_a_change_wins_over_an_edit_with_a_warning(project, edited):
    project.write("SETTINGS = {'rate': 1}")
    project.save("from project import SETTINGS\nSETTINGS['rate'] = 3")
    project.write(edited)
    fresh = project.restart()
    with pytest.warns(LoadWarning, match=r"project\.SETTINGS"):
        copy = load_module(project.file)
    assert copy.SETTINGS == {"rate": 3} and (not edited or fresh.SETTINGS is copy.SETTINGS)


@pytest.mark.parametrize("project", ["site-packages"], indirect=True)
def test_a_package_keeps_what_was_not_changed_or_is_of_another_version(project):
    project.save("from project import model, ROWS\nROWS.append(1)")
    weights = project.restart().model.weights
    assert load_module(project.file).model.weights is weights
    project.write("ROWS = [5]\n" + PROJECT.replace("ROWS", "_"))
    fresh = project.restart()
    with pytest.warns(LoadWarning, match="another version"):
        assert load_module(project.file).ROWS == [0, 1] and fresh.ROWS == [5]


def test_a_thread_keeps_the_queues_that_it_waits_on(project):
    project.write(
        "import queue, types\njobs = queue.Queue()\nbox = types.SimpleNamespace(jobs=jobs)"
    )
    project.save("from project import jobs, box\nbox.count = 1")
    fresh = project.restart()
    thread = threading.Thread(target=fresh.jobs.get, daemon=True)
    thread.start()
    with pytest.warns(LoadWarning, match="in use by a thread"):
        copy = load_module(project.file)
    assert copy.box.count == 1 and copy.jobs is fresh.jobs is fresh.box.jobs
    copy.jobs.put(None)
    thread.join(30)
    assert not thread.is_alive()


def test_looking_into_a_file_changes_no_module(project):
    project.save(
        "from project import ROWS, model\nROWS.append(1)\nmodel.weights.append(1)",
        exclude="project.hooked",
    )
    fresh = project.restart()
    copy = safepickle.load(project.file)
    assert (copy.ROWS, copy.model.weights) == ([0, 1], [1])
    assert (fresh.ROWS, fresh.model.weights) == ([0], [])


def test_data_that_fails_to_load_stays_as_it_was_imported(project):
    project.save("""
        from project import ROWS, SEEN, model
        class Broken:
            def __reduce__(self): return int, ("no number",)
        ROWS.append(Broken()); SEEN.add(1); model.spare = [Broken()]
    """)
    fresh = project.restart()
    with pytest.raises(LoadError):
        load_module(project.file, strict=True)
    assert (fresh.ROWS, fresh.SEEN, fresh.model.spare) == ([0], {0}, 1)
    with pytest.warns(LoadWarning, match="ROWS"):
        copy = load_module(project.file)
    assert (fresh.ROWS, fresh.SEEN, fresh.model.spare) == ([0], {0, 1}, 1)
    assert not hasattr(copy, "ROWS") and not hasattr(copy, "model")


def test_data_that_cannot_be_saved_is_skipped_with_its_holders(project):
    with pytest.warns(RuntimeWarning):
        report = project.save("""
            import project
            r = project.ROWS
            held = [r]
            r.append(x for x in "a")
            project.model.spare = (x for x in "a")
            next(project.model.spare)
        """)
    paths = {name: reason.split()[0] for name, reason in report.skipped.items()}
    assert paths == {"r": "r[1]", "held": "held[0][1]", "project.model": "model.spare"}


def test_imported_data_brings_no_credential_along(project, monkeypatch):
    monkeypatch.setenv("SHOP_API_KEY", secret := "sk-4f9a1c77e2b8d0365a1b")
    project.write("import os\nAUTH = {'key': os.environ['SHOP_API_KEY']}\nROWS = []")
    with pytest.warns(RuntimeWarning):
        report = project.save("import project")
    assert list(report.skipped) == ["project.AUTH"]
    assert secret.encode() not in project.file.read_bytes()


@pytest.mark.parametrize("exclude", ["ROWS", "project.ROWS"])
def test_excluded_data_is_left_to_the_import(project, exclude):
    project.save(f"import project\n{exclude} = project.ROWS\nproject.ROWS += [1]", exclude=exclude)
    fresh = project.restart()
    load_module(project.file)
    assert fresh.ROWS == [0]


def test_the_stored_sample_loads(project):
    project.write((SAMPLES / "project.txt").read_text())
    fresh = project.restart()
    warnings.filterwarnings("ignore", "this file was saved with other versions")
    copy = load_module(SAMPLES / "imported_data.zip")
    assert copy.RESULTS is fresh.RESULTS == {"score": 1} and copy.state is fresh.state
    assert copy.state.step == 7


@pytest.mark.parametrize("key", [None, "a secret"])
@pytest.mark.parametrize("form", ["{}", "file://{}", "memory://{}"])
def test_a_file_is_not_replaced_by_one_that_skips_its_variable(tmp_path, form, key):
    if form != "{}":
        pytest.importorskip("fsspec")
    file, notes = form.format((tmp_path / "state").as_posix()), types.ModuleType("notes")
    notes.run, notes.rows = {"scores": [1]}, (x for x in "a")
    for _ in range(2):  # the file never had `rows`
        with pytest.warns(RuntimeWarning):
            dump_module(file, notes, key=key)
    notes.run["rows"] = notes.rows
    with pytest.raises(UnpicklableError, match=r"exclude=\['run'\]") as refusal:
        dump_module(file, notes, key=key)
    assert [culprit.path for culprit in refusal.value.culprits] == ["run['rows']"]
    assert load_module(file, key=key).run == {"scores": [1]}
    dump_module(file, notes, exclude=["run", "rows"])
    assert not hasattr(load_module(file), "run")


def test_nor_by_one_that_skips_its_imported_data(project):
    project.save("import project")
    with pytest.raises(UnpicklableError, match=r"exclude=\['project.ROWS'\]"):
        project.save("import project\nproject.ROWS.append(x for x in 'a')")
    project.save("import project", exclude="project.ROWS")


@needs_dill
def test_nor_is_a_file_of_dills(tmp_path):
    notes = types.ModuleType("notes")
    notes.run = [1]
    importlib.import_module("dill").dump_module(tmp_path / "state", notes)
    notes.run.append(x for x in "a")
    with pytest.raises(UnpicklableError, match="not replaced"):
        dump_module(tmp_path / "state", notes)


@pytest.mark.parametrize("old", [b"", b"text", b"PK\x03\x04 cut short"])
def test_a_file_that_is_no_saved_module_is_replaced(tmp_path, old):
    (tmp_path / "state").write_bytes(old)
    notes = types.ModuleType("notes")
    notes.text, notes.rate = (x for x in "a"), 1
    with pytest.warns(RuntimeWarning):
        dump_module(tmp_path / "state", notes)
    assert load_module(tmp_path / "state").rate == 1


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such modes")
def test_a_new_file_is_private_and_a_replaced_one_keeps_its_mode(tmp_path):
    file, notes = tmp_path / "state", types.ModuleType("notes")
    dump_module(file, notes)
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    file.chmod(0o664)
    dump_module(file, notes)
    assert stat.S_IMODE(file.stat().st_mode) == 0o664


@anywhere
@pytest.mark.parametrize("name", ["refuser", "connection"])
def test_an_object_that_refuses_a_copy_goes_by_name_only_for_code(project, name):
    project.write("""
import sqlite3
class Refuser:
    def __getstate__(self): raise TypeError("cannot pickle a Refuser")
class Connection(sqlite3.Connection): pass
refuser, connection = Refuser(), sqlite3.connect(":memory:", factory=Connection)
""")
    obj = getattr(project.restart(), name)
    obj.scores = [1]
    with pytest.raises(UnpicklableError):
        safepickle.save([obj], io.BytesIO())
    assert safepickle.loads(safepickle.dumps(eval("lambda: obj", {"obj": obj})))() is obj
