"""What `allow=` promises beyond the list: no change to shared objects, and bounded work."""

import collections
import io
import logging
import pickle
import tracemalloc
import types

import pytest

import safepickle
from safepickle import NUMPY_NAMES, STDLIB_NAMES, Unpickler, UnpicklingError, loads, scan
from safepickle.loading.cautious.limits import DEEPEST
from safepickle.rebuild import cycles, instances
from safepickle.reducers.calls import Call

CONFIG, ROWS = {"debug": False}, [{"id": 1}]
REGISTRY = []


class Reduced:
    def __init__(self, *reduction):
        self.reduction = reduction

    def __reduce_ex__(self, protocol):
        return self.reduction


class Single:
    one = None

    def __new__(cls):
        cls.one = cls.one or object.__new__(cls)
        return cls.one


class Borg:
    def __init__(self):
        self.__dict__ = CONFIG


class Adopter:
    def __setstate__(self, state):
        self.__dict__ = state
        state["debug"] = True


class Unit:
    known = {}  # noqa: RUF012

    def __new__(cls, symbol):
        unit = cls.known.setdefault(symbol, object.__new__(cls))
        unit.symbol = symbol
        return unit

    def __getnewargs__(self):
        return (self.symbol,)


class Tree:
    def __init__(self):
        self.leaves = [types.SimpleNamespace(tree=self, show=lambda: self)]
        REGISTRY.append(self)


class Bag:
    def __init__(self):
        self.items = []

    def append(self, item):
        self.items.append(item)


class Account:
    def __init__(self, name):
        self.name, self.limit, self.owner = name, 0, self

    def __reduce__(self):
        return Account, (self.name,)


class Savings(Account):
    def __new__(cls, name="", rate=0):
        return object.__new__(cls)


def new_tree():
    tree = Tree()
    REGISTRY.remove(tree)
    return tree


def config():
    return CONFIG


def opcodes_of(obj):
    """Opcodes that leave `obj` on the stack, in which "CONFIG" and "ROWS" stand for the globals."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file, 3)
    pickler.fast = True
    pickler.dump(obj)
    data = file.getvalue()[2:-1]
    for name in "CONFIG", "ROWS":
        text = b"X" + len(name).to_bytes(4, "little") + name.encode()
        data = data.replace(text, f"c{__name__}\n{name}\n".encode())
    return data


SET_DEBUG = [("debug", True)]
CHANGES = {
    "logger": Reduced(logging.getLogger, ("guarded",), {"disabled": True}),
    "singleton": Reduced(Single, (), {"debug": True}),
    "returned dict": Reduced(config, (), None, None, iter(SET_DEBUG)),
    "shared __dict__": Reduced(Borg, (), {"debug": True}),
    "adopted state": Reduced(Adopter, (), "CONFIG"),
    "slot state": Reduced(Bag, (), (None, {"__dict__": "CONFIG", "debug": True})),
    "filler's slots": Call(
        instances.fill_raw, Call(Bag), (None, {"__dict__": "CONFIG", "debug": True})
    ),
    "wrapper": Reduced(collections.ChainMap, ("CONFIG",), None, None, iter(SET_DEBUG)),
    "rehash": Call(cycles.rehash, Call(collections.ChainMap, "CONFIG"), SET_DEBUG),
    "a way's base": Call(instances.remade, Bag, [(instances.made_by, list, "ROWS", (), {}, 1)], []),
    "a way's notes": Call(instances.remade, Bag, [(Bag,)], "ROWS"),
    "found object": Call(instances.fill_remade, Call(Single), (None, None, {"a": 1}, [1, 1])),
    "instance as a base": Call(instances.derived, list, "ROWS", ()),
}
LISTED = [STDLIB_NAMES, logging.getLogger, Single, Borg, Adopter, Bag, config]
LISTED += [f"{__name__}.CONFIG", f"{__name__}.ROWS"]


@pytest.mark.parametrize("name", CHANGES)
def test_what_a_call_returns_or_wraps_cannot_be_changed_if_it_is_shared(name):
    data = opcodes_of(CHANGES[name])
    with pytest.raises(UnpicklingError, match=r"would change|no base class"):
        loads(b"\x80\x03" + data + b".", allow=LISTED)
    assert (CONFIG, ROWS, vars(Single())) == ({"debug": False}, [{"id": 1}], {})
    assert not logging.getLogger("guarded").disabled


def test_a_part_of_a_shared_object_is_shared():
    arguments = b"cbuiltins\ntuple\n" + opcodes_of(("ROWS",)) + b"R"
    with pytest.raises(UnpicklingError, match="would change"):
        loads(b"ccollections\nChainMap\n" + arguments + b"RVid\nK\x02s.", allow=LISTED)
    assert ROWS == [{"id": 1}]


def test_numpys_constant_and_a_view_of_a_listed_array(monkeypatch):
    np = pytest.importorskip("numpy")
    monkeypatch.setitem(globals(), "ROWS", np.zeros(2))
    view = Call(np.ndarray, (2,), "f8", "ROWS")
    for target, state in (Call(type(np.ma.masked)), {"a": 1}), (view, (None, {"flat": 1})):
        data = opcodes_of(Call(instances.fill_raw, target, state)) + b"."
        with pytest.raises(UnpicklingError, match="would change"):
            loads(data, allow=[NUMPY_NAMES, LISTED[-1]])
    assert not ROWS.any() and "a" not in vars(np.ma.masked)


def test_new_objects_are_filled_whoever_else_refers_to_them():
    made = [Reduced(maker, (), {"size": 3}) for maker in (Tree, new_tree)]
    data = pickle.dumps([*made, Reduced(Bag, (), None, iter("ab")), Unit("m")])
    first, second, bag, unit = loads(data, allow=[Tree, new_tree, Bag, Unit])
    assert (first.size, second.size, bag.items, unit) == (3, 3, ["a", "b"], Unit("m"))


def test_subclasses_that_inherit_a_hook_need_only_their_classes_listed():
    savings = Savings("a")
    savings.rate = 2
    copy = loads(safepickle.dumps(savings), allow=[Account, Savings])
    assert (type(copy), copy.name, copy.rate) == (Savings, "a", 2)


class Counted:
    def __getstate__(self):
        return {"count": self.count}


class Labelled(Counted):
    pass


class Keyed:
    def __getnewargs_ex__(self):
        return (), {"key": 1}

    def __new__(cls, *, key=0):
        return object.__new__(cls)

    def __getstate__(self):
        return {"count": self.count}


class LabelledKeyed(Keyed):
    pass


@pytest.mark.parametrize("cls", [Labelled, LabelledKeyed])
def test_attributes_that_an_inherited_state_lacks_need_no_more_names(cls):
    obj = cls()
    obj.count, obj.label = 1, "a"
    assert vars(loads(safepickle.dumps(obj), allow=[cls])) == vars(obj)


class Peer:
    def __init__(self, name):
        self.peers, self.name = set(), name

    def __hash__(self):
        return hash(self.name)


def test_a_cycle_through_keys_needs_only_its_class_listed():
    one, other = Peer("a"), Peer("b")
    one.peers, other.peers = {other}, {one}
    copy = loads(safepickle.dumps(one), allow=[Peer])
    assert copy in next(iter(copy.peers)).peers


def test_tensors_need_only_the_names_of_torchs_own_pickle():
    torch = pytest.importorskip("torch")
    tensor = torch.ones(100_000)
    listed = scan(pickle.dumps(tensor)).names
    assert loads(safepickle.dumps(tensor), allow=listed).equal(tensor)


def test_getattr_gives_a_librarys_method_only_by_its_name(tmp_path):
    pd = pytest.importorskip("pandas")
    path = str(tmp_path / "written")
    data = opcodes_of(Call(getattr, Call(pd.DataFrame), "to_csv")) + opcodes_of((path,)) + b"R."
    with pytest.raises(UnpicklingError, match="to_csv"):
        loads(data, allow=[pd.DataFrame, getattr])
    assert not list(tmp_path.iterdir())
    data = pickle.dumps(pd.DataFrame.from_dict)
    assert loads(data, allow=scan(data).names) == pd.DataFrame.from_dict


COUNT = DEEPEST + 2


@pytest.mark.parametrize(
    "data",
    [
        b"}N" + b"\x85" * COUNT + b"Ns",
        b"cbuiltins\ntuple\n\x94" + b"h\x00]" * COUNT + b"N" + b"a\x85R" * COUNT,
        b"cbuiltins\nslice\n\x94" + b"h\x00" * COUNT + b"N" + b"\x85R" * COUNT,
        b"ccollections\ndeque\n\x94" + b"h\x00)R" * COUNT + b"N" + b"a" * COUNT,
        b"ccollections\ndeque\n\x94)R2" + b"h\x00)Rq\x01a0h\x01" * COUNT + b"0",
        b"ccollections\ndeque\n\x94csafepickle.rebuild.instances\nfill_container\n\x94Nq\x02"
        + b"0h\x01h\x00)Rq\x03h\x00h\x02\x85N\x87\x86R0h\x03q\x02" * COUNT,
    ],
    ids=["tuples", "tuples from calls", "slices", "deques", "outer deque first", "filled deques"],
)
def test_nesting_that_could_overflow_the_c_stack_is_refused(data):
    with pytest.raises(UnpicklingError, match="10,000 deep"):
        loads(b"\x80\x04" + data + b".", allow=STDLIB_NAMES)


def test_the_limit_is_exact_and_spares_lists_and_instances():
    assert len(loads(b"}N" + b"\x85" * DEEPEST + b"Ns.", allow=[])) == 1
    with pytest.raises(UnpicklingError, match="deep"):
        scan(b"N" + b"\x85" * (DEEPEST + 1) + b".")
    link, end = b"h\x00)R}Vnext\n]", b"asb"
    chain = b"\x80\x04ctypes\nSimpleNamespace\n\x94" + link * COUNT + b"N" + end * COUNT + b"."
    assert loads(chain, allow=STDLIB_NAMES).next


LARGE = b"(" + b"N" * 20_000 + b"t\x94"
STATE = b"}\x94(" + b"".join(b"V%d\nN" % n for n in range(5000)) + b"u"


@pytest.mark.parametrize(
    "data",
    [
        b"}N" + b"2\x86" * 60 + b"Ns",  # a pair of pairs of pairs, as a key
        b"(N" + b"2\x86" * 60 + b"\x91",
        LARGE + b"}" + b"h\x00Ns" * 20_000,
        b"\x8b\x00\x00\x10\x00" + b"\x01" * (1 << 20) + b"\x94\x8f(" + b"h\x00" * 20_000 + b"\x90",
        STATE + b"ctypes\nSimpleNamespace\n)R" + b"h\x00b" * 1000,
    ],
    ids=["key", "frozenset", "tuple", "integer", "state"],
)
def test_work_out_of_proportion_is_refused(data):
    with pytest.raises(UnpicklingError, match="proportion"):
        loads(b"\x80\x04" + data + b".", allow=STDLIB_NAMES)


def peak_memory(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_names_take_memory_in_proportion():
    start = b"\x80\x04cbuiltins\ngetattr\n\x94cm\n" + b"q" * 4000 + b"\n\x94V" + b"a" * 4000
    same = start + b"\n\x94" + b"h\x00h\x01h\x02\x86R" * 2000 + b"."
    assert peak_memory(lambda: scan(same)) < 1_000_000
    varied = start + b"\n" + b"".join(b"h\x00h\x01V%d\n\x86R" % n for n in range(2000)) + b"."
    with pytest.raises(UnpicklingError, match="proportion"):
        scan(varied)


def test_a_far_memo_index_takes_no_memory():
    assert peak_memory(lambda: loads(b"Nr\x00\x00\x00\x01.", allow=[])) < 1_000_000


def test_a_payload_with_names_may_use_what_a_plain_one_stored():
    file, shared = io.BytesIO(), ["shared"]
    pickler = pickle.Pickler(file)
    pickler.dump(shared)
    pickler.dump(collections.deque([shared]))
    file.seek(0)
    unpickler = Unpickler(file, allow=STDLIB_NAMES)
    assert unpickler.load() is unpickler.load()[0]
