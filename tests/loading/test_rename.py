import collections
import json.decoder
import pickle

import pytest
from support import run_script, write_files

from safepickle import UnpicklingError, loads

MODELS = """
    import socket
    class {0}:
        class Inner: pass
    class Link(socket.socket): pass
    MISSING = object()
    link = Link()
"""


def naming(module, name):
    return f"\x80\x04c{module}\n{name}\n.".encode("latin-1")


@pytest.mark.parametrize(
    ("module", "name", "rename", "expected"),
    [
        ("old", "deque", {"old": "collections"}, collections.deque),
        ("old", "deque", {"old": collections}, collections.deque),
        ("old.decoder", "JSONDecoder", {"old": "json"}, json.decoder.JSONDecoder),
        ("old", "A", {"old": "json", "old.A": "collections.deque"}, collections.deque),
        ("old", "A", {"old.A": collections.deque}, collections.deque),
        ("old", "A.fromkeys", {"old.A": "builtins.dict"}, dict.fromkeys),
        ("old", "f", {"old.f": "json.JSONDecoder.decode"}, json.JSONDecoder.decode),
        ("collections", "deque", {"collection": "old", "collections.de": "a.b"}, collections.deque),
        ("builtins", "min", {"builtins.min": max, "builtins.max": min}, max),
    ],
)
def test_names_are_moved(module, name, rename, expected):
    assert loads(naming(module, name), rename=rename) == expected


def test_the_list_applies_to_the_new_name():
    data, rename = naming("old", "A"), {"old.A": "collections.deque"}
    assert loads(data, rename=rename, allow=[collections.deque]) is collections.deque
    with pytest.raises(UnpicklingError, match=r"collections\.deque"):
        loads(data, rename=rename, allow=["old.A"])


def test_a_missing_new_name_is_reported():
    with pytest.raises(ModuleNotFoundError, match=r"'json\.absent'"):
        loads(naming("old", "A"), rename={"old": "json.absent"})
    with pytest.raises(UnpicklingError, match=r"must be 'module\.B'"):
        loads(naming("old", "A"), rename={"old.A": "B"})


@pytest.mark.parametrize("rename", [["a"], {1: "a"}, {"a": 1}, {"": "a"}, {"a": "b."}])
def test_bad_maps(rename):
    with pytest.raises((TypeError, ValueError), match="rename takes"):
        loads(pickle.dumps(1), rename=rename)


def test_a_package_that_has_moved(tmp_path):
    write_files(tmp_path / "before", {"old/__init__.py": "", "old/mod.py": MODELS.format("A")})
    write_files(tmp_path / "after", {"new/__init__.py": "", "new/mod.py": MODELS.format("B")})
    dump = """
        import safepickle
        from old import mod
        parts = mod.A(), mod.A.Inner(), mod, mod.MISSING, mod.link, lambda: mod.A
        for protocol in 2, 5:
            safepickle.dump(parts, f"../{protocol}.pkl", protocol)
    """
    check = """
        import safepickle
        from new import mod
        moves = {"old.mod": "new.mod", "old.mod.A": "new.mod.B"}
        for path in "../2.pkl", "../5.pkl":
            a, inner, *rest, _ = safepickle.load(path, rename=moves)
            assert type(a) is mod.B and type(inner) is mod.B.Inner
            assert rest == [mod, mod.MISSING, mod.link]
    """
    run_script(dump, tmp_path / "before")
    run_script(check, tmp_path / "after")
