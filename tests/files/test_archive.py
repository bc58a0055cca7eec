"""`save`, and `load` of what it wrote."""

import io
import json
import os
import pickle
import socket
import threading
import warnings
import weakref
import zipfile

import pytest
from files.archives import RAN, Noted, rewritten
from support import own_warnings

import safepickle
from safepickle import LoadWarning, UnpicklingError, load, save
from safepickle.files.archive.members import PIECE

np = pytest.importorskip("numpy")
CODECS = [False, True, 9, "gzip", "bz2", "xz", ("lzma", 3), "zstd", ("zstd", 19)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.zip"


@pytest.fixture
def arrays():
    grid = np.arange(30_000.0).reshape(100, 300)
    fixed = np.arange(20_001, dtype="u1")
    fixed.flags.writeable = False
    return {"c": grid, "f": grid.T, "strided": grid[:, ::2], "fixed": fixed, "small": np.ones(3)}


def assert_same(loaded, arrays):
    assert loaded.keys() == arrays.keys()
    for name, array in arrays.items():
        np.testing.assert_array_equal(loaded[name], array, strict=True)


@pytest.mark.parametrize("key", [None, "secret"])
@pytest.mark.parametrize("compress", CODECS)
def test_round_trip(path, arrays, compress, key):
    save([arrays, lambda: 7, threading.Lock()], path, compress=compress, key=key)
    loaded, function, _ = load(path, key=key)
    assert_same(loaded, arrays)
    assert function() == 7 and loaded["f"].flags.f_contiguous
    assert loaded["c"].flags.writeable and not loaded["fixed"].flags.writeable
    assert (path.stat().st_size < 400_000) == bool(compress)


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("size", [2 << 20, (4 << 20) + 1, (10 << 20) - 1])
def test_members_of_several_pieces(path, size, compress):
    data = np.resize(np.arange(251, dtype="u1"), size)
    save([data, data.tobytes()], path, compress=compress)
    array, raw = load(path)
    assert array.tobytes() == raw == data.tobytes()


@pytest.mark.parametrize("compress", [False, True, "bz2", "xz"])
def test_it_is_an_ordinary_zip_of_an_ordinary_pickle(path, compress):
    save({"weights": np.arange(5000.0)}, path, compress=compress, key="secret")
    with zipfile.ZipFile(path) as archive:
        assert archive.namelist() == ["manifest.json", "payload.pkl", "buffers/0"]
        manifest = json.loads(archive.read("manifest.json"))
        loaded = pickle.loads(archive.read("payload.pkl"), buffers=[archive.read("buffers/0")])
    assert loaded["weights"][-1] == 4999
    assert manifest["version"] == 1 and manifest["distributions"] == {"numpy": np.__version__}


@pytest.mark.parametrize(
    "options", [{"protocol": 2}, {"backend": "dill"}, {"portable": True}, {"by_value": "local"}]
)
def test_the_options_of_dumps(path, arrays, options):
    save(arrays, path, **options)
    assert_same(load(path), arrays)
    with zipfile.ZipFile(path) as archive:
        assert "numpy" in json.loads(archive.read("manifest.json"))["distributions"]


def test_buffers_keep_their_places_when_the_dump_takes_a_second_pass(path, arrays):
    deep = []
    for _ in range(20_000):
        deep = [deep]
    save([arrays, deep, arrays["c"] + 1], path)
    loaded, _, last = load(path)
    assert_same(loaded, arrays)
    assert last[0, 0] == 1


class Copier:
    """Copies its state, as a fitted tree does, and notes how many earlier states are alive."""

    states = weakref.WeakValueDictionary()  # noqa: RUF012

    def __getstate__(self):
        return {"nodes": np.zeros(100_000)}

    def __setstate__(self, state):
        self.earlier = len(self.states)
        self.states[id(self)] = state["nodes"]


def test_a_buffer_that_its_owner_copies_is_freed_during_the_load(path):
    save([Copier() for _ in range(3)], path)
    assert [copier.earlier for copier in load(path)] == [0, 0, 0]


def test_open_files_and_pipes(path, arrays):
    file = io.BytesIO()
    safepickle.dump("header", file)
    save(arrays, file)
    file.seek(0)
    assert load(file) == "header"
    assert_same(load(file), arrays)
    with pytest.raises(EOFError):
        load(file)
    os.mkfifo(path)
    writer = threading.Thread(target=save, args=(arrays, path))
    writer.start()
    assert_same(load(path), arrays)
    writer.join()


def test_a_second_archive_in_a_file_is_not_taken_for_the_first():
    file = io.BytesIO()
    save("first", file)
    save("second", file)
    with pytest.raises(UnpicklingError, match="only one archive"):
        load(io.BytesIO(file.getvalue()))


def test_a_pickle_after_an_archive_is_not_passed_over():
    file = io.BytesIO()
    save("first", file)
    with pytest.raises(UnpicklingError, match="comes after it"):
        load(io.BytesIO(file.getvalue() + b"N."))


def test_an_array_that_changes_during_the_save_still_loads():
    weights = np.zeros(50_000)

    class Training(io.BytesIO):
        def write(self, data):
            weights[:] += 1
            return super().write(data)

    save(weights, file := Training())
    assert load(io.BytesIO(file.getvalue())).shape == weights.shape


def test_a_failed_save_keeps_the_old_file(path):
    save("old", path)
    with socket.socket() as sock, pytest.raises(safepickle.UnpicklableError, match=r"\[1\]"):
        save([1, sock], path)
    assert load(path) == "old" and os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compress": "rar"}, "compress takes"),
        ({"compress": 10}, "from 0 to 9"),
        ({"compress": ("bz2", 0)}, "from 1 to 9"),
        ({"key": ""}, "key is empty"),
        ({"key": 5}, "bytes or a string"),
        ({"buffer_callback": print}, "buffer_callback"),
        ({"compression": True}, "compression"),
    ],
)
def test_bad_arguments(path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        save(1, path, **options)
    assert not os.listdir(path.parent)


def test_progress(path, arrays, capsys):
    pytest.importorskip("tqdm")
    save(arrays, path, progress=True)
    assert "save: 100%" in capsys.readouterr().err
    load(path, progress=True)
    assert "load: 100%" in capsys.readouterr().err


def test_allow_and_rename(path, arrays):
    save([arrays, Noted()], path)
    with pytest.raises(UnpicklingError, match=r"files\.archives\.note"):
        load(path, allow=safepickle.NUMPY_NAMES)
    loaded, noted = load(
        path, allow=[safepickle.NUMPY_NAMES, list], rename={"files.archives.note": list}
    )
    assert_same(loaded, arrays)
    assert noted == []


@pytest.mark.parametrize("key", [None, "secret"])
def test_mapped_arrays(path, arrays, key):
    save(arrays, path, key=key)
    before = path.read_bytes()
    read, copied = (load(path, mmap_mode=mode, key=key) for mode in "rc")
    assert_same(read, arrays)
    assert not read["c"].flags.writeable and read["c"].ctypes.data % 64 == 0
    copied["c"][:] = -1
    assert path.read_bytes() == before
    save("another", path)
    assert_same(read, arrays)
    assert load(path) == "another"


def test_a_mapped_buffer_is_not_read(path):
    save(np.zeros(100_000, "u1"), path)
    with open(path, "r+b") as file:
        file.seek(50_000)
        file.write(b"\x07")
    assert load(path, mmap_mode="r").sum() == 7
    with pytest.raises(UnpicklingError, match="checksum of buffers/0"):
        load(path)


def test_what_cannot_be_mapped_is_read_with_a_warning(path, arrays):
    for write in (lambda: save(arrays, path, compress=True), lambda: safepickle.dump(arrays, path)):
        write()
        with pytest.warns(LoadWarning, match="mmap_mode has no effect"):
            assert_same(load(path, mmap_mode="r"), arrays)
    with pytest.raises(ValueError, match="mmap_mode must be"):
        load(path, mmap_mode="r+")


def test_a_key_refuses_all_that_it_did_not_sign(path):
    RAN.clear()
    for write in (save, safepickle.dump, lambda *given: save(*given, key="another")):
        write(Noted(), path)
        with pytest.raises(UnpicklingError, match="signature"):
            load(path, key="secret")
    save(Noted(), path, key="secret")
    with pytest.raises(UnpicklingError, match="signature"):
        load(rewritten(path, python="3.0.0"), key="secret")
    with pytest.raises(ValueError, match="key is empty"):
        load(path, key=b"")
    assert not RAN
    load(path, key=b"secret")
    load(path)
    assert len(RAN) == 2


def test_other_versions_are_warned_of_and_shown_by_a_failure(path):
    save(np.ones(3), path)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        load(path)
    older = rewritten(path, python="3.0.1", distributions={"numpy": "0.9", "gone": "1.2"})
    with pytest.warns(LoadWarning, match=r"Python 3\.0\.1 \(here 3") as caught:
        load(older)
    (warning,) = own_warnings(caught)
    assert f"numpy 0.9 (here {np.__version__})" in str(warning.message)
    assert warning.filename == __file__
    older.seek(0)
    with pytest.warns(LoadWarning), pytest.raises(ModuleNotFoundError) as failure:
        load(older, rename={"numpy": "gone"})
    assert "gone 1.2 (here not installed)" in failure.value.__notes__[-1]


def test_a_distribution_is_found_by_its_package(path):
    tree = pytest.importorskip("sklearn.tree")
    save([tree.DecisionTreeClassifier(), "pytest"], path)
    with zipfile.ZipFile(path) as archive:
        assert list(json.loads(archive.read("manifest.json"))["distributions"]) == ["scikit-learn"]


def test_a_later_version_says_so(path):
    save(1, path)
    with pytest.raises(UnpicklingError, match=r"format version 2.*Upgrade to safepickle 9\.1"):
        load(rewritten(path, version=2, safepickle="9.1", buffers=None))


@pytest.mark.parametrize("piece", range(3))
def test_the_sum_covers_every_piece_of_a_large_buffer(path, piece):
    array = np.zeros(2 * PIECE + 5000, "u1")
    save(array, path)
    assert np.array_equal(load(path), array)
    with open(path, "r+b") as file:
        file.seek(piece * PIECE + 4000)
        file.write(b"\x07")
    with pytest.raises(UnpicklingError, match="checksum of buffers/0"):
        load(path)


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
@pytest.mark.parametrize("dtype", ["M8[ns]", "m8[s]", "f8", "U5"])
def test_dates_and_arrays_with_gaps_are_mapped(tmp_path, dtype):
    grid = np.arange(20_000).astype(dtype).reshape(100, 200)
    arrays = [grid, grid.T, grid[::2], grid[::-1, 3:], grid.ravel()[::2]]
    save(arrays, tmp_path / "a")
    for mode in None, "r":
        loaded = load(tmp_path / "a", mmap_mode=mode, allow=safepickle.NUMPY_NAMES)
        for old, new in zip(arrays, loaded, strict=True):
            assert new.dtype == dtype and np.array_equal(old, new)
            assert new.flags.writeable == (mode is None)
