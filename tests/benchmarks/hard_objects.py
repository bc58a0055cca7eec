"""Time `dumps` of payloads that take more than one pass, beside cloudpickle on easy ones like them.

    python tests/benchmarks/hard_objects.py [--scale]

A figure is the best of several rounds of CPU time. Rows without a target take a further pass.
`--scale` measures each at 1, 10 and 100 times a base size instead, as scale.py does.
"""

import contextlib
import functools
import gc
import sys
import time
import weakref

import cloudpickle
from growth import Row, chain, grows_linearly, peak_bytes, records

import safepickle

ROUNDS = 3
CHAIN_MEMORY = 150e6


class Node:
    def __init__(self, name, parent=None):
        self.name, self.parent, self.children = name, parent, set()

    def __hash__(self):
        return hash(self.name[0])


class Restored(Row):
    def __setstate__(self, state):
        vars(self).update(state)


def hashed_tree(count):
    nodes = [Node((0,))]
    for number in range(1, count):
        nodes.append(Node((number,), nodes[number // 10]))
        nodes[-1].parent.children.add(nodes[-1])
    return nodes[0]


def key_cycle():
    node = Node(["a name that is no constant"])
    node.children.add(node)
    return node


def nested_lists(depth):
    return functools.reduce(lambda inner, _: [inner], range(depth), [])


def with_weak_proxy(count):
    owner = Row(0)
    return records(count), owner, weakref.proxy(owner)


def error_whose_context_stays(*_):
    error = ValueError()
    error.__context__ = KeyError(n for n in ())
    return error


def restored_chain(count):
    return functools.reduce(lambda row, key: Restored(key, row), range(count), None)


def each(make):
    return lambda count: [make(number) for number in range(count)]


def after_records(make):
    return lambda count: (records(count), make())


# The title, what makes our payload and cloudpickle's, their size, and the target.
WORK = [
    ("records and a weak proxy", with_weak_proxy, records, 50_000, 3),
    (
        "records and a context that stays",
        after_records(error_whose_context_stays),
        records,
        50_000,
        3,
    ),
    ("a refusal after the records", after_records(lambda: (n for n in ())), records, 50_000, 5),
    ("a chain", chain, each(Row), 50_000, 5),
    ("a tree of hashed nodes", hashed_tree, hashed_tree, 10_000, None),
    ("records and a cycle of keys", after_records(key_cycle), records, 50_000, None),
    ("a chain with __setstate__", restored_chain, each(Restored), 10_000, None),
    ("nested lists", nested_lists, each(lambda _: []), 10_000, None),
    ("many cycles of keys", each(lambda _: key_cycle()), each(Row), 5_000, None),
    ("many weak proxies", each(lambda _: with_weak_proxy(0)), each(Row), 5_000, None),
    ("many contexts that stay", each(error_whose_context_stays), each(ValueError), 2_000, None),
]


def seconds(module, obj):
    start = time.process_time()
    with contextlib.suppress(safepickle.UnpicklableError):
        module.dumps(obj, 5)
    return time.process_time() - start


def scale():
    def call_for(make):
        return lambda count: functools.partial(seconds, safepickle, make(count))

    gc.disable()  # its passes grow with the heap, whichever pickler runs
    linear = [
        grows_linearly(title, call_for(make), size // 10, rounds=ROUNDS)
        for title, make, _, size, _ in WORK
    ]
    return not all(linear)


def main():
    if "--scale" in sys.argv:
        return scale()
    missed = False
    for title, make_hard, make_easy, size, target in WORK:
        hard, easy = make_hard(size), make_easy(size)
        rounds = [(seconds(safepickle, hard), seconds(cloudpickle, easy)) for _ in range(ROUNDS)]
        ours, theirs = map(min, zip(*rounds, strict=True))
        missed |= target is not None and ours / theirs > target
        print(
            f"{title:34} {size:6} {ours / theirs:6.2f}x cloudpickle (target {target})", flush=True
        )
    peak = peak_bytes(functools.partial(safepickle.dumps, chain(200_000)))
    print(f"a chain of 200,000 needs {peak / 1e6:.0f} MB (target {CHAIN_MEMORY / 1e6:.0f})")
    return missed or peak > CHAIN_MEMORY


if __name__ == "__main__":
    sys.exit(main())
