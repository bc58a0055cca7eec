"""Uses the serializer family and `install` with an asynchronous client."""

import asyncio
import threading

import numpy as np
from distributed import Client, Scheduler, Worker

import safepickle.dask


async def main():
    here = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    scheduler = Scheduler(dashboard=False, **here)
    async with scheduler, Worker(scheduler.address, **here):
        options = {"asynchronous": True, "serializers": ["dask", "safepickle"]}
        async with Client(scheduler.address, **options) as client:
            lock, array = await client.submit(lambda: (threading.Lock(), np.ones(3)))
            assert not lock.locked() and array.flags.writeable
            await safepickle.dask.install(client)
            assert await client.submit(bool, lock)
            for options in ({"stall_warning": 0}, {"by_value": ["no_such_module"]}):
                try:
                    safepickle.dask.install(client, **options)
                except ValueError:
                    continue
                raise AssertionError(options)


asyncio.run(main())
