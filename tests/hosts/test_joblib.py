"""joblib and loky under the patch."""

import pytest
from support import run_script

pytest.importorskip("joblib")


@pytest.mark.parametrize("backend", ["loky", "multiprocessing"])
def test_tasks_results_and_memmaps(tmp_path, backend):
    script = """
    import logging, queue, sys, threading
    import numpy as np
    from joblib import Parallel, delayed
    import safepickle.auto

    class Job:
        def __init__(self):
            self.lock, self.log = threading.Lock(), logging.Logger("job", logging.ERROR)

    if __name__ == "__main__":
        with Parallel(2, backend=sys.argv[1]) as parallel:
            (job,) = parallel([delayed(lambda job: job)(Job())])
            assert type(job) is Job and job.log.level == logging.ERROR
            assert parallel([delayed(type)(np.zeros(500_000))]) == [np.memmap]
            assert parallel([delayed(queue.Queue.qsize)(queue.Queue())]) == [0]
    """
    run_script(script, tmp_path, backend)


def test_hashes_and_a_chosen_pickler_are_left_alone(tmp_path):
    script = """
    import pickle, sys
    import joblib
    from joblib.externals.loky.backend import reduction

    def hashes():
        return [joblib.hash(value) for value in (range(3), {1, 2}, hashes, {"a": [1.5]})]

    before = hashes()
    import safepickle
    with safepickle.patch():
        assert hashes() == before and reduction.get_loky_pickler_name() == "cloudpickle"
    reduction.set_loky_pickler("pickle")
    with safepickle.patch():
        try:
            reduction.dumps(lambda: 0)
        except pickle.PicklingError:
            sys.exit(0)
    sys.exit("the chosen pickler was patched")
    """
    run_script(script, tmp_path)


@pytest.mark.parametrize("order", ["joblib, dill", "dill, joblib", "multiprocess, joblib"])
def test_hashes_are_as_unpatched_in_any_order_of_imports(tmp_path, order):
    script = f"""
    import sys
    if sys.argv[1:]:
        import cloudpickle, safepickle.auto, threading
        cloudpickle.dumps(threading.Lock())
    import {order}
    print([joblib.hash(value) for value in (range(3), slice(1), {{"a": int}})])
    """
    assert run_script(script, tmp_path, "patched") == run_script(script, tmp_path)


@pytest.mark.parametrize("start", ["safepickle.patch()", "loky.set_loky_pickler('safepickle')"])
def test_loky_on_its_own(tmp_path, start):
    pytest.importorskip("loky")
    script = f"""
    import threading
    import loky, safepickle

    {start}
    with loky.ProcessPoolExecutor(1) as executor:
        assert not executor.submit(lambda lock: lock, threading.Lock()).result(60).locked()
    """
    run_script(script, tmp_path)
