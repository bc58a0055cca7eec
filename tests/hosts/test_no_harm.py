"""Where the host fails, what `patch()` does in its place must not disturb what worked."""

import pytest
from support import run_script

START = """
    import multiprocess, multiprocessing, signal, sys
    import safepickle.auto
"""


def test_a_lambda_sees_new_values_and_no_other_task_does(tmp_path):
    source = """
    RATE = 1
    def read(): return RATE
    with multiprocessing.get_context("fork").Pool(1) as pool:
        seen = []
        for RATE in (2, 1, 3):
            seen.append((pool.apply(lambda: RATE), pool.apply(read)))
    print(seen)
    """
    assert run_script(START + source, tmp_path) == "[(2, 1), (1, 1), (3, 1)]\n"


@pytest.mark.parametrize("library", ["multiprocessing", "multiprocess"])
def test_what_a_child_lacks_is_supplied(tmp_path, library):
    source = """
    def read(): return len(TABLE)
    with sys.modules[sys.argv[1]].get_context("fork").Pool(1) as pool:
        TABLE = list(range(5000))
        first = pool.apply(read)
        TABLE.pop()
        print(first, pool.apply(read))
    """
    assert run_script(START + source, tmp_path, library) == "5000 4999\n"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_result_is_of_the_parents_class_whatever_the_child_counted(tmp_path, method):
    source = """
    class Job:
        made = 0
        def __init__(self): Job.made += 1
    def make(job): return job, Job()
    if __name__ == "__main__":
        with multiprocess.get_context(sys.argv[1]).Pool(1) as pool:
            jobs = [job for _ in "ab" for job in pool.apply(make, (Job(),))]
        print({type(job) for job in jobs} == {Job}, Job.made)
    """
    assert run_script(START + source, tmp_path, method) == "True 2\n"


def test_a_refusal_is_also_the_error_that_the_host_raises(tmp_path):
    source = """
    import cloudpickle, ctypes, pickle
    try:
        cloudpickle.dumps({"address": ctypes.pointer(ctypes.c_int())})
    except (ValueError, pickle.PicklingError) as error:
        copy = pickle.loads(pickle.dumps(error))
        print(type(copy) is type(error), copy.culprits[0].path.endswith("['address']"))
    try:
        multiprocessing.reduction.ForkingPickler.dumps(multiprocessing.pool.ThreadPool(1))
    except NotImplementedError as error:
        print(isinstance(error, safepickle.UnpicklableError))
    """
    source = source.replace("import cloudpickle,", "import multiprocessing.pool, cloudpickle,")
    assert run_script(START + source, tmp_path) == "True True\nTrue\n"


def test_a_signals_error_is_not_left_to_the_host(tmp_path):
    source = """
    import cloudpickle
    def once(number, frame):
        signal.signal(number, signal.SIG_IGN)
        raise TimeoutError
    class Slow:
        def __reduce__(self):
            signal.raise_signal(signal.SIGTERM)
            return int, ()
    signal.signal(signal.SIGTERM, once)
    try:
        cloudpickle.dumps(Slow())
    except TimeoutError:
        print("raised")
    """
    assert run_script(START + source, tmp_path) == "raised\n"


def test_what_is_one_object_stays_one(tmp_path):
    source = """
    import cloudpickle, functools, operator
    row = [1]
    with multiprocess.get_context("fork").Pool(1) as pool:
        print(pool.map(functools.partial(operator.is_, row), [row]))
    error = ValueError(KeyError(row))
    error.__cause__ = error.args[0]
    row, error = cloudpickle.loads(cloudpickle.dumps((row, error)))
    print(error.args[0].args[0] is row)
    """
    assert run_script(START + source, tmp_path) == "[True]\nTrue\n"


def test_cloudpickle_still_resets_a_classs_data(tmp_path):
    source = """
    import cloudpickle
    class Model:
        lambda_, prime = 1, 2**20000
    payload = cloudpickle.dumps(Model)
    Model.lambda_ = 2
    print(cloudpickle.loads(payload).lambda_)
    """
    assert run_script(START + source, tmp_path) == "1\n"
