"""Seeded random object graphs keep their values, types and identities."""

import collections
import pickle
import random
import types

import pytest
from corpus.ways import dumps_with_own_stack

import safepickle

np = pytest.importorskip("numpy")

DTYPES = [
    *"?bBhHiIlLqQefdgFDG",
    *(">i4", ">f8", ">c8", "S3", "U2", ">U2", "V5", "M8[ns]", "m8[3D]", ">M8[s]"),
    [("a", ">u2"), ("b", "f4", (2,))],
]
WAYS = {
    **{f"protocol-{n}": lambda obj, n=n: safepickle.dumps(obj, n) for n in (2, 3, 4, 5)},
    "dill": lambda obj: safepickle.dumps(obj, backend="dill"),
    **{f"walker-{n}": lambda obj, n=n: dumps_with_own_stack(obj, n) for n in (2, 5)},
}


class Node:
    def __init__(self, name):
        self.link = None
        self.name = name

    def __hash__(self):
        return hash(self.name)

    def __eq__(self, other):
        return isinstance(other, Node) and self.name == other.name


def random_array(rng, dtype):
    dtype = np.dtype(dtype)
    if dtype.kind in "Ub":  # not every pattern of bits is a character or a truth value
        return np.array([rng.choice(["", "a", "é1"]) for _ in range(6)], object).astype(dtype)
    return np.frombuffer(bytearray(rng.randbytes(6 * dtype.itemsize)), dtype)


def leaf(rng):
    array = random_array(rng, rng.choice(DTYPES))
    array.flags.writeable = rng.random() < 0.7
    arrays = [array, array[::2], array.reshape(2, 3).T, array[0]]
    return rng.choice([None, True, rng.getrandbits(70), rng.random(), "text", b"bytes", *arrays])


def closure(cell):
    code = (lambda: cell).__code__
    return types.FunctionType(code, {}, closure=(cell,))


def random_graph(rng):
    """Mutable shells first, then immutables over them, then links in any direction."""
    nodes = [Node(n) for n in range(rng.randint(1, 5))]
    makers = [list, dict, set, collections.OrderedDict, collections.deque, types.CellType, KeyError]
    shells = nodes + [rng.choice(makers)() for _ in range(rng.randint(1, 10))]
    parts = shells + [leaf(rng) for _ in range(6)]
    parts += [closure(s) for s in shells * 2 if type(s) is types.CellType]
    parts += [tuple(rng.sample(parts, 2)) for _ in range(3)] + [frozenset(nodes[:2])]
    for shell in shells * 2:
        part, key = rng.choice(parts), rng.choice([*nodes, (nodes[0], 1), "key"])
        if isinstance(shell, dict):
            shell[key] = part
        elif isinstance(shell, set):
            shell.add(key)
        elif isinstance(shell, (list, collections.deque)):
            shell.append(part)
        elif type(shell) is not types.CellType:
            shell.link = part
        elif rng.random() < 0.6:
            shell.cell_contents = part
    rng.shuffle(parts)
    return parts


def value_bytes(array):
    if array.dtype.char in "gG" and np.dtype("g").itemsize == 16:  # some of the bytes are padding
        return np.frombuffer(array.tobytes(), "u1").reshape(-1, 16)[:, :10].tobytes()
    return array.tobytes()


def assert_same(a, b, pairs):
    assert type(a) is type(b)
    if a is None or type(a) in (bool, int, float, str, bytes):
        assert a == b
        return
    if id(a) in pairs:
        assert pairs[id(a)][1] is b
        return
    assert not any(b is known for _, known in pairs.values()) or isinstance(a, np.generic)
    pairs[id(a)] = a, b
    if isinstance(a, (np.ndarray, np.generic)):
        assert (a.dtype, a.shape) == (b.dtype, b.shape)
        # numpy writes a long double by its size, which on Windows is a double's.
        assert a.dtype.type is b.dtype.type or (a.dtype.char, b.dtype.char) in zip(
            "gG", "dD", strict=True
        )
        assert value_bytes(a) == value_bytes(b)
        assert isinstance(a, np.generic) or a.flags.writeable == b.flags.writeable
        return
    if isinstance(a, (set, frozenset, dict)):
        assert all(key in b for key in a)
    for x, y in zip(parts_of(a), parts_of(b), strict=True):
        assert_same(x, y, pairs)


def parts_of(obj):
    if isinstance(obj, (set, frozenset)):
        return sorted(obj, key=lambda key: str(getattr(key, "name", type(key))))
    if isinstance(obj, dict):
        return [*obj, *obj.values()]
    if type(obj) is types.CellType:
        return [] if "empty" in repr(obj) else [obj.cell_contents]
    if type(obj) is types.FunctionType:
        return obj.__closure__
    return [*vars(obj), *vars(obj).values()] if isinstance(obj, (Node, KeyError)) else obj


@pytest.mark.parametrize("way", WAYS)
def test_random_graphs(way):
    for seed in range(150):
        graph = random_graph(random.Random(seed))
        assert_same(graph, pickle.loads(WAYS[way](graph)), {})


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype(dtype):
    array = random_array(random.Random(0), dtype)
    for dumps in WAYS.values():
        obj = [array, *array]
        assert_same(obj, pickle.loads(dumps(obj)), {})
