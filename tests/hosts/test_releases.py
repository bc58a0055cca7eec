"""Releases of libraries that are older than ours, and those to come, whose private names differ."""

import importlib.util

import pytest
from support import read_program, run_python, run_script, write_files

import safepickle


def copy_of(obj):
    return safepickle.loads(safepickle.dumps(obj))


def test_dask_keeps_tasks_apart_that_differ_only_in_a_queue(tmp_path):
    pytest.importorskip("dask")
    script = """
    import queue
    import dask, dask.bag, safepickle

    def writer(sink):
        return lambda item: sink.put(item)

    safepickle.patch()
    sinks, bag = [queue.Queue(), queue.Queue()], dask.bag.from_sequence([1, 2, 3], npartitions=1)
    dask.compute(*(bag.map(writer(sink)) for sink in sinks), scheduler="threads")
    print([sink.qsize() for sink in sinks])
    """
    assert run_script(script, tmp_path) == "[3, 3]\n"


def test_dask_needs_only_its_pickler_and_without_that_install_raises(tmp_path):
    pytest.importorskip("distributed")
    script = read_program(__file__, "dask_with_moved_names")
    run_script(script, tmp_path)


def test_a_spawned_child_keeps_other_patches_off_a_dropped_host(tmp_path):
    pytest.importorskip("distributed")
    script = """
    import functools, multiprocessing, threading
    import distributed.protocol.pickle as protocol, pytest
    import safepickle

    protocol.dumps = functools.partial(protocol.dumps)

    def child():
        with pytest.raises(TypeError):
            protocol.dumps(threading.Lock())

    if __name__ == "__main__":
        safepickle.patch()
        process = multiprocessing.get_context("spawn").Process(target=child)
        process.start()
        process.join()
        assert process.exitcode == 0
    """
    run_script(script, tmp_path)


def test_datasets_keeps_its_fingerprints_without_the_pools_that_we_know(tmp_path):
    pytest.importorskip("datasets")
    script = """
    import datasets, safepickle
    from datasets.fingerprint import Hasher

    for name in ("mp", "Pool"):
        vars(datasets.arrow_dataset).pop(name, None)
    before = Hasher.hash([1])
    safepickle.patch(fingerprints=True)
    assert Hasher.hash([1]) != before
    """
    run_script(script, tmp_path)


def test_joblibs_own_list_of_modules_to_send_by_value(tmp_path):
    pytest.importorskip("joblib")
    name = "joblib.externals.cloudpickle"
    write_files(tmp_path, {"hidden/plugin.py": "def increase(n): return n + 1"})
    script = f"""
    import sys, joblib, safepickle
    import {name if importlib.util.find_spec(name) else "cloudpickle"} as cloudpickle

    safepickle.patch()
    sys.path.append("hidden")
    import plugin
    sys.path.remove("hidden")
    cloudpickle.register_pickle_by_value(plugin)
    print(joblib.Parallel(2)(joblib.delayed(plugin.increase)(n) for n in (1, 2)))
    """
    assert run_script(script, tmp_path) == "[2, 3]\n"


def test_a_class_stays_itself_beside_what_joblib_wraps_with_its_own_cloudpickle(tmp_path):
    pytest.importorskip("joblib")
    script = read_program(__file__, "joblib_wrapped_function")
    run_script(script, tmp_path)


@pytest.mark.parametrize("name", ["_PICKLE_BY_VALUE_MODULES", "_get_or_create_tracker_id"])
def test_joblib_is_dropped_if_its_own_cloudpickle_has_changed(tmp_path, name):
    pytest.importorskip("joblib.externals.cloudpickle.cloudpickle")
    script = f"""
    import pytest, safepickle
    from joblib.externals.cloudpickle import cloudpickle
    from joblib.externals.loky.backend import reduction

    del cloudpickle.{name}
    with pytest.warns(RuntimeWarning, match="leaves joblib unpatched"):
        safepickle.patch()
    assert reduction.get_loky_pickler_name() == "cloudpickle"
    """
    run_script(script, tmp_path)


def test_a_numpy_generator_goes_on_and_spawns_as_the_original_does():
    generator = pytest.importorskip("numpy").random.default_rng(7)
    generator.random(), generator.spawn(2)
    copy = copy_of(generator)
    assert copy.random() == generator.random()
    assert copy.spawn(1)[0].random() == generator.spawn(1)[0].random()


def test_arrow_data_has_a_fingerprint():
    table = pytest.importorskip("pyarrow").table
    one, same, other = (safepickle.fingerprint(table({"n": [[n]], "s": ["a"]})) for n in (1, 1, 2))
    assert one == same != other


@pytest.mark.parametrize("options", [{}, {"future": True, "isolation_level": "READ UNCOMMITTED"}])
def test_an_engine_keeps_its_class_and_isolation(tmp_path, options):
    engine = pytest.importorskip("sqlalchemy").create_engine(f"sqlite:///{tmp_path}/db", **options)
    copy = copy_of(engine)
    with copy.connect() as connection:
        assert connection.get_isolation_level() == options.get("isolation_level", "SERIALIZABLE")
    assert type(copy) is type(engine)


def test_statements_about_models_give_the_same_rows_in_another_process(tmp_path):
    pytest.importorskip("sqlalchemy")
    models = read_program(__file__, "sqlalchemy_models")
    writer = read_program(__file__, "dump_sqlalchemy_statements")
    reader = """
    import pathlib, safepickle

    work = safepickle.loads(pathlib.Path("work").read_bytes())
    from models import run
    run(*work)
    """
    write_files(tmp_path, {"models.py": models})
    expected = run_script(writer, tmp_path)
    assert expected.endswith("[{'User': z}]\n")
    assert run_script(reader, tmp_path) == expected


@pytest.mark.parametrize("is_imported", [True, False])
def test_a_pydantic_model_still_validates_in_another_process(tmp_path, is_imported):
    pydantic = pytest.importorskip("pydantic")
    models = """
    import pydantic

    class Line(pydantic.BaseModel):
        count: int = pydantic.Field(1, gt=0)

    class Order(pydantic.BaseModel):
        lines: list[Line]
    """
    writer = f"""
    {"from models import Order" if is_imported else models}
    import pathlib, safepickle

    pathlib.Path("order").write_bytes(safepickle.dumps(Order(lines=[dict(count=2)])))
    """
    reader = """
    import pathlib, pydantic, pytest, safepickle

    order = safepickle.loads(pathlib.Path("order").read_bytes())
    assert type(order)(lines=[{"count": "2"}]) == order
    with pytest.raises(pydantic.ValidationError):
        type(order)(lines=[{"count": 0}])
    """
    write_files(tmp_path, {"models.py": models, "writer.py": writer})
    errors = run_python("writer.py", cwd=tmp_path, check=False).stderr
    if not is_imported and vars(pydantic).get("compiled"):  # its validators are Cython closures
        assert "UnpicklableError" in errors and "__fields__['count'].validators[0]" in errors
    else:
        assert not errors
        run_script(reader, tmp_path)
