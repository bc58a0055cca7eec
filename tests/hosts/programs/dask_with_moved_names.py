"""Patches a dask that has lost private names, and then one that has lost its pickler."""

import asyncio
import functools
import threading

import dask.multiprocessing
import distributed.protocol.pickle as protocol
import distributed.worker
import pytest
from distributed import Client, Scheduler

import safepickle
import safepickle.dask

del dask.multiprocessing._dumps
for name in ("_run_task_async", "pack_data"):
    vars(distributed.worker).pop(name, None)
gather_dep = distributed.worker.Worker.gather_dep
with safepickle.patch():
    assert protocol.dumps(threading.Lock())
    assert distributed.worker.Worker.gather_dep is gather_dep  # no half of a seam stays

protocol.dumps = functools.partial(protocol.dumps)
with pytest.warns(RuntimeWarning, match="leaves dask unpatched"):
    safepickle.patch()
with pytest.raises(TypeError):  # a patched cloudpickle would let it out, to hang elsewhere
    protocol.dumps(threading.Lock())


async def main():
    here = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "dashboard": False}
    async with (
        Scheduler(**here) as scheduler,
        Client(scheduler.address, asynchronous=True) as client,
    ):
        with pytest.raises(RuntimeError, match=r"scheduler at .* cannot be patched"):
            await safepickle.dask.install(client)


asyncio.run(main())
