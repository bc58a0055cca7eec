import collections
import datetime
import gzip
import io
import json
import os
import pickle
import random
import subprocess
import sys
import tracemalloc
import types
import zlib

import pytest
from support import ROOT, run_script

import safepickle
from safepickle import UnpicklingError, scan, show

PROTOCOLS = range(pickle.HIGHEST_PROTOCOL + 1)
OLD = ROOT / "tests" / "stored" / "old_libraries"
FUZZ_ROUNDS = int(os.environ.get("SAFEPICKLE_FUZZ_ROUNDS", "600"))


class Pipe(io.RawIOBase):
    def __init__(self, data):
        self.readinto = io.BytesIO(data).readinto


def lines(data, **options):
    return [line.strip() for line in str(show(data, **options)).splitlines()]


def written(write, obj, **options):
    file = io.BytesIO()
    write(obj, file, **options)
    return file.getvalue()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_small_values_at_every_protocol(protocol):
    obj = {"a": [1, -2.5, None, True], (1, "b"): b"\xff", "day": datetime.date(2020, 1, 2)}
    obj |= {"job": types.SimpleNamespace(name="é\n"), "od": collections.OrderedDict(x=2**70)}
    assert lines(pickle.dumps(obj, protocol))[1:] == [
        "dict, length 5",
        "'a': [1, -2.5, None, True]",
        "(1, 'b'): b'\\xff'",
        "'day': datetime.date 2020-01-02",
        "'job': types.SimpleNamespace",
        ".name: 'é\\n'",
        "'od': collections.OrderedDict, length 1",
        f"'x': {2**70}",
    ]


def test_one_screen_or_a_depth():
    data = pickle.dumps({key: {"rows": [[row] for row in range(3000)]} for key in range(8)})
    assert len(lines(data)) <= 24 and "7: dict, length 1" in lines(data)
    assert lines(data, depth=0)[1:] == ["dict, length 8 ..."]
    assert lines(data, depth=2).count("'rows': list, length 3,000 ...") == 8
    assert len(lines(data, depth=9)) <= 5001
    with pytest.raises(ValueError, match="depth"):
        show(data, depth=-1)


def test_cycles_sharing_and_nesting():
    loop = {}
    loop["self"] = loop
    assert "the same object as the root" in lines(pickle.dumps(loop))[-1]
    doubled = b"\x80\x02N" + b"2\x86" * 500 + b"."
    assert len(lines(doubled, depth=500)) == 102
    deep = show(b"]" * 30_000 + b"a" * 29_999 + b".", depth=10**6)
    assert json.dumps(deep.as_dict()).count("children") == 50
    with pytest.raises(UnpicklingError, match="deep"):
        show(b"N" + b"\x85" * 10_001 + b".")


def test_text_stays_text():
    text = "<script>\x1b[2J\u202e"
    overview = show(
        pickle.dumps([types.SimpleNamespace(**{text: text}), {"_sklearn_version": text}])
    )
    assert str(overview).count("<script>\\x1b") == 4 and not {"\x1b", "\u202e"} & set(str(overview))
    assert overview._repr_html_().count("&lt;script&gt;") == 4
    assert "<script" not in overview._repr_html_()


def test_it_imports_nothing(tmp_path):
    (tmp_path / "loud.py").write_text("print('imported')")
    script = """
import sys, safepickle
print(safepickle.show(b'(cloud\\nA\\n)Rcnumpy\\ndtype\\n(Vf8\\ntRl.').tree["children"][0]["type"])
assert not {"numpy", "joblib"} & set(sys.modules)
"""
    assert run_script(script, tmp_path) == "loud.A\n"


def test_the_command(tmp_path):
    safepickle.save({"a": {"b": 1}}, tmp_path / "a.zip")
    command = [sys.executable, "-m", "safepickle", "show", "--json", "--depth", "1", "a.zip"]
    report = json.loads(subprocess.check_output(command, cwd=tmp_path, timeout=60))
    assert report["versions"]["safepickle"] == safepickle.__version__
    assert report["tree"]["children"] == [{"key": "'a'", "type": "dict", "length": 1, "omitted": 1}]


@pytest.mark.skipif(sys.platform == "win32", reason="a closed pipe is another error there")
def test_the_command_is_quiet_when_its_reader_has_left():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        command = [sys.executable, "-m", "safepickle", "show", "-"]
        done = subprocess.run(command, input=b"N.", stdout=pipe, stderr=subprocess.PIPE, timeout=60)
    assert (done.returncode, done.stderr) == (1, b"")


def some_arrays():
    np = pytest.importorskip("numpy")
    dtypes = "f4", ">i2", "?", "U3", "S2", "M8[ns]", "c16", "q", "O", "i1,f8", "i1,O"
    return [np.zeros((2, 3), dtype) for dtype in dtypes] + [np.ones(()), np.ones(0), np.ones(9000)]


@pytest.mark.parametrize("writer", ["pickle", "old pickle", "dump", "save", "joblib"])
def test_arrays(writer):
    arrays = some_arrays()
    write = {"pickle": pickle.dump, "old pickle": lambda *both: pickle.dump(*both, 0)}.get(writer)
    write = pytest.importorskip("joblib").dump if writer == "joblib" else write
    found = show(written(write or getattr(safepickle, writer), arrays), depth=1).tree["children"]
    assert [(tuple(each["shape"]), each.get("size")) for each in found] == [
        (array.shape, None if array.dtype.hasobject else array.nbytes) for array in arrays
    ]
    assert [found[at]["dtype"] for at in (0, 1, 5)] == ["float32", "int16", "datetime64[ns]"]


def test_large_arrays_are_not_held(tmp_path):
    safepickle.dump(pytest.importorskip("numpy").zeros(2_000_000), tmp_path / "a.pkl")
    show(b"N.")
    tracemalloc.start()
    try:
        assert show(tmp_path / "a.pkl").tree["size"] == 16_000_000
        assert tracemalloc.get_traced_memory()[1] < 500_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_numpys_strings_are_text(protocol):
    np = pytest.importorskip("numpy")
    shown = lines(pickle.dumps({np.str_("café"): np.str_("a\x1b")}, protocol))
    assert shown[-1] == "'café': numpy.str_ 'a\\x1b'"


def test_frames():
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"a": [1, 1, 3], "b": 0.5, "c": 7, "d": True})
    shown = lines(pickle.dumps([frame, frame.set_index(["a", "c"])["b"]]))
    assert "DataFrame (3, 4)" in shown[2] and shown[-1].endswith("Series (3,) float64")
    assert shown[3:7] == ["'a': int64", "'b': float64", "'c': int64", "'d': bool"]


@pytest.mark.parametrize("compress", [0, "zlib", "gzip", "bz2", "lzma", "xz", "lz4"])
@pytest.mark.parametrize("protocol", [2, 4])
def test_joblibs_files(compress, protocol):
    joblib, np = pytest.importorskip("joblib"), pytest.importorskip("numpy")
    if compress == "lz4":
        pytest.importorskip("lz4")
    obj = [np.ones(5), np.array([collections.deque(), 1], object), datetime.date(2020, 1, 2)]
    data = written(joblib.dump, obj, compress=compress, protocol=protocol)
    for report in scan(data), scan(Pipe(data)):
        assert report.names >= {"collections.deque", "datetime.date"} and not report.trailing
    assert "[0]: numpy.ndarray (5,) float64, 40 bytes" in lines(data)
    with pytest.raises(UnpicklingError):
        scan(data[:-9])


@pytest.mark.parametrize("width", [19, 20])
def test_joblibs_oldest_compressed_form(width):
    inner = b"cjoblib.numpy_pickle\nNDArrayWrapper\n)\x81."
    report = scan(b"ZF" + hex(len(inner)).ljust(width).encode() + zlib.compress(inner))
    assert report.names == {"joblib.numpy_pickle.NDArrayWrapper"} and "other files" in str(report)


def test_torchs_files():
    torch = pytest.importorskip("torch")
    obj = {"w": torch.ones(2, 3).half(), "p": torch.nn.Parameter(torch.ones(20_000))}
    files = [written(torch.save, obj), pickle.dumps(obj, 2), written(safepickle.save, obj)]
    for protocol in 2, 4:
        options = {"_use_new_zipfile_serialization": False, "pickle_protocol": protocol}
        files.append(written(torch.save, obj, **options))
    for data in *files, gzip.compress(files[0]), gzip.compress(files[-1]):
        assert "torch._utils._rebuild_tensor_v2" in scan(data).names
        assert lines(Pipe(data))[-2:] == [
            "'w': torch.Tensor (2, 3) float16, 12 bytes",
            "'p': torch.nn.Parameter (20000,) float32, 80,000 bytes",
        ]


def test_a_file_that_was_only_begun_is_not_said_to_import_nothing():
    assert "Imports nothing" in str(scan(b"N."))
    assert "Imports nothing" not in str(scan(b"N.ca\nb\n."))


def test_crlf_line_ends_are_refused_as_by_load():
    data = pickle.dumps({"a": "b"}, 0).replace(b"\n", b"\r\n")
    for read in show, scan:
        with pytest.raises(UnpicklingError, match="CRLF"):
            read(data)


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("dumps", [pickle.dumps, safepickle.dumps])
def test_a_dumped_placeholder_is_what_it_was(dumps, protocol):
    data = b"\x80\x02cgone.models\nPrep\n)\x81}Vscale\nK\x02sb."
    with pytest.warns(safepickle.LoadWarning):
        again = dumps(safepickle.loads(data, missing="placeholder"), protocol)
    assert "gone.models.Prep" in scan(again).names
    assert lines(again)[1:] == lines(data)[1:] == ["gone.models.Prep", ".scale: 2"]


@pytest.mark.parametrize("form", ["joblib", "compressed.joblib", "pkl"])
def test_what_older_libraries_wrote(form):
    forest, pipeline, results = (
        OLD / f"{name}.{form}" for name in ("forest", "pipeline", "results")
    )
    assert show(forest).versions == show(pipeline).versions == {"scikit-learn": "1.2.2"}
    assert ".n_estimators: 2" in lines(forest) and "sklearn.tree._tree.Tree" in scan(forest).names
    assert ".coef_: numpy.ndarray (1, 2) float64, 16 bytes" in lines(pipeline, depth=4)
    assert lines(results)[2:] == [
        "'prep': __main__.Prep",
        ".scale: 2",
        "'weights': numpy.ndarray (3,) float64, 24 bytes",
        "'steps': numpy.ndarray (2,) object",
    ]


@pytest.mark.parametrize("name", ["frame.pkl", "frame.pkl.zip"])
def test_an_older_pandas_frame(name):
    assert lines(OLD / name)[1:] == [
        "pandas.core.frame.DataFrame (3, 4)",
        "'count': int64",
        "'name': object",
        "'kind': Categorical",
        "'day': datetime64[ns]",
    ]
    report = scan(Pipe((OLD / name).read_bytes()))
    assert "pandas.core.indexes.numeric.Int64Index" in report.names and not report.trailing


def samples():
    stored = sorted(path for path in (ROOT / "tests" / "stored").rglob("*") if path.is_file())
    found = [path.read_bytes() for path in stored if path.suffix not in (".py", ".pyc", ".txt")]
    obj = {"a": [1.5, "b", b"c", {2}], "f": lambda: 1, "day": datetime.date(2020, 1, 2)}
    made = [safepickle.dumps(obj, protocol) for protocol in PROTOCOLS]
    return [data for data in found if 0 < len(data) < 20_000], [
        *made,
        written(safepickle.save, obj),
    ]


def test_damaged_files_give_only_unpickling_errors():
    chance, groups, outcomes = random.Random(0), samples(), collections.Counter()
    for _ in range(FUZZ_ROUNDS):
        data = bytearray(chance.choice(chance.choice(groups)))
        for _ in range(chance.randint(1, 2)):
            at, other = chance.randrange(len(data)), chance.randrange(len(data))
            new = chance.choice([b"", chance.randbytes(1), data[other : other + 1], b"N", b"h\2"])
            data[at : at + chance.choice([0, 1, len(new)])] = new
        try:
            overview = show(data, depth=chance.choice([None, 20]))
            assert str(overview) and overview._repr_html_() and json.dumps(overview.as_dict())
            assert str(scan(data))
            outcomes["read"] += 1
        except UnpicklingError:
            outcomes["refused"] += 1
    assert min(outcomes["read"], outcomes["refused"]) > FUZZ_ROUNDS // 20
