"""Reading the peers' payloads, and what is said about bad ones."""

import bz2
import contextlib
import gzip
import io
import lzma
import operator
import os
import pickle
import random
import sys

import cloudpickle
import pytest
from support import Calls, run_script

import safepickle
from safepickle import Unpickler, UnpicklingError, load, loads
from safepickle.imports import import_quietly

PROTOCOLS = range(pickle.HIGHEST_PROTOCOL + 1)


class Stream:
    """The least that pickle asks of a file."""

    def __init__(self, data):
        file = io.BytesIO(data)
        self.read, self.readline = file.read, file.readline


READERS = {
    "bytes": loads,
    "view": lambda data: loads(memoryview(bytearray(data))),
    "file": lambda data: load(io.BytesIO(data)),
    "buffered": lambda data: load(io.BufferedReader(io.BytesIO(data))),
    "stream": lambda data: load(Stream(data)),
    "allow": lambda data: loads(data, allow=safepickle.STDLIB_NAMES),
    "allow-stream": lambda data: load(Stream(data), allow=safepickle.STDLIB_NAMES),
}


@pytest.fixture(params=READERS)
def read(request):
    return READERS[request.param]


def fail(error):
    raise error


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_small_and_large_payloads(read, protocol):
    for obj in (1, "a", {"k": {2.0}}), [*map(str, range(3000)), b"x" * 200_000, "é" * 100_000]:
        assert read(pickle.dumps(obj, protocol)) == obj


def test_cloudpickles_function():
    assert loads(cloudpickle.dumps(lambda x: x + 1))(1) == 2


def test_pickles_options():
    assert loads(b"U\x01\xe9.", encoding="latin1") == "é"
    assert loads(b"U\x01\xe9.", True, errors="replace") == "\ufffd"
    with pytest.raises(ModuleNotFoundError):
        loads(b"ccopy_reg\n_reconstructor\n.", fix_imports=False)
    for options in {}, {"allow": []}, {"rename": {}}:
        buffers, shared = [], bytearray(b"abc")
        data = pickle.dumps(pickle.PickleBuffer(shared), 5, buffer_callback=buffers.append)
        assert memoryview(loads(data, buffers=buffers, **options)).obj is shared


@pytest.mark.parametrize("bad", ["text", None, 3])
def test_data_must_be_bytes(bad):
    with pytest.raises(TypeError, match="bytes-like"):
        loads(bad)


def test_a_path_or_url(tmp_path):
    path = tmp_path / "state.pkl"
    path.write_bytes(pickle.dumps([1]))
    assert load(path) == load(str(path), allow=[]) == [1]
    with pytest.raises(FileNotFoundError):
        load(tmp_path / "absent")
    assert list(tmp_path.iterdir()) == [path]
    fsspec = pytest.importorskip("fsspec")
    fsspec.filesystem("memory").pipe("/loading/state.pkl", pickle.dumps([2]))
    assert load("memory://loading/state.pkl") == [2]


@pytest.mark.parametrize("options", [{}, {"allow": []}])
@pytest.mark.parametrize("wrap", [io.BytesIO, Stream])
def test_payloads_in_a_row_share_a_memo_and_end_cleanly(wrap, options):
    file, shared = io.BytesIO(), ["shared"]
    pickler = pickle.Pickler(file)
    pickler.dump(shared)
    pickler.dump([shared])
    unpickler = Unpickler(wrap(file.getvalue()), **options)
    first, second = unpickler.load(), unpickler.load()
    assert second[0] is first
    with pytest.raises(EOFError) as end:
        unpickler.load()
    assert not isinstance(end.value, UnpicklingError)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_every_truncation_is_reported(read, protocol):
    data = pickle.dumps([1, "text", b"bytes", {2.5: range(3)}, 10**30], protocol)
    with pytest.raises(EOFError):
        read(b"")
    for length in range(1, len(data)):
        with pytest.raises(UnpicklingError, match="truncated"):
            read(data[:length])


def test_a_cut_file_does_not_end_a_loop_quietly():
    with pytest.raises(UnpicklingError) as cut:
        load(io.BytesIO(pickle.dumps([1, 2], 2)[:-1]))
    assert not isinstance(cut.value, EOFError)


@pytest.mark.parametrize("options", [{}, {"allow": []}])
@pytest.mark.parametrize("codec", [gzip, bz2, lzma])
def test_a_cut_compressed_stream_never_ends_cleanly(codec, options):
    chance = random.Random(0)
    whole = codec.compress(b"".join(pickle.dumps(chance.randbytes(3000)) for _ in range(9)))
    for length in *range(12, len(whole), 3001), len(whole) - 1, len(whole):
        expected = EOFError if length == len(whole) else UnpicklingError
        with codec.open(io.BytesIO(whole[:length])) as file, pytest.raises(expected) as end:
            while True:
                load(file, **options)
        assert isinstance(end.value, EOFError) == (length == len(whole))


def test_damage_in_gzip_on_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, gzip.compress(pickle.dumps([0] * 90_000, 2)[:-2] + b"\xff."))
    os.close(writer)
    with open(reader, "rb") as pipe, pytest.raises(UnpicklingError, match="damaged"):
        load(gzip.GzipFile(fileobj=pipe))


@pytest.mark.parametrize("wrap", [lambda file: file, io.BufferedReader])
@pytest.mark.parametrize(
    "bad", [b"cno_such\nA\n.", b"\x80\x04\x95\x0c" + bytes(7) + b"cno_such\nA\n.", b"(N\xffN."]
)
def test_a_failed_load_leaves_the_file_where_pickle_does(bad, wrap):
    places = []
    for module in pickle, safepickle:
        file = wrap(io.BytesIO(b"K\x01." + bad + b"K\x02."))
        module.load(file)
        with contextlib.suppress(ModuleNotFoundError, UnpicklingError):
            module.load(file)
            pytest.fail("it loaded")
        places.append(file.tell())
    assert places[0] == places[1]


# From 3.15 the memo is sparse, and takes any index.
FAR_MEMO = [b"Np" + b"9" * 18 + b"\n."] if sys.version_info < (3, 15) else []


@pytest.mark.parametrize("name", ["bytes", "view", "file", "buffered", "allow", "allow-stream"])
@pytest.mark.parametrize("data", [b")NNs.", b")Na.", b"L1.5L\n.", b"}]Ns.", b"}(Nu.", *FAR_MEMO])
def test_opcodes_that_make_no_sense(data, name):
    with pytest.raises(UnpicklingError, match="damaged"):
        READERS[name](data)


@pytest.mark.parametrize("data", [b"N)R.", b"N)\x81.", b"}K\x01b.", b"}]Ns.", b"]Va\nNs."])
def test_opcodes_that_make_no_sense_beside_a_name(data):
    with pytest.raises(UnpicklingError, match="damaged"):
        loads(b"cbuiltins\nset\n" + data, allow=[set])


def test_errors_that_are_no_damage_keep_their_type_under_allow():
    with pytest.raises(UnicodeDecodeError):
        loads(b"U\x01\xe9.", allow=[])
    with pytest.raises(ZeroDivisionError):
        loads(pickle.dumps(Calls(operator.truediv, 1, 0)), allow=[operator.truediv])


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{"a": 1}', "looks like JSON"),
        (gzip.compress(b"{}", mtime=0), "looks like a gzip file|looks like JSON"),
        (b"PK\x03\x04\n" + bytes(30), "looks like a zip archive|the archive is damaged"),
        (b"city,size\nOslo,1\n", "not a pickle"),
        (b"Id,size\n1,2\n", "not a pickle"),
        (b"hello", "not a pickle"),
        (b"\x80\x63N.", "unsupported pickle protocol: 99"),
        (b"\x80\x04\x8e" + (1 << 60).to_bytes(8, "little"), "a length in it is false"),
    ],
)
def test_foreign_data(data, message):
    for name in "bytes", "view", "file", "allow":
        with pytest.raises(UnpicklingError, match=message):
            READERS[name](data)


@pytest.mark.parametrize("error", [EOFError("own"), UnpicklingError("own"), KeyError("own")])
@pytest.mark.parametrize("name", ["bytes", "view", "file", "stream"])
def test_an_error_from_a_hook_keeps_its_type(name, error):
    with pytest.raises(type(error)) as raised:
        READERS[name](pickle.dumps(Calls(fail, error)))
    assert type(raised.value) is type(error) and raised.value.args == ("own",)


def test_an_error_from_a_builtin_keeps_its_type():
    with pytest.raises(ZeroDivisionError):
        loads(pickle.dumps(Calls(operator.truediv, 1, 0)))


@pytest.mark.parametrize("name", ["bytes", "view", "file", "buffered", "stream"])
@pytest.mark.parametrize("start", [b"", b"\x80\x04"])
def test_a_missing_name_comes_with_advice(name, start):
    with pytest.raises(ModuleNotFoundError, match=r"'no_such'.*rename=.*by_value=") as raised:
        READERS[name](start + b"cno_such\nThing\n.")
    assert raised.value.name == "no_such"
    with pytest.raises(AttributeError, match=r"Thing.*rename=.*by_value="):
        READERS[name](start + b"cjson\nThing\n.")


@pytest.mark.parametrize("options", [{}, {"allow": ["old.size"]}])
def test_a_subclass_keeps_its_hooks(options):
    class Custom(Unpickler):
        def persistent_load(self, key):
            return f"row {key}"

        def find_class(self, module, name):
            return len if module == "old" else super().find_class(module, name)

    assert Custom(io.BytesIO(b"(P7\ncold\nsize\nt."), **options).load() == ("row 7", len)


def test_dills_streams(tmp_path):
    dump = """
        import dill, pathlib, sys
        def scaled(x): return x * FACTOR
        pathlib.Path("payload").write_bytes(dill.dumps([scaled, type(None), sys.stdout]))
        pathlib.Path("old").write_bytes(dill.dumps(type(None), 4))
    """
    check = """
        import pickle, sys, safepickle
        FACTOR = 3
        table = dict(pickle._Pickler.dispatch)
        assert safepickle.loads(open("old", "rb").read()) is type(None)
        scaled, none, out = safepickle.loads(open("payload", "rb").read())
        assert (scaled(2), none, out) == (6, type(None), sys.stdout)
        assert "dill" in sys.modules and pickle._Pickler.dispatch == table
    """
    if not hasattr((lambda: 0).__code__, "co_lnotab"):
        pytest.skip("dill cannot dump a function on this Python")
    run_script(dump, tmp_path)
    run_script(check, tmp_path)


def dill_file(path, mode, fmode, prepare=lambda file: None):
    dill = import_quietly("dill")
    with open(path, mode) as file:
        prepare(file)
        return dill.dumps(file, fmode=fmode)


@pytest.mark.parametrize("fmode", range(3))
@pytest.mark.parametrize("mode", ["w", "x", "a", "w+"])
def test_dills_writer_neither_empties_nor_creates_its_file(tmp_path, mode, fmode):
    path = tmp_path / "log"
    data = dill_file(path, mode, fmode, lambda file: file.write("kept "))
    with loads(data) as copy:
        copy.write("added")
    assert path.read_text() == "kept added"
    path.unlink()
    with pytest.raises(UnpicklingError, match="cannot be opened"):
        loads(data)
    assert not path.exists()


def test_dills_closed_file_and_reader(tmp_path):
    path = tmp_path / "log"
    closed = dill_file(path, "w", 0, lambda file: file.close())
    path.write_text("one two")
    with_content = dill_file(path, "r", 2, lambda file: file.read(4))
    with loads(dill_file(path, "r", 1, lambda file: file.read(4))) as reader:
        assert reader.read() == "two"
    path.write_text("newer")
    assert (loads(closed).closed, loads(closed).name) == (True, str(path))
    assert loads(with_content).read() == "two"
    assert path.read_text() == "newer"
