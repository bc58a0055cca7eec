"""`verify` on seeded random graphs: it passes each whole one, and finds a loss planted in one."""

import collections
import random
import weakref

import pytest

from safepickle import verify


class Plain:
    def __init__(self, number):
        self.number = number


class Key(Plain):
    def __hash__(self):
        return self.number % 3

    def __eq__(self, other):
        return type(other) is Key and self.number == other.number


class Hooked(Plain):
    def __getstate__(self):
        return [vars(self).copy()]

    def __setstate__(self, state):
        vars(self).update(state[0])


class Forgetful(Plain):
    def __getstate__(self):
        return {}


def random_graph(rng):
    """Instances, and containers of them, with links in any direction. The first is an instance."""
    instances = [rng.choice([Plain, Key, Hooked])(number) for number in range(rng.randint(3, 12))]
    parts = [*instances, None, 2.5, "text"]

    def some():
        return rng.sample(instances, rng.randint(1, len(instances)))

    makers = [
        lambda: rng.choice([list, tuple, set, collections.deque, weakref.WeakSet])(some()),
        lambda: rng.choice([dict, weakref.WeakKeyDictionary])(
            {key: rng.choice(parts) for key in some()}
        ),
        lambda: weakref.WeakValueDictionary(enumerate(some())),
        lambda: weakref.ref(rng.choice(instances)),
    ]
    for _ in range(rng.randint(2, 8)):
        parts.append(rng.choice(makers)())
    for instance in instances:
        instance.a, instance.b = rng.choice(parts), rng.choice(parts)
    return parts


@pytest.mark.parametrize("seed", range(2))
def test_only_the_planted_losses_are_found(seed, monkeypatch, request):
    monkeypatch.syspath_prepend(request.config.rootpath)  # the other interpreter imports this file
    rng = random.Random(seed)
    graphs = [random_graph(rng) for _ in range(40)]
    planted = rng.sample(range(len(graphs)), 15)
    for index in planted:
        graphs[index][0].planted = Forgetful(1)
    found = {difference.path for difference in verify(graphs).differences}
    assert found == {f"graphs[{index}][0].planted.number" for index in planted}
