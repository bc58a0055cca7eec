"""Nests patches, and checks which hosts are patched after each step."""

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
import dill  # noqa: E402

assert not hasattr(dill.Pickler, "reducer_override")
