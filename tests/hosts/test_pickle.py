"""Plain pickle under `patch("pickle")`."""

import functools
import gzip
import io
import pickle
import threading
from pickle import Pickler, dumps

import pytest
from support import run_python, run_script

import safepickle

STOCK = {name: getattr(pickle, name) for name in ("dump", "dumps", "Pickler")}
BULK = [str(number) for number in range(30_000)]  # more than pickle keeps before it writes


def by_default(obj, write=pickle.dumps):
    return write(obj)


def by_keyword(obj, *, write=pickle.dumps):
    return write(obj)


def by_closure(write):
    return lambda obj: write(obj)


class Codec:
    write = pickle.dumps
    static = staticmethod(pickle.dumps)


def by_pickler(obj, *arguments):
    file = io.BytesIO()
    Pickler(file, *arguments).dump(obj)
    return file.getvalue()


def by_dump(obj, *arguments):
    file = io.BytesIO()
    pickle.dump(obj, file, *arguments)
    return file.getvalue()


WAYS = [
    lambda obj: dumps(obj),
    lambda obj: Codec().write(obj),
    lambda obj: Codec.static(obj),
    by_default,
    by_keyword,
    by_closure(pickle.dumps),
    functools.partial(pickle.dumps, protocol=2),
    by_dump,
]


def test_earlier_names_are_patched_and_put_back():
    with safepickle.patch("pickle"):
        for way in WAYS:
            lock, call = pickle.loads(way([threading.Lock(), lambda: 3]))
            assert lock.acquire(False) and call() == 3
        kept = [pickle.dumps]
    assert {name: getattr(pickle, name) for name in STOCK} == STOCK and dumps is pickle.dumps
    with safepickle.patch():
        for way in (*WAYS, *kept):
            with pytest.raises(TypeError, match="cannot pickle '_thread"):
                way(threading.Lock())


def test_bytes_are_kept_even_beside_a_registered_reducer():
    error = ValueError(1)
    error.__cause__ = KeyError()

    def payloads():
        obj = [BULK, bytearray(100_000), error, object(), Codec(), pickle.dumps]
        file = io.BytesIO()
        pickler = pickle.Pickler(file)
        for part in obj:
            pickler.dump(part)
        ways = pickle.dumps, by_dump, by_pickler
        return [file.getvalue(), *(way(obj, protocol) for way in ways for protocol in range(6))]

    payloads()  # tblib, which dask installs, gives an error its `__dict__` at the first dump
    expected = payloads()
    safepickle.default_registry.register(Codec, lambda _: (int, ()))
    try:
        with safepickle.patch("pickle"):
            assert payloads() == expected
            assert pickle.loads(pickle.dumps(STOCK["dumps"]))(1) == STOCK["dumps"](1)
    finally:
        safepickle.default_registry.unregister(Codec)


@pytest.mark.parametrize(("opener", "mode"), [(open, "wb"), (open, "ab"), (gzip.open, "wb")])
def test_a_late_failure_leaves_nothing_of_the_first_try(tmp_path, opener, mode):
    with safepickle.patch("pickle"), opener(tmp_path / "file", mode) as file:
        for obj in "before", [BULK, threading.Lock()], "after":
            pickle.dump(obj, file)
    with opener(tmp_path / "file", "rb") as file:
        before, (bulk, lock), after = (pickle.load(file) for _ in range(3))
        assert (before, bulk, after, file.read()) == ("before", BULK, "after", b"")
    assert lock.acquire(False)


def test_each_buffer_is_handed_over_once():
    buffers = []
    with safepickle.patch("pickle"):
        obj = [pickle.PickleBuffer(b"abc"), threading.Lock()]
        payload = pickle.dumps(obj, 5, buffer_callback=buffers.append)
    assert len(buffers) == 1 and bytes(pickle.loads(payload, buffers=buffers)[0]) == b"abc"


def test_the_pickler_class_is_left_alone():
    with safepickle.patch("pickle"):
        assert pickle.Pickler is Pickler is STOCK["Pickler"]
        with pytest.raises(TypeError, match="cannot pickle '_thread"):
            by_pickler(threading.Lock())


def test_a_stand_in_prints_as_the_built_in():
    with safepickle.patch("pickle"):
        assert repr(pickle.dumps) == "<built-in function dumps>"


def test_a_refusal_has_the_path():
    job = {"lock": threading.Lock(), "rows": (n for n in ())}
    with safepickle.patch("pickle"):
        for way in WAYS:
            with pytest.raises(TypeError, match=r"\['rows'\]"):
                way(job)


def test_a_credential_is_not_added(monkeypatch):
    monkeypatch.setenv("SERVICE_API_KEY", secret := "k3y-0f-the-serv1ce-0123456789")
    with safepickle.patch("pickle"):
        for way in pickle.dumps, by_dump:
            with pytest.raises(safepickle.UnpicklableError, match="SERVICE_API_KEY"):
                way(lambda: secret)


def test_what_is_added_loads_without_safepickle(tmp_path):
    """The patch comes first here, so safepickle's own modules are imported under it."""
    source = """
        import pickle, threading, safepickle
        safepickle.patch("pickle", "copy")
        obj = [threading.Lock(), lambda: 3]
        with open("file", "wb") as file:
            pickle.dump(obj, file)
        with open("own", "wb") as file:
            safepickle.Pickler(file).dump(obj)
        assert safepickle.load("own")[1]() == safepickle.copy(obj)[1]() == 3
        assert safepickle.loads(safepickle.dumps(pickle.dumps)) is pickle.dumps
        with safepickle.Pool(1) as pool:
            assert pool.apply(lambda: pickle.loads(pickle.dumps(obj))[1]()) == 3
    """
    run_script(source, tmp_path)
    load = "import pickle; print(pickle.load(open('file', 'rb'))[1]())"
    assert run_python("-I", "-S", "-c", load, cwd=tmp_path).stdout == "3\n"


@pytest.mark.parametrize(
    ("module", "name"),
    [("joblib", "hash"), ("dask.base", "tokenize"), ("datasets.fingerprint", "Hasher")],
)
def test_hashes_do_not_change(module, name):
    function = getattr(pytest.importorskip(module), name)
    function = getattr(function, "hash", function)

    def outcomes():
        found = []
        for obj in {"a": [1.5]}, Codec(), lambda obj: dumps(obj), [pickle.dumps]:
            try:
                found.append(function(obj))
            except pickle.PicklingError as error:
                found.append(type(error))
        return found

    outcomes()  # dask's first token of a class differs from its later ones
    expected, again = outcomes(), outcomes()
    steady = [at for at, outcome in enumerate(expected) if outcome == again[at]]
    assert len(steady) >= 3  # an older dask gives an unknown instance a random token
    with safepickle.patch("pickle", "copy"):
        patched = outcomes()
        assert [patched[at] for at in steady] == [expected[at] for at in steady]
        if name == "tokenize":
            assert function(threading.Lock()) != function(threading.Lock())
