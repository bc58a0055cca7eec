"""Calls that wait for a module to be imported.

wrapt has such hooks too, but importing it takes longer than a whole small program does.
"""

from __future__ import annotations

import _thread
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

_before: dict[str, list[Callable[[], None]]] = {}
_after: dict[str, list[Callable[[ModuleType], None]]] = {}
_starting: set[str] = set()  # in `sys.modules`, and still empty
_searching: set[tuple[int, str]] = set()  # another finder may ask all of them again


def before_import(name: str, hook: Callable[[], None]) -> None:
    """Call `hook` once, just before the module runs, or now if it is imported."""
    if sys.modules.get(name) is not None:
        return hook()
    _before.setdefault(name, []).append(hook)
    _install()


def after_import(name: str, hook: Callable[[ModuleType], None]) -> None:
    """Call `hook` once with the module, when that has run, or now if it is imported."""
    if (module := sys.modules.get(name)) is not None and name not in _starting:
        return hook(module)
    _after.setdefault(name, []).append(hook)
    _install()


def _install() -> None:
    if _FINDER not in sys.meta_path:
        sys.meta_path.insert(0, _FINDER)


def add_finder(finder: Any) -> None:
    """Put a finder first, but behind the one that serves the hooks."""
    place = sys.meta_path.index(_FINDER) + 1 if _FINDER in sys.meta_path else 0
    sys.meta_path.insert(place, finder)


class _Finder:
    """Finds nothing itself. It takes what the other finders find, and wraps its loader."""

    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> Any:
        search = _thread.get_ident(), name
        if (name not in _after and name not in _before) or search in _searching:
            return None
        _searching.add(search)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec = next(filter(None, (f.find_spec(name, path, target) for f in finders)), None)
        finally:
            _searching.remove(search)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_loader"), name)

    def exec_module(self, module: Any) -> None:
        name = module.__spec__.name
        if module.__spec__.loader is self:
            module.__spec__.loader = module.__loader__ = self._loader
        _starting.add(name)
        try:
            for early in _before.pop(name, ()):  # not in `find_spec`, which holds the import lock
                early()
        finally:
            _starting.discard(name)
        self._loader.exec_module(module)
        for hook in _after.pop(name, ()):
            hook(sys.modules.get(name, module))


_FINDER = _Finder()
