"""A dump that takes more than one pass gives what a single pass would have."""

import collections
import gc
import io
import itertools
import pickle
import pickletools
import random
import signal
import sys
import types
import weakref
import zlib

import pytest

import safepickle
from safepickle.dumping.context import DumpContext
from safepickle.pool.transport.payloads import pack

PICKLERS = [safepickle.Pickler, safepickle.DillPickler]
DEEP = 1200 if sys.version_info < (3, 12) else 6000  # more than the C pickler can descend


class Key:
    def __init__(self, name):
        self.peers, self.name = set(), name

    def __hash__(self):
        return hash(self.name[0])


class Link:
    def __init__(self, following=None, value=None):
        self.following, self.value = following, value


def chain(length, end=None):
    for number in range(length):
        end = Link(end, number)
    return end


def key_cycle():
    key = Key(["a"])  # a name that is no constant, so it takes the walker
    key.peers.add(key)
    return key


def simple_key_cycle():
    key = Key("a")
    key.peers.add(key)
    return key


def nested_lists():
    deep = []
    for _ in range(DEEP):
        deep = [deep]
    return deep


def error_that_loses_its_context():
    error = ValueError("outer")
    error.__context__ = KeyError(n for n in ())
    return error


TROUBLES = [
    int,
    key_cycle,
    simple_key_cycle,
    lambda: chain(DEEP),
    nested_lists,
    error_that_loses_its_context,
]
beside_trouble = pytest.mark.parametrize(
    "trouble", TROUBLES, ids=["none", "cycle", "simple-cycle", "chain", "nested", "optional"]
)


def dumped(obj, pickler_class=safepickle.Pickler, **options):
    file = io.BytesIO()
    pickler_class(file, **options).dump(obj)
    return file.getvalue()


WAYS = [safepickle.dumps, dumped, lambda obj: dumped(obj, safepickle.DillPickler)]
every_way = pytest.mark.parametrize("dumps", WAYS, ids=["dumps", "Pickler", "DillPickler"])


class Drained:
    def __init__(self):
        self.rows = iter([1, 2, 3])

    def __getstate__(self):
        return {"rows": list(self.rows)}


class Streamed(Drained):
    def __reduce__(self):
        return list, (), None, self.rows


class Registered:
    pass


@beside_trouble
@every_way
def test_each_hook_runs_once(dumps, trouble):
    calls = []
    safepickle.register(Registered, lambda obj: calls.append(obj) or (int, (len(calls),)))
    try:
        data = dumps([Drained(), Streamed(), Registered(), trouble(), Drained()])
    finally:
        safepickle.unregister(Registered)
    first, streamed, count, _, last = pickle.loads(data)
    assert first.rows == streamed == last.rows == [1, 2, 3] and count == len(calls) == 1


@beside_trouble
@pytest.mark.parametrize("base", PICKLERS)
def test_a_subclass_is_asked_once(base, trouble):
    asked = []

    class Counting(base):
        def reducer_override(self, obj):
            if type(obj) is Registered:
                asked.append(obj)
            return super().reducer_override(obj)

    got = pickle.loads(dumped([Registered(), trouble(), key_cycle()], Counting))
    assert len(asked) == 1 and got[2] in got[2].peers


@beside_trouble
@every_way
@pytest.mark.parametrize("size", [10, 100_000])
def test_a_buffer_is_read_before_the_next_hook_fills_it(dumps, trouble, size):
    staging = bytearray(size)

    class Staged:
        def __init__(self, value):
            self.value = value

        def __reduce__(self):
            staging[:] = bytes([self.value]) * size
            return bytes, (pickle.PickleBuffer(staging),)

    got = pickle.loads(dumps([Staged(1), Staged(2), trouble(), Staged(3)]))
    assert [got[0][0], got[1][-1], got[3][0]] == [1, 2, 3]


@pytest.mark.parametrize("protocol", range(6))
@beside_trouble
def test_the_protocol_is_the_one_asked_for(protocol, trouble):
    obj = [trouble(), {1: (), 2: {3}}, frozenset("a"), b"b", True, list(range(100))]
    data = safepickle.dumps(obj, protocol)
    assert max(opcode.proto for opcode, _, _ in pickletools.genops(data)) <= max(
        protocol,
        2 if trouble is error_that_loses_its_context else 0,  # C's TUPLE2 for a state's setter
    )
    assert data.startswith(pickle.PROTO) == (protocol >= 2)
    assert pickle.loads(data)[1:] == obj[1:]


@beside_trouble
def test_an_error_that_does_not_come_again_is_raised(trouble):
    errors = [OSError("once")]

    class Flaky(safepickle.Pickler):
        def persistent_id(self, obj):
            if obj == "here" and errors:
                raise errors.pop()

    with pytest.raises(OSError, match="once"):
        dumped(["here", trouble()], Flaky)


class Buggy:
    def __getstate__(self):
        return {"tag": "v" + 1}


class Misdeclared:
    def __getstate__():
        return {}


class Endless:
    def __getstate__(self):
        return self.__getstate__()


class Unwilling:
    def __getstate__(self):
        raise TypeError("it stays here")


BUGGY, MISDECLARED, ENDLESS, UNWILLING = Buggy(), Misdeclared(), Endless(), Unwilling()


def test_a_bug_in_a_hook_is_not_worked_round_by_name():
    for obj in BUGGY, MISDECLARED:
        with pytest.raises(TypeError) as caught:
            safepickle.dumps([obj])
        assert type(caught.value) is TypeError and "obj[0]" in caught.value.__notes__[0]
    with pytest.raises(safepickle.UnpicklableError, match="recursion"):
        safepickle.dumps(ENDLESS)
    assert safepickle.copy(UNWILLING) is UNWILLING


@pytest.mark.skipif(not hasattr(signal, "SIGUSR1"), reason="needs SIGUSR1")
@beside_trouble
@every_way
def test_a_signals_error_ends_the_dump(dumps, trouble):
    class Signalled:
        def __reduce__(self):
            signal.raise_signal(signal.SIGUSR1)

    def time_out(*_):
        raise TimeoutError

    error = ValueError()
    error.__context__ = KeyError(Signalled())  # any other error there is done without
    before = signal.signal(signal.SIGUSR1, time_out)
    try:
        with pytest.raises(TimeoutError):
            dumps([trouble(), error])
    finally:
        signal.signal(signal.SIGUSR1, before)


@beside_trouble
@pytest.mark.parametrize("pickler_class", PICKLERS)
def test_a_pickler_goes_on_after_an_interrupt(pickler_class, trouble):
    class Interrupt:
        def __reduce__(self):
            raise KeyboardInterrupt

    file, early, late = io.BytesIO(), ["early"], ["late"]
    pickler = pickler_class(file)
    for obj in [["x"], early], [["y"], late, early, trouble()], [late]:
        with pytest.raises(KeyboardInterrupt):
            pickler.dump([late, early, trouble(), Interrupt()])
        pickler.dump(obj)
    file.seek(0)
    reader = pickle.Unpickler(file)
    first, second, third = reader.load(), reader.load(), reader.load()
    assert first == [["x"], early] and second[:3] == [["y"], late, early]
    assert first[1] is second[2] and second[1] is third[0]


@beside_trouble
@pytest.mark.parametrize("pickler_class", PICKLERS)
def test_clear_memo_lets_go(pickler_class, trouble):
    held = Drained()
    watcher, pickler = weakref.ref(held), pickler_class(io.BytesIO())
    pickler.dump([types.FunctionType((lambda: 0).__code__, {"held": held}), held, trouble()])
    del held
    pickler.clear_memo()
    gc.collect()
    assert watcher() is None


def test_a_weak_proxy_stays_one_only_if_its_target_travels():
    near, far, absent = Link(value=1), Link(value=2), Link(value=3)
    got = safepickle.copy([*map(weakref.proxy, (far, absent, near)), near, [[[far]]]])
    assert [type(part) for part in got[:3]] == [weakref.ProxyType, Link, weakref.ProxyType]
    assert [part.value for part in got[:3]] == [2, 3, 1]


class Measured:
    """Its loader walks the chain that it holds."""

    def __init__(self, head):
        self.head = head

    def __setstate__(self, state):
        self.head, self.length = state["head"], 0
        link = self.head
        while link:
            link, self.length = link.following, self.length + 1


@pytest.mark.parametrize("protocol", [2, 5])
def test_no_hook_sees_a_link_that_is_still_empty(protocol):
    end = chain(100)
    head = chain(DEEP, end)
    for obj in [head, Measured(end)], [Measured(end), head], [head, Measured(head)]:
        (measured,) = (part for part in safepickle.copy(obj, protocol) if type(part) is Measured)
        assert measured.length in (100, DEEP + 100)


@pytest.mark.parametrize("protocol", [2, 5])
def test_a_ring_linked_both_ways(protocol):
    links = [Link(value=[n]) for n in range(DEEP)]
    for before, link in zip(links[-1:] + links, links, strict=False):
        before.following, link.before = link, before
    link = first = safepickle.copy(links[0], protocol)
    for number in range(DEEP):
        assert link.value == [number] and link.following.before is link
        link = link.following
    assert link is first


def python_calls(action):
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(None))
    try:
        action()
    finally:
        sys.setprofile(None)
    return len(calls)


@pytest.mark.parametrize("trouble", [key_cycle, error_that_loses_its_context])
@pytest.mark.parametrize("shape", [list, lambda rows: dict(enumerate(rows))], ids=["list", "dict"])
def test_plain_rows_stay_with_the_c_pickler(trouble, shape):
    rows = [{"id": n, "values": [n, str(n)]} for n in range(20_000)]
    obj = [rows[7], shape(rows), trouble(), rows[-1]["values"]]
    safepickle.dumps(trouble())
    assert python_calls(lambda: safepickle.dumps(obj)) < len(rows)
    got = safepickle.copy(obj)
    assert got[1] == obj[1] and got[0] is got[1][7] and got[3] is got[1][19_999]["values"]


@pytest.mark.parametrize("at", [0, 3, 1023, 1024, 2500, 2998, 2999])
def test_trouble_among_the_rows(at):
    shared = ["shared"]
    rows = [Link(shared, str(n) * 40) for n in range(3000)]
    rows[at].key = key_cycle()
    rows[at].rows = rows
    got = safepickle.copy(rows)
    assert [row.value for row in got] == [row.value for row in rows]
    assert len({id(row.following) for row in got}) == 1
    assert got[at].rows is got and got[at].key in got[at].key.peers
    rows[at].bad, rows[1500].bad = (n for n in ()), (n for n in ())
    with pytest.raises(safepickle.UnpicklableError) as caught:
        safepickle.dumps(rows)
    paths = [culprit.path for culprit in caught.value.culprits]
    assert len(paths) == 2 and f"rows[{at}].bad" in paths


def test_a_batch_may_end_anywhere_in_a_frame():
    for size in range(65_380, 65_440):
        rows = [*[None] * 100, "x" * size, None]
        assert safepickle.copy([rows, key_cycle(), rows[-2]])[::2] == [rows, rows[-2]]


def test_the_advice_fits_the_object():
    class Handle(Unwilling):
        def close(self): ...

    with pytest.raises(safepickle.UnpicklableError) as caught:
        safepickle.dumps([zlib.compressobj(), Handle()])
    data, opened = (culprit.reason for culprit in caught.value.culprits)
    assert "send the data" in data and "open it where it is used" in opened


class Vertex:
    """Its hash reads an attribute of any shape, which may stand after those that lead to keys."""

    def __init__(self, number, rng, simple):
        shapes = [number, (number,), [[number]], Link(value=[number]), frozenset({Key([number])})]
        attributes = [
            ("label", rng.choice(shapes[: 2 if simple else None])),
            ("near", None),
            ("far", None),
        ]
        vars(self).update(rng.sample(attributes, 3))

    def __hash__(self):
        label = self.label
        while type(label) is not int:
            kind = type(label)
            label = label.value if kind is Link else label.name[0] if kind is Key else min(label)
        return label

    def __eq__(self, other):
        return hash(self) == hash(other)


class Bag(dict):
    def __setitem__(self, key, value):
        super().__setitem__(key, value)


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_random_cycles_through_keys(protocol):
    kinds = [set, frozenset, dict.fromkeys, Bag.fromkeys, collections.Counter]
    kinds += [lambda keys: {(key, 1) for key in keys}, lambda keys: {frozenset(keys)}]
    for seed in range(150):
        rng = random.Random(seed)
        graph = [Vertex(number, rng, seed % 3 == 0) for number in range(rng.randint(1, 6))]
        for vertex, name in itertools.product(graph, ("near", "far")):
            setattr(vertex, name, rng.choice(kinds)(rng.choices(graph, k=rng.randint(0, 3))))
        got = safepickle.copy(graph, protocol)
        for vertex, twin in zip(graph, got, strict=True):
            assert list(vars(twin)) == list(vars(vertex)), seed
            assert twin.near == vertex.near and vertex.far == twin.far, seed
            assert all(key in twin.near for key in twin.near), seed


@beside_trouble
@pytest.mark.parametrize("way", ["pool", "archive"])
def test_a_buffer_that_goes_out_of_band_is_read_before_it_is_filled_again(way, trouble, tmp_path):
    staging = bytearray(2 << 20)

    class Staged:
        def __init__(self, value):
            self.value = value

        def __reduce__(self):
            staging[:] = bytes([self.value]) * len(staging)
            return bytes, (pickle.PickleBuffer(staging),)

    obj = [Staged(1), Staged(2), trouble(), Staged(3)]
    if way == "pool":
        got = pack(obj, DumpContext()).load()
    else:
        safepickle.save(obj, tmp_path / "staged.zip")
        got = safepickle.load(tmp_path / "staged.zip")
    assert [got[0][0], got[1][-1], got[3][0]] == [1, 2, 3]


def test_a_dump_fills_no_cached_hash():
    class Cached:
        name, cached = "a", None

        def __hash__(self):
            self.cached = self.cached or hash(self.name)  # which is another in each process
            return self.cached

    obj = Cached()
    assert vars(safepickle.copy([simple_key_cycle(), obj])[1]) == vars(obj) == {}


class Closed:
    def __reduce__(self):
        raise OSError("closed")


@pytest.mark.parametrize("trouble", [lambda: [Link(UNWILLING)], lambda: chain(DEEP)])
def test_what_an_earlier_dump_wrote_is_not_looked_at_again(trouble):
    file, early = io.BytesIO(), Link(value=1)
    pickler = safepickle.Pickler(file)
    pickler.dump(early)
    early.value = Closed()
    pickler.dump([[[n] for n in range(3000)], collections.deque([early]), trouble()])
    file.seek(0)
    reader = pickle.Unpickler(file)
    assert reader.load() is reader.load()[1][0]
