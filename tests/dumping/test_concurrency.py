import os

import pytest
from support import run_script

SETUP = """
    import dataclasses, enum, logging, os, pickle, signal, sys, threading, weakref, safepickle
    sys.setswitchinterval(1e-5)
    def sample(n):
        @dataclasses.dataclass
        class Row:
            n: int
        return Row(n), lambda: n, logging.Logger("x", n), threading.Lock(), {}.keys()
    def round_trip(n):
        row, call, log, *_ = original = sample(n)
        got = pickle.loads(safepickle.dumps(original))
        assert (got[0], got[1](), got[2].level) == (row, n, n)
        assert pickle.loads(safepickle.dumps(("plain", n))) == ("plain", n)
"""


def test_eight_threads_at_once(tmp_path):
    script = """
    from concurrent.futures import ThreadPoolExecutor
    with ThreadPoolExecutor(8) as threads:
        print(len(list(threads.map(round_trip, range(400)))))
    """
    assert run_script(SETUP + script, tmp_path) == "400\n"


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_forks_while_another_thread_dumps_for_the_first_time(tmp_path):
    script = """
    obj = sample(1)
    def keep_dumping():
        while True:
            safepickle.dumps(obj)
    threading.Thread(target=keep_dumping, daemon=True).start()
    for n in range(25):
        if (child := os.fork()) == 0:
            signal.alarm(20)
            round_trip(n)
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
    os._exit(0)
    """
    run_script(SETUP + script, tmp_path)
