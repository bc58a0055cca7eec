"""`patch` and `unpatch` themselves."""

import importlib.util
import textwrap

import pytest
from support import run_python, run_script, write_files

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
SNAPSHOT = """
import importlib, pickle, sys, types, warnings
import safepickle
from safepickle.hosts import activation

warnings.filterwarnings("error", "safepickle")
host, *modules = sys.argv[1:]
packages = {name.partition(".")[0] for name in [*modules, "pickle", "multiprocessing"]}

def snapshot():
    state = {"dispatch": dict(pickle._Pickler.dispatch)}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in packages:
            for key, value in list(vars(module).items()):
                state[name, key] = id(value)
                if isinstance(value, type):
                    state[name, key, "body"] = {k: id(v) for k, v in vars(value).items()}
                elif isinstance(value, types.FunctionType):
                    state[name, key, "code"] = value.__code__, value.__kwdefaults__, {**vars(value)}
                elif key == "_current_process":
                    state[name, key, "config"] = dict(value._config)
    return state

def differences(before):
    after = snapshot()
    return [key for key in before if before[key] != after.get(key)]
"""


@pytest.mark.parametrize("host", MODULES)
def test_every_seam_is_there_and_unpatch_restores_it(tmp_path, host):
    """This fails when one of the host's private names moves."""
    for name in MODULES[host]:
        if importlib.util.find_spec(name.partition(".")[0]) is None:
            pytest.skip(f"{name} is not installed")
    script = """
    safepickle.patch(host)
    for name in modules:
        importlib.import_module(name)
    seams = importlib.import_module(f"safepickle.hosts.{host}").SEAMS
    is_early_dask = host == "dask" and sys.modules["dask"].__version__ < "2025"
    later = {"dask.tokenize"} if is_early_dask else set()
    for name in seams.keys() - later:
        assert name in sys.modules or name.partition(".")[0] not in packages, name
    safepickle.unpatch()
    before = snapshot()
    for _ in range(2):
        safepickle.patch(host)
        safepickle.patch(host)
        assert activation.is_on(host)
        assert any(str(key[0]).partition(".")[0] == modules[0].partition(".")[0]
                   for key in differences(before))
        safepickle.unpatch()
        assert not differences(before), differences(before)
    """
    run_script(SNAPSHOT + textwrap.dedent(script), tmp_path, host, *MODULES[host])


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
    script = """
    import threading
    from multiprocessing.reduction import ForkingPickler
    from cloudpickle import dumps
    import safepickle

    def patched():
        found = []
        for dump in (dumps, ForkingPickler.dumps):
            try:
                found.append(bool(dump(threading.Lock())))
            except TypeError:
                found.append(False)
        return found

    with safepickle.patch("cloudpickle"):
        assert patched() == [True, False]
        try:
            with safepickle.patch():
                assert patched() == [True, True]
                raise KeyError
        except KeyError:
            assert patched() == [True, False]
    assert patched() == [False, False]
    safepickle.patch()
    safepickle.unpatch("cloudpickle")
    assert patched() == [False, True]
    safepickle.unpatch()
    safepickle.unpatch()
    import dill
    assert not hasattr(dill.Pickler, "reducer_override")
    """
    run_script(script, tmp_path)


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_it_reaches_grandchildren_until_it_is_undone(tmp_path, method):
    script = """
    import multiprocessing, sys, threading

    def probe(depth):
        if depth:
            sys.exit(run(depth - 1))
        import cloudpickle
        try:
            cloudpickle.dumps(threading.Lock())
        except TypeError:
            sys.exit(3)

    def run(depth):
        child = multiprocessing.get_context(sys.argv[1]).Process(target=probe, args=(depth,))
        child.start()
        child.join()
        return child.exitcode

    if __name__ == "__main__":
        import safepickle
        with safepickle.patch("cloudpickle"):
            assert run(1) == 0
        assert run(0) == 3
    """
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
    script = """
    import os, signal
    import multiprocess
    from multiprocess import Pool
    from multiprocess.pool import ThreadPool
    import safepickle

    def die():
        os.kill(os.getpid(), signal.SIGKILL)

    if __name__ == "__main__":
        with safepickle.patch("multiprocess"):
            makers = {multiprocess.get_start_method(): Pool}
            makers["spawn"] = multiprocess.get_context("spawn").Pool
            for method, make in makers.items():
                with make(1) as pool:
                    assert isinstance(pool, safepickle.Pool)
                    assert pool._ctx.get_start_method() == method
                    try:
                        pool.apply(die)
                    except safepickle.WorkerDiedError:
                        assert pool.map(lambda n: n + 1, [1]) == [2]
                    else:
                        raise AssertionError
            with ThreadPool(1) as threads:
                assert threads.apply(os.getpid) == os.getpid()
        with Pool(1) as pool:
            assert type(pool) is multiprocess.pool.Pool
    """
    run_script(script, tmp_path)
