"""Time `dumps` of payloads that take more than one pass, beside cloudpickle on easy ones like them.

    python tests/benchmarks/hard_objects.py

A figure is the best of several rounds of CPU time. Rows without a target take a further pass.
"""

import contextlib
import functools
import sys
import time
import weakref

import cloudpickle
from growth import Row, chain, peak_bytes, records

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


def workloads():
    """The title, our payload, cloudpickle's, and the target."""
    rows, owner, error = records(50_000), Row(0), ValueError()
    error.__context__ = KeyError(n for n in ())
    yield "records and a weak proxy", (rows, owner, weakref.proxy(owner)), rows, 3
    yield "records and a context that stays", (rows, error), rows, 3
    yield "a refusal after the records", (rows, (n for n in ())), rows, 5
    yield "a chain of 50,000", chain(50_000), list(map(Row, range(50_000))), 5
    yield "a tree of 10,000 hashed nodes", (tree := hashed_tree(10_000)), tree, None
    yield "records and a cycle of keys", (rows, key_cycle()), rows, None
    restored = functools.reduce(lambda row, key: Restored(key, row), range(10_000), None)
    yield "a chain with __setstate__", restored, list(map(Restored, range(10_000))), None


def seconds(module, obj):
    start = time.process_time()
    with contextlib.suppress(safepickle.UnpicklableError):
        module.dumps(obj, 5)
    return time.process_time() - start


def main():
    missed = False
    for title, hard, easy, target in workloads():
        rounds = [(seconds(safepickle, hard), seconds(cloudpickle, easy)) for _ in range(ROUNDS)]
        ours, theirs = map(min, zip(*rounds, strict=True))
        missed |= target is not None and ours / theirs > target
        print(f"{title:34} {ours / theirs:5.2f}x cloudpickle (target {target})", flush=True)
    peak = peak_bytes(functools.partial(safepickle.dumps, chain(200_000)))
    print(f"a chain of 200,000 needs {peak / 1e6:.0f} MB (target {CHAIN_MEMORY / 1e6:.0f})")
    return missed or peak > CHAIN_MEMORY


if __name__ == "__main__":
    sys.exit(main())
