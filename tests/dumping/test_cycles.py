"""No hash and no `__setstate__` in a cycle meets an instance that is still empty."""

import collections
import dataclasses
import functools
import io
import random
import types

import pytest

import safepickle


class Plain:
    def __init__(self, name):
        self.links, self.name = [], name


class Key(Plain):
    def __hash__(self):
        return hash(self.name)


class Reader(Plain):
    def __setstate__(self, state):
        vars(self).update(state)
        self.seen = [link.name for link in self.links if type(link) is Plain]

    def method(self):
        return self


class Built:
    """Its constructor reads its argument."""

    def __init__(self, source):
        self.source, self.name = source, source.name

    def __reduce__(self):
        return Built, (self.source,)


HOLDERS = {
    "itself": lambda obj: obj,
    "partial": lambda obj: functools.partial(obj.method),
    "closure": lambda obj: lambda: obj,
    "deque": lambda obj: collections.deque([obj]),
    "wide": lambda obj: [*range(100), obj],
}


@pytest.mark.parametrize("protocol", [0, 2, 5])
@pytest.mark.parametrize("holder", HOLDERS)
def test_setstate_meets_finished_instances(holder, protocol):
    model, readers = Plain("door"), [Reader(n) for n in range(2)]
    for reader in readers:
        reader.links.append(model)
        model.links.append(HOLDERS[holder](reader))
    for backend in "cloudpickle", "dill":
        payload = safepickle.dumps([*range(100), model, readers], protocol, backend=backend)
        assert [reader.seen for reader in safepickle.loads(payload)[-1]] == [["door"]] * 2


def test_a_constructor_gets_a_state_that_was_waiting():
    model, reader = Plain("door"), Reader("reader")
    reader.owner = model
    model.links += reader, Built(reader)
    assert safepickle.copy(model).links[1].name == "reader"


def test_random_cycles_through_setstate():
    for seed in range(150):
        rng = random.Random(seed)
        graph = [rng.choice([Plain, Reader])(n) for n in range(rng.randint(2, 7))]
        for node in graph:
            node.links += rng.choices(graph, k=rng.randint(0, 3))
        for node, twin in zip(graph, safepickle.copy(graph, seed % 6), strict=True):
            assert [link.name for link in twin.links] == [link.name for link in node.links], seed
            if type(node) is Reader:
                assert twin.seen == [link.name for link in node.links if type(link) is Plain], seed


def test_deep_tuples_beside_keys():
    key = Key(("a", (1,)))
    key.path = functools.reduce(lambda path, step: (path, step), range(1500), ())
    key.peers = {key, key.path}
    copy = safepickle.copy(key)
    assert copy in copy.peers and copy.path in copy.peers and copy.path[1] == 1499


@dataclasses.dataclass(frozen=True)
class Frozen:
    name: int
    links: object = dataclasses.field(compare=False)


def test_a_module_with_a_cycle_of_frozen_objects():
    source, target, file = types.ModuleType("scratch"), types.ModuleType("scratch"), io.BytesIO()
    source.ring = Frozen(1, None)
    object.__setattr__(source.ring, "links", (source.ring,))
    safepickle.dump_module(file, source)
    file.seek(0)
    safepickle.load_module(file, target)
    assert target.ring.links[0] is target.ring


def test_random_keys_behind_containers():
    np = pytest.importorskip("numpy")

    def array(held, dtype=object):
        made = np.empty(1, dtype)
        (made if dtype is object else made["held"])[0] = held
        return made

    # Each pair wraps a value, and finds it again.
    wrappers = [
        (array, lambda made: made[0]),
        (lambda held: array(held, [("held", "O")]), lambda made: made["held"][0]),
        (lambda held: (held,), lambda made: made[0]),
        (lambda held: {"held": held}, lambda made: made["held"]),
        (lambda held: lambda: held, lambda made: made()),
        (lambda held: types.SimpleNamespace(held=held), lambda made: made.held),
        (lambda held: functools.partial(print, held), lambda made: made.args[0]),
    ]
    for seed in range(150):
        rng = random.Random(seed)
        keys = [Key(rng.choice([n, ("key", (n,))])) for n in range(rng.randint(1, 4))]
        ways = [rng.choices(wrappers, k=rng.randint(0, 3)) for _ in keys]
        for key, way in zip(keys, ways, strict=True):
            key.links = rng.choice([set, dict.fromkeys])(keys)
            for wrap, _ in way:
                key.links = wrap(key.links)
        copies = safepickle.copy(keys, seed % 6)
        for copy, way in zip(copies, ways, strict=True):
            links = copy.links
            for _, unwrap in reversed(way):
                links = unwrap(links)
            assert len(links) == len(keys) and all(key in links for key in copies), seed


class Term:
    """Made in one call, and hashed by what its arguments hold."""

    def __init__(self, *arguments):
        self.arguments = arguments

    def __reduce__(self):
        return Term, self.arguments

    def __hash__(self):
        return hash(self.name)

    @property
    def name(self):
        part = self.arguments
        while isinstance(part, (tuple, dict)):
            part = part[0]
        return part.name


@pytest.mark.parametrize(
    "box", [lambda x: x, lambda x: ((x,),), lambda x: {0: x}, lambda x: Term(Term(x))]
)
def test_key_made_in_one_call_from_an_unfinished_instance(box):
    owner = Plain("a")
    owner.links = {Term(box(owner))}
    copy = safepickle.loads(safepickle.dumps([Term(1, "b"), owner]))[1]
    [key] = copy.links
    assert key in copy.links and key.name == "a"
