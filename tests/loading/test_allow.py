"""`allow=`. A payload that tries to get round the list would only touch a file in tmp_path."""

import array
import collections
import copyreg
import dataclasses
import datetime
import decimal
import enum
import fractions
import importlib
import io
import ipaddress
import pathlib
import pickle
import pkgutil
import re
import time
import types
import uuid
import zoneinfo

import cloudpickle
import pytest
from support import run_script

import safepickle
from safepickle import NUMPY_NAMES, STDLIB_NAMES, Unpickler, UnpicklingError, loads, rebuild, scan
from safepickle.loading.cautious import allowing, reviewed
from safepickle.rebuild import instances, names
from safepickle.reducers.calls import Call

WRITERS = [
    pytest.param(module.dumps, protocol, id=f"{module.__name__}-{protocol}")
    for module in (pickle, safepickle)
    for protocol in range(2, 6)
]


def touch(path):
    pathlib.Path(path).touch()


class Colour(enum.Enum):
    RED = 1


@dataclasses.dataclass(frozen=True)
class Point:
    x: int

    class Inner:
        pass

    def doubled(self):
        return self.x * 2


class RowError(Exception):
    def __init__(self, row, reason):
        super().__init__(f"{row}: {reason}")


def name(obj):
    return f"{obj.__module__}.{obj.__qualname__}"


def opcodes_of(obj):
    """Opcodes that leave `obj` on the stack, and use no memo."""
    file = io.BytesIO()
    pickler = pickle.Pickler(file, 3)
    pickler.fast = True
    pickler.dump(obj)
    return file.getvalue()[2:-1]


@pytest.fixture
def marker(tmp_path):
    path = tmp_path / "touched"
    yield str(path)
    assert not path.exists()


@pytest.fixture(params=["scan and unpickler", "unpickler alone"])
def either_guard(request, monkeypatch):
    if request.param == "unpickler alone":
        monkeypatch.setattr(allowing.GuardedFinder, "check", lambda *_: None)


@pytest.mark.parametrize(("dumps", "protocol"), WRITERS)
def test_standard_data(dumps, protocol):
    now = datetime.datetime(2020, 1, 2, tzinfo=datetime.timezone.utc)
    data = [
        *({1}, frozenset("a"), b"", b"\xff", bytearray(b"a"), 1j, range(3), slice(1), ...),
        *(now, now.date(), now.time(), now - now, time.gmtime(0), array.array("d", [1])),
        *(decimal.Decimal("1.5"), fractions.Fraction(1, 3), uuid.UUID(int=1), re.compile("a")),
        *(collections.OrderedDict(a=1), collections.Counter("aa"), collections.deque([1], 2)),
        *(collections.defaultdict(list, a=[1]), collections.ChainMap({1: 2})),
        *(pathlib.Path("a"), pathlib.PureWindowsPath("b"), types.SimpleNamespace(a=1)),
        ipaddress.ip_network("127.0.0.0/8"),
    ]
    if "UTC" in zoneinfo.available_timezones():
        data.append(zoneinfo.ZoneInfo("UTC"))
    payload = dumps(data, protocol)
    assert loads(payload, allow=STDLIB_NAMES) == loads(payload, allow=scan(payload).names) == data


def test_views():
    data = types.MappingProxyType({"a": 1}), {"a": 1}.keys(), memoryview(b"ab")
    assert loads(safepickle.dumps(data), allow=STDLIB_NAMES) == data


@pytest.mark.parametrize(("dumps", "protocol"), WRITERS)
def test_numpy_data(dumps, protocol):
    np = pytest.importorskip("numpy")
    frozen = np.ones((2, 3)).T
    frozen.flags.writeable = False
    data = [
        *(
            np.ones(2, code)[0]
            for code in np.typecodes["AllInteger"] + np.typecodes["AllFloat"] + "?"
        ),
        *(np.arange(6)[::2], frozen, np.ones(2, ">i4"), np.array(["a", None]), np.str_("a")),
        *(np.datetime64("2020"), np.float64("nan"), np.ma.array([1, 2], mask=[0, 1])),
        *(np.rec.array([(1, 2.0)]), np.zeros(1, "i4,f8")[0], np.array(["2020"], "M8[D]")),
    ]
    payload = dumps(data, protocol)
    assert repr(loads(payload, allow=NUMPY_NAMES)) == repr(loads(payload))
    with pytest.raises(UnpicklingError, match=r"numpy\.dtype"):
        loads(payload, allow=STDLIB_NAMES)


def test_the_lists_import_nothing_and_a_refusal_imports_nothing(tmp_path):
    (tmp_path / "unlisted.py").write_text("class A: pass")
    script = """
        import sys, safepickle
        try:
            safepickle.loads(b"cunlisted\\nA\\n.", allow=[safepickle.NUMPY_NAMES, dict])
        except safepickle.UnpicklingError:
            print("numpy" in sys.modules, "unlisted" in sys.modules)
    """
    assert run_script(script, tmp_path) == "False False\n"


@pytest.mark.parametrize("protocol", [2, 5])
def test_the_users_classes_by_object_or_by_name(protocol):
    data = Point(1), Point.Inner(), Colour.RED, RowError(1, "bad")
    classes = [type(obj) for obj in data]
    for allow in classes, map(name, classes):
        point, inner, colour, error = loads(safepickle.dumps(data, protocol), allow=allow)
        assert (point, type(inner), colour, str(error)) == (
            Point(1),
            Point.Inner,
            Colour.RED,
            "1: bad",
        )


def test_a_method_needs_getattr_and_its_class():
    data = pickle.dumps(Point(2).doubled)
    assert loads(data, allow=[getattr, Point])() == 4
    with pytest.raises(UnpicklingError, match=r"builtins\.getattr"):
        loads(data, allow=[Point])


def test_all_missing_names_are_listed_before_anything_runs(marker):
    data = pickle.dumps([Call(touch, marker), Point(1), collections.deque(), Colour.RED])
    with pytest.raises(UnpicklingError) as refusal:
        loads(data, allow=[touch, Point])
    assert str(refusal.value).split()[-2:] == sorted(["collections.deque", name(Colour)])


@pytest.mark.parametrize("allow", ["collections.deque", dict, 3])
def test_allow_must_be_a_list(allow):
    with pytest.raises(TypeError, match="allow takes a list"):
        loads(b"N.", allow=allow)


@pytest.mark.parametrize("listed", [__name__, f"{__name__}.*", name(touch)[:-1], name(Point)])
def test_only_exact_names_count(listed, marker, either_guard):
    with pytest.raises(UnpicklingError, match="does not list"):
        loads(pickle.dumps(Call(touch, marker)), allow=[listed])


def test_find_class_enforces_the_list():
    with pytest.raises(UnpicklingError, match=r"builtins\.open"):
        Unpickler(io.BytesIO(), allow=[]).find_class("builtins", "open")


def test_a_computed_name(marker):
    module = opcodes_of(Call(str, __name__))
    data = b"\x80\x04" + module + opcodes_of("touch") + b"\x93" + opcodes_of((marker,)) + b"R."
    with pytest.raises(UnpicklingError, match="touch"):
        loads(data, allow=[str])


def test_a_dotted_name_below_a_listed_one(either_guard):
    data = f"\x80\x04c{__name__}\nPoint.doubled.__globals__\n.".encode("latin-1")
    with pytest.raises(UnpicklingError, match="__globals__"):
        loads(data, allow=[Point, Point.doubled])


def test_an_extension_code_that_is_already_cached(marker, either_guard):
    copyreg.add_extension(__name__, "touch", 240)
    try:
        assert pickle.loads(pickle.dumps(touch, 2)) is touch
        with pytest.raises(UnpicklingError, match="touch"):
            loads(pickle.dumps(Call(touch, marker), 2), allow=[])
        assert loads(pickle.dumps(touch, 2), allow=[touch]) is touch
    finally:
        copyreg.remove_extension(__name__, "touch", 240)


@pytest.mark.parametrize(
    "reach",
    [
        Call(getattr, touch, "__globals__"),
        Call(getattr, Point, "__init__"),
        Call(getattr, Point(1), "__class__"),
        Call(getattr, Call(getattr, Point(1), "doubled"), "__func__"),
        Call(getattr, pathlib.Path("unused"), "touch"),
        Call(getattr, "{0.__globals__}", "format"),
        Call(getattr, Call(names.module, "pathlib"), "os"),
        Call(names.module, __name__),
        Call(names.placed, __name__, "touch.__globals__", "dict"),
        Call(names.placed, Call(str, "os"), "getcwd", "builtin_function_or_method"),
        Call(names.sentinel, "os", "environ", dict),
        Call(names.interpreter_type, "FunctionType"),
        Call(names.interpreter_type, "ModuleType"),
        Call(importlib.import_module, "os"),
    ],
)
def test_listed_functions_reach_no_other_name(reach, either_guard):
    allow = [STDLIB_NAMES, getattr, touch, Point, "pathlib", importlib.import_module]
    with pytest.raises(UnpicklingError, match="allow="):
        loads(pickle.dumps(reach), allow=[*allow, types.FunctionType])


@pytest.mark.parametrize("target", [Point, touch, Colour.RED, Point(1).doubled])
def test_shared_objects_cannot_be_changed(target):
    state = None, {"planted": 1}
    payloads = [
        b"\x80\x03" + opcodes_of(target) + opcodes_of(state) + b"b.",
        b"\x80\x03" + opcodes_of(target) + b"(K\x01e.",
        pickle.dumps(Call(instances.fill, target, {"planted": 1})),
    ]
    for data in payloads:
        with pytest.raises(UnpicklingError, match="would change"):
            loads(data, allow=[Point, touch, Colour, getattr])
    assert not hasattr(target, "planted")


@pytest.mark.parametrize("dumps", [safepickle.dumps, cloudpickle.dumps])
def test_code_by_value_is_refused_even_if_listed(dumps, either_guard):
    class Local:
        pass

    for obj in lambda: 1, Local(), (lambda: 1).__code__:
        data = dumps(obj)
        with pytest.raises(UnpicklingError, match="code by value"):
            loads(data, allow=scan(data).names)


def test_only_reviewed_functions_of_rebuild_are_admitted(either_guard):
    found = set()
    for module in pkgutil.iter_modules(rebuild.__path__, "safepickle.rebuild."):
        if module.name.endswith("arrays") and not importlib.util.find_spec("numpy"):
            found |= {name for name in reviewed.REVIEWED if name.startswith(module.name)}
            continue
        for attribute in vars(importlib.import_module(module.name)):
            full_name = f"{module.name}.{attribute}"
            found.add(full_name)
            if full_name not in reviewed.REVIEWED:
                with pytest.raises(UnpicklingError, match="never admits"):
                    loads(f"c{module.name}\n{attribute}\n.".encode(), allow=[full_name])
    assert reviewed.REVIEWED - found == {"copyreg.__newobj__", "copyreg.__newobj_ex__"}
