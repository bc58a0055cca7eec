"""Objects that take `dumps` more than one pass, or that only Python can write."""

import functools
import weakref

from growth import Row, records


class Node:
    def __init__(self, name, parent=None):
        self.name, self.parent, self.children = name, parent, set()

    def __hash__(self):
        return hash(self.name[0])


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
