"""A signal's error comes out of a dump or a load, and what follows it is right."""

import contextlib
import io
import pickle
import random
import signal
import socket
import sys
import tracemalloc
import types
from unittest import mock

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


def steps_of(work, signal_at):
    """Count the calls in `work`, which is where Python runs handlers, and signal at one of them.

    A timer would not do: it fires on the kernel's tick, and the work may fit between two.
    """
    steps = 0

    def step(frame, event, arg):
        nonlocal steps
        if event in ("call", "c_return"):
            steps += 1
            if steps == signal_at:
                signal.raise_signal(signal.SIGPROF)

    sys.setprofile(step)
    try:
        work()
    finally:
        sys.setprofile(None)
    return steps


def interrupt_a_stream(make, error, signal_at=None):
    """Check what the stream holds afterwards. Gives its steps, or None if `error` came out."""
    file, keys, dropped = io.BytesIO(), [Key(n) for n in range(4)], []
    pickler = make(file)
    pickler.dump(keys[:2])
    # Python itself drops what a finalizer raises.
    with raising(error) as fired, mock.patch.object(sys, "unraisablehook", dropped.append):
        try:
            steps = steps_of(lambda: [pickler.dump([key]) for key in keys[1:3]], signal_at)
            assert dropped or not fired, f"swallowed at step {signal_at}"
        except error:
            steps = None
    pickler.dump([keys, keys])
    first, *_, (last, again) = records(file)
    assert last is again and last[:2] == first
    assert [key.name for key in last] == [key.name for key in keys]
    assert all(key in key.peers for key in last)
    return steps


@needs_timer
@every_pickler
@pytest.mark.parametrize("error", [KeyboardInterrupt, TimeoutError])
def test_a_stream_is_right_wherever_a_signal_arrives(make, error):
    steps = min(interrupt_a_stream(make, error) for _ in range(2))  # the first fills caches
    moments = random.Random(0).sample(range(1, steps), 100)
    outcomes = [interrupt_a_stream(make, error, moment) for moment in moments]
    assert outcomes.count(None) > len(moments) // 2
