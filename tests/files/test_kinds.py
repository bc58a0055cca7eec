"""`dump` compresses by the suffix, and `load` tells a file's kind by its content."""

import bz2
import gzip
import io
import lzma
import os
import pickle
import random
import sys
import tarfile
import threading

import pytest

from safepickle import LoadWarning, UnpicklingError, dump, dumps, load, save

np = pytest.importorskip("numpy")
zstd = pytest.importorskip("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")
MODULES = {"gz": gzip, "GZ": gzip, "bz2": bz2, "Xz": lzma, "zst": zstd}


class Stream:
    """Has only what pickle asks of a file."""

    def __init__(self, data):
        file = io.BytesIO(data)
        self.read, self.readline = file.read, file.readline


@pytest.mark.parametrize("suffix", MODULES)
def test_compressed_by_suffix_and_read_by_content(tmp_path, suffix):
    data = {"grid": np.arange(300_000).reshape(600, 500).T % 7}
    path = tmp_path / f"m.pkl.{suffix}"
    dump(data, path)
    assert MODULES[suffix].decompress(path.read_bytes()) == dumps(data)
    for source in path.rename(tmp_path / "unnamed"), Stream((tmp_path / "unnamed").read_bytes()):
        assert np.array_equal(load(source)["grid"], data["grid"])


@pytest.mark.parametrize("name", ["m.pkl", "gz", "m.gz.pkl", "m.zip", "m.joblib"])
def test_any_other_name_gets_the_plain_pickle(tmp_path, name):
    dump([1, "two"], tmp_path / name)
    assert (tmp_path / name).read_bytes() == dumps([1, "two"])
    assert load((tmp_path / name).rename(tmp_path / "plain.gz")) == [1, "two"]


def test_an_open_file_is_not_compressed_twice(tmp_path):
    with gzip.open(tmp_path / "m.gz", "wb") as file:
        dump(1, file)
        dump(2, file)
    with gzip.open(tmp_path / "m.gz") as file:
        assert [load(file), load(file)] == [1, 2]
    assert load(tmp_path / "m.gz") == 1
    with open(tmp_path / "m.gz", "rb") as file, pytest.raises(UnpicklingError, match="gzip.open"):  # noqa: RUF043
        load(file)


@pytest.mark.parametrize("suffix", ["gz", "bz2", "Xz", "zst"])
def test_a_damaged_compressed_file_never_loads_wrongly(tmp_path, suffix):
    chance = random.Random(0)
    data = chance.randbytes(3000)
    dump(data, tmp_path / f"m.{suffix}")
    whole = (tmp_path / f"m.{suffix}").read_bytes()
    for _ in range(30):
        copy, at = bytearray(whole), chance.randrange(400, len(whole) - 1)
        copy[at] ^= 1 << chance.randrange(8)
        for bad in copy, whole[:at]:
            with pytest.raises(UnpicklingError, match="damaged or truncated"):
                load(io.BytesIO(bad))


def test_a_compressed_archive():
    file = io.BytesIO()
    save(np.arange(5000), file)
    assert load(io.BytesIO(gzip.compress(file.getvalue())))[-1] == 4999


@pytest.mark.parametrize("protocol", range(6))
def test_pickles_in_a_row_are_read_to_their_ends_and_no_further(protocol):
    values = [(1, 2), [], "text", None, b"Zh"]
    stream = Stream(b"".join(pickle.dumps(value, protocol) for value in values))
    assert [load(stream) for _ in values] == values
    with pytest.raises(EOFError):
        load(stream)
    reader, writer = os.pipe()
    with open(reader, "rb") as source, open(writer, "wb", 0) as target:
        for value in values:
            pickle.dump(value, target, protocol)
            assert load(source) == value


@pytest.mark.parametrize("compress", [0, 1, 3, 9, "gzip", "bz2", "xz", "lzma"])
def test_files_of_joblib(tmp_path, compress):
    joblib = pytest.importorskip("joblib")
    joblib.dump({"name": "a", "weights": np.arange(9.0)}, tmp_path / "m", compress)
    for source in tmp_path / "m", io.BytesIO((tmp_path / "m").read_bytes()):
        assert load(source)["weights"].tolist() == list(range(9))
    with pytest.raises(UnpicklingError):
        load(tmp_path / "m", allow=[])
    if compress:
        with pytest.warns(LoadWarning, match="mmap_mode has no effect"):
            load(tmp_path / "m", mmap_mode="r")
    else:
        assert isinstance(load(tmp_path / "m", mmap_mode="r")["weights"], np.memmap)


@pytest.mark.parametrize("as_zip", [True, False])
def test_files_of_torch_are_named(tmp_path, as_zip):
    torch = pytest.importorskip("torch")
    torch.save(torch.ones(2), tmp_path / "m.pt", _use_new_zipfile_serialization=as_zip)
    with pytest.raises(UnpicklingError, match=r"read it with torch\.load"):
        load(tmp_path / "m.pt")


def test_files_of_numpy_are_named(tmp_path):
    np.savez(tmp_path / "m.npz", a=np.ones(2))
    with pytest.raises(UnpicklingError, match=r"read it with numpy\.load"):
        load(tmp_path / "m.npz")


def test_small_records_among_larger_pickles(tmp_path):
    def ends_its_frame_like_a_pickle(data):
        return data[10 + int.from_bytes(data[3:11], "little")] == pickle.STOP[0]

    records = [{"id": n, "text": "." * (n % 300)} for n in range(2000)]
    records[5::200] = [[range(3), n] for n in range(10)]
    data = b"".join(map(dumps, records))
    two_frames = dumps((0, ord("."), bytes(1 << 17)))
    assert ends_its_frame_like_a_pickle(two_frames)
    (tmp_path / "rows").write_bytes(two_frames + data + data[:20])
    with open(tmp_path / "rows", "rb") as file:
        assert load(file) == (0, ord("."), bytes(1 << 17))
        assert [load(file) for _ in records] == records
        with pytest.raises(UnpicklingError):
            load(file)


def test_a_compressed_pipe(tmp_path):
    os.mkfifo(tmp_path / "pipe.gz")
    writer = threading.Thread(target=dump, args=([1], tmp_path / "pipe.gz"))
    writer.start()
    assert load(tmp_path / "pipe.gz") == [1]
    writer.join()


def test_files_of_joblib_one_after_another():
    joblib, file = pytest.importorskip("joblib"), io.BytesIO()
    for n in range(3):
        joblib.dump(np.full(2, n), file)
    file.seek(0)
    assert [load(file)[0] for _ in range(3)] == [0, 1, 2] and not file.read()


def test_members_of_a_streamed_tar(tmp_path):
    with tarfile.open(tmp_path / "all.tar", "w") as tar:
        for write, name in (dump, "plain"), (dump, "small.gz"), (save, "archive"):
            write([1], tmp_path / name)
            tar.add(tmp_path / name, name)
    with tarfile.open(tmp_path / "all.tar", "r|") as tar:
        assert [load(tar.extractfile(member)) for member in tar] == [[1]] * 3
