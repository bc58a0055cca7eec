"""Seeded random class definitions load in a fresh interpreter as they were, or are refused."""

import json
import random
import textwrap

import pytest
from support import run_python, write_files

# Each base, and the arguments of its constructor.
BASES = {
    "object": "",
    "dict": "{'k': 1}",
    "list": "[1, 2]",
    "set": "{1}",
    "frozenset": "{1}",
    "tuple": "(1, 2)",
    "str": "'text'",
    "bytes": "b'raw'",
    "bytearray": "b'raw'",
    "int": "7",
    "float": "0.5",
    "complex": "1j",
    "collections.OrderedDict": "{'k': 1}",
    "collections.defaultdict": "list, {'k': 1}",
    "collections.Counter": "'aab'",
    "collections.deque": "[1], 5",
    "types.SimpleNamespace": "",
    "datetime.date": "2020, 1, 2",
    "decimal.Decimal": "'1.5'",
    "KeyError": "'key'",
    "OSError": "2, 'gone'",
}
MADE_BY_NEW = {"frozenset", "tuple", "str", "bytes", "int", "float", "complex"}
MADE_BY_NEW |= {"datetime.date", "decimal.Decimal"}
WITHOUT_SLOTS = {"tuple", "bytes", "int"}
# Each is right for the class that defines it, which has the one attribute `size`.
HOOKS = [
    "",
    "",
    "def __reduce__(self): return type(self), (self.size,)",
    "def __reduce__(self): return {name}, (self.size,)",
    "def __reduce_ex__(self, protocol): return make_{name}, (self.size,)",
    "def __getstate__(self): return {{'size': self.size}}\n"
    "def __setstate__(self, state): put(self, 'size', state['size'])",
]
EXTRAS = [
    "",
    "def __setattr__(self, name, value): raise TypeError('immutable')",
    "def __getattr__(self, name): return getattr(self.label, name) if name == 'upper' else nope()",
    "def __init_subclass__(cls, **options): cls.marked = True",
]
METACLASSES = ["type", "type", "abc.ABCMeta", "Counting"]
HEADER = """
import abc, collections, datetime, decimal, types
put = object.__setattr__
def nope(): raise AttributeError
class Counting(type):
    def __init__(cls, *arguments):
        super().__init__(*arguments)
        cls.depth = getattr(cls, "depth", 0) + 1
"""
DESCRIBE = """
import collections, datetime, decimal

VALUES = (str, bytes, bytearray, int, float, complex, tuple, list, frozenset, set, dict)
VALUES += (collections.deque, decimal.Decimal)

def describe(obj):
    cls = type(obj)
    base = next((base for base in VALUES if isinstance(obj, base)), None)
    peers = getattr(obj, "peers", None)
    return repr([
        [c.__name__ for c in cls.__mro__], type(cls).__name__, getattr(cls, "depth", None),
        base and base(obj), isinstance(obj, datetime.date) and obj.isoformat(),
        isinstance(obj, Exception) and obj.args, getattr(obj, "maxlen", None),
        obj.size, obj.label, getattr(obj, "late", None),
        peers and [(key is obj, key in peers) for key in peers],
    ])
"""
DUMP = """
import json, pathlib, safepickle
from describing import describe
results = {}
for seed, obj in OBJECTS.items():
    try:
        pathlib.Path(f"{seed}.pickle").write_bytes(safepickle.dumps(obj))
        results[seed] = describe(obj)
    except safepickle.UnpicklableError:
        pass
print(json.dumps(results))
"""
LOAD = """
import json, pathlib, pickle
from describing import describe
def outcome(path):
    try:
        return describe(pickle.loads(path.read_bytes()))
    except Exception as error:
        return repr(error)
print(json.dumps({path.stem: outcome(path) for path in pathlib.Path().glob("*.pickle")}))
"""


def class_statement(name, bases, *parts):
    return f"class {name}({bases}):\n" + textwrap.indent("\n".join(["pass", *parts]), "    ") + "\n"


def random_classes(seed):
    """The source of a base class, of a subclass that knows no hooks, and of an instance."""
    rng = random.Random(seed)
    base = rng.choice([*BASES, "object", "object", "object"])
    name, child, given = f"Base{seed}", f"Child{seed}", BASES[base]

    def slots(*names):
        wanted = base not in WITHOUT_SLOTS and rng.random() < 0.4
        return f"__slots__ = {names!r}" if wanted else ""

    parts = [slots("size"), rng.choice(HOOKS).format(name=name), rng.choice(EXTRAS)]
    if base in MADE_BY_NEW:
        parts.append(f"def __new__(cls, *_, **__): return {base}.__new__(cls, {given})")
        parts.append("def __init__(self, size): put(self, 'size', size)")
    else:
        parts.append(
            f"def __init__(self, size): super().__init__({given}); put(self, 'size', size)"
        )
    parent = class_statement(name, f"{base}, metaclass={rng.choice(METACLASSES)}", *parts)
    parent += f"def make_{name}(size): return {name}(size)\n"

    signature, passed, call = rng.choice(
        [
            ("size", "size", "3"),
            ("size, label", "size", "3, 'x'"),
            ("half", "half * 2", "3"),
            ("", "4", ""),
            ("size, *, label='x'", "size + 1", "3"),
        ]
    )
    body = f"super().__init__({passed}); put(self, 'label', 'own')"
    parts = [slots("label", "late", "peers"), f"def __init__(self, {signature}): {body}"]
    is_key = rng.random() < 0.4
    if is_key:
        parts.append("def __hash__(self): return hash(self.label)")
        parts.append("def __eq__(self, other): return self is other")
    instance = f"obj = OBJECTS[{seed}] = {child}({call})\nput(obj, 'label', 'changed')\n"
    if rng.random() < 0.5:
        instance += "put(obj, 'late', [1])\n"
    if is_key:
        instance += f"put(obj, 'peers', {rng.choice(['{obj}', '{obj: 1}'])})\n"
    return parent, class_statement(child, name, *parts), instance


def check(seeds, in_module, folder):
    """`in_module` says how many of the two classes are importable."""
    sources = {str(seed): random_classes(seed) for seed in seeds}
    module = HEADER + "".join(text for parts in sources.values() for text in parts[:in_module])
    script = "from library import *\nOBJECTS = {}\n" + ("" if in_module else HEADER)
    script += "".join(text for parts in sources.values() for text in parts[in_module:])
    files = {"library.py": module, "describing.py": DESCRIBE}
    write_files(folder, {**files, "dump.py": script + DUMP, "load.py": LOAD})
    before = json.loads(run_python("dump.py", cwd=folder, env={"PYTHONHASHSEED": "1"}).stdout)
    after = json.loads(run_python("load.py", cwd=folder, env={"PYTHONHASHSEED": "2"}).stdout)
    wrong = [
        f"{''.join(sources[seed])}{before[seed]}\n{after[seed]}\n"
        for seed in before
        if before[seed] != after[seed]
    ]
    assert not wrong, f"{len(wrong)} came back changed:\n" + "\n".join(wrong[:3])
    assert len(before) > 0.95 * len(sources), "refusing is no way to pass"


@pytest.mark.parametrize("in_module", [0, 1, 2])
def test_random_classes(in_module, tmp_path):
    check(range(300 * in_module, 300 * in_module + 300), in_module, tmp_path)
