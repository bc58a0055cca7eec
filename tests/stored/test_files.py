"""Archives and standalone payloads that a release wrote keep loading."""

from pathlib import Path

import pytest
from support import run_python

import safepickle

FILES = Path(__file__).parent / "files"
pytestmark = pytest.mark.filterwarnings("ignore:this file was saved with other versions")


@pytest.mark.parametrize("key", [None, "stored"])
@pytest.mark.parametrize("codec", ["stored", "deflate", "bz2", "xz", "zstd"])
def test_signed_archive_of_each_codec(codec, key):
    pytest.importorskip("numpy", "2")
    mode = "r" if codec == "stored" else None
    loaded = safepickle.load(FILES / f"{codec}.zip", key=key, mmap_mode=mode)
    assert loaded["step"] == 7 and not loaded["lock"].locked()
    assert loaded["weights"].tolist() == [n % 10 for n in range(2048)]


def test_archive_of_a_tensor():
    pytest.importorskip("torch")
    assert safepickle.load(FILES / "tensor.zip").tolist() == [n % 10 for n in range(16384)]


@pytest.mark.parametrize("setup", ["sys.modules['safepickle'] = None", "import safepickle"])
def test_standalone_payload(setup):
    check = f"""if True:
        import pickle, sys
        {setup}
        scaler, add_one = pickle.load(open("standalone.pickle", "rb"))
        assert scaler.scale(add_one(1)) == 6 and scaler.lock.acquire(False)
    """
    run_python("-c", check, cwd=FILES)
