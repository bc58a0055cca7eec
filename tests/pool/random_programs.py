"""Random scripts that change their globals between calls. It must run as `__main__`'s own code."""

import random

START = """
a, b, c = [0], {"k": 1}, 2
def f(x=0): return a, x
def g(x=0): return b, c
class P:
    data = 0
    def get(self): return self.data, c
class Q(P): pass
p, q = P(), Q()
"""
NAMES = ["a", "b", "c", "f", "g", "P", "Q", "p", "q"]
CHANGES = [
    "a = [{value}]",
    "a[0] = {value}",
    "a = list(a)",
    "b['k'] = {value}",
    "b = dict(b)",
    "c = {value}",
    "def {function}(x={value}): return x, {name}",
    "{function}.__defaults__ = ({value},)",
    "{cls}.data = {value}",
    "{cls}.get = lambda self: ({number}, {name})",
    "class P:\n    data = [{number}]\n    def get(self): return self.data",
    "class Q(P):\n    def get(self): return super().get(), {name}",
    "{instance} = {cls}()",
    "{instance}.part = {value}",
]


def outline(value, seen):
    """The value's shape, in which an object that is met again is its number."""
    if type(value) is int:
        return value
    if type(value) is tuple:
        return [outline(item, seen) for item in value]
    if id(value) in seen:
        return "again", seen[id(value)][0]
    seen[id(value)] = len(seen), value
    if isinstance(value, (list, dict)):
        return outline(tuple(value.values() if type(value) is dict else value), seen)
    if isinstance(value, type):
        return outline(value.data, seen)
    return outline(value() if callable(value) else (value.get(), *vars(value).values()), seen)


def change(dice):
    return dice.choice(CHANGES).format(
        value=dice.choice([*NAMES, 0, 1, [1]]),
        name=dice.choice(NAMES),
        number=dice.randrange(3),
        function=dice.choice("fg"),
        cls=dice.choice("PQ"),
        instance=dice.choice("pq"),
    )


def differences(make_pool, seeds):
    """The seed and the steps of each program in which a worker saw other values than the parent."""
    found = []
    for seed in seeds:
        dice, steps = random.Random(seed), []
        exec(START, globals())
        with make_pool(dice.choice([1, 2]), maxtasksperchild=dice.choice([None, 9])) as pool:
            for _ in range(25):
                for _ in range(dice.randrange(3)):
                    steps.append(change(dice))
                    exec(steps[-1], globals())
                names = ", ".join(dice.sample(NAMES, dice.randint(1, 3)))
                task = eval(f"lambda _: outline(({names},), {{}})", globals())
                if pool.map(task, "ab", 1) != [task(0)] * 2:
                    found.append((seed, steps, names))
                    break
    return found
