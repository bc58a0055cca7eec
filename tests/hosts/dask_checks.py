"""What must hold on a patched cluster. Run as a script, so that these definitions go by value.

Usage: dask_checks.py local|commands S3_OPTIONS. Each check's outcome goes to outcomes.json.
"""

import contextlib
import ctypes
import json
import logging
import os
import socket
import sys
import threading
import time
import traceback

import clusters
import dask.array as da
import dask.dataframe as dd
import dill  # noqa: F401  (imported before the patch, for its side effects)
import numpy as np
import pandas as pd
import pytest
from distributed import Variable, get_worker, wait
from distributed.protocol import deserialize, serialize

import safepickle
import safepickle.dask

PATIENCE = 30


class Job:
    def __init__(self, value):
        self.value = value
        self.lock = threading.Lock()
        self.log = logging.Logger("job", logging.ERROR)


def assert_job(job, value):
    assert (type(job), job.value, job.log.level) == (Job, value, logging.ERROR)
    assert not job.lock.locked()


class Column:
    """It has a serializer of its own, and only that can take its socket apart."""

    def __init__(self, name, connected=False):
        self.name = name
        self.socket = socket.socket() if connected else None


def register_column():
    from distributed.protocol import dask_deserialize, dask_serialize

    dask_serialize.register(Column)(lambda column: ({"name": [column.name]}, []))
    dask_deserialize.register(Column)(lambda header, frames: Column(header["name"][0]))


def check_tasks_results_and_scattered_data(client):
    first, second = client.nthreads()
    scattered = client.scatter(Job(1), workers=[first])
    future = client.submit(lambda a, b: Job(a.value + b.value), scattered, Job(2), workers=[second])
    assert_job(future.result(PATIENCE), 3)


def check_an_exception_keeps_its_type_and_traceback(client):
    def fail():
        raise LookupError(Job(7))

    with pytest.raises(LookupError) as caught:
        client.submit(fail).result(PATIENCE)
    assert_job(caught.value.args[0], 7)
    assert caught.traceback[-1].name == "fail"


def check_spilled_data(client):
    def spill(dask_worker):
        while dask_worker.data.fast:
            assert dask_worker.data.evict() >= 0
        return len(dask_worker.data.disk)

    futures = [client.submit(Job, 4), client.submit(Column, np.int8(5))]
    wait(futures, PATIENCE)
    assert sum(client.run(spill).values()) >= 2
    job, column = client.gather(futures)
    assert_job(job, 4)
    assert type(column.name) is np.int8


def check_numpy_scalars(client):
    for name in (np.int64(3), np.float64(0.5), np.str_("a"), np.datetime64("2020-01-01")):
        column = client.submit(lambda c: c, client.scatter(Column(name), hash=False))
        received = column.result(PATIENCE).name
        assert type(received) is type(name) and received == name
    Variable("rows").set(np.int64(3))
    assert type(Variable("rows").get(PATIENCE)) is np.int64
    client.log_event("client", {"rows": [np.int64(3)]})
    assert client.get_events("client")[0][1] == {"rows": (3,)}
    client.submit(lambda: get_worker().log_event("task", np.float32(0.5))).result(PATIENCE)
    assert until(lambda: client.get_events("task"))[0][1] == 0.5


def check_a_custom_serializer_beside_a_lambda(client):
    column = Column("a", connected=True)
    with column.socket:
        assert client.submit(lambda c: c.name, column, pure=False).result(PATIENCE) == "a"


def check_arrays_are_not_copied(client):
    array = np.arange(1000)
    for value in (array, [Job(1), array], pd.DataFrame({"a": array}, copy=False)):
        header, frames = serialize(value)
        assert any(np.shares_memory(np.frombuffer(frame, "u1"), array) for frame in frames)
        assert type(deserialize(header, frames)) is type(value)


def check_a_refusal_at_submission(client):
    job = Job(1)
    with socket.socket() as job.value, pytest.raises(safepickle.UnpicklableError) as caught:
        client.submit(str, job)
    assert ".value" in caught.value.culprits[0].path
    assert "Could not serialize" not in str(caught.value)


def check_no_fault_leaves_the_client_waiting(client):
    class Unloadable:
        """It loads in all but the workers, or is dumped in the client alone."""

        def __init__(self, stage):
            self.stage, self.pid = stage, os.getpid()

        def __getstate__(self):
            if self.stage == "dump" and self.pid != os.getpid():
                raise OSError("not dumped")
            return vars(self)

        def __setstate__(self, state):
            from distributed import Worker

            if state["stage"] == "load" and Worker._instances:
                raise OSError("not loaded")
            vars(self).update(state, pid=None)

    workers = first, second = list(client.nthreads())
    for stage in ("dump", "load"):
        with pytest.raises(OSError, match=f"not {stage}ed"):
            client.submit(str, Unloadable(stage), pure=False).result(PATIENCE)
    stuck = client.submit(lambda: Job(socket.socket()), workers=[first])
    with pytest.raises(TypeError, match=r"\.value +socket"):
        stuck.result(PATIENCE)
    with pytest.raises(TypeError, match=r"\.value +socket"):
        client.submit(len, stuck, workers=[second]).result(PATIENCE)
    unloadable = client.submit(Unloadable, "load", workers=[first])
    with pytest.raises(OSError, match="not loaded"):
        client.submit(id, unloadable, workers=[second]).result(PATIENCE)
    assert list(client.nthreads()) == workers


def check_different_locks_make_different_tasks(client):
    assert client.submit(id, Job(1)).key != client.submit(id, Job(1)).key


def check_a_frame_takes_a_function_that_holds_a_lock(client):
    frame = dd.from_pandas(pd.DataFrame({"n": range(8)}), npartitions=2)

    def adding(job):
        return frame.map_partitions(lambda part: part + job.value)

    job = Job(1)
    assert adding(job)._name != adding(Job(1))._name
    if "dask.tokenize" in sys.modules:  # earlier releases make up a name, and do not raise
        assert adding(job)._name == adding(job)._name
    assert adding(job).n.sum().compute() == 36


def check_a_p2p_rechunk_of_objects(client):
    numbers = da.arange(16, chunks=4).reshape(4, 4)
    jobs = numbers.map_blocks(lambda block: np.frompyfunc(Job, 1, 1)(block), dtype=object)
    for number, job in enumerate(jobs.rechunk((4, 1), method="p2p").compute().flat):
        assert_job(job, number)


def check_a_shuffled_frame_is_written_to_the_store(client):
    options, url = json.loads(sys.argv[2]), f"s3://bucket/{sys.argv[1]}"

    def write(part, partition_info=None):
        with safepickle.local_path(
            f"{url}/{partition_info['number']}.parquet", "w", **options
        ) as p:
            part.to_parquet(p)
        return pd.Series([len(part)])

    frame = dd.from_pandas(pd.DataFrame({"key": np.arange(100) % 7, "n": range(100)}), 4)
    shuffled = frame.shuffle("key", shuffle_method="p2p")
    assert shuffled.map_partitions(write, meta=(None, int)).sum().compute() == 100
    with safepickle.local_path(url, "r", **options) as folder:
        assert sorted(pd.read_parquet(folder).n) == list(range(100))


def training_data():
    features = np.random.default_rng(0).normal(size=(400, 3))
    target = 2 * features[:, 0] + features[:, 1]
    return da.from_array(features, chunks=(100, 3)), da.from_array(target, chunks=100), target


def squared_error():
    job = Job(1.0)

    def objective(truth, prediction):
        with job.lock:
            job.log.debug("one round")
            return job.value * (prediction - truth), np.ones_like(truth)

    return objective


def check_xgboost(client):
    import xgboost.dask
    from xgboost.collective import Config

    features, labels, target = training_data()
    model = xgboost.dask.DaskXGBRegressor(
        n_estimators=15, objective=squared_error(), coll_cfg=Config(tracker_host_ip="127.0.0.1")
    )
    prediction = model.fit(features, labels).predict(features).compute()
    assert np.mean((prediction - target) ** 2) < 0.1 * target.var()


def check_lightgbm(client):
    import lightgbm.dask

    features, labels, target = training_data()
    with contextlib.ExitStack() as probes:
        ports = [probes.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(2)]
        machines = ",".join(f"127.0.0.1:{port.getsockname()[1]}" for port in ports)
    model = lightgbm.dask.DaskLGBMRegressor(
        n_estimators=40, objective=squared_error(), machines=machines, verbose=-1
    )
    prediction = model.fit(features, labels).predict(features).compute()
    assert np.mean((prediction - target) ** 2) < 0.1 * target.var()


def check_a_stalled_task_shows_its_stack(client):
    def stuck_in_c():
        end = time.monotonic() + 3
        while time.monotonic() < end:  # the signal interrupts the call
            ctypes.PyDLL(None).sleep(3)  # this keeps the GIL

    records = []
    handler = logging.Handler()
    handler.emit = records.append
    logging.getLogger("safepickle").addHandler(handler)
    safepickle.dask.install(client, stall_warning=0.5)
    client.submit(abs, 1).result(PATIENCE)
    client.submit(stuck_in_c).result(PATIENCE)
    safepickle.dask.install(client)
    reports = until(
        lambda: [r.getMessage() for r in records if "task stuck_in_c" in r.getMessage()]
    )
    assert len(reports) == 1 and " in stuck_in_c\n" in reports[0]


def check_the_users_package_goes_by_value(client):
    os.mkdir("shop")
    sources = {
        "__init__": "",
        "rates": "TAX = 2\nclass Bill:\n    pass",
        "totals": "from . import rates\ndef total(n):\n    return n * rates.TAX, rates.Bill()",
    }
    for name, source in sources.items():
        with open(f"shop/{name}.py", "w") as file:
            file.write(source)
    sys.path.append(os.getcwd())
    from shop import rates, totals

    with pytest.raises(Exception, match=r"shop|deserialization"):
        client.submit(totals.total, 1).result(PATIENCE)
    safepickle.dask.install(client, by_value="local")
    amount, bill = client.submit(totals.total, 3).result(PATIENCE)
    assert amount == 6 and type(bill) is rates.Bill


def check_restarted_workers(client):
    client.restart()
    assert_job(client.submit(Job, 5).result(PATIENCE), 5)


def until(answer):
    deadline = time.monotonic() + PATIENCE
    while not (found := answer()) and time.monotonic() < deadline:
        time.sleep(0.05)
    return found


def main(stack):
    if (store := json.loads(sys.argv[2])) is None:  # moto is not installed
        del globals()["check_a_shuffled_frame_is_written_to_the_store"]
    else:
        endpoint = str(store.get("endpoint_url"))
        assert endpoint.startswith("http://127.0.0.1:"), "the store must be on loopback"
    if sys.argv[1] == "local":
        safepickle.patch()
        client = stack.enter_context(clusters.local())
    else:
        stack.scheduler()
        stack.worker()
        client = stack.client(1)
        safepickle.dask.install(client)
        stack.worker()  # it joins later
        client.wait_for_workers(2, timeout=60)
    register_column()
    client.run(register_column)
    outcomes = {}
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            try:
                outcomes[name] = check(client)
            except (Exception, pytest.fail.Exception):
                outcomes[name] = traceback.format_exc()
    with open("outcomes.json", "w") as file:
        json.dump(outcomes, file)


if __name__ == "__main__":
    with clusters.Commands() as stack:
        main(stack)
