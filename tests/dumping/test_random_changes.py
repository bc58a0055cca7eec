"""After seeded changes to a class, a copy is the same whether or not there were dumps between."""

import random
import sys
import types

import safepickle

START = """
KEPT = ["a"]
def pick(self): return {name: getattr(self, name) for name in KEPT}
class Base(ROOT):
    def __init__(self, a=1): self.a, self.b = a, [2]
class Other(ROOT):
    def __getstate__(self): return {"a": "other"}
class Leaf(Base):
    def __init__(self, a=1): super().__init__(a); self.c = 3
"""
CHANGES = [
    "CLASS.__getstate__ = lambda self: {'a': self.a}",
    "CLASS.__getstate__ = lambda self: pick(self)",
    "CLASS.__setstate__ = lambda self, state: vars(self).update(state)",
    "CLASS.__setstate__ = lambda self, state: vars(self).update(state, count=len(state))",
    "CLASS.__reduce__ = lambda self: (Base, (self.a,))",
    "CLASS.__reduce__ = lambda self: (Leaf, (), pick(self))",
    "CLASS.__hash__ = lambda self: id(self)",
    "CLASS.__hash__ = lambda self: hash(self.a)",
    "if '__getstate__' in vars(CLASS): del CLASS.__getstate__",
    "pick.__code__ = (lambda self: {'a': self.a, 'c': 0}).__code__",
    "KEPT.append('b')",
    "Leaf.__bases__ = (Other, Base)",
]


def copied_state(module):
    obj = module.Leaf(5)
    obj.peers = {obj} if type(obj).__hash__ else []
    copy = safepickle.copy(obj)
    state = dict(vars(copy))
    peers = state.pop("peers", ())
    return type(copy).__name__, [peer in peers for peer in peers], state


def outcome(root, changes, dumps_between, monkeypatch):
    module = types.ModuleType("changing")
    monkeypatch.setitem(sys.modules, "changing", module)
    exec(START.replace("ROOT", root), vars(module))
    for change in changes:
        if dumps_between:
            copied_state(module)
        exec(change, vars(module))
    return copied_state(module)


def test_random_changes(monkeypatch):
    for seed in range(60):
        rng = random.Random(seed)
        root = rng.choice(["object", "Exception"])
        chosen = rng.choices(CHANGES, k=rng.randint(1, 5))
        changes = [change.replace("CLASS", rng.choice(["Base", "Leaf"])) for change in chosen]
        warm, cold = (outcome(root, changes, between, monkeypatch) for between in (True, False))
        assert warm == cold, changes
