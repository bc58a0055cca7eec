"""An error travels by every way, without the parts that cannot be copied."""

import copyreg
import io
import pickle
import sqlite3

import cloudpickle
import pytest

import safepickle


def running():
    yield


class Built(Exception):
    def __init__(self, code, source):
        super().__init__(f"failed with {code}")
        self.code, self.source = code, source


class Slotted(Built):
    __slots__ = ("source",)


class Reduced(Built):
    def __reduce__(self):
        return type(self), (self.code, self.source)


class WithState(Built):
    def __reduce__(self):
        return type(self), (self.code, None), {"source": self.source}


class Wrapping(Built):
    def __reduce__(self):
        return type(self), (self.code, [self.source])  # a new list at each call


class Restored(Built):
    def __getstate__(self):
        return self.code, self.source

    def __setstate__(self, state):
        self.code, self.source = state


class Blind(Exception):
    def __reduce__(self):
        return type(self), self.args, {"code": self.code}


def added(cls, cause=None):
    error = cls("failed with 7")
    error.code, error.source, error.__cause__ = 7, running(), cause
    return error


def through_pickler(cls):
    def copy(obj):
        file = io.BytesIO()
        cls(file).dump(obj)
        return pickle.loads(file.getvalue())

    return copy


def through_patched_host(obj):
    safepickle.patch("cloudpickle")
    try:
        return pickle.loads(cloudpickle.dumps(obj))
    finally:
        safepickle.unpatch()


WAYS = {
    "dumps": safepickle.copy,
    "Pickler": through_pickler(safepickle.Pickler),
    "DillPickler": through_pickler(safepickle.DillPickler),
    "patched": through_patched_host,
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "make",
    [
        lambda: added(ValueError),
        lambda: added(ValueError, cause=KeyError("why")),
        *(lambda c=c: c(7, running()) for c in (Built, Slotted, Restored)),
        *(lambda c=c: c(7, running()) for c in (Reduced, WithState, Wrapping)),
    ],
)
def test_an_attribute_is_left_out_with_a_note(way, make, monkeypatch):
    # With the reducer of tblib, which dask installs, cloudpickle needs no help: it skips the slot.
    monkeypatch.delitem(copyreg.dispatch_table, Slotted, raising=False)
    error = make()
    (copy,) = WAYS[way]([error])
    assert (type(copy), str(copy), copy.code) == (type(error), "failed with 7", 7)
    assert getattr(copy, "source", None) is None
    assert copy.__notes__ == ["left out of this copy, since they cannot be pickled: source"]
    assert error.source is not None and not hasattr(error, "__notes__")


def test_an_attribute_that_the_hook_never_heard_of_is_noted_too():
    assert safepickle.copy(added(Blind)).__notes__[0].endswith(": source")


def test_an_argument_keeps_its_position_in_a_file(tmp_path):
    error, source = KeyError(), running()
    error.__cause__ = StopIteration(source)
    error.args, error.source = (source, 2), source
    safepickle.save(error, tmp_path / "error.zip")
    copy = safepickle.load(tmp_path / "error.zip")
    assert copy.args[0].startswith("<generator object") and copy.args[1] == 2
    assert copy.__notes__[0].endswith(": source, args[0]")
    assert type(copy.__cause__) is StopIteration


def test_the_same_part_is_refused_outside_the_error():
    error = added(ValueError)
    with pytest.raises(safepickle.UnpicklableError, match=r"\[1\]"):
        safepickle.dumps([error, error.source])


def test_a_modules_connection_goes_by_its_place(tmp_path, monkeypatch):
    source = "import sqlite3\ndb = sqlite3.connect(':memory:')"
    (tmp_path / "errors_database.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    db = __import__("errors_database").db
    copy = safepickle.copy(sqlite3.Error(db))
    db.close()
    assert copy.args == (db,) and not hasattr(copy, "__notes__")


def test_a_note_that_cannot_be_copied_is_left_out():
    error = ValueError(1)
    error.__notes__ = ["first", running()]
    first, last = safepickle.copy(error).__notes__
    assert first == "first" and last.endswith("__notes__[1]")


def test_a_part_is_found_through_the_modules_object_that_holds_the_error(tmp_path, monkeypatch):
    source = "import sqlite3, types\n"
    source += "client = types.SimpleNamespace(error=None, link=sqlite3.connect(':memory:'))"
    (tmp_path / "errors_client.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    client = __import__("errors_client").client
    client.error = ValueError("failed")
    client.error.details = {"query": "q", "link": client.link}
    copy = safepickle.copy(client)
    client.link.close()
    assert copy.error.details == client.error.details


def test_a_reducer_that_offers_a_new_part_each_time_is_refused():
    class Job:
        pass

    def reduce(job, context):
        part = [running()]
        return list, (part,) if context.mark_optional(part) else ()

    registry = safepickle.Registry()
    registry.register(Job, reduce)
    with pytest.raises(safepickle.UnpicklableError, match=r"\['job'\].*generator"):
        safepickle.dumps({"job": Job()}, registry=registry)
