"""dill and cloudpickle under the patch."""

import collections
import io
import logging
import pickle
import socket
import sys
import threading

import cloudpickle
import pytest
from support import read_program, run_script

import safepickle
from safepickle.imports import import_quietly

dill = import_quietly("dill")
needs_working_dill = pytest.mark.skipif(
    sys.version_info >= (3, 15), reason="unpatched dill cannot pickle a function here"
)


@pytest.fixture(params=[dill, cloudpickle], ids=["dill", "cloudpickle"])
def host(request):
    with safepickle.patch(request.param.__name__):
        yield request.param


class Point:
    pass


def test_the_reducers_are_used(host):
    lock = threading.Lock()
    with lock:
        logger, copy = host.loads(host.dumps([logging.Logger("own", logging.ERROR), lock]))
    assert logger.level == logging.ERROR and not copy.locked()


def test_depth_is_no_limit(host):
    nest = []
    for _ in range(20_000):
        nest = [nest]
    nest, depth = pickle.loads(host.dumps(nest)), 0
    while nest:
        nest, depth = nest[0], depth + 1
    assert depth == 20_000


def test_a_refusal_has_the_path_and_writes_nothing(host):
    file = io.BytesIO()
    with socket.socket() as sock, pytest.raises(TypeError, match=r"\['db'\]\[1\]"):
        host.dump({"db": [bytes(200_000), sock]}, file)
    assert not file.getvalue()


def test_dumps_on_one_pickler_share_its_memo(host):
    file, shared = io.BytesIO(), [threading.Lock()]
    pickler = host.Pickler(file)
    pickler.dump(shared)
    pickler.dump([shared])
    end = file.tell()
    pickler.clear_memo()
    pickler.dump(shared)
    unpickler = pickle.Unpickler(io.BytesIO(file.getvalue()))
    assert unpickler.load() is unpickler.load()[0]
    assert not pickle.loads(file.getvalue()[end:])[0].locked()


def test_buffers_go_out_of_band_once(host):
    buffers = []
    value = [pickle.PickleBuffer(b"abc"), threading.Lock()]
    payload = host.dumps(value, protocol=5, buffer_callback=buffers.append)
    assert len(buffers) == 1
    assert bytes(pickle.loads(payload, buffers=buffers)[0]) == b"abc"


def test_buffers_that_went_out_of_band_are_not_handed_over_again(host):
    buffers = []
    value = [pickle.PickleBuffer(b"abc"), logging.Logger("own"), pickle.PickleBuffer(b"de")]
    payload = host.dumps(value, protocol=5, buffer_callback=buffers.append)
    first, _, last = pickle.loads(payload, buffers=buffers)
    assert (bytes(first), bytes(last), len(buffers)) == (b"abc", b"de", 2)


def test_a_later_dump_of_one_pickler_is_helped_too(host):
    file, shared = io.BytesIO(), [1]
    pickler = host.Pickler(file)
    pickler.dump(shared)
    pickler.dump([shared, logging.Logger("own", logging.ERROR), threading.RLock()])
    unpickler = pickle.Unpickler(io.BytesIO(file.getvalue()))
    first, (again, logger, lock) = unpickler.load(), unpickler.load()
    assert first is again and logger.level == logging.ERROR and lock.acquire(False)


def test_a_pickler_outlives_the_patch():
    file = io.BytesIO()
    with safepickle.patch("cloudpickle"):
        pickler = cloudpickle.Pickler(file)
    pickler.dump([1])
    assert pickle.loads(file.getvalue()) == [1]


def test_an_instances_own_hooks_keep_their_effect(host):
    class Unpickler(pickle.Unpickler):
        def persistent_load(self, name):
            return name

    file = io.BytesIO()
    pickler = host.Pickler(file)
    pickler.persistent_id = lambda obj: "named" if type(obj) is Point else None
    pickler.dump([Point()])
    assert Unpickler(io.BytesIO(file.getvalue())).load() == ["named"]


@needs_working_dill
@pytest.mark.parametrize("library", [dill, cloudpickle], ids=["dill", "cloudpickle"])
def test_a_subclass_keeps_its_output(library):
    class Hasher(library.Pickler):
        pass

    value = lambda n: n + 1, collections.Counter("ab"), logging.getLogger("known")

    def dumped():
        file = io.BytesIO()
        Hasher(file).dump(value)
        return file.getvalue()

    before = dumped()
    with safepickle.patch("dill", "cloudpickle"):
        assert dumped() == before


@needs_working_dill
def test_what_programs_rely_on_dill_for(tmp_path):
    script = read_program(__file__, "dill_features")
    run_script(script, tmp_path)


@needs_working_dill
def test_a_dill_session_with_a_logger(tmp_path):
    script = """
    import logging
    import dill, safepickle.auto

    log = logging.Logger("own", logging.ERROR)
    log.addHandler(logging.FileHandler("run.log", "w"))
    log.error("kept")
    SCALE = 3

    def scaled(n):
        return n * SCALE

    dill.dump_module("session.pkl")
    """
    run_script(script, tmp_path)
    script = """
    import dill
    dill.load_module("session.pkl")
    SCALE = 4
    assert scaled(2) == 8 and log.level == 40 and open("run.log").read() == "kept\\n"
    """
    run_script(script, tmp_path, name="later.py")
