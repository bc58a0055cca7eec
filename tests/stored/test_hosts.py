"""What a patched library wrote under an earlier release keeps loading. hosts/write.py made them."""

import sys
from pathlib import Path

import pytest
from support import run_python

SAMPLES = Path(__file__).parent / "hosts"
MODEL_AND_ERROR = """
model, error = obj
assert model.predict(5) == 30 and model.lock.acquire(False)
assert error.args == ("bad row",) and error.__cause__.args[0].predict(1) == 6
"""
# What the loader's script has, and what must hold after the load.
CHECKS = {
    "dill": ("", MODEL_AND_ERROR),
    "cloudpickle": ("", MODEL_AND_ERROR),
    "queue": ("import pytest", "pytest.raises(pickle.PicklingError, obj.put, 1)"),
    "pipe": ("class Model: pass", "assert obj[0]() == obj[2]() == 5 and obj[1] is Model"),
}


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="their bytecode is for Python 3.11")
@pytest.mark.parametrize("path", sorted(SAMPLES.glob("*.pickle")), ids=lambda path: path.stem)
def test_sample_loads(path, tmp_path):
    setup, check = CHECKS[path.stem]
    load = "import pickle, sys; obj = pickle.load(open(sys.argv[1], 'rb'))"
    run_python("-c", "\n".join([setup, load, check]), path, cwd=tmp_path)
