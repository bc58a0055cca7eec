"""Tensors in files: written without a copy, and mapped."""

import io
import pickle
import sys

import pytest
from support import run_script

import safepickle

torch = pytest.importorskip("torch")


@pytest.fixture
def tensors():
    base = torch.arange(60_000.0).reshape(200, 300)
    weight = torch.nn.Parameter(torch.ones(40_000, dtype=torch.bfloat16))
    weight.grad = torch.full_like(weight, 2)
    return {"base": base, "view": base.T[3:], "weight": weight, "small": torch.ones(2)}


@pytest.mark.filterwarnings("error", "ignore::ResourceWarning")
@pytest.mark.parametrize("mode", [None, "r", "c"])
def test_tensors_keep_their_values_views_and_gradients(tmp_path, tensors, mode):
    safepickle.save(tensors, tmp_path / "t")
    loaded = safepickle.load(tmp_path / "t", mmap_mode=mode)
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)
    assert type(loaded["weight"]) is torch.nn.Parameter and loaded["weight"].grad[0] == 2
    assert mode is None or loaded["base"].data_ptr() % 64 == 0
    loaded["base"][0, 3] = -1
    assert loaded["view"][0, 0] == -1
    assert safepickle.load(tmp_path / "t")["base"][0, 3] == 3
    assert tensors["base"].untyped_storage().resizable()


@pytest.mark.parametrize("size", [3, 70_000])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.uint16])
@pytest.mark.parametrize("write", ["save", "dump", "dumps"])
def test_newer_dtypes(tmp_path, write, dtype, size):
    whole = torch.ones(size, dtype=dtype)
    if write == "dumps":
        (tmp_path / "t").write_bytes(safepickle.dumps([whole, whole[1:]]))
    else:
        getattr(safepickle, write)([whole, whole[1:]], tmp_path / "t")
    loaded, view = safepickle.load(tmp_path / "t")
    assert loaded.dtype == dtype and loaded.float().sum() == size
    assert view.data_ptr() == loaded.data_ptr() + dtype.itemsize


def test_allow_needs_only_torchs_own_names(tmp_path):
    safepickle.save(torch.ones(70_000), tmp_path / "t")
    allow = ["torch._utils._rebuild_tensor_v2", "collections.OrderedDict"]
    assert safepickle.load(tmp_path / "t", allow=allow).sum() == 70_000


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_dump_writes_the_bytes_of_dumps(protocol):
    large, deep = torch.arange(50_000.0), []
    file = io.BytesIO()
    safepickle.dump([large, large[5:]], file, protocol)
    assert file.getvalue() == safepickle.dumps([large, large[5:]], protocol)
    for _ in range(20_000):
        deep = [deep]
    file = io.BytesIO()
    safepickle.dump([large, deep], file, protocol)
    assert torch.equal(pickle.loads(file.getvalue())[0], large)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_no_copy_is_made(tmp_path):
    script = """
    import re, safepickle, torch

    def growth(action):
        def read(name):
            return int(re.search(name + r":\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
        with open("/proc/self/clear_refs", "w") as file:
            file.write("5")
        before = read("VmRSS")
        action()
        return (read("VmHWM") - before) / tensor.nbytes

    safepickle.save(torch.ones(20_000), "t")
    safepickle.load("t")
    tensor = torch.ones(16_000_000)
    assert growth(lambda: safepickle.dump(tensor, "/dev/null")) < 0.1
    assert growth(lambda: safepickle.save(tensor, "t")) < 0.1
    assert growth(lambda: safepickle.load("t", mmap_mode="r")) < 0.1
    assert growth(lambda: safepickle.load("t")) < 1.1
    """
    run_script(script, tmp_path)
    (tmp_path / "t").unlink()
