"""Checks which of multiprocess's pools become ours under the patch."""

import os
import signal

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
