"""Each kind of file, as a release wrote it with Python 3.11. releases/write.py made them."""

import sys
import types
from pathlib import Path

import pytest

import safepickle

SAMPLES = sorted(Path(__file__).parent.glob("releases/[0-9a-f]*/*"))


@pytest.mark.filterwarnings("ignore:this file was saved with other versions")
@pytest.mark.parametrize("path", SAMPLES, ids=lambda path: f"{path.parent.name}-{path.name}")
def test_sample_loads_whole(path):
    pytest.importorskip("numpy", "2")
    if not path.name.startswith("portable") and sys.version_info[:2] != (3, 11):
        pytest.skip("its bytecode is for another Python")
    key = "stored" if path.name.startswith("signed") else None
    if path.suffix == ".module":
        module = types.ModuleType("__main__")
        safepickle.load_module(path, module, key=key, strict=True)
        model = module.model
        assert type(model) is module.Model and module.digits == model.alphabet
    else:
        model = safepickle.load(path, key=key, mmap_mode="r" if path.stem == "stored" else None)
    assert (model.predict(5), model.predict(-5)) == (17, 7)
    assert model.itself is model and model.kind.name == "LINEAR"
    assert model.weights.reshape(-1, 8).mean(axis=0).tolist() == list(range(8))
