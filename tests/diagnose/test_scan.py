import collections
import contextlib
import datetime
import importlib
import io
import json
import operator
import pickle
import pickletools
import random
import sys
import tracemalloc

import cloudpickle
import pytest
from support import run_script

import safepickle
from safepickle import UnpicklingError, scan
from safepickle.rebuild import names
from safepickle.reducers.calls import Call

DATA = [collections.OrderedDict(a={1}), datetime.date(2020, 1, 1), collections.deque, b"\xff", 1e99]


class Recorder(pickle._Unpickler):
    """Notes each name, and loads a harmless stand-in for it."""

    def __init__(self, data):
        super().__init__(io.BytesIO(data))
        self.names = set()

    def find_class(self, module, name):
        self.names.add(f"{module}.{name}")
        return type("StandIn", (dict,), {"__init__": lambda *_: None, "__hash__": lambda _: 0})


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_names_at_every_protocol(protocol):
    data = pickle.dumps(DATA, protocol)
    expected = {"collections.OrderedDict", "collections.deque", "datetime.date"}
    expected |= {"builtins.set"} if protocol < 4 else set()
    expected |= {"_codecs.encode"} if protocol < 3 else set()
    for variant in data, pickletools.optimize(data), bytearray(data), io.BytesIO(data):
        report = scan(variant)
        assert report.names == expected
        assert (report.carries_code, report.unknown, report.trailing) == (False, (), 0)


@pytest.mark.parametrize(
    "data",
    [
        b"(ia\nb\n.",
        b"(ca\nb\no.",
        b"\x80\x04\x8c\x01a\x8c\x01b\x8c\x01c0\x93.",  # a decoy is popped
        b"\x80\x04\x8c\x01b\x940\x8c\x01xq\x070\x8c\x01aq\x070h\x07h\x00\x93.",  # by the memo
        b"\x80\x04Va\n(\x8c\x01x1U\x01b\x93.",
        b"\x80\x04S'a'\n2(00V\\u0062\n\x93.",
    ],
)
def test_names_however_they_are_spelled(data):
    assert scan(data).names == {"a.b"}


def test_names_that_are_passed_as_strings():
    parts = [json, Call(names.placed, "a", "b.c", "T"), Call(names.sentinel, "d", "e", object)]
    parts.append(Call(getattr, Call(importlib.import_module, "f"), "g"))
    report = scan(safepickle.dumps(parts))
    assert report.names >= {"json", "a.b.c", "d.e", "f", "f.g"} and not report.unknown
    assert "json" in scan(cloudpickle.dumps(json)).names


@pytest.mark.parametrize(
    ("data", "note"),
    [
        (b"\x80\x04\x8c\x01acbuiltins\nstr\n\x8c\x01b\x85R\x93.", "worked out"),
        (pickle.dumps(Call(names.module, Call(operator.add, "a", "b"))), "worked out"),
        (pickle.dumps(Call(importlib.import_module, ".b", "a")), "worked out"),
        (pickle.dumps(Call(map, names.module, ["a"])), "handed to other code"),
        (pickle.dumps(Call(pickle.loads, b"ca\nb\n.")), "another pickle"),
        (pickle.dumps(Call(eval, "a.b")), "runs text"),
        (b"\x80\x02\x82\xf0.", "extension code 240"),
        (b"P1\n.", "persistent id"),
    ],
)
def test_it_does_not_guess(data, note):
    report = scan(data)
    assert note in " ".join(report.unknown) and note in str(report)
    assert not report.names & {"a", "ab", "a.b", ".b"}


def test_code_and_its_python():
    ours = scan(safepickle.dumps(lambda: 1))
    assert ours.carries_code and "{}.{}".format(*sys.version_info) in ours.python
    assert ours.python in str(ours)
    portable = scan(safepickle.dumps(lambda: 1, portable=True))
    assert (portable.carries_code, portable.python) == (True, "any")
    theirs = scan(cloudpickle.dumps(lambda: 1))
    assert (theirs.carries_code, theirs.python) == (True, None)


def test_what_follows_the_payload_is_reported():
    report = scan(b"N." + b"ca\nb\n.")
    assert (report.size, report.trailing, report.names) == (2, 6, set())
    assert "6 more bytes" in str(report)


def test_it_imports_nothing(tmp_path):
    (tmp_path / "loud.py").write_text("print('imported')")
    script = "import safepickle; print(*safepickle.scan(b'cloud\\nA\\n)R.').names)"
    assert run_script(script, tmp_path) == "loud.A\n"


def test_names_stay_text():
    assert "\x1b" not in str(scan(b"c\x1b[2J\nname\n."))


@pytest.mark.parametrize("opcode", [b"\x8e", b"\x8d", b"\x96", b"\x95", b"B", b"X", b"\x8b", b"T"])
def test_a_false_length_allocates_nothing(opcode, tmp_path):
    path = tmp_path / "payload"
    path.write_bytes(b"\x80\x05" + opcode + b"\xff\xff\xff\x7f\x00\x00\x00\x00N.")
    scan(b"N.")
    tracemalloc.start()
    try:
        with pytest.raises(UnpicklingError, match="length in it is false"):
            scan(path)
        assert tracemalloc.get_traced_memory()[1] < 4_000_000
    finally:
        tracemalloc.stop()


def mutated(data, chance):
    data = bytearray(data)
    for _ in range(chance.randint(1, 3)):
        at, other = chance.randrange(len(data)), chance.randrange(len(data))
        new = chance.choice([b"", chance.randbytes(1), data[other : other + 4]])
        data[at : at + chance.randint(0, 1)] = new
    return bytes(data)


@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_mutated_payloads_are_refused_or_read_as_pickle_reads_them(protocol):
    chance = random.Random(protocol)
    seeds = [safepickle.dumps(obj, protocol) for obj in (DATA, lambda: json, KeyError("a"))]
    accepted = 0
    for _ in range(1500):
        data = mutated(chance.choice(seeds), chance)
        try:
            report = scan(data)
        except UnpicklingError:
            continue
        accepted += 1
        recorder = Recorder(data)
        with contextlib.suppress(Exception):  # the names that it reached are enough
            recorder.load()
        if report.protocol < 3:
            recorder.names = {
                n
                for n in recorder.names
                if not n.startswith(("__builtin__.", "copy_reg.", "exceptions."))
            }
        assert report.unknown or recorder.names <= report.names, data
        json.dumps(report.as_dict())
    assert 50 < accepted < 1450
