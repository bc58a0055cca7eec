"""Large buffers, with shared memory and without, and the frames that carry them."""

import os
import random
import socket

import pytest
from pool import chores
from pool.chores import echo

from safepickle import Pool
from safepickle.dumping.context import DumpContext
from safepickle.pool.transport import payloads
from safepickle.pool.transport.channel import Channel
from safepickle.pool.transport.payloads import Payload

np = pytest.importorskip("numpy")


@pytest.fixture(params=[payloads.SHARED_MEMORY, os.devnull], ids=["shared memory", "pipe"])
def carrier(request, monkeypatch):
    monkeypatch.setattr(payloads, "SHARED_MEMORY", request.param)
    with Pool(1, setattr, (payloads, "SHARED_MEMORY", request.param)) as pool:
        yield pool


def test_arrays_keep_their_values_order_and_writable_flag(carrier):
    for size in (10, 20_001, 1_000_001):
        frozen = np.arange(size)
        frozen.flags.writeable = False
        arrays = [np.arange(size, dtype="i1"), frozen, np.ones((size, 2), order="F")]
        describe = lambda a: (a.flags.writeable, a.flags.f_contiguous, a.flags.aligned)  # noqa: E731
        there, back = carrier.apply(lambda arrays: (list(map(describe, arrays)), arrays), (arrays,))  # noqa: B023
        assert there == list(map(describe, back)) == list(map(describe, arrays))
        assert all(map(np.array_equal, arrays, back))


def test_large_bytes_and_text(carrier):
    values = [os.urandom(3 << 20), bytearray(os.urandom(3 << 20)), "é" * (2 << 20)]
    back = carrier.map(echo, values, 1)
    assert (back, list(map(type, back))) == (values, [bytes, bytearray, str])


def test_each_side_changes_only_its_own_array(carrier):
    array = np.zeros(1_000_000)
    result = carrier.apply_async(lambda a: np.add(a, 1, out=a), (array,))
    array[0] = 5  # after the call, and so unseen
    assert (result.get().sum(), array.sum()) == (1_000_000, 5)


def test_a_worker_may_keep_many_arguments(carrier):
    count = lambda: len(os.listdir("/dev/fd"))  # noqa: E731
    for number in range(80):
        carrier.apply(chores.keep, (np.full(140_000, number),))
    assert carrier.apply(count) < 60
    assert carrier.apply(lambda: [int(array[-1]) for array in chores.kept]) == list(range(80))


def test_shared_memory_is_used_until_it_runs_short():
    resource = pytest.importorskip("resource")
    if not os.path.isdir(payloads.SHARED_MEMORY):
        pytest.skip("no shared memory here")

    def pack_large():
        payload = payloads.pack(np.ones(1_000_000), DumpContext())
        return payload.segment is not None, payload.load().sum()

    with Pool(1) as pool:
        assert pool.apply(pack_large) == (True, 1_000_000)
        pool.apply(resource.setrlimit, (resource.RLIMIT_FSIZE, (2 << 20, 2 << 20)))
        assert pool.apply(pack_large) == (False, 1_000_000)
        assert pool.apply(np.ones, (1_000_000,)).sum() == 1_000_000


def test_frames_of_any_size_arrive_whole_and_in_order():
    dice = random.Random(1)
    sizes = [dice.choice([0, 9, 5000, 131_000, 140_000]) + dice.randrange(99) for _ in range(300)]
    sent = [
        (3, number, b"m" * (size % 7), dice.randbytes(size)) for number, size in enumerate(sizes)
    ]
    near, far = socket.socketpair()
    with near, far:
        near.setblocking(False)
        writer, reader, received = Channel(near), Channel(far), []
        for *head, data in sent:
            writer.put(*head, Payload(data))
        while len(received) < len(sent):
            writer.flush()
            received += reader.receive()
    assert [(*head, bytes(payload.data)) for *head, payload in received] == sent
