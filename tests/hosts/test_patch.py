"""`patch` and `unpatch` themselves."""

import importlib.util

import pytest
from support import read_program, run_python, run_script, write_files

import safepickle

# Each host's modules, in an order in which they can be imported.
MODULES = {
    "dill": ["dill"],
    "cloudpickle": ["cloudpickle"],
    "multiprocess": ["multiprocess.pool"],
    "multiprocessing": ["multiprocessing.pool"],
    "joblib": ["joblib", "loky"],
    "datasets": ["datasets", "datasets.io.csv", "datasets.io.json", "datasets.io.sql"],
    "dask": ["dask.multiprocessing", "distributed", "distributed.shuffle"],
}


@pytest.mark.parametrize("host", MODULES)
def test_every_seam_is_there_and_unpatch_restores_it(tmp_path, host):
    """This fails when one of the host's private names moves."""
    for name in MODULES[host]:
        if importlib.util.find_spec(name.partition(".")[0]) is None:
            pytest.skip(f"{name} is not installed")
    script = read_program(__file__, "restored_seams")
    run_script(script, tmp_path, host, *MODULES[host])


def test_it_imports_no_host(tmp_path):
    script = """
    import pickle, sys
    table = dict(pickle._Pickler.dispatch)
    import safepickle.auto
    hosts = {"dill", "multiprocess", "multiprocessing", "joblib", "loky", "datasets", "dask",
             "distributed", "numpy"}
    assert not hosts & sys.modules.keys(), hosts & sys.modules.keys()
    import multiprocessing, threading
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(lambda lock: lock.acquire(), (threading.Lock(),))
    assert pickle._Pickler.dispatch == table and "dill" not in sys.modules
    """
    run_script(script, tmp_path)


def test_a_block_undoes_only_what_it_added(tmp_path):
    script = read_program(__file__, "nested_patches")
    run_script(script, tmp_path)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_it_reaches_grandchildren_until_it_is_undone(tmp_path, method):
    script = read_program(__file__, "patched_grandchildren")
    run_script(script, tmp_path, method)


def test_a_host_that_has_moved_is_left_alone_with_one_warning(tmp_path):
    script = """
    import warnings
    import multiprocess.pool, multiprocess.reduction
    import safepickle

    before = dict(vars(multiprocess.reduction.ForkingPickler))
    del multiprocess.pool.Pool
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        safepickle.patch()
        safepickle.patch()
    (warning,) = caught
    assert f"multiprocess {multiprocess.__version__}" in str(warning.message), warning
    assert vars(multiprocess.reduction.ForkingPickler) == before
    import cloudpickle, threading
    cloudpickle.dumps(threading.Lock())
    """
    run_script(script, tmp_path)


def test_a_host_that_has_moved_is_noticed_at_its_import(tmp_path):
    write_files(tmp_path, {"joblib/__init__.py": "__version__ = '99.1'", "joblib/pool.py": ""})
    done = run_python("-c", "import safepickle.auto, joblib.pool", cwd=tmp_path)
    assert done.stderr.count("leaves joblib unpatched: joblib 99.1") == 1


def test_a_wrong_name_patches_nothing():
    with pytest.raises(ValueError, match="no host 'beam'; the hosts are dill"):
        safepickle.patch("cloudpickle", "beam")
    with pytest.raises(TypeError, match="by its name"):
        safepickle.unpatch(safepickle)
    assert not safepickle.hosts.activation.hosts_on()


def test_ray_and_spark_are_patched_only_by_name():
    with safepickle.patch() as everything:
        assert "ray" not in repr(everything) and "pyspark" not in repr(everything)
    with pytest.raises(ValueError, match="by_value is for"):
        safepickle.patch("dask", by_value="local")
    with pytest.raises(ValueError, match="no such module"):
        safepickle.patch("ray", by_value=["no_such_module"])
    with safepickle.patch("ray", "pyspark", by_value="local") as both:
        assert repr(both) == "<safepickle patch of ray, pyspark>"
    assert not safepickle.hosts.activation.hosts_on()


def test_multiprocess_pools_become_ours(tmp_path):
    script = read_program(__file__, "replaced_multiprocess_pools")
    run_script(script, tmp_path)
