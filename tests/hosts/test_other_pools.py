"""Pools of libraries that are no hosts, and send their tasks through one."""

import importlib.util

import pytest
from support import needs_dill, read_program, run_python, run_script, write_files

WITH_DILL = [pytest.param(pool, marks=needs_dill) for pool in ("pathos", "mpire_and_dill")]


@pytest.mark.parametrize("pool", [*WITH_DILL, "mpire", "pebble", "tqdm"])
def test_a_task_that_fails_unpatched_reaches_the_workers(tmp_path, pool):
    library = pool.partition("_")[0]
    if not importlib.util.find_spec(library):  # an import would bring dill into this process
        pytest.skip(f"needs {library}")
    write_files(tmp_path, {"job.py": read_program(__file__, "pools_of_other_libraries")})
    unpatched = run_python("job.py", pool, cwd=tmp_path, check=False)
    assert unpatched.returncode and "logger cannot be pickled" in unpatched.stderr
    patched = run_python("-m", "safepickle", "run", "job.py", pool, cwd=tmp_path)
    assert patched.stdout == "[10, 20]\n[2, 3]\n"


@needs_dill
def test_mpire_brings_home_an_error_that_it_would_replace(tmp_path):
    if not importlib.util.find_spec("mpire"):
        pytest.skip("needs mpire")
    script = """
        import logging, mpire

        def fail(number):
            raise ValueError(logging.Logger("direct"))

        if __name__ == "__main__":
            with mpire.WorkerPool(1) as pool:
                try:
                    pool.map(fail, [1])
                except Exception as error:
                    print(type(error).__name__)
    """
    assert run_script(script, tmp_path) == "CannotPickleExceptionError\n"
    assert run_python("-m", "safepickle", "run", "script.py", cwd=tmp_path).stdout == "ValueError\n"
