"""Faults of the same family, in what only safepickle offers, so that no other run can judge."""

import pytest
from support import run_script


def test_a_copy_in_a_worker_leaves_the_class_on_the_scripts_globals(tmp_path):
    script = """
    import safepickle
    CONFIG = {"rate": 1}
    class Price:
        def total(self):
            return 100 * CONFIG["rate"]
    with safepickle.Pool(1) as pool:
        print(pool.apply(lambda: safepickle.copy(Price()).total()))
        CONFIG["rate"] = 2
        print(pool.apply(lambda: Price().total()))
    """
    assert run_script(script, tmp_path).split() == ["100", "200"]


@pytest.mark.parametrize("error", ["SystemExit", "TimeoutError"])
def test_an_error_from_a_signal_during_the_dump_of_a_global_reaches_the_caller(tmp_path, error):
    script = f"""
    import signal, safepickle
    def stop(*_):
        raise {error}
    class Signals:
        def __reduce__(self):
            signal.raise_signal(signal.SIGTERM)
            return int, ()
    table = Signals()
    with safepickle.Pool(1) as pool:
        signal.signal(signal.SIGTERM, stop)
        try:
            pool.apply_async(lambda: table)
        except {error}:
            print("raised")
    """
    assert run_script(script, tmp_path) == "raised\n"
