"""A signal's error comes out of a dump or a load, and what follows it is right."""

import contextlib
import io
import pickle
import random
import signal
import socket
import sys
import time
import tracemalloc
import types

import pytest

import safepickle
from safepickle.rebuild import tracking

every_pickler = pytest.mark.parametrize("make", [safepickle.Pickler, safepickle.DillPickler])
needs_timer = pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="needs a timer signal")


class Key:
    def __init__(self, name):
        self.name, self.peers = ("key", (name,)), set()
        self.peers.add(self)

    def __hash__(self):
        return hash(self.name)


class Failing(io.BytesIO):
    """A file whose next write raises, before or after its work."""

    when = None

    def write(self, data):
        when, self.when = self.when, None
        if when != "before":
            super().write(data)
        if when:
            raise KeyboardInterrupt


def records(file):
    reader = io.BytesIO(file.getvalue())
    unpickler, found = safepickle.Unpickler(reader), []
    while reader.tell() < len(file.getvalue()):
        found.append(unpickler.load())
    return found


@every_pickler
@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_random_streams_with_failed_writes_and_refusals(make, protocol):
    for seed in range(12):
        rng, file, expected = random.Random(seed), Failing(), []
        pickler = make(file, protocol)
        shared = [[n] for n in range(rng.choice([2, 600]))]
        pickler.dump(shared)
        for number in range(12):
            name = [number]
            record = [name, name, shared[1], rng.choice([None, Key(number)])]
            if rng.random() < 0.2:
                with socket.socket() as culprit, pytest.raises(safepickle.UnpicklableError):
                    pickler.dump([record, culprit])
            when = file.when = rng.choice([None, None, "before", "after"])
            with pytest.raises(KeyboardInterrupt) if when else contextlib.nullcontext():
                pickler.dump(record)
            expected += [] if when == "before" else [name]
        first, *rest = records(file)
        assert [record[0] for record in rest] == expected, seed
        for name, again, old, key in rest:
            assert name is again and old is first[1] and (key is None or key in key.peers), seed


@every_pickler
def test_nothing_is_written_after_part_of_a_record(make):
    file = Failing()
    pickler, file.when = make(file), "after"
    with pytest.raises(KeyboardInterrupt):
        pickler.dump([bytes(2 << 20), 1])
    with pytest.raises(pickle.PicklingError, match="part of a record"):
        pickler.dump(1)


@every_pickler
def test_a_record_that_needs_a_second_pass_does_not_copy_the_memo(make):
    pickler = make(io.BytesIO())
    pickler.dump([[n] for n in range(10_000)])
    pickler.dump(Key(0))
    tracemalloc.start()
    try:
        peaks = []
        for number in range(1, 6):
            tracemalloc.reset_peak()
            before = tracemalloc.get_traced_memory()[0]
            pickler.dump(Key(number))
            peaks.append(tracemalloc.get_traced_memory()[1] - before)
    finally:
        tracemalloc.stop()
    assert min(peaks) < 100_000  # the dict itself may grow during one of them


@contextlib.contextmanager
def raising(error):
    """Yields a list, which gains an item when the handler of SIGPROF has raised."""
    fired = []

    def handler(number, frame):
        if not fired:
            fired.append(error)
            raise error

    before = signal.signal(signal.SIGPROF, handler)
    try:
        yield fired
    finally:
        signal.signal(signal.SIGPROF, before)


@needs_timer
@pytest.mark.parametrize("error", [TimeoutError, ValueError])
@pytest.mark.parametrize("hook", ["__init_subclass__", "__new__"])
def test_a_load_raises_a_signals_error(hook, error, monkeypatch):
    armed = []

    def interrupted(cls, *_):
        if armed:
            signal.raise_signal(signal.SIGPROF)
        return object.__new__(cls) if hook == "__new__" else None

    library = types.ModuleType("library")
    monkeypatch.setitem(sys.modules, "library", library)
    library.Base = type("Base", (), {hook: interrupted, "__module__": "library"})
    obj = type("Mine", (library.Base,), {})()
    obj.value = 1
    key = tracking.key_of(type(obj))
    payload = safepickle.dumps(obj).replace(key.encode(), key[::-1].encode())  # as if from afar
    armed.append(True)
    with raising(error), pytest.raises(error):
        safepickle.loads(payload)


@needs_timer
@every_pickler
@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_seeded_interrupts_of_a_stream(make):
    rng, hits = random.Random(0), 0
    for _ in range(25):
        file, keys = io.BytesIO(), [Key(n) for n in range(20)]
        pickler = make(file)
        began = time.process_time()
        pickler.dump(keys[:10])
        span, error = time.process_time() - began, rng.choice([KeyboardInterrupt, TimeoutError])
        with raising(error) as fired:
            try:
                signal.setitimer(signal.ITIMER_PROF, 1e-5 + rng.random() * span)
                for key in keys:
                    pickler.dump([key])
                fired.append(None)
            except error:
                hits += 1
            signal.setitimer(signal.ITIMER_PROF, 0)
        pickler.dump([keys, keys])
        first, *_, (last, again) = records(file)
        assert last is again and last[:10] == first
        assert [key.name for key in last] == [key.name for key in keys]
        assert all(key in key.peers for key in last)
    assert hits
