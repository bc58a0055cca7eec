"""The user's modules that code may import by a computed name. They are read, and never run."""

from __future__ import annotations

import functools
import importlib.machinery
import os
import pkgutil
import sys
import warnings
from collections.abc import Iterable, Iterator
from types import CodeType

from safepickle.hashing import packages
from safepickle.hashing.nodes import Node, contents
from safepickle.hashing.reader import Reader
from safepickle.rebuild.bytecode import facts_of
from safepickle.rebuild.functions import absolute_name


class Sources:
    """The source files that one fingerprint has asked about."""

    def __init__(self, graph: Reader) -> None:
        self._graph = graph
        self._listings: dict[str, frozenset[str]] = {}

    def modules_in(self, package: str) -> frozenset[str]:
        """The user's modules directly in a package, or at the top level for an empty name."""
        if package not in self._listings:
            if package:
                spec = packages.spec_of(package)
                is_own = spec and not self._graph.packages.release(package)
                folders = list(spec.submodule_search_locations or ()) if spec and is_own else []
            else:
                folders = [folder or "." for folder in sys.path if packages.is_own_folder(folder)]
            found = pkgutil.iter_modules(folders, package and f"{package}.")
            self._listings[package] = frozenset(module.name for module in found)
        return self._listings[package]

    def starting_with(self, prefix: str) -> list[str]:
        """The modules whose names start so, and all the modules within those."""
        names = [n for n in self.modules_in(prefix.rpartition(".")[0]) if n.startswith(prefix)]
        return names + [inner for name in names for inner in self.starting_with(f"{name}.")]

    def named_by(self, text: str) -> Iterator[str]:
        """The modules along a name such as "package.module:function"."""
        package = ""
        for part in text.partition(":")[0].split("."):
            name = f"{package}.{part}" if package else part
            if name in self.modules_in(package):
                yield name
            elif name not in sys.modules and not self._is_folder(name, text):
                return
            package = name

    def _is_folder(self, name: str, text: str) -> bool:
        """A package without an `__init__.py` is in no listing."""
        return text.startswith(f"{name}.") and bool(self.modules_in(name))

    def parts(self, names: Iterable[str]) -> dict[str, object]:
        """The code of these modules, and of all that they import."""
        found: dict[str, object] = {}
        waiting = list(names)
        while waiting:
            name = waiting.pop()
            if name in found or not (spec := packages.spec_of(name)):
                continue
            if self._graph.packages.release(name):
                found[name] = self._graph.named(name)
                continue
            found[name] = code = _code_of(spec)
            parent = name.rpartition(".")[0]
            package = parent if spec.submodule_search_locations is None else name
            waiting.append(parent)
            for statement in facts_of(code).imports if type(code) is CodeType else ():
                module = absolute_name(statement.name, statement.level, {"__package__": package})
                waiting.append(module)
                if not self._graph.packages.release(module):
                    waiting += (f"{module}.{item}" for item in statement.names)
        return {f".<imports>.{name}.<source>": found[name] for name in sorted(found)}


def _code_of(spec: importlib.machinery.ModuleSpec) -> CodeType | Node | None:
    if not spec.has_location or spec.origin is None:
        return None
    data = spec.loader.get_data(spec.origin)  # type: ignore[union-attr]
    return _compiled(data, os.path.basename(spec.origin)) or contents([data])


@functools.lru_cache(maxsize=1024)
def _compiled(source: bytes, filename: str) -> CodeType | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they belong to an import that may never happen
            return compile(source, filename, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):  # or it is no Python source; its bytes count
        return None
