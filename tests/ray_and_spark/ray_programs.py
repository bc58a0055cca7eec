"""Ordinary Ray programs. `ray_checks.py` runs them with the patch and without."""

import collections
import dataclasses
import enum
import gc
import itertools
import logging
import os
import random
import sys
import threading
import time
import weakref

import numpy as np
import pandas as pd
import pyarrow as pa
import ray
from programs import corrected, error_of, patch_if_asked, printed, run_all, same
from starting import start_ray

Point = collections.namedtuple("Point", "x y")
Colour = enum.Enum("Colour", "RED BLUE")
calls = []


@dataclasses.dataclass
class Box:
    value: object


class Job:
    def __init__(self):
        self.log, self.lock = logging.Logger("job", logging.ERROR), threading.Lock()

    def level(self):
        with self.lock:
            return self.log.level


class ShardError(Exception):
    def __init__(self, *, shard):
        super().__init__(f"shard {shard}")
        self.shard = shard


class Counter:
    step = 1

    def __init__(self, start=0):
        self.count = start

    def add(self):
        self.count += self.step
        return self.count

    def call(self, function, *arguments):
        return function(*arguments)


class Tagged(np.ndarray):
    pass


def get(reference):
    return ray.get(reference, timeout=60)


def call(function, *arguments, **options):
    return get(ray.remote(function).options(**options).remote(*arguments))


def echo(value):
    return call(lambda value: value, value)


@same
def values_come_home():
    values = [Point(1, 2), Colour.RED, Box([1]), {1}, b"x", 2**70, np.float32(1), range(3)]
    back = echo(values)
    return back, [type(a) is type(b) for a, b in zip(values, back, strict=True)]


@same
def a_class_is_one_class_in_a_task():
    return call(lambda box, boxes: (type(box) is Box, type(get(boxes[0])) is Box), Box(1), [put()])


def put():
    return ray.put(Box(2))


@same
def globals_are_copied_at_the_first_call():
    task = ray.remote(lambda: len(calls))
    before = get(task.remote())
    calls.append(1)
    return before, get(task.remote()), call(lambda: len(calls))


@same
def a_classs_data_is_set_anew_at_each_load():
    class Tally:
        counts, large, ids = collections.Counter(), [0] * 5000, itertools.count()
        box, rng = Box(0), random.Random(1)

        def step(self):
            self.counts["a"] += 1
            self.large[0] += 1
            self.box.value += 1
            return (
                self.counts["a"],
                self.large[0],
                self.box.value,
                next(self.ids),
                self.rng.random(),
            )

    actor = ray.remote(Counter).remote()
    return [get(actor.call.remote(Tally.step, Tally())) for _ in range(3)]


@corrected([1, 2])
def a_classs_lock_is_not_replaced():
    class Guarded:
        lock = threading.Lock()

        def step(self):
            seen = vars(threading.current_thread()).setdefault("locks", [])
            seen.append(self.lock)
            return sum(lock is self.lock for lock in seen)

    actor = ray.remote(Counter).remote()
    return [get(actor.call.remote(Guarded.step, Guarded())) for _ in range(2)]


@same
def actors_keep_state_and_handles_travel():
    counter = ray.remote(Counter).remote(10)
    through = call(lambda box: get(box.value.add.remote()), Box(counter))
    captured = call(lambda: get(counter.add.remote()))
    return through, captured, get(echo([counter])[0].add.remote())


@same
def actors_inherit_wait_and_restart():
    @ray.remote(max_restarts=1, max_task_retries=-1)
    class Doubler(Counter):
        step = 2

        async def add(self):
            return super().add()

    actor = Doubler.options(name="doubler").remote()
    counts = [get(ray.get_actor("doubler").add.remote()) for _ in range(2)]
    first = get(actor.call.remote(os.getpid))
    ray.kill(actor, no_restart=False)
    while get(actor.call.remote(os.getpid)) == first:
        time.sleep(0.1)
    return counts, get(actor.add.remote())


@same
def an_actor_ends_with_its_last_handle():
    actor = ray.remote(Counter).options(name="brief").remote()
    outer = ray.put(Box(actor))
    get(actor.add.remote())
    del actor
    count = get(get(outer).value.add.remote())
    del outer
    gc.collect()
    return count, eventually(lambda: "brief" not in ray.util.list_named_actors())


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.05)
    return condition()


def is_counted(name):
    return name.encode() in ray._private.worker.global_worker.core_worker.get_all_reference_counts()


@same
def references_are_counted_and_let_go_without_the_collector():
    gc.disable()
    try:
        inner = ray.put(np.arange(100_000))
        name, box = inner.hex(), Box(inner)
        watcher, outer = weakref.ref(box), ray.put(box)
        del inner, box
        seen = [watcher() is None, is_counted(name), call(lambda b: int(get(b.value)[-1]), outer)]
        del outer
        return seen, eventually(lambda: not is_counted(name))
    finally:
        gc.enable()


@same
def a_refused_value_keeps_no_reference():
    inner = ray.put(1)
    name, kind = inner.hex(), isinstance(error_of(put_with_a_generator(inner)), TypeError)
    del inner
    gc.collect()
    return kind, eventually(lambda: not is_counted(name))


def put_with_a_generator(value):
    return lambda: ray.put([value, (n for n in ())])


@same
def arrays_are_shared_or_writable_as_before():
    square = np.arange(40_000.0).reshape(200, 200)
    frozen = square.copy()
    frozen.flags.writeable = False
    arrays = {
        "large": square,
        "small": np.arange(3),
        "frozen": frozen,
        "fortran": square.T,
        "strided": square[::2, ::2],
        "swapped": square.astype(">f8"),
        "dates": np.arange(20_000).astype("M8[s]"),
        "text": np.array(["ab"] * 20_000),
        "objects": np.array([None] * 10),
        "subclass": square.view(Tagged),
        "records": np.rec.fromarrays([square[0], square[1]]),
        "masked": np.ma.masked_less(square, 5),
    }
    reference = ray.put(arrays)
    first, second, again = get(reference), get(reference), echo(reference)
    first["masked"][-1, -1] = second["masked"][-1, -1] = arrays["masked"][-1, -1] = np.ma.masked
    return {
        name: (
            type(array).__name__,
            array.flags.writeable,
            again[name].flags.writeable,
            np.shares_memory(array, second[name]),
            array.tolist() == arrays[name].tolist(),
        )
        for name, array in first.items()
    }


@same
def frames_and_tables():
    frame = pd.DataFrame({"n": range(20_000), "day": pd.Timestamp(0), "kind": "a"})
    table = pa.table({"n": range(100_000)}).slice(5, 3)
    reference = ray.put([frame, table])
    (first, rows), (second, _) = get(reference), get(reference)
    shared = np.shares_memory(first["n"].to_numpy(), second["n"].to_numpy())
    # Ray's own reducer leaves out what a slice does not show.
    return first.equals(frame), shared, rows.to_pydict(), rows.get_total_buffer_size()


@same
def registered_serializers_win_and_run_once():
    class Coded(Job):
        pass

    seen = []
    ray.util.register_serializer(Coded, serializer=lambda _: seen.append(1), deserializer=str)
    coded = get(ray.put([Coded()]))
    ray.util.deregister_serializer(Coded)
    return coded, seen


@same
def errors_keep_their_types_and_are_retried():
    def fail(kind):
        raise kind("no")

    class LocalError(ValueError):
        pass

    errors = [error_of(lambda k=kind: call(fail, k)) for kind in (KeyError, OSError, LocalError)]
    nested = error_of(lambda: call(lambda: call(fail, LocalError)))
    counter = ray.remote(Counter).remote()

    def flaky():
        return fail(LocalError) if get(counter.add.remote()) < 3 else "done"

    return (
        [(type(error).__name__, error.cause.args) for error in (*errors, nested)],
        isinstance(nested, LocalError),
        call(flaky, retry_exceptions=[LocalError]),
    )


@same
def an_actor_that_fails_to_start():
    @ray.remote
    class Broken(Counter):
        def __init__(self):
            raise KeyError("setting")

    error = error_of(lambda: get(Broken.remote().add.remote()))
    return type(error).__name__, "KeyError: 'setting'" in str(error)


@same
def generators_and_several_returns():
    @ray.remote
    def boxes():
        yield from (Box(n) for n in range(2))

    pair = ray.remote(num_returns=2)(lambda: (Box(1), Point(1, 2))).remote()
    return [get(reference) for reference in boxes.remote()], get(pair)


@same
def rays_utilities():
    from ray.dag import InputNode
    from ray.util.queue import Queue

    boxes = Queue()
    boxes.put(Box(1))
    with InputNode() as given:
        graph = ray.remote(lambda a, b: Box(a.value + b.value)).bind(given, Box(2))
    return call(lambda: boxes.get()), get(graph.execute(Box(1))) == Box(3)


@same
def a_module_on_rays_own_list_goes_by_value():
    module = type(sys)("only_in_the_driver")
    sys.modules[module.__name__] = module
    exec("def twice(n): return 2 * n", vars(module))
    ray.cloudpickle.register_pickle_by_value(module)
    try:
        return call(module.twice, 4)
    finally:
        ray.cloudpickle.unregister_pickle_by_value(module)


@corrected([logging.ERROR] * 5)
def locks_and_loggers_travel():
    job = Job()
    actor = ray.remote(Counter).remote()
    return [
        call(lambda: job.level()),
        call(Job.level, job),
        call(lambda: Job()).level(),
        get(actor.call.remote(Job)).level(),
        nested_job(),
    ]


def nested_job():
    """A worker exports this function, for a worker that starts only now."""
    return call(lambda: call(lambda: Job(), runtime_env={"env_vars": {"NEW": "1"}}).level())


@corrected((3, "KeyError('k')"))
def an_error_keeps_its_cause():
    def fail():
        raise ShardError(shard=3) from KeyError("k")

    error = error_of(lambda: call(fail))
    return error.shard, repr(error.cause.__cause__)


@corrected([True] * 4)
def refusals_have_the_path():
    feed = {"feed": (n for n in ())}
    attempts = [
        lambda: ray.put(feed),
        lambda: echo(feed),
        lambda: call(lambda: feed),
        lambda: call(lambda: {"feed": (n for n in ())}),
    ]
    return ["['feed']" in printed(error_of(attempt)) for attempt in attempts]


@corrected((["reduced"], True))
def our_registered_reducers_reach_workers():
    import safepickle

    class Stream:
        def __init__(self):
            self.lines = (n for n in ())

    actor = ray.remote(Counter).remote()
    get(actor.add.remote())
    safepickle.register(Stream, lambda stream: (list, (["reduced"],)))
    try:
        reduced = call(lambda: Stream())
    finally:
        safepickle.unregister(Stream)
    return reduced, ".lines" in printed(error_of(lambda: call(lambda: Stream())))


@corrected(True)
def workers_use_their_own_safepickle_or_else_the_drivers():
    file = call(lambda: sys.modules["safepickle"].__file__)
    return ("/safepickle-" in file) == ("WORKERS_ARE_BARE" in os.environ)


@corrected([True, True])
def map_batches_with_a_fitted_model():
    from sklearn.linear_model import LinearRegression

    inputs = np.random.default_rng(0).normal(size=(400, 3))
    model = LinearRegression().fit(inputs, inputs @ [1, 2, 3])
    model.job = Job()

    def predict(batch, model=model):
        return {"id": batch["id"], "y": model.predict(inputs[batch["id"]]) + model.job.level()}

    class Predictor:
        def __init__(self, model):
            self.model = model

        def __call__(self, batch):
            return predict(batch, self.model)

    rows = ray.data.range(400, override_num_blocks=4)
    pool = {"compute": ray.data.ActorPoolStrategy(size=1), "fn_constructor_args": [model]}
    alone = predict({"id": np.arange(400)})["y"]
    return [
        np.allclose(mapped.to_pandas().sort_values("id")["y"], alone, rtol=1e-12)
        for mapped in (rows.map_batches(predict), rows.map_batches(Predictor, **pool))
    ]


@same
def ray_data_keeps_objects():
    rows = ray.data.from_items([{"k": n % 2, "n": n, "box": Box(n)} for n in range(6)])
    boxes = sorted(row["box"].value for row in rows.map(lambda row: row).take_all())
    return boxes, rows.filter(lambda row: row["k"]).count()


if __name__ == "__main__":
    patch_if_asked("ray")
    with start_ray():
        run_all()
