"""What a describer may ask of the graph that it serves."""

from __future__ import annotations

import sys
from types import FunctionType
from typing import Any, Protocol

from safepickle.dumping.context import DumpContext
from safepickle.dumping.destination import Destination
from safepickle.hashing.nodes import Node
from safepickle.hashing.packages import release_of
from safepickle.introspect import origins
from safepickle.reducers.context import Context, Variables


class Packages(Destination):
    """For a fingerprint, only what an installed package offers goes by name."""

    sends_modules = True

    def __init__(self) -> None:
        self._releases: dict[tuple[str, bool], str | None] = {}

    def release(self, module: str, *, exact: bool = False) -> str | None:
        if (module, exact) not in self._releases:
            self._releases[module, exact] = release_of(module, exact=exact)
        return self._releases[module, exact]

    def is_packaged(self, variables: Variables) -> bool:
        """Whether these are the globals of a module of an installed package, or of Python."""
        name = variables.get("__name__")
        if type(name) is not str or not self.release(name):
            return False
        # The user may have run a file of their own under a package's name.
        imported = getattr(sys.modules.get(name), "__dict__", {})
        file = variables.get("__file__")
        return imported is variables or (file is not None and imported.get("__file__") == file)

    def module_by_value(self, name: str) -> bool:
        return not self.release(name)

    def by_name(self, obj: FunctionType | type, context: Context) -> bool:
        module = getattr(obj, "__module__", None)
        if type(module) is not str or not self.release(module):
            return False
        if type(obj) is FunctionType and self._is_users(obj.__globals__):  # a monkeypatch
            return False
        return origins.resolve(module, obj.__qualname__) is obj

    def _is_users(self, variables: Variables) -> bool:
        name = variables.get("__name__")
        return type(name) is str and name in sys.modules and not self.release(name)


class Reader(Protocol):
    """The part of `Graph` that describers use. Its methods are described there."""

    context: DumpContext
    packages: Packages
    own_functions: list[FunctionType]
    names: set[str]

    def named(self, module: str, qualname: str = "") -> Node: ...

    def class_of(self, obj: object) -> Any: ...
