"""Fingerprints within one process: values, graphs, refusals, hooks and diffs."""

import dataclasses
import functools
import pickle
import random
import socket
import sys
import textwrap
import threading
import tracemalloc
import types

import pytest
from support import run_script, write_files

import safepickle
from safepickle import Registry, UnpicklableError, fingerprint, fingerprint_diff
from safepickle.introspect import reading


class Holder:
    def __init__(self, **attributes):
        vars(self).update(attributes)


def test_values_that_look_alike_are_told_apart():
    values = [
        *(None, False, True, 0, 1, 0.0, -0.0, 1.0, 1j, float("nan"), 10**5000, 10**5000 + 1),
        *("", b"", "a", b"a", bytearray(b"a"), "1", "\ud800", "a" * 2000, b"a" * 2000, "a" * 2001),
        *((), [], {}, set(), frozenset(), ((),), [[]], (1,), [1], {1}, {1: 1}, [1, 1], range(1)),
        *(("a", "b"), ("ab",), ("ab", ""), [[1], 2], [[1, 2]], [1, [2]], ..., NotImplemented),
        *(Holder(a=1), Holder(b=1), Holder(a=1, b=2), Holder(b=2, a=1), Holder, {"a": 1}),
    ]
    assert len(set(map(fingerprint, values))) == len(values)


def random_graph(seed):
    chance = random.Random(seed)
    nodes = [Holder(name=number, links=set(), next=[]) for number in range(8)]
    for node in nodes:
        node.links.update(chance.sample(nodes, 3))
        node.next += [(chance.choice(nodes),), frozenset(chance.sample(nodes, 2))]
    return nodes


@pytest.mark.parametrize("seed", range(30))
def test_a_random_graph_equals_its_copy_and_no_rewiring_of_it(seed):
    nodes = random_graph(seed)
    before = fingerprint(nodes)
    assert fingerprint(pickle.loads(pickle.dumps(nodes))) == before
    links = nodes[seed % 8].links
    spare = next(node for node in nodes if node not in links)
    links.pop()
    links.add(spare)
    assert fingerprint(nodes) != before
    assert fingerprint_diff(nodes, random_graph(seed))


@pytest.mark.parametrize("wrap", [lambda x: [x], lambda x: (x,), lambda x: Holder(x=x)])
def test_deep_nesting(wrap):
    def nest(core):
        return functools.reduce(lambda inner, _: wrap(inner), range(5_000), core)

    assert fingerprint(nest(1)) == fingerprint(nest(1)) != fingerprint(nest(2))
    ((path, reason),) = fingerprint_diff(nest(1), nest(2))
    assert len(path) < 300 and reason == "1 != 2"


def test_shared_tuples_are_not_unfolded():
    def tower(core):
        return functools.reduce(lambda inner, _: (inner, inner), range(200), core)

    assert fingerprint(tower(1)) != fingerprint(tower(2))


def test_a_cycle_through_frozen_instances():
    @dataclasses.dataclass(frozen=True, eq=True)
    class Link:
        name: str

    def ring(name):
        link = Link(name)
        vars(link)["next"] = (link,)
        return link

    assert fingerprint(ring("a")) == fingerprint(ring("a")) != fingerprint(ring("b"))


def test_every_culprit_is_refused_with_its_path():
    with socket.socket() as connection:
        job = Holder(steps={"send": connection, "rows": [(row for row in "ab")]})
        with pytest.raises(UnpicklableError, match="cannot fingerprint") as refusal:
            fingerprint(lambda: job)
    assert [culprit.path for culprit in refusal.value.culprits] == [
        "<lambda>.<closure>.job.steps['send']",
        "<lambda>.<closure>.job.steps['rows'][0]",
    ]


def test_an_error_may_have_a_part_that_cannot_be_read():
    def failure(code):
        error = KeyError("a")
        error.__cause__ = OSError(code, (row for row in "ab"))
        return error

    assert fingerprint(failure(1)) == fingerprint(failure(1)) != fingerprint(failure(2))
    error, local = failure(1), threading.local()
    local.rows = error.__cause__.args[1]
    for needed in [error, local.rows], local:
        with pytest.raises(UnpicklableError):
            fingerprint(needed)


def test_an_error_from_a_hook_keeps_its_type():
    class Broken:
        def __getstate__(self):
            raise KeyError("no state")

    with pytest.raises(KeyError, match="no state"):
        fingerprint([Broken()])


def test_an_endless_reducer_is_refused(monkeypatch):
    class Endless:
        def __reduce__(self):
            return Endless, (Endless(),)

    monkeypatch.setattr(sys, "getallocatedblocks", lambda: 1)  # so that the limit is near
    with pytest.raises(UnpicklableError, match="endlessly deep"):
        fingerprint(Endless())


def test_what_a_package_keeps_and_cannot_be_read_counts_by_place(tmp_path):
    files = {
        "site-packages/service.py": "from socket import *\nclient, other = [socket()], [socket()]",
        "site-packages/service-1.dist-info/METADATA": "",
        "own.py": "import socket\nclient = socket.socket()",
    }
    write_files(tmp_path, files)
    script = """
        import sys; sys.path.append("site-packages")
        import own, service, safepickle
        print(safepickle.fingerprint(service.client) == safepickle.fingerprint(service.other))
        try:
            safepickle.fingerprint(lambda: own.client)
        except safepickle.UnpicklableError as refusal:
            print(refusal.culprits[0].path)
    """
    assert run_script(script, tmp_path).split() == ["False", "<lambda>.<globals>.own.client"]


def test_a_hook_says_what_stands_for_a_type():
    registry = Registry()
    registry.register(Holder, lambda held: held.name, purpose="fingerprint")
    with socket.socket() as connection:
        a, b, c = Holder(name="a", link=connection), Holder(name="a"), Holder(name="c")
        hashes = [fingerprint(obj, registry=registry) for obj in (a, b, c, "a")]
    assert hashes[0] == hashes[1] and len(set(hashes)) == 3
    assert safepickle.loads(safepickle.dumps(b, registry=registry)).name == "a"


@pytest.mark.parametrize("hook", [lambda obj: obj, lambda obj: NotImplemented])
def test_a_hook_that_declines_hides_nothing(hook):
    registry = Registry()
    registry.register(Holder, hook, purpose="fingerprint")
    assert fingerprint(Holder(a=1), registry=registry) == fingerprint(Holder(a=1))


def test_a_hook_for_a_builtin_type():
    registry = Registry()
    registry.register(float, lambda number: round(number, 3), purpose="fingerprint")
    registry.register(dict, lambda table: dict(sorted(table.items())), purpose="fingerprint")
    key = functools.partial(fingerprint, registry=registry)
    assert key({"a": 0.1 + 0.2, "b": 1}) == key({"b": 1, "a": 0.3}) != key({"a": 0.4, "b": 1})


def test_a_pickling_reducer_counts():
    registry = Registry()
    registry.register(threading.Thread, lambda thread: (str, (thread.name,)))
    hashes = [fingerprint(threading.Thread(name=name), registry=registry) for name in "aab"]
    assert hashes[0] == hashes[1] != hashes[2]


def test_a_change_is_seen_at_once():
    def step():
        return 1

    before = fingerprint(step)
    step.__code__ = (lambda: 2).__code__
    assert fingerprint(step) != before


def calls_made(source, action):
    """The functions in `source` that run while `action` works on the `obj` that it binds."""
    module = module_with(compile(textwrap.dedent(source), "<the user's>", "exec"))
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code))
    try:
        action(module.obj)
    finally:
        sys.setprofile(None)
    return [code.co_name for code in calls if code.co_filename == "<the user's>"]


USERS_CODE = {
    "functools": """
        import functools, types
        lazy = types.ModuleType("lazy")
        lazy.__getattr__ = lambda name: 1
        class Table(dict):
            @functools.cached_property
            def width(self): return lazy.WIDTH
            @property
            def height(self): return 1
            def __eq__(self, other): return True
            def __repr__(self): return "table"
            def __bool__(self): return True
        class Lazy:
            def __get__(self, obj, cls): return id
        class Words(set):
            def __iter__(self): return iter(())
        obj = Table(words=Words("ab"), odd=type("Odd", (), {"__hash__": Lazy()})())
        obj.width
    """,
    "pandas": """
        import pandas as pd
        class Frame(pd.DataFrame):
            _constructor = property(lambda self: Frame)
            _constructor_sliced = property(lambda self: pd.Series)
        obj = Frame({"a": [1]})
    """,
    "numpy": """
        import numpy as np
        class Masked(np.ma.MaskedArray):
            def __array_finalize__(self, obj): np.ma.MaskedArray.__array_finalize__(self, obj)
        obj = Masked([1, 2], mask=[0, 1])
    """,
    "torch": """
        import torch
        class Logged(torch.Tensor):
            @classmethod
            def __torch_function__(cls, *args, **kwargs):
                return super().__torch_function__(*args, **kwargs)
        obj = torch.ones(2).as_subclass(Logged)
    """,
}


@pytest.mark.parametrize("library", USERS_CODE)
def test_it_runs_none_of_the_users_code(library):
    pytest.importorskip(library)
    assert calls_made(USERS_CODE[library], fingerprint) == []


def test_it_runs_the_pickling_hooks():
    source = "class Job:\n    def __getstate__(self): return 1\nobj = Job()"
    assert calls_made(source, fingerprint) == ["__getstate__"]


def test_a_module_whose_name_is_computed_is_read_and_not_run(tmp_path):
    write_files(tmp_path, {"plugins/a.py": "print('ran')", "plugins/broken.py": "def ("})
    script = """
        import importlib, safepickle
        safepickle.fingerprint(lambda name: importlib.import_module(f"plugins.{name}"))
    """
    assert run_script(script, tmp_path) == ""


def test_it_needs_no_optional_package_and_imports_none(tmp_path):
    script = """
        import sys
        for blocked in sys.argv[1:]:
            sys.modules[blocked] = None
        import safepickle
        print(safepickle.fingerprint([lambda x: x, b"x" * 100_000, {"a": 1.5}]))
        assert not any(sys.modules.get(name) for name in ("numpy", "dill", "xxhash"))
    """
    assert run_script(script, tmp_path) == run_script(script, tmp_path, "numpy", "xxhash", "dill")


def test_a_contiguous_array_is_not_copied():
    np = pytest.importorskip("numpy")
    array = np.zeros(5_000_000)
    fingerprint(array[:1])
    tracemalloc.start()
    try:
        fingerprint(array)
        assert tracemalloc.get_traced_memory()[1] < array.nbytes / 20
    finally:
        tracemalloc.stop()


def test_arrow_columns_count_by_value_alone():
    pa = pytest.importorskip("pyarrow")
    columns = [
        (pa.bool_(), [True, None, False, True]),
        (pa.float32(), [1, None, 2, 3]),
        (pa.decimal128(5, 1), [1, None, 2, 3]),
        (pa.timestamp("s", "UTC"), [1, None, 2, 3]),
        (pa.string(), ["a", None, "", "bc"]),
        (pa.string_view(), ["a", None, "", "bc" * 20]),
        (pa.binary(2), [b"ab", None, b"cd", b"ef"]),
        (pa.list_(pa.string()), [["a", None], None, [], ["b"]]),
        (pa.large_list(pa.list_(pa.int8())), [[[1]], None, [[], None], [[2, 3]]]),
        (pa.list_(pa.int8(), 2), [[1, 2], None, [3, None], [5, 6]]),
        (pa.list_view(pa.int8()), [[1], None, [], [2]]),
        (pa.struct({"a": pa.int8()}), [{"a": 1}, None, {"a": None}, {"a": 2}]),
        (pa.map_(pa.string(), pa.int8()), [{"a": 1}, None, {}, {"b": 2}]),
        (pa.uuid(), [b"a" * 16, None, b"b" * 16, b"c" * 16]),
        (pa.run_end_encoded(pa.int32(), pa.int8()), [1, None, 2, 3]),
    ]
    for kind, values in columns:
        whole = pa.chunked_array([pa.array(values, kind)])
        padded = pa.array(values[::-1] + values, kind)
        pieces = pa.chunked_array([padded[4:5], padded[:0], padded[5:]])
        assert fingerprint(whole) == fingerprint(pieces), kind
        orders = [values, values[::-1], values[1:] + values[:1], [*values[:2], *values[:1:-1]], []]
        assert len({fingerprint(pa.array(order, kind)) for order in orders}) == len(orders), kind
    encoded = [pa.array(words).dictionary_encode() for words in (["a", "b"], ["a", "c"])]
    assert fingerprint(encoded[0]) != fingerprint(encoded[1])
    assert fingerprint(pa.nulls(1)) != fingerprint(pa.nulls(2))


def module_with(source):
    module = types.ModuleType("steps")
    exec(source, vars(module))
    return module


@pytest.mark.parametrize(
    ("a", "b", "expected"),
    [
        ([1, {"k": 2}], [1, {"k": 2}], []),
        ([1, {"k": 2}], [1, {"k": 2.0}], ["a[1]['k']: 2 != 2.0"]),
        ([1], [1, 2], ["a: 1 items != 2 items"]),
        ([[]], [()], ["a[0]: list != ()"]),
        ({"x": 1}, {"y": 1}, ["a['x']: only in the first", "a['y']: only in the second"]),
        ({"x": 1, "y": 1}, {"y": 1, "x": 1}, ["a: the order differs"]),
        ({1, 2}, {2, 3}, ["a: 1 is only in the first", "a: 3 is only in the second"]),
        (
            Holder(rate=1, data=b"x" * 9999),
            Holder(rate=1, data=b"y" * 9999),
            ["a.data: the bytes changed"],
        ),
        ([[]] * 2, [[], []], ["a[1]: only in the first is it shared with another place"]),
        (min, max, ["a: builtins.min (Python) != builtins.max (Python)"]),
        (
            module_with("WIDTH = 80\ndef cut(text): return text[:WIDTH]").cut,
            module_with("WIDTH = 40\ndef cut(text): return text[:WIDTH]").cut,
            ["a.<globals>.WIDTH: 80 != 40"],
        ),
        (
            module_with("def cut(text): return text.lower()").cut,
            module_with("def cut(text): return text.upper()").cut,
            ["a.<code>: the code changed"],
        ),
    ],
)
def test_a_diff_says_where(a, b, expected):
    assert list(map(str, fingerprint_diff(a, b))) == expected


def test_code_at_the_address_of_dead_code_has_its_own_fingerprint():
    expected = fingerprint(module_with("def mix(a, b): return a - b").mix)
    stale = reading.reading_of(module_with("def mix(a, b): return a + b").mix.__code__)
    new = module_with("def mix(a, b): return a - b").mix
    # Such an entry is left behind when code dies at the recursion limit.
    reading._READINGS[id(new.__code__)] = stale
    assert fingerprint(new) == expected
