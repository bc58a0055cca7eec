"""A checkpoint that is loaded after its script was edited."""

import argparse
import warnings

import pytest
from support import run_script

import safepickle

CLASSES = """
import dataclasses, enum, sys, warnings, safepickle
warnings.simplefilter("error")

class Base:
    def describe(self): return "{version}"

class Model(Base):
    def {extra}(self): pass
    def forward(self): return helper()

def helper(): return "{version}"

class Mode(enum.Enum):
    TRAIN = "{version}"

@dataclasses.dataclass
class Settings:
    {extra}: int = 1

class Untouched:
    def size(self): return 1
"""
SAVE = """
state = Model(), Mode.TRAIN, Settings(), Untouched()
state[0].step = 7
safepickle.dump(state, "pickle")
safepickle.dump(state, "compressed.gz")
safepickle.dump(state, "standalone", standalone=True)
safepickle.dump(state, "source", portable=True)
safepickle.save(state, "archive")
"""
OLD, NEW = CLASSES.format(version="old", extra="was"), CLASSES.format(version="new", extra="now")
FILES = ["pickle", "compressed.gz", "standalone", "source", "archive"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoints")
    run_script(OLD + SAVE, folder)
    return folder


def test_an_unedited_script_gets_its_own_classes_quietly(folder):
    check = "for name in sys.argv[1:]: assert type(safepickle.load(name)[0]) is Model"
    run_script("# moved down\n" + OLD + check, folder, *FILES)


def test_a_later_run_gets_its_mended_classes_quietly(folder):
    check = """
for name in sys.argv[1:]:
    model, mode, settings, _ = safepickle.load(name)
    assert (type(model), mode, type(settings), model.step) == (Model, Mode.TRAIN, Settings, 7)
    assert safepickle.load(name, classes="saved")[0].forward() == "old"
with open("pickle", "rb") as file:
    assert type(safepickle.Unpickler(file).load()[0]) is Model
assert safepickle.loads(open("pickle", "rb").read())[0].forward() == "new"
"""
    run_script(NEW + check, folder, *FILES)


def test_another_script_gets_its_own_class_only_if_that_is_the_same(folder):
    check = """
for name in sys.argv[1:]:
    model, *_, untouched = safepickle.load(name)
    assert model.forward() == "old" and type(untouched) is Untouched
"""
    run_script(NEW + check, folder, *FILES, name="other.py")


def test_one_warning_says_what_differs_in_a_script_that_may_have_moved(folder, tmp_path):
    name = folder / "archive"
    check = """
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    assert safepickle.load(sys.argv[1])[0].forward() == "old"
(warning,) = caught
assert warning.category is safepickle.LoadWarning and warning.filename == __file__
print(warning.message)
assert safepickle.load(sys.argv[1], classes="saved")[0].forward() == "old"
"""
    lines = run_script(NEW + check, tmp_path, name).splitlines()
    assert lines[1:-1] == [
        "  Base: describe changed",
        "  Model: forward, its base Base changed; now added; was removed",
        "  Mode: TRAIN changed",
        "  Settings: its fields changed; now added; was removed",
    ]


def test_current_classes_are_used_and_left_as_they_are(folder):
    check = """
import os
def check():
    for name in sys.argv[1:]:
        model, mode, settings, _ = safepickle.load(name, classes="current")
        assert type(model) is Model and (model.forward(), model.step) == ("new", 7)
        assert mode is Mode.TRAIN and mode.value == "new" and type(settings) is Settings
        assert not hasattr(Model, "was") and not hasattr(Settings, "was")
    assert type(safepickle.loads(open("pickle", "rb").read(), classes="current")[0]) is Model
check()
if hasattr(os, "fork"):  # there the script's own classes count as copies, which a load may fill
    if not os.fork():
        check()
        os._exit(0)
    assert os.wait()[1] == 0
"""
    run_script(NEW + check, folder, *FILES)


def test_a_class_that_the_loader_lacks_stays_the_saved_one(folder):
    assert safepickle.load(folder / "pickle", classes="current")[0].forward() == "old"


def test_rename(folder):
    check = """
import safepickle, sys

class Network:
    def __setstate__(self, state): self.steps = [state["step"]]

for name in sys.argv[1:]:
    model = safepickle.load(name, rename={"__main__.Model": Network})[0]
    assert type(model) is Network and model.steps == [7] and not hasattr(model, "forward")
    model, mode, *_ = safepickle.load(name, rename={"__main__": "moved"})
    assert type(model).__module__ == "moved" and mode.value == "old"

class Model:
    pass

for target in Model, "__main__.Model":
    assert type(safepickle.load("pickle", rename={"__main__.Model": target})[0]) is Model
"""
    (folder / "moved.py").write_text("class Model: pass")
    run_script(check, folder, *FILES)
    with pytest.raises(AttributeError, match="Absent"):
        safepickle.load(folder / "pickle", rename={"__main__.Model": "os.Absent"})


def test_a_wrong_choice():
    with pytest.raises(ValueError, match="classes must be"):
        safepickle.loads(b"N.", classes="new")


def test_a_bound_method_follows_its_class(tmp_path):
    classes = """
import safepickle
class Base:
    def act(self): return {0}
    @classmethod
    def make(cls): return cls, {0}
class Model(Base):
    def __init__(self): self.held = self.act, super().act, self.make, self.__own
    def act(self): return -{0}
    def __own(self): return {0}
"""
    run_script(classes.format(1) + "safepickle.save([Model().act, Model()], 'm')", tmp_path)
    check = """
alone, model = safepickle.load("m", classes="current")
assert alone() == -2 and [method() for method in model.held] == [-2, 2, (Model, 2), 2]
"""
    run_script(classes.format(2) + check, tmp_path)


def test_classes_that_were_run_again_unchanged_are_used(tmp_path):
    check = """
model, mode, settings, _ = safepickle.load("archive")
assert type(model) is Model and mode is Mode.TRAIN and settings == Settings()
"""
    run_script(OLD + SAVE + OLD + check, tmp_path)


@pytest.mark.parametrize("classes", ["warn", "current"])
def test_a_subclass_under_its_bases_name_is_not_taken_for_that_base(tmp_path, classes):
    base = argparse.Namespace
    subclass = type(base.__name__, (base,), {"__module__": base.__module__, "extra": 1})
    safepickle.save(subclass(), tmp_path / "saved")
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert safepickle.load(tmp_path / "saved", classes=classes).extra == 1


class Unit:
    known = {}  # noqa: RUF012

    def __new__(cls, name):
        unit = cls.known.setdefault(name, super().__new__(cls))
        unit.name = name
        return unit


def test_only_the_makers_and_fillers_of_classes_are_intercepted(tmp_path):
    class Local:
        pass

    safepickle.save([Local(), Unit("m")], tmp_path / "saved")
    assert safepickle.load(tmp_path / "saved")[1] is Unit("m")
