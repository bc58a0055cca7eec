"""`verify`. Each call starts an interpreter, so most tests put several objects in one."""

import collections
import dataclasses
import datetime
import enum
import functools
import io
import logging
import os
import pathlib
import queue
import random
import re
import signal
import socket
import sys
import threading
import time

import pytest
from support import run_script

from safepickle import Registry, verify
from safepickle.reducers.calls import Call


class Plain:
    def __init__(self, **attributes):
        vars(self).update(attributes)


class Forgetful(Plain):
    def __getstate__(self):
        return {name: value for name, value in vars(self).items() if name != "lost"}

    def __eq__(self, other):
        return True

    __hash__ = object.__hash__


class Destructive(Plain):
    def __getstate__(self):
        del self.lost
        return vars(self)


class Slotted:
    __slots__ = ("lost",)

    def __reduce__(self):
        return Slotted, ()


class Rounding(Plain):
    def __setstate__(self, state):
        self.rate = round(state["rate"])


class Splitting(Plain):
    def __getstate__(self):
        return {name: list(value) for name, value in vars(self).items()}


class Emptied(collections.OrderedDict):
    def __reduce__(self):
        return Emptied, ()


class Midnight(datetime.datetime):
    def __reduce_ex__(self, protocol):
        return Midnight, (self.year, self.month, self.day)


class Demoted:
    def __reduce__(self):
        return Plain, ()


class TerseError(Exception):
    def __reduce__(self):
        return TerseError, self.args[:1]


class Reopening:
    def __init__(self, name):
        self.name, self._hash, self._id = name, hash(name), id(self)
        self.lock, self.socket = threading.Lock(), socket.socket()

    @functools.cached_property
    def upper(self):
        return self.name.upper()

    def __hash__(self):
        return self._hash

    def __reduce__(self):
        return Reopening, (self.name,)


@pytest.fixture(autouse=True)
def importable(monkeypatch, request):
    """pytest loads this file by its path, and the other interpreter needs its classes by name."""
    monkeypatch.syspath_prepend(request.config.rootpath)


def reasons(report):
    return {difference.path: difference.reason for difference in report.differences}


def test_what_hooks_lose_is_found_by_its_path():
    slotted, shared, waiting = Slotted(), [1], queue.Queue()
    slotted.lost = 1
    waiting.put(Forgetful(lost=1))
    hidden = Forgetful(lost=1)
    parts = {
        "state": Forgetful(kept=1, lost=[2]),
        "damaged": Destructive(lost=1),
        "slot": slotted,
        "value": Rounding(rate=0.5),
        "sharing": Splitting(a=shared, b=shared),
        "items": Emptied(a=1),
        "native": Midnight(2030, 1, 1, 12),
        "type": Demoted(),
        "error": TerseError("a", "b"),
        "queue": waiting,
        "set": {Forgetful(lost=1), 1},
        "closure": lambda: hidden,
    }
    report = verify(parts)
    found = reasons(report)
    assert not report and not report.ok
    assert {path.split("'")[1] for path in found} == set(parts) and len(found) == len(parts)
    assert found["parts['state'].lost"] == "was <list>, and is missing in the copy"
    assert found["parts['value'].rate"] == "was <float>, and is <int> in the copy"
    assert found["parts['sharing'].b"] == "this and parts['sharing'].a are two objects in the copy"
    assert {"parts['closure'].<closure>.hidden.lost", "parts['items']['a']"} <= found.keys()
    assert "parts['slot'].lost: was <int>" in str(report)


def test_faithful_copies_raise_no_alarm(tmp_path):
    class Colour(enum.Enum):
        RED = 1

    @dataclasses.dataclass(frozen=True, slots=True)
    class Tag:
        name: str

    (tmp_path / "text").write_text("one\ntwo\n")
    reopening, held, chain = Reopening("a"), threading.Lock(), None
    held.acquire()
    assert reopening.upper == "A"
    for number in range(3000):
        chain = Plain(number=number, next=chain)
    try:
        raise KeyError("a") from OSError(2, "gone", (n for n in ""))
    except KeyError as caught:
        error = caught
    with open(tmp_path / "text") as file, reopening.socket:
        file.readline()
        parts = [reopening, held, chain, error, file, sys.stdout, logging.getLogger("a")]
        parts += [Colour.RED, {Tag(name) for name in "abcdef"}, float("nan"), io.BytesIO(b"a")]
        parts += [pathlib.Path("a"), collections.Counter("aab"), functools.partial(max, 1), parts]
        report = verify(parts)
    assert report and report.ok and report.differences == [], report
    assert report.unread == ["parts[0].socket"]


def test_ignore():
    parts = [Forgetful(lost=1), Plain(inner=Forgetful(lost=1)), Rounding(rate=0.5)]
    report = verify(parts, ignore=["parts[*].inner", ".rate", ".los"])
    assert list(reasons(report)) == ["parts[0].lost"]


def test_the_options_of_dumps_are_used():
    registry, thing = Registry(), Plain(size=1)
    registry.register(Plain, lambda _: (Plain, ()))
    assert list(reasons(verify(thing, registry=registry, protocol=2))) == ["thing.size"]


@pytest.mark.parametrize(
    "options", [{"portible": True}, {"timeout": 0}, {"ignore": [1]}, {"buffer_callback": print}]
)
def test_a_bad_option_is_an_error(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        verify(1, **options)


def test_a_failed_dump_is_a_finding():
    job = Plain(rows=(n for n in "ab"))
    assert "refuses" in reasons(verify(job))["job.rows"]
    assert "AttributeError" in verify(Destructive()).differences[0].reason


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (Call(int, "x"), "the load raised ValueError: invalid literal"),
        (Call(sys.exit, 0), "the load raised SystemExit"),
        (Call(os._exit, 0), "the load exited with status 0"),
        (Call(signal.raise_signal, signal.SIGTERM), "the load (crashed|exited)"),
        (Call(time.sleep, 600), "the load did not end in 2 s"),
    ],
)
def test_a_failed_load_is_a_finding(call, reason):
    ((path, found),) = verify(call, timeout=2).differences
    assert path == "call" and re.match(reason, found)


def test_a_scripts_code_and_modules_by_value(tmp_path):
    (tmp_path / "helper.py").write_text("LIMIT = 1\ndef limit(): return LIMIT")
    script = """
        import helper, safepickle
        class Model:
            def __getstate__(self): return {}
            def run(self): return helper.limit()
        model = Model()
        model.lost, helper.LIMIT = 1, 2
        def task(): return model.run()
        print(*[found.path for found in safepickle.verify(task, by_value="local").differences])
    """
    assert run_script(script, tmp_path) == "task.<globals>.model.lost\n"


def test_a_fitted_pipeline_and_a_frame():
    pd = pytest.importorskip("pandas")
    pytest.importorskip("sklearn")
    from sklearn import ensemble, pipeline, preprocessing

    frame = pd.DataFrame({"a": [1, 2, 3], "b": [0.5, 1.5, 2.5]}, index=list("xyz"))
    steps = preprocessing.StandardScaler(), ensemble.RandomForestClassifier(2)
    model = pipeline.make_pipeline(*steps).fit(frame, [0, 1, 0])
    frame.loc["x"], model.predict(frame)
    noted = frame.copy()
    noted.note = "pandas drops this"
    parts = [model, frame, frame.iloc[::2], noted]
    assert list(reasons(verify(parts))) == ["parts[3].note"]


def test_a_torch_module_and_a_gradient_hook():
    torch = pytest.importorskip("torch")
    net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    net(torch.ones(3, 2)).sum().backward()
    hooked = torch.nn.Linear(1, 1)
    hooked.bias.register_hook(abs)
    parts = [net, torch.optim.Adam(net.parameters()), hooked]
    assert not reasons(verify(parts))
    hooked.bias.register_hook(torch.utils.hooks.unserializable_hook(lambda gradient: gradient))
    (path,) = reasons(verify(parts))
    assert path.startswith("parts[2]._parameters['bias'].<hooks>")


def test_a_picture_and_the_frame_of_a_gif(tmp_path):
    images = pytest.importorskip("PIL.Image")
    first, second = (images.new("RGB", (2, 2), colour) for colour in ("red", "blue"))
    first.save(tmp_path / "a.gif", save_all=True, append_images=[second])
    first.save(tmp_path / "a.png")
    with images.open(tmp_path / "a.gif") as gif, images.open(tmp_path / "a.png") as png:
        gif.seek(1)
        parts = [first, png, gif]
        assert set(reasons(verify(parts))) == {"parts[2].tell()", "parts[2].n_frames"}


def test_a_jpeg_loses_its_quality(tmp_path):
    images = pytest.importorskip("PIL.Image")
    images.new("RGB", (2, 2)).save(tmp_path / "a.jpg", quality=40)
    with images.open(tmp_path / "a.jpg") as jpeg:
        assert list(reasons(verify(jpeg))) == ["jpeg.quantization"]


def test_a_subclass_of_a_stream_is_compared_by_its_position_and_attributes():
    class Tagged(io.TextIOWrapper):
        pass

    stream = Tagged(io.BytesIO(b"ab"), "ascii")
    stream.read(1)
    stream.tag = Forgetful(lost=1)
    assert list(reasons(verify(stream))) == ["stream.tag.lost"]


def test_a_statement_is_compared_by_its_sql_and_parameters():
    sa = pytest.importorskip("sqlalchemy")
    table = sa.table("users", sa.column("id"))
    values = 1, Forgetful(lost=1)
    parts = [sa.select(table).where(table.c.id == sa.bindparam("id", v)) for v in values]
    assert list(reasons(verify(parts))) == ["parts[1].<params>['id'].lost"]


def test_a_dispatchers_cache_a_borrowed_repr_and_a_global_generator_are_no_differences():
    @functools.singledispatch
    def show(value):
        return "other"

    class Borrower:
        __repr__ = dataclasses.make_dataclass("Lender", ["a"]).__repr__

    show(1)
    assert reasons(verify([show, Borrower, random._inst])) == {}
