"""`missing="placeholder"`: what cannot be made is kept, and is itself again after a dump."""

import contextlib
import copy
import importlib
import io
import pickle
import sys
import types

import pytest
from support import own_warnings

import safepickle
from safepickle import LoadWarning, Placeholder

SOURCE = """
import dataclasses, enum, typing
class Plain:
    def __init__(self, **values): vars(self).update(values)
    def method(self): return 5
    class Inner: pass
class Slots:
    __slots__ = ("a",)
class Items(list): pass
class Pairs(dict): pass
class Tags(set): pass
class Color(enum.Enum):
    RED = 1
class Point(typing.NamedTuple):
    x: int
class Keywords:
    def __new__(cls, *, k): return super().__new__(cls)
    def __getnewargs_ex__(self): return (), {"k": 1}
@dataclasses.dataclass(frozen=True)
class Key:
    n: int
class Failure(Exception): pass
def function(): return 7
def set_state(obj, state): obj.n = state
class Wraps:
    def __init__(self, parts): self.parts = parts
    def __reduce__(self): return Wraps, (self.parts,)
class Set:
    def __reduce__(self): return Set, (), 4, None, None, set_state
"""
DUMPS = [pickle.dumps, pickle._dumps, safepickle.dumps]


@pytest.fixture
def lab(monkeypatch, tmp_path):
    (tmp_path / "lab.py").write_text(SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    yield importlib.import_module("lab")
    del sys.modules["lab"]


@contextlib.contextmanager
def without_lab():
    module, sys.modules["lab"] = sys.modules["lab"], None
    try:
        yield
    finally:
        sys.modules["lab"] = module


def rescued(data, load=safepickle.loads, **options):
    with pytest.warns(LoadWarning, match="placeholders stand for") as caught:
        loaded = load(data, missing="placeholder", **options)
    assert [warning.filename for warning in own_warnings(caught)] == [__file__]
    return loaded


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("first", [pickle.dumps, safepickle.dumps])
@pytest.mark.parametrize("dumps", DUMPS)
def test_each_kind_is_kept_and_comes_back(lab, protocol, first, dumps):
    plain, slots = lab.Plain(n=1), lab.Slots()
    plain.me, slots.a = plain, 2
    kinds = [lab.Items([1]), lab.Pairs(a=1), lab.Tags({3}), lab.Color.RED, lab.Point(1)]
    kinds += {lab.Key(1): 2}, frozenset({lab.Key(2)}), lab.function, lab.Plain.Inner, lab.Plain
    data = {"plain": plain, "kinds": kinds, "method": plain.method, "error": lab.Failure("x")}
    data["real"] = types.SimpleNamespace(part=plain)
    if protocol >= 2:
        data |= {"slots": slots, "keywords": lab.Keywords(k=1), "set": lab.Set()}
    payload = first(data, protocol)
    with without_lab():
        for _ in range(2):
            got = rescued(payload)
            assert repr(got["plain"]) == "<placeholder for lab.Plain>"
            assert got["plain"].n == 1 and got["plain"].me is got["real"].part is got["plain"]
            assert type(got["real"]) is types.SimpleNamespace
            assert protocol < 2 or got["slots"].a == 2
            payload = dumps(got, protocol)
    back = pickle.loads(payload)
    assert back["kinds"] == kinds and [*map(type, back["kinds"])] == [*map(type, kinds)]
    assert back["plain"].me is back["plain"] is back["method"].__self__
    assert type(back["error"]) is lab.Failure and back["error"].args == ("x",)
    if protocol >= 2:
        assert (back["slots"].a, back["set"].n, type(back["keywords"])) == (2, 4, lab.Keywords)


class Stream:
    """A file that cannot seek."""

    def __init__(self, data):
        file = io.BytesIO(data)
        self.read, self.readline = file.read, file.readline


@pytest.mark.parametrize("source", [io.BytesIO, Stream])
def test_a_rejected_state_is_whole_even_in_a_cycle(lab, source):
    def reject(self, state):
        raise ValueError(f"version {state.pop('version')}")

    items = lab.Items([1])
    items.version, items.child = 1, types.SimpleNamespace(parent=(items,))
    payload = pickle.dumps(items)
    lab.Items.__setstate__ = reject
    with pytest.raises(ValueError, match="version 1") as caught:
        safepickle.loads(payload)
    assert sys.version_info < (3, 11) or 'missing="placeholder"' in caught.value.__notes__[0]
    got = rescued(source(payload), safepickle.load)
    assert got.version == 1 and got.child.parent[0] is got
    assert (got.__saved__.items, got.__saved__.reason) == ([1], "ValueError: version 1")
    del lab.Items.__setstate__
    back = safepickle.copy(got)
    assert back == [1] and back.child.parent[0] is back


@pytest.mark.parametrize("first", DUMPS)
def test_an_object_whose_arguments_hold_it(lab, first):
    obj = lab.Wraps([])
    obj.parts.append(obj)
    payload = first(obj)
    with without_lab():
        got = rescued(payload)
        payload = first(got)
    back = pickle.loads(payload)
    assert type(back) is lab.Wraps and back.parts == [back]


def test_states_that_our_dump_sets_late(lab):
    chain = None
    for n in range(3000):
        chain = lab.Plain(n=n, rest=chain)
    key = lab.Key(1)
    vars(key)["table"] = {key: 2}
    payload = safepickle.dumps([chain, key])
    with without_lab():
        got = rescued(payload)
        assert got[0].rest.n == 2998 and got[1].table[got[1]] == 2
        payload = safepickle.dumps(got)
    chain, key = safepickle.loads(payload)
    assert chain.rest.rest.n == 2997 and key.table[lab.Key(1)] == 2


def test_a_constructor_that_rejects_its_arguments(lab):
    payload = pickle.dumps([lab.Point(1), 2])
    lab.Point.__new__ = lambda cls, x, y: None
    point, two = rescued(payload)
    assert (point.__saved__.name, point.__saved__.args, two) == ("lab.Point", (1,), 2)


@pytest.mark.parametrize("name", ["a.zip", "a.pkl", "a.pkl.gz"])
def test_arrays_in_files(lab, tmp_path, name):
    np = pytest.importorskip("numpy")
    data = [np.array([lab.Plain(n=1)]), lab.Point(1), np.arange(100_000)]
    (safepickle.save if name == "a.zip" else safepickle.dump)(data, tmp_path / name)
    lab.Point.__new__ = lambda cls: None
    del lab.Plain
    objects, _, numbers = rescued(tmp_path / name, safepickle.load)
    assert type(objects[0]) is Placeholder and objects[0].n == 1 and (numbers == data[2]).all()


def test_a_class_by_value_whose_base_is_missing(lab):
    class Child(lab.Plain):
        def twice(self):
            return 2 * self.n

    payload = safepickle.dumps(Child(n=2))
    with without_lab():
        got = rescued(payload)
        assert got.n == 2
        payload = safepickle.dumps(got)
    assert safepickle.loads(payload).twice() == 4


def test_a_changed_placeholder_is_dumped_so_and_can_be_renamed(lab):
    payload = pickle.dumps(lab.Plain(n=1))
    with without_lab():
        got = rescued(payload)
        twins = copy.copy(got), copy.deepcopy(got)
        got.n = 2
        assert [twin.n for twin in twins] == [1, 1]
        with pytest.raises(pickle.UnpicklingError, match="ModuleNotFoundError"):
            got()
        back = safepickle.loads(pickle.dumps(got), rename={"lab.Plain": types.SimpleNamespace})
    assert back == types.SimpleNamespace(n=2)


def test_an_unpickler_keeps_its_memo_and_hooks(lab):
    class Reader(safepickle.Unpickler):
        def persistent_load(self, key):
            return key.upper()

    file, obj = io.BytesIO(), lab.Plain()
    pickler = pickle.Pickler(file)
    pickler.dump(obj)
    pickler.dump([obj])
    reader = Reader(io.BytesIO(file.getvalue() + b"Pkey\n."), missing="placeholder")
    with without_lab(), pytest.warns(LoadWarning):
        first = reader.load()
    assert reader.load()[0] is first and reader.load() == "KEY"
    with pytest.raises(EOFError):
        reader.load()


def test_damage_is_no_placeholder():
    payload = pickle.dumps({"a": types.SimpleNamespace(b=[1.5, "text"])}, 2)
    for end in range(1, len(payload)):
        with pytest.raises(pickle.UnpicklingError):
            safepickle.loads(payload[:end], missing="placeholder")


def test_text_is_called_no_pickle():
    with pytest.raises(pickle.UnpicklingError, match=r"not a pickle.*b'3' is no opcode"):
        safepickle.loads(b"3,4\n1,2\n", missing="placeholder")


def test_the_option_is_named_only_where_it_is_taken():
    payload = b"cno_such_lab\nPlain\n."
    with pytest.raises(ModuleNotFoundError, match='missing="placeholder"'):
        safepickle.loads(payload)
    with pytest.raises(ModuleNotFoundError) as caught:
        safepickle.loads(payload, allow=["no_such_lab.Plain"])
    assert "missing=" not in str(caught.value)
    with pytest.raises(ValueError, match="allow="):
        safepickle.loads(payload, allow=[], missing="placeholder")
    with pytest.raises(ValueError, match="missing must be"):
        safepickle.loads(payload, missing="skip")
