"""The host writes each payload, and we step in only for single objects."""

import collections
import dataclasses
import datetime
import enum
import functools
import gc
import importlib.util
import io
import logging
import multiprocessing.reduction
import operator
import pathlib
import pickle
import shelve
import sys
import threading
import warnings
import weakref

import cloudpickle
import pytest
from support import DILL_WORKS, run_python, run_script

import safepickle
from safepickle.imports import import_quietly

dill = import_quietly("dill")
multiprocess = import_quietly("multiprocess.reduction")


def shelved(obj):
    values = {}
    shelve.Shelf(values)["key"] = obj
    return values[b"key"]


DUMPS = {
    "cloudpickle": cloudpickle.dumps,
    "dill": dill.dumps,
    "multiprocessing": lambda obj: bytes(multiprocessing.reduction.ForkingPickler.dumps(obj)),
    "multiprocess": lambda obj: bytes(multiprocess.ForkingPickler.dumps(obj)),
    "shelve": shelved,
}


@pytest.fixture(params=DUMPS)
def dumps(request):
    if request.param in ("dill", "multiprocess") and not DILL_WORKS:
        pytest.skip("unpatched dill fails on this Python")
    return DUMPS[request.param]


@dataclasses.dataclass
class Config:
    path: pathlib.Path
    day: datetime.date


class Colour(enum.Enum):
    RED = 1


class Failed(Exception):
    pass


class Table(dict):
    pass


class Counted:
    calls = 0

    def __getstate__(self):
        Counted.calls += 1
        return {"rows": [1]}


def caught(error):
    try:
        try:
            raise KeyError(bytes(1000))
        except KeyError:
            raise error from None
    except Exception as raised:
        return raised


def ordinary_values():
    yield from ((7, [1.5, "done"]), operator.neg, ValueError("row", 7), caught(Failed("row")))
    yield Config(pathlib.Path("data"), datetime.date(2030, 1, 1)), Colour.RED, Table(a=1)
    yield functools.partial(caught, error=None), Counted(), collections.deque([1]), object()
    yield logging.getLogger("known"), Counted().__getstate__, bytes(100_000)
    try:
        import numpy as np
    except ImportError:
        return
    yield [{"ids": np.arange(3), "label": np.int64(1)}, np.ones((200, 200)).T]


def test_what_needs_no_correction_has_the_hosts_bytes(dumps):
    values = list(ordinary_values())
    dumps(values)  # tblib, which dask installs, writes an error otherwise from its second dump on
    stock = [dumps(value) for value in values]
    with safepickle.patch():
        assert [dumps(value) for value in values] == stock


@pytest.mark.parametrize("beside", [None, threading.Lock(), logging.Logger("own")])
def test_nothing_is_kept_alive_and_a_hook_runs_once(dumps, beside):
    with safepickle.patch():
        dumps([Counted(), beside])  # the first dump loads the reducers
        obj, Counted.calls = Counted(), 0
        alive = weakref.ref(obj)
        gc.disable()
        try:
            dumps([obj, beside])
            del obj
            # A pickler written in Python may be a cycle by itself.
            assert alive() is None or dumps in (DUMPS["dill"], DUMPS["multiprocess"])
        finally:
            gc.enable()
    assert Counted.calls == 1


def test_no_piece_of_a_payload_waits_for_a_collection(dumps):
    @dataclasses.dataclass
    class Frame:
        pixels: bytes

    pixels = bytes(1 << 20)
    holders = sys.getrefcount(pixels)
    gc.disable()
    try:
        with safepickle.patch():
            dumps([pixels, Frame(b""), Client()])
        assert sys.getrefcount(pixels) == holders
    finally:
        gc.enable()


def test_a_class_is_not_kept_alive():
    made = type("Made", (), {})
    alive = weakref.ref(made)
    with safepickle.patch():
        cloudpickle.dumps(made())
    del made
    gc.collect()
    assert alive() is None


class Faulty:
    def __init__(self, error):
        self.error, self.calls = error, 0

    def __getstate__(self):
        self.calls += 1
        raise self.error


@pytest.mark.parametrize("kind", [ValueError, TypeError, pickle.PicklingError])
@pytest.mark.parametrize("beside", [None, logging.Logger("own")])
def test_a_hooks_own_error_reaches_the_caller(dumps, kind, beside):
    faulty = Faulty(kind("bad row"))
    with safepickle.patch(), pytest.raises(kind) as raised:
        dumps([beside, faulty])
    assert raised.value is faulty.error and faulty.calls == 1 and str(raised.value) == "bad row"


class Refused(Exception):
    def __init__(self, status, url):
        super().__init__(f"{status} from {url}")
        self.status = status


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __getattr__(self, name):
        return getattr(self.inner, name)


class Talkative(Wrapper):
    """While it is empty, each of its lookups fails in two ways that ask again."""

    def __getattr__(self, name):
        try:
            return getattr(self.inner, name)
        except RuntimeError:
            raise AttributeError(f"{self.inner} has no {name}") from None


class Sized:
    def __new__(cls, size):
        return super().__new__(cls)

    def __init__(self, size):
        self.size = size


class Grouped(collections.defaultdict):
    def __init__(self, title):
        super().__init__(list)
        self.title = title


class Base:
    def name(self):
        return "base"


class Derived(Base):
    def name(self):
        return "derived"


def chained():
    error = ValueError("row")
    error.__cause__ = KeyError("column")
    return error


def held():
    lock = threading.Lock()
    lock.acquire()
    return lock


CORRECTED = {
    "logger": (lambda: logging.Logger("own", 40), lambda log: log.level == 40),
    "held lock": (held, lambda lock: not lock.locked()),
    "RLock": (threading.RLock, lambda lock: lock.acquire(False)),
    "constructor": (lambda: Refused(404, "u"), lambda e: (str(e), e.status) == ("404 from u", 404)),
    "cause": (chained, lambda error: error.__cause__.args == ("column",)),
    "method": (lambda: super(Derived, Derived()).name, lambda method: method() == "base"),
    "sentinel": (lambda: functools._NOT_FOUND, lambda found: found is functools._NOT_FOUND),
    "__getattr__": (lambda: Wrapper("ab"), lambda wrapper: wrapper.upper() == "AB"),
    "endless": (lambda: Talkative("ab"), lambda wrapper: wrapper.upper() == "AB"),
    "__new__": (lambda: Sized(3), lambda sized: sized.size == 3),
    "subclass": (lambda: Grouped("t"), lambda grouped: (grouped.title, grouped[1]) == ("t", [])),
}


@pytest.mark.parametrize("name", CORRECTED)
def test_corrections(dumps, name):
    make, check = CORRECTED[name]
    with safepickle.patch():
        assert check(dill.loads(dumps([make()]))[0])


class Client:
    def __reduce__(self):
        return type(self), ()


class SignedIn(Client):
    pass


def test_what_the_users_own_base_leaves_out_stays_out(dumps):
    client = SignedIn()
    client.token = "secret"
    with safepickle.patch():
        assert b"secret" not in dumps([client, threading.Lock()])


@pytest.mark.parametrize("make", [chained, threading.Event, lambda: logging.Logger("own")])
def test_a_file_that_nobody_closes_is_flushed_at_once(tmp_path, make):
    path = tmp_path / "payload"
    gc.disable()
    try:
        with safepickle.patch(), warnings.catch_warnings():
            warnings.simplefilter("ignore", ResourceWarning)
            cloudpickle.dump(make(), path.open("wb"))
        assert type(pickle.loads(path.read_bytes())) is type(make())
    finally:
        gc.enable()


@pytest.mark.skipif(not DILL_WORKS, reason="unpatched dill fails on this Python")
def test_dill_empties_no_file_whatever_is_beside_it(tmp_path):
    script = """
    import os, threading, dill, safepickle.auto
    with open("log", "w") as log:
        print("kept", file=log, flush=True)
        payload = dill.dumps({"log": log, "uploader": threading.Thread()})
    with dill.loads(payload)["log"] as copy:
        print("added", file=copy)
    print(open("log").read().split())
    os.remove("log")
    dill.loads(payload)["log"].close()
    print(os.path.getsize("log"))
    """
    assert run_script(script, tmp_path) == "['kept', 'added']\n0\n"


def test_a_class_that_is_new_to_the_loader_gets_the_payloads_methods(tmp_path):
    script = """if True:
    import sys, typing, cloudpickle, pathlib, safepickle.auto
    path = pathlib.Path("payload")
    if not path.exists():
        class Span(typing.NamedTuple):
            start: int
        path.write_bytes(cloudpickle.dumps(Span(1)))
    print(cloudpickle.loads(path.read_bytes())._replace(start=2))
    """
    assert [run_script(script, tmp_path) for _ in range(2)] == ["Span(start=2)\n"] * 2


def test_a_class_that_comes_home_keeps_its_lock():
    class Counter:
        lock, count = threading.Lock(), 0

    lock = Counter.lock
    with safepickle.patch():
        payload = cloudpickle.dumps(Counter)
        Counter.count = 1
        assert cloudpickle.loads(payload) is Counter
    assert Counter.lock is lock and Counter.count == 0


def test_a_round_trip_settles_the_next_dump_as_dasks_tokens_need():
    class Base:
        __slots__ = ("x",)

    class Point(Base):
        def __init__(self):
            self.x = self.y = 1

    point, payloads = Point(), []
    with safepickle.patch():
        for _ in range(3):
            payloads.append(cloudpickle.dumps(point))
            pickle.loads(payloads[-1])
    assert payloads[1] == payloads[2]


def test_a_class_that_comes_home_keeps_its_methods(tmp_path):
    script = """
    import cloudpickle, safepickle.auto
    RATE, SEEN = 1, []

    class Base:
        def __init_subclass__(cls):
            SEEN.append(cls)

    class Price(Base):
        grid = None

        @property
        def total(self):
            return 100 * RATE

    Price.grid = [1, 2]
    payload = cloudpickle.dumps(Price())
    RATE, Price.grid = 2, None
    print(cloudpickle.loads(payload).total, Price().total, Price.grid, SEEN == [Price])
    """
    assert run_script(script, tmp_path) == "200 200 [1, 2] True\n"


MODEL = """
    import enum, functools, logging, pickle, sys, threading

    class Kind(enum.Enum):
        TEXT = 1

    @functools.lru_cache
    def offset():
        return 1

    def double(x):
        return 2 * x

    def model(*extra):
        log = logging.Logger("model", logging.ERROR)
        log.addHandler(logging.StreamHandler())
        return {"log": log, "lock": threading.Lock(), "f": lambda x: double(x), "extra": extra}
"""
STORES = {
    "cloudpickle": (
        "cloudpickle.dump(model(offset, Kind.TEXT), open('m', 'wb'))",
        "cloudpickle.load(open('m', 'rb'))",
    ),
    "dill": (
        "dill.dump(model(offset, Kind.TEXT), open('m', 'wb'), recurse=True)",
        "dill.load(open('m', 'rb'))",
    ),
    "joblib": ("joblib.dump(model(), 'm')", "joblib.load('m')"),
    "torch": ("torch.save(model(), 'm')", "torch.load('m', weights_only=False)"),
    "pandas": ("pandas.to_pickle(model(), 'm')", "pandas.read_pickle('m')"),
    "shelve": ("s = shelve.open('m'); s['k'] = model(); s.close()", "shelve.open('m')['k']"),
}


@pytest.mark.parametrize("library", STORES)
def test_what_we_add_loads_without_safepickle(tmp_path, library):
    if not importlib.util.find_spec(library) or (library == "dill" and not DILL_WORKS):
        pytest.skip(f"needs {library}")
    write, read = STORES[library]
    run_script(f"{MODEL}\n    import {library}, safepickle.auto\n    {write}", tmp_path)
    server = f"""
import sys; sys.modules["safepickle"] = None
import {library}
model = {read}
assert model["f"](2) == 4 and model["log"].level == 40 and model["lock"].acquire(False)
assert not model["extra"] or (model["extra"][0](), model["extra"][1].name) == (1, "TEXT")
"""
    run_python("-c", server, cwd=tmp_path)


def test_a_lambda_does_not_freeze_the_scripts_code(tmp_path):
    script = """
    import shelve, sys, safepickle.auto

    def helper(x):
        return x + 100

    class Model:
        def predict(self, x):
            return self.act(x) + 1000

    with shelve.open("shelf") as shelf:
        if not shelf:
            model = Model()
            model.act = lambda x: helper(x)
            shelf["model"] = model
        print(shelf["model"].predict(1))
    """
    assert run_script(script, tmp_path) == "1101\n"
    assert run_script(script.replace("+ 100", "+ 0 * 100"), tmp_path) == "1\n"


@pytest.mark.skipif(not DILL_WORKS, reason="unpatched dill fails on this Python")
def test_dill_adds_no_globals_and_no_random_key(tmp_path):
    script = """
    import enum, hashlib, logging, dill, safepickle.auto
    PASSWORD = "made-up-password"

    class Kind(enum.Enum):
        TEXT = 1

    class Job:
        def run(self):
            return PASSWORD

    payload = dill.dumps([Job(), Kind.TEXT, logging.Logger("own")])
    print(PASSWORD.encode() in payload, dill.loads(payload)[1] is Kind.TEXT)
    print(hashlib.sha256(payload).hexdigest())
    """
    first, second = run_script(script, tmp_path), run_script(script, tmp_path)
    assert first == second and first.startswith("False True\n")


def test_the_reducers_load_at_the_first_trouble(tmp_path):
    script = """
    import dataclasses, multiprocessing, pathlib, sys, threading
    import safepickle.auto

    @dataclasses.dataclass
    class Row:
        path: pathlib.Path

    def loaded():
        return any(name.startswith(("safepickle.reducers", "cloudpickle")) for name in sys.modules)

    if __name__ == "__main__":
        with multiprocessing.Pool(1) as pool:
            pool.map(repr, [Row(pathlib.Path()), ValueError(1)])
            print(loaded(), pool.apply(loaded))
            pool.apply(bool, (threading.Lock(),))
            print(loaded())
    """
    assert run_script(script, tmp_path) == "False False\nTrue\n"


def test_a_reducer_override_on_the_hosts_class_stays(monkeypatch):
    cls = multiprocessing.reduction.ForkingPickler

    def override(self, obj):
        return (str, ("theirs",)) if type(obj) is Counted else NotImplemented

    monkeypatch.setattr(cls, "reducer_override", override, raising=False)
    with safepickle.patch():
        file = io.BytesIO()
        cls(file).dump(Counted())
        assert pickle.loads(cls.dumps(Counted())) == pickle.loads(file.getvalue()) == "theirs"
