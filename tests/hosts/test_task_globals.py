"""Whose value of a global a task sees: the child's, or the parent's."""

import sys

import pytest
from hosts.test_tasks import METHODS, run
from support import read_program, run_script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork")


def test_the_child_keeps_what_it_has(tmp_path):
    script = read_program(__file__, "childs_own_globals")
    assert run_script(script, tmp_path, "multiprocessing", "spawn") == "9 1 absent\n1 2\n"


def test_a_missing_global_is_found_behind_a_table_or_a_default(tmp_path):
    script = """
    def read():
        return LATE

    STEPS = {"read": read}

    def by_table():
        return STEPS["read"]()

    def by_default(*, step=read):
        return step()

    if __name__ == "__main__":
        LATE = 7
        for task in by_table, by_default:
            with context.Pool(1) as pool:
                print(pool.apply(task))
    """
    assert run(script, tmp_path, method="spawn") == "7\n7\n"


@METHODS
def test_a_lambda_sees_the_parents_classes_holders_and_sentinels(tmp_path, method):
    script = read_program(__file__, "lambda_with_parents_globals")
    assert run_script(script, tmp_path, "multiprocessing", method) == "2 3 False\nTrue\n"


def test_a_lambda_has_the_values_of_the_moment_it_was_submitted(tmp_path):
    script = """
    from concurrent.futures import ProcessPoolExecutor
    with ProcessPoolExecutor(1, context) as executor, context.Pool(1) as pool:
        futures, results = [], []
        for RATE in 1, 2, 3:
            futures.append(executor.submit(lambda: RATE))
            results.append(pool.apply_async(lambda: RATE))
        print([future.result() for future in futures], [result.get() for result in results])
    """
    assert run(script, tmp_path) == "[1, 2, 3] [1, 2, 3]\n"


def test_a_returned_lambda_has_the_workers_values(tmp_path):
    script = """
    SCALE = 1

    def fit(scale):
        global SCALE
        SCALE = scale
        return lambda x: x * SCALE

    with context.Pool(1) as pool:
        print(pool.apply(fit, (9,))(1), SCALE)
    """
    assert run(script, tmp_path) == "9 1\n"


def test_a_consumer_keeps_what_it_has_collected(tmp_path):
    script = """
    SEEN = []

    def note(value):
        SEEN.append(value)

    def consume(jobs):
        for func, value in iter(jobs.get, None):
            func(value)
        print(SEEN)

    jobs = context.Queue()
    consumer = context.Process(target=consume, args=(jobs,))
    consumer.start()
    for job in (note, 1), (lambda value: note(10 * value), 2), (note, 3), None:
        jobs.put(job)
    consumer.join()
    """
    assert run(script, tmp_path) == "[1, 20, 3]\n"
