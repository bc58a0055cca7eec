"""Turning an object into nodes, each once, without recursion."""

from __future__ import annotations

import collections
import sys
import traceback
from types import FunctionType
from typing import Any

from safepickle.dumping.context import DumpContext
from safepickle.dumping.culprits import Failure, error_for, is_refusal, root_name
from safepickle.errors import UnpicklableError, raised_by_signal_handler, type_name
from safepickle.hashing import catalog, environment, objects
from safepickle.hashing.digests import encode
from safepickle.hashing.lookups import Lookups
from safepickle.hashing.nodes import Node, Route, record
from safepickle.hashing.reader import Packages, Reader
from safepickle.hashing.sources import Sources
from safepickle.rebuild.constants import ATOMS
from safepickle.reducers.by_name import uncopyable
from safepickle.registry import Registry

_LONGEST_ATOM = 1024  # longer text is hashed once, however often it is used
_TEXTS = (str, bytes)
# Only these do without a part that cannot be read. A result may well depend on what a thread-local
# or an instance leaves out of its copy, so such a part is refused.
_MAY_LACK_PARTS: tuple[type, ...] = (BaseException, type({}.keys()), type({}.values()))


class Graph:
    """The nodes of one fingerprint."""

    def __init__(self, registry: Registry | None) -> None:
        self.packages = Packages()
        self.context = DumpContext(registry=registry, destination=self.packages)
        self.names: set[str] = set()  # of all that counts by name
        self.own_functions: list[FunctionType] = []
        self.errors: dict[Node, Exception] = {}
        self._nodes: dict[int, Node] = {}
        self._optional_parts: dict[Node, frozenset[int]] = {}  # their ids, by their owner
        self._describers: dict[type, catalog.Describer] = {}
        self._atoms = frozenset(cls for cls in ATOMS if not self._hook(cls))

    def read(self, obj: Any) -> Node:
        """The root of the graph of `obj`. Raises the error that names what cannot be hashed."""
        root = self.add(obj)
        while self.errors and (failures := self._failures(root)):
            if not self._rescue(failures):
                raise error_for(failures, root_name(obj), "fingerprint")
        variables = environment.named_variables(self._nodes, self.names)
        root.labels += tuple(variables)
        root.parts += variables.values()
        return root

    def add(self, obj: Any) -> Node:
        """Like `read`, but failures are left in `errors`."""
        root = self._expand(record("root", {"": obj}))
        if self.own_functions:
            self._add_lookups()
        return root

    def _add_lookups(self) -> None:
        """Give each function what it may find by name, until that brings no more code or text."""
        sources = Sources(self)
        found: dict[FunctionType, Node] = {}
        progress = None
        while True:
            lookups = Lookups(self, self._nodes.values(), sources)
            before = progress
            progress = lookups.code_count, sum(len(more.parts) for more in found.values())
            if progress == before:
                break
            # In an order that no set decides, since the first to find a module is given it.
            for func in sorted(self.own_functions, key=lambda func: func.__qualname__):
                parts = lookups.parts(func)
                if parts and (new := sorted(parts.keys() - self._nodes[id(func)].labels)):
                    found[func] = self._expand(record("", {label: parts[label] for label in new}))
            if not found:
                return
        for func, more in found.items():
            self._nodes[id(func)].labels += more.labels
            self._nodes[id(func)].parts += more.parts

    def _expand(self, root: Node) -> Node:
        """Replace each part that is no atom with its node, all the way down."""
        nodes, atoms, describe = self._nodes, self._atoms, self._describe
        # No real object is nested deeper than there are blocks of memory.
        deepest = 100_000 + 4 * (sys.getallocatedblocks() or 5_000_000)
        stack = [(root, 0)]
        while stack:
            node, depth = stack.pop()
            parts = node.parts
            if depth > deepest:
                self.errors[node] = RecursionError()
                parts.clear()
            for index, part in enumerate(parts):
                cls = type(part)
                if cls in atoms and (cls not in _TEXTS or len(part) <= _LONGEST_ATOM):
                    continue
                child = nodes.get(id(part))
                if child is None:
                    child = nodes[id(part)] = part if cls is Node else describe(part)
                    stack.append((child, depth + 1))
                parts[index] = child
        return root

    def named(self, module: str, qualname: str = "") -> Node:
        """A node for something that counts by its name and its package's release."""
        name = f"{module}.{qualname}" if qualname else module
        self.names.add(name)
        return Node(f"{name} ({self.packages.release(module, exact=True)})", [])

    def class_of(self, obj: Any) -> Any:
        """A class that a package makes on the fly counts by name: a reducer says what matters."""
        cls = type(obj)
        module = str(cls.__module__)
        if "<" in cls.__qualname__ and self.packages.release(module):
            return self.named(module, cls.__qualname__)
        return cls

    def _describe(self, obj: Any) -> Node:
        cls, asked = type(obj), self.context.asked
        try:
            describer = self._describers.get(cls)
            if describer is None:
                describer = self._describers[cls] = self._choose(cls)
            node = describer(obj, self)
        except Exception as error:
            if raised_by_signal_handler(error):
                raise
            node = Node(f"unreadable {type_name(cls)}", [])
            self.errors[node] = error
        if asked:
            if issubclass(cls, _MAY_LACK_PARTS):
                self._optional_parts[node] = frozenset(asked)
            asked.clear()
        node.obj = obj  # which keeps its address from being used again
        return node

    def _hook(self, cls: type) -> Any:
        return self.context.registry.lookup(cls, "fingerprint")

    def _choose(self, cls: type) -> catalog.Describer:
        hook = self._hook(cls)
        built_in = _describe_atom if cls in ATOMS and hook else catalog.describer_for(cls)
        if hook is None:
            return built_in

        def describe(obj: Any, graph: Reader) -> Node:
            stand_in = hook(obj)
            if stand_in is NotImplemented or type(stand_in) is cls:
                return built_in(obj if stand_in is NotImplemented else stand_in, graph)
            parts = {".__class__": self.class_of(obj), ".<fingerprint>": stand_in}
            return record(cls.__qualname__, parts, objects.has_identity(cls, graph))

        return describe

    def _failures(self, root: Node) -> list[Failure]:
        """The failures that the root still leads to, each by its shortest path.

        In a part that its owner can do without, what cannot be read counts by its type.
        """
        routes = {root: Route(None, None, None, 0)}
        queue = collections.deque([(root, frozenset[int]())])
        while queue:
            node, optional = queue.popleft()
            optional = self._optional_parts.get(node, optional)
            for index, part in enumerate(node.parts):
                if type(part) is Node and part not in routes and id(part.obj) not in optional:
                    routes[part] = Route(part.obj, routes[node], node, index)
                    queue.append((part, optional))
        failed = (node for node in routes if node in self.errors)
        return [Failure(routes[node], self._reported(self.errors[node])) for node in failed]

    def _reported(self, error: Exception) -> Exception:
        """An error from the user's own code keeps its type. A library's becomes a refusal."""
        frames = traceback.walk_tb(error.__traceback__)
        modules = (frame.f_globals.get("__name__") for frame, _ in frames)
        is_users = any(type(name) is str and not self.packages.release(name) for name in modules)
        if is_users or is_refusal(error) or isinstance(error, MemoryError):
            return error
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
        return UnpicklableError(f"reading it raised {reason}; register a fingerprint for its type")

    def _rescue(self, failures: list[Failure]) -> bool:
        """What a package keeps at module level, and cannot be read, counts by its place."""
        tried: set[int] = set()
        rescued = False
        for trail, _ in failures:
            route: Any = trail
            while route.node is not None and id(route) not in tried:
                tried.add(id(route))
                if route.obj is not None and (
                    placed := uncopyable.reduce_global(route.obj, self.context)
                ):
                    node = route.node.parts[route.index]
                    node.kind, node.parts = self.named(*placed[1][:2]).kind, []
                    node.labels = ()
                    self.errors.pop(node, None)
                    rescued = True
                    break
                route = route.parent
        return rescued


def _describe_atom(atom: Any, graph: Reader) -> Node:
    return Node(type(atom).__name__, [], content=encode(atom))
