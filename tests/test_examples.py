"""The programs in docs/examples that need no download."""

import importlib.util

import pytest
from support import ROOT, run_python


@pytest.mark.skipif(not importlib.util.find_spec("datasets"), reason="needs datasets")
def test_map_fails_on_a_logger_and_passes_with_the_patch(tmp_path):
    example = ROOT / "docs" / "examples" / "map_with_a_logger.py"
    done = run_python(example, cwd=tmp_path, env={"HF_HOME": str(tmp_path)})
    assert done.stdout.splitlines() == [
        "without the patch: PicklingError: logger cannot be pickled",
        "with the patch: [1, 2, 3]",
    ]
    assert done.stderr == ""
