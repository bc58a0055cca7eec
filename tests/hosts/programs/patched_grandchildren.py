"""Asks a grandchild whether it is patched. The argument is the start method."""

import multiprocessing
import sys
import threading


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
