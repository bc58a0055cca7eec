"""A stored payload names a public object by the module that it was in at a release."""

import pickle

import pytest
from support import run_python

import safepickle

RELEASED = """
    pickler.dumps pickler.dump pickler.Pickler unpickler.loads unpickler.load unpickler.Unpickler
    dill_pickler.DillPickler copying.copy copying.pickles storage.local_path
    errors.Culprit errors.LoadError errors.UnpicklableError
    registry.Registry registry.default_registry hosts.patch hosts.unpatch
    diagnose.explaining.explain diagnose.scanning.scan hashing.fingerprint hashing.fingerprint_diff
    pool.api.Pool pool.executor.ProcessPoolExecutor
    pool.errors.WorkerDiedError pool.errors.TaskTimeoutError
    dumping.pickler.dumps dumping.pickler.Pickler dumping.dill_pickler.DillPickler
    dumping.copying.copy dumping.copying.pickles loading.unpickler.loads loading.unpickler.Unpickler
    files.loading.load files.saving.dump files.saving.save files.local_paths.local_path
    files.saved_modules.dump_module files.saved_modules.load_module
    diagnose.verifying.verify errors.LoadWarning
"""
RESULTS = """
    diagnose.explanation.Explanation diagnose.explanation.Branch diagnose.explanation.Part
    diagnose.scanning.Scan hashing.differences.Difference registry.Entry
    pool.errors.UnpicklableResultError pool.errors.WaitTimeoutError
"""


@pytest.mark.parametrize("loader", ["pickle", "safepickle"])
def test_released_paths_resolve(tmp_path, loader):
    script = f"""
import sys, {loader} as loader
for path in sys.argv[1:]:
    module, _, name = path.rpartition(".")
    found = loader.loads(f"csafepickle.{{module}}\\n{{name}}\\n.".encode())
    assert found is getattr(sys.modules["safepickle"], name, None) or path in {RESULTS!r}, path
"""
    run_python("-c", script, *RELEASED.split(), *RESULTS.split(), cwd=tmp_path)


def test_public_objects_are_stored_as_the_packages_own():
    values = [getattr(safepickle, name) for name in safepickle.__all__]
    ours = [v for v in values if callable(v) and v.__module__.startswith("safepickle")]
    assert len(ours) > 25
    assert [value for value in ours if b"safepickle." in pickle.dumps(value, 2)] == []
