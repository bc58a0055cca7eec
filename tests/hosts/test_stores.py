"""`joblib.dump`, `torch.save`, `to_pickle` and `shelve` under `patch()`."""

import gzip
import io
import pickle
import shelve
import socket
import threading

import pytest

import safepickle

np = pytest.importorskip("numpy")


class Counted:
    calls = 0

    def __reduce__(self):
        Counted.calls += 1
        return Counted, ()


def plain():
    grid = np.arange(40_000.0).reshape(200, 200)
    return {"grid": grid, "again": grid, "f": grid.T, "objects": np.array([1, "a", None], object)}


def hard():
    class Local:
        pass

    functions = np.array([lambda: 3], object)
    return {**plain(), "local": Local(), "functions": functions, "lock": threading.Lock()}


def assert_whole(loaded):
    assert loaded["functions"][0]() == 3 and loaded["lock"].acquire(False)
    assert loaded["again"] is loaded["grid"] and loaded["f"][0, 1] == 200


@pytest.fixture(params=["joblib", "zlib", "xz", "torch", "old torch", "pandas", "shelve"])
def host(request):
    """How to write an object to a path, and how to read it."""
    if request.param in ("joblib", "zlib", "xz"):
        joblib = pytest.importorskip("joblib")
        compress = request.param != "joblib" and (request.param, 1)
        return lambda obj, path: joblib.dump(obj, path, compress), joblib.load
    if "torch" in request.param:
        torch = pytest.importorskip("torch")
        as_zip = request.param == "torch"
        return (
            lambda obj, path: torch.save(obj, path, _use_new_zipfile_serialization=as_zip),
            lambda path: torch.load(path, weights_only=False),
        )
    if request.param == "pandas":
        pandas = pytest.importorskip("pandas")
        return pandas.to_pickle, pandas.read_pickle

    def put(obj, path):
        values = {}
        shelve.Shelf(values)["key"] = obj
        path.write_bytes(values[b"key"])

    return put, lambda path: shelve.Shelf({b"key": path.read_bytes()})["key"]


def test_what_works_keeps_its_bytes(host, tmp_path):
    write, _ = host
    obj, path = [plain(), Counted(), Counted, bytes(70_000)], tmp_path / "stored"
    write(obj, path)
    stock, Counted.calls = path.read_bytes(), 0
    with safepickle.patch():
        write(obj, path)
    assert path.read_bytes() == stock and Counted.calls == 1


class Refilling:
    scratch = np.zeros((200, 200), order="F")

    def __init__(self, value):
        self.value = value

    def __getstate__(self):
        self.scratch[0] = self.value
        return {"value": self.scratch[:]}


def test_hooks_that_fill_one_array_in_turn_keep_their_bytes(host, tmp_path):
    write, _ = host
    obj, path = [Refilling(1), Refilling(2)], tmp_path / "stored"
    write(obj, path)
    stock = path.read_bytes()
    with safepickle.patch():
        write(obj, path)
    assert path.read_bytes() == stock


def test_what_fails_is_carried_and_read_without_the_patch(host, tmp_path):
    write, read = host
    with safepickle.patch():
        write(hard(), tmp_path / "stored")
    assert_whole(read(tmp_path / "stored"))
    with pytest.raises(Exception, match="pickle") as unpatched:
        write(hard(), tmp_path / "other")
    assert not isinstance(unpatched.value, safepickle.UnpicklableError)


def test_a_refusal_has_the_path(host, tmp_path):
    with safepickle.patch(), socket.socket() as sock:  # noqa: SIM117
        with pytest.raises(safepickle.UnpicklableError, match=r"\['link'\]"):
            host[0]({"link": sock}, tmp_path / "stored")


@pytest.mark.parametrize("protocol", [None, 2, 5])
def test_joblib_still_maps_its_arrays(tmp_path, protocol):
    joblib = pytest.importorskip("joblib")
    deep = []
    for _ in range(5000):
        deep = [deep]
    with safepickle.patch():
        joblib.dump({**hard(), "deep": deep}, tmp_path / "m", protocol=protocol)
    for load in joblib.load, safepickle.load:
        loaded = load(tmp_path / "m", mmap_mode="r")
        assert_whole(loaded)
        assert isinstance(loaded["grid"], np.memmap) and loaded["grid"].ctypes.data % 16 == 0


def test_joblib_writes_to_a_file_that_cannot_go_back():
    joblib, file = pytest.importorskip("joblib"), io.BytesIO()
    with safepickle.patch("joblib"), gzip.open(file, "wb") as compressed:
        joblib.dump(hard(), compressed)
    assert_whole(joblib.load(io.BytesIO(file.getvalue())))


def test_joblibs_cache_takes_lambdas_and_keeps_its_keys(tmp_path):
    joblib, calls = pytest.importorskip("joblib"), []

    @joblib.Memory(tmp_path, verbose=0).cache
    def wrapped(function):
        calls.append(function)
        return lambda: function()

    def constant(n):
        return lambda: n

    key = joblib.hash(plain())
    with safepickle.patch("joblib"):
        assert [wrapped(constant(n))() for n in (1, 2, 1)] == [1, 2, 1] and len(calls) == 2
        assert joblib.hash(plain()) == key
        with pytest.raises(pickle.PicklingError):
            joblib.hash(constant(1))


@pytest.mark.parametrize("mmap", [False, True])
def test_torch_still_stores_its_tensors(tmp_path, mmap):
    torch = pytest.importorskip("torch")
    model = torch.nn.Linear(200, 200)
    model.register_forward_hook(lambda module, inputs, output: output * 0)
    with safepickle.patch("torch"):
        torch.save([model, model.weight.data[1]], tmp_path / "m.pt")
    loaded, row = torch.load(tmp_path / "m.pt", weights_only=False, mmap=mmap)
    assert torch.equal(loaded.weight, model.weight) and not loaded(torch.ones(200)).any()
    assert row.data_ptr() == loaded.weight[1].data_ptr()


def test_a_shelf_on_disk(tmp_path):
    with safepickle.patch("shelve"), shelve.open(str(tmp_path / "s")) as shelf:
        shelf["f"] = lambda: 5
    with shelve.open(str(tmp_path / "s")) as shelf:
        assert shelf["f"]() == 5


def test_a_pickler_that_the_program_gave_shelve_stays(monkeypatch):
    monkeypatch.setattr(shelve, "Pickler", safepickle.DillPickler, raising=False)
    with safepickle.patch("shelve"):
        assert shelve.Pickler is safepickle.DillPickler
