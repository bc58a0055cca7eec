"""Uses dask's processes scheduler, and compares tokens with and without the patch."""

import logging
import threading

import dask
from dask.base import tokenize

import safepickle


def tokens(values=(logging.Logger("own"), range(3))):  # noqa: B008
    # Early releases make up a token for most objects, and remember a function's.
    stable = [value for value in values if tokenize(value) == tokenize(value)]
    return [tokenize(value) for value in (lambda n: n, *stable)]


if __name__ == "__main__":
    task = dask.delayed(lambda lock: lock)(threading.Lock())
    options = {"scheduler": "processes", "num_workers": 1}
    explicit = {"func_dumps": safepickle.dumps, "func_loads": safepickle.loads}
    assert not task.compute(**options, **explicit).locked()
    before = tokens()
    with safepickle.patch("dask"):
        assert not task.compute(**options).locked()
    with safepickle.patch():
        assert tokens() == before
        assert tokenize(threading.Lock()) != tokenize(threading.Lock())
