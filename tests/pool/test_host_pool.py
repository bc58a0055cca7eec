"""The pool that `patch()` puts in multiprocess's place does what that one did."""

import itertools
import time

import pytest
from pool import chores
from support import read_program, run_python, run_script, write_files

from safepickle import WorkerDiedError
from safepickle.hosts.multiprocess_pool import HostPool


@pytest.mark.parametrize("context", ["fork", "forkserver", "spawn"])
def test_what_the_child_has_goes_by_name_and_the_rest_by_value(tmp_path, context):
    source = read_program(__file__, "by_name_or_by_value")
    output = run_script(source, tmp_path, context)
    assert output == f"['a', 5, True] True [6]\n{context == 'fork'}\n"


def test_published_recipes_that_use_private_names(tmp_path):
    source = read_program(__file__, "recipes_with_private_names")
    assert run_script(source, tmp_path, "patched") == run_script(source, tmp_path)


def test_an_unguarded_script_under_spawn_fails_rather_than_hangs(tmp_path):
    source = """
        from safepickle.hosts.multiprocess_pool import HostPool
        HostPool(1, context="spawn").apply(abs, (1,))
    """
    write_files(tmp_path, {"script.py": source})
    done = run_python("script.py", cwd=tmp_path, check=False)
    assert "as it started" in done.stderr.splitlines()[-1]


def test_a_seed_is_inherited_as_before(tmp_path):
    pytest.importorskip("numpy")
    source = """
        import numpy as np
        from safepickle.hosts.multiprocess_pool import HostPool

        np.random.seed(0)
        print(HostPool(1, context="fork").apply(lambda: np.random.rand()) == np.random.rand())
    """
    assert run_script(source, tmp_path) == "True\n"


def test_each_chunk_has_a_fresh_copy_of_the_function():
    with HostPool(1) as pool:
        counter = iter([1, 2, 3])
        assert pool.map(lambda _: next(counter), "abc", 1) == [1, 1, 1]


def test_imap_runs_a_whole_list_that_nobody_reads(tmp_path):
    with HostPool(1) as pool:
        pool.imap(lambda n: n == 1999 and (tmp_path / "last").touch(), range(2000))
        assert chores.wait_for((tmp_path / "last").exists)
        assert next(pool.imap(abs, itertools.count())) == 0


def test_terminate_calls_no_error_callback_and_a_death_does():
    errors = []
    with HostPool(1) as pool:
        pool.apply_async(chores.die, error_callback=errors.append).wait()
        dropped = pool.apply_async(time.sleep, (60,), error_callback=errors.append)
    pool.join()
    assert (list(map(type, errors)), dropped.successful()) == ([WorkerDiedError], False)
