"""A file of another library loads, or its error gives advice, which these tests follow."""

import base64
import bz2
import datetime
import gzip
import io
import lzma
import pickle
import random
import sys
import tarfile
import zipfile

import pytest
from support import Calls

import safepickle
from safepickle import Unpickler, UnpicklingError, load, loads


class Stream:
    """Has only what pickle asks of a file."""

    def __init__(self, data):
        file = io.BytesIO(data)
        self.read, self.readline = file.read, file.readline


def zipped(members):
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return file.getvalue()


@pytest.mark.parametrize("wrap", [io.BytesIO, Stream])
@pytest.mark.parametrize("padding", [0, 4, 8, 512, 20_000])
def test_padded_xz(padding, wrap):
    data = pickle.dumps(list(range(99)))
    streams = (lzma.compress(part) + bytes(padding) for part in (data[:50], data[50:]))
    assert load(wrap(b"".join(streams))) == list(range(99))


@pytest.mark.parametrize("wrap", [io.BytesIO, Stream])
def test_several_members_and_skippable_frames(wrap):
    zstd = pytest.importorskip(
        "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
    )
    data = pickle.dumps([1, 2])
    skip = b"P*M\x18\4\0\0\0abcd"
    for start, codec in (b"", gzip), (b"", bz2), (skip, zstd):
        parts = (start + codec.compress(part) for part in (b"", data[:5], data[5:]))
        assert load(wrap(b"".join(parts))) == [1, 2]


def test_a_pickle_that_starts_like_a_skippable_frame():
    assert load(io.BytesIO(pickle.dumps("*M\x18 text", 0))) == "*M\x18 text"


@pytest.mark.parametrize("suffix", ["zip", "tar", "tar.gz", "tar.xz"])
def test_containers_of_pandas(tmp_path, suffix):
    series = pytest.importorskip("pandas").Series([1, 2])
    series.to_pickle(path := tmp_path / f"s.pkl.{suffix}")
    assert load(path).equals(series)
    with pytest.raises(UnpicklingError, match="pandas"):
        load(path, allow=[])


def test_a_zip_from_macos():
    data = zipped({"a/": b"", "a/x.pkl": pickle.dumps(7), "__MACOSX/a/._x.pkl": b"\0"})
    assert load(io.BytesIO(data)) == load(Stream(data)) == 7


def test_a_zip_with_a_file_called_data_pkl_is_not_taken_for_torchs():
    data = zipped({"run/data.pkl": pickle.dumps(7), "run/README": b"notes"})
    with pytest.raises(UnpicklingError, match=r"2 files \(run/data.pkl, run/README\)"):
        load(io.BytesIO(data))


def test_a_damaged_zip_never_loads_wrongly():
    chance, value = random.Random(0), list(range(50))
    whole = zipped({"x.pkl": pickle.dumps(value)})
    for _ in range(400):
        copy = bytearray(whole)
        copy[chance.randrange(4, len(copy))] ^= 1 << chance.randrange(8)
        try:
            loaded = load(io.BytesIO(copy))
        except UnpicklingError:
            continue
        assert loaded == value


def test_containers_of_several_files(tmp_path):
    (path := tmp_path / "all").write_bytes(zipped({"a.pkl": b"K\1.", "b.pkl": b"K\2."}))
    with pytest.raises(UnpicklingError, match=r"a\.pkl, b\.pkl.*ZipFile\(path\)\.open"):
        load(path)
    with zipfile.ZipFile(path) as archive:
        assert load(archive.open("b.pkl")) == 2
    safepickle.dump(3, tmp_path / "three")
    with tarfile.open(path, "w") as tar:
        tar.add(tmp_path / "three", "a")
        tar.add(tmp_path / "three", "b")
    with pytest.raises(UnpicklingError, match=r"\(a, b\).*extractfile"):
        load(path)
    with tarfile.open(path) as tar:
        assert load(tar.extractfile("b")) == 3


def test_names_that_pandas_has_moved():
    pd = pytest.importorskip("pandas", "2")
    data = pickle.dumps({"index": pd.Index([3, 1])}, 2)
    old = data.replace(
        b"pandas.core.indexes.base\nIndex", b"pandas.core.indexes.numeric\nInt64Index"
    )
    old = old.replace(b"pandas\nIndex", b"pandas.core.indexes.numeric\nInt64Index")
    assert old != data
    for loaded in load(io.BytesIO(old)), load(Stream(old)), loads(old):
        assert loaded["index"].tolist() == [3, 1]


def test_calls_that_pandas_mends():
    pd = pytest.importorskip("pandas")
    old = pickle.dumps([Calls(object.__new__, pd.offsets.Day)], 2)
    (day,) = pd.read_pickle(io.BytesIO(old))
    file = io.BytesIO(old + b"K\1.")
    assert type(load(file)[0]) is type(day) and load(file) == 1


@pytest.mark.parametrize("protocol", range(6))
def test_crlf(protocol):
    for value in {"a": "b\n"}, [datetime.date(2020, 1, 1), 10], ("x", 10, True):
        data = pickle.dumps(value, protocol).replace(b"\n", b"\r\n")
        with pytest.raises(UnpicklingError, match=r"CRLF.*data\.replace"):
            load(io.BytesIO(data))
        assert loads(data.replace(b"\r\n", b"\n")) == value
    assert load(io.BytesIO(pickle.dumps(["p0\r\n"], protocol))) == ["p0\r\n"]


@pytest.mark.parametrize("options", [{}, {"allow": []}, {"missing": "placeholder"}])
@pytest.mark.parametrize("wrap", [io.BytesIO, lambda data: io.BufferedReader(io.BytesIO(data))])
def test_an_unpickler_refuses_crlf(wrap, options):
    data = pickle.dumps(["a"], 0)
    with pytest.raises(UnpicklingError, match="CRLF"):
        Unpickler(wrap(data.replace(b"\n", b"\r\n")), **options).load()
    file = wrap(data + b"rest")
    assert Unpickler(file, **options).load() == ["a"] and file.read() == b"rest"


@pytest.mark.parametrize("options", [{}, {"allow": []}])
@pytest.mark.parametrize("wrap", [io.BytesIO, Stream])
def test_text_of_python_2(wrap, options):
    data = b"\x80\x02U\x02\xc3\xa9."
    with pytest.raises(UnicodeDecodeError, match=r"Python 2.*'latin1'.*'utf-8'"):
        load(wrap(data), **options)
    assert load(wrap(data), encoding="utf-8", **options) == "é"
    assert load(wrap(data), encoding="latin1", **options) == "Ã©"


@pytest.mark.parametrize("protocol", range(1, 6))
def test_torchs_older_format(tmp_path, protocol):
    torch, path = pytest.importorskip("torch"), tmp_path / "m.pt"
    torch.save(torch.ones(2), path, _use_new_zipfile_serialization=False, pickle_protocol=protocol)
    data = path.read_bytes()
    with open(path, "rb") as file:
        for source in path, file, Stream(data), io.BytesIO(zipped({"m.pt": data})):
            with pytest.raises(UnpicklingError, match=r"torch\.load\(path, weights_only=False"):
                load(source)
    with pytest.raises(UnpicklingError, match=r"torch\.load.*expand it first"):
        load(io.BytesIO(lzma.compress(data)))
    for options in {}, {"pickle_module": safepickle}:
        assert torch.load(path, weights_only=False, **options).tolist() == [1, 1]


@pytest.mark.parametrize("size", [64, 0x80, 0x178, 0x280, 0x2E88, 0x8B1F])
def test_safetensors_whose_length_looks_like_something_else(tmp_path, size):
    header = b'{"w":{"dtype":"U8","shape":[1],"data_offsets":[0,1]}}'.ljust(size)
    (path := tmp_path / "w").write_bytes(size.to_bytes(8, "little") + header + b"\1")
    with pytest.raises(UnpicklingError, match=r"safetensors\.numpy\.load_file"):
        load(path)
    assert pytest.importorskip("safetensors.numpy").load_file(path)["w"].tolist() == [1]


def test_arrays_and_tables(tmp_path):
    np, pd, h5py, _ = map(pytest.importorskip, ["numpy", "pandas", "h5py", "pyarrow"])
    frame = pd.DataFrame({"a": [1]})
    np.save(tmp_path / "numpy.load.npy", [1])
    frame.to_parquet(tmp_path / "read_parquet.x")
    frame.to_feather(tmp_path / "read_feather.x")
    h5py.File(tmp_path / "h5py.File.x", "w").close()
    for path in tmp_path.iterdir():
        for read in load, lambda path: loads(path.read_bytes()):
            with pytest.raises(UnpicklingError, match=path.stem):
                read(path)
    assert np.load(tmp_path / "numpy.load.npy").tolist() == [1]
    assert pd.read_parquet(tmp_path / "read_parquet.x").equals(frame)
    assert pd.read_feather(tmp_path / "read_feather.x").equals(frame)
    h5py.File(tmp_path / "h5py.File.x").close()


@pytest.mark.parametrize(
    ("data", "advice"),
    [
        (b"version https://git-lfs.github.com/spec/v1\r\n", "git lfs pull"),
        (b"\n\n<!DOCTYPE html>", "download the raw file"),
        (b'\xef\xbb\xbf{"a": 1}', "json.load"),
        (base64.b64encode(pickle.dumps([1])), "b64decode"),
        ("(lp0\n.".encode("utf-16"), "byte-order mark"),
    ],
)
def test_text(data, advice):
    for source in data, gzip.compress(data), zipped({"x.pkl": data}):
        with pytest.raises(UnpicklingError, match=advice):
            load(io.BytesIO(source))


@pytest.mark.parametrize("compress", [bytes, lzma.compress])
def test_another_scikit_learn(compress):
    pytest.importorskip("sklearn")
    data = b"\x80\x02(csklearn.gone\nLoss\n" + pickle.dumps({"_sklearn_version": "1.2.2"}, 2)[2:-1]
    with pytest.raises(ModuleNotFoundError, match=r"pip install scikit-learn==1\.2\.2$"):
        load(io.BytesIO(compress(data + b"t.")))


@pytest.mark.parametrize("compress", [0, 3, "gzip", "lzma"])
def test_a_state_that_scikit_learn_rejects_in_a_file_of_joblib(tmp_path, compress):
    joblib, np, trees = map(pytest.importorskip, ["joblib", "numpy", "sklearn.tree._tree"])
    tree = Calls(trees.Tree, 1, np.ones(1, np.intp), 1)
    tree.reduction += ({"max_depth": 1, "node_count": 1},)
    joblib.dump({"tree_": tree, "_sklearn_version": "1.2.2"}, tmp_path / "m", compress)
    with pytest.raises(ValueError, match=r"scikit-learn 1\.2\.2 wrote this"):
        load(tmp_path / "m")


def joblibs(value, compress=0):
    pytest.importorskip("joblib").dump(value, file := io.BytesIO(), compress)
    return file.getvalue()


@pytest.mark.parametrize("compress", ["zlib", "gzip", "bz2", "lzma", "xz"])
def test_a_compressed_file_of_joblib_that_is_cut_short(compress):
    np = pytest.importorskip("numpy")
    data = joblibs(np.arange(3000), compress)
    assert load(io.BytesIO(data)).tolist() == list(range(3000))
    for kept in len(data) // 2, len(data) - 2:
        with pytest.raises(UnpicklingError, match="truncated"):
            load(io.BytesIO(data[:kept]))


@pytest.mark.parametrize("compress", ["zlib", "gzip", "bz2", "lzma", "xz"])
def test_a_second_compressed_dump_of_joblibs_is_not_lost(tmp_path, compress):
    np = pytest.importorskip("numpy")
    data = joblibs(np.ones(2), compress) + joblibs(np.zeros(2), compress)
    with pytest.raises(UnpicklingError, match="more than one"):
        load(io.BytesIO(data))
    (tmp_path / "two").write_bytes(data)
    assert load(tmp_path / "two").tolist() == [1, 1]  # a path stands for the first, as in joblib


@pytest.mark.parametrize("size", [1, 100_000])
def test_a_pickle_after_a_zlib_dump_of_joblibs_is_the_next_load(size):
    file = io.BytesIO(joblibs([1], "zlib") + pickle.dumps(bytes(size)))
    assert [load(file), load(file)] == [[1], bytes(size)]


@pytest.mark.parametrize("options", [{}, {"allow": []}, {"missing": "placeholder"}])
def test_loads_refuses_crlf_and_joblibs_files(options):
    for value, protocol in (["a"], 0), (datetime.date(2020, 1, 1), 2):
        with pytest.raises(UnpicklingError, match=r"CRLF|\\r"):
            loads(pickle.dumps(value, protocol).replace(b"\n", b"\r\n"), **options)
    np = pytest.importorskip("numpy")
    for kind, compress in (int, 0), (object, 0), (int, 3):
        data = joblibs({"a": np.ones(2, kind)}, compress)
        with pytest.raises(UnpicklingError, match=r"joblib.*safepickle\.load"):
            loads(data, **options)
        with pytest.raises(UnpicklingError, match=r"joblib.*without allow="):
            load(io.BytesIO(data), allow=[])
        assert load(io.BytesIO(data))["a"].tolist() == [1, 1]


def test_text_of_python_2_in_a_file_of_joblib():
    data = joblibs(["XX", pytest.importorskip("numpy").ones(2)])
    data = data.replace(b"\x8c\x02XX", b"U\x02\xc3\xa9")
    with pytest.raises(UnicodeDecodeError, match="Python 2"):
        load(io.BytesIO(data))
    assert load(io.BytesIO(data), encoding="utf-8")[0] == "é"


def test_compressed_streams_of_joblib():
    assert load(Stream(joblibs([1], 3))) == load(Stream(joblibs([1], "lzma"))) == [1]
    with pytest.raises(UnpicklingError, match="damaged"):
        load(io.BytesIO(joblibs([1], 3)[:-2] + b"zz"))


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize("missing", ["error", "placeholder"])
def test_old_calls_give_what_pandas_reader_gives(missing, compress):
    pd = pytest.importorskip("pandas")
    stamp = Calls(pd.Timestamp, 10**18, None, datetime.timezone.utc)
    for call in stamp, Calls(object.__new__, pd.offsets.Day), pd.Timestamp:
        old = pickle.dumps([call], 2).replace(
            b"pandas\nTime", b"pandas._libs.tslibs.timestamps\nTime"
        )
        loaded = load(io.BytesIO(compress(old)), missing=missing)
        assert repr(loaded) == repr(pd.read_pickle(io.BytesIO(old)))
