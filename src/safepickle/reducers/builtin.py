"""The registry of built-in reducers. Each is registered beside its code, as a user's is.

A file is imported when a type from one of its packages is first met: see `packages`.
"""

from __future__ import annotations

import enum
import importlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, TypeVar

from safepickle.imports import importing
from safepickle.reducers.packages import FILES_BY_PACKAGE
from safepickle.registry import Entry, Purpose, Reducer, Registry, Target

R = TypeVar("R", bound=Reducer)


class Holds(enum.Enum):
    """What the objects of a built-in reducer are. `patch()` treats each kind in its own way."""

    DATA = enum.auto()  # the reducer only corrects pickle's own way
    VALUE = enum.auto()  # it takes the object whole
    SETTINGS = enum.auto()  # as does this one, for what may be shared by the whole process
    RESOURCE = enum.auto()  # and this one, for what can own a lock, file or connection
    VIEW = (
        enum.auto()
    )  # as RESOURCE, and once `patch()` takes one of a file's objects, it takes all


def marked(holds: Holds, reducer: R) -> R:
    vars(reducer)["holds"] = holds
    return reducer


def holds_of(reducer: object) -> Holds:
    return getattr(reducer, "holds", Holds.DATA)


class Family:
    """Registers the reducers of one file: `builtin = Family(...)`, then `@builtin(cls)`."""

    def __init__(self, holds: Holds, is_needed: bool = True) -> None:
        self._holds, self._is_needed = holds, is_needed

    def __call__(
        self, *targets: Target, subclasses: bool = True, over_hooks: bool = False
    ) -> Callable[[R], R]:
        def add(reducer: R) -> R:
            for target in targets if self._is_needed else ():
                Registry.register(
                    builtin_registry, target, reducer, subclasses=subclasses, over_hooks=over_hooks
                )
            return marked(self._holds, reducer)

        return add


class _BuiltinRegistry(Registry):
    """Can only be read. It loads the files that a question calls for."""

    def register(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError("builtin_registry is read-only; use safepickle.register, which comes first")

    unregister = register

    def __reduce__(self) -> str:
        return "builtin_registry"

    def __iter__(self) -> Iterator[Entry]:
        _load_all()
        return super().__iter__()

    def __len__(self) -> int:
        _load_all()
        return super().__len__()

    def copy(self) -> Registry:
        _load_all()
        return super().copy()

    __copy__ = copy

    def _match(self, cls: type, purpose: Purpose) -> Any:
        for base in cls.__mro__:
            name = f"{getattr(base, '__module__', '')}.{base.__qualname__}"
            while name:
                for file in FILES_BY_PACKAGE.get(name, ()):
                    _load(file)
                name = name.rpartition(".")[0]
        return super()._match(cls, purpose)


builtin_registry: Registry = _BuiltinRegistry(None)
_loaded: set[str] = set()


def _load(file: str) -> None:
    if file not in _loaded:
        with importing:
            importlib.import_module(f"{__package__}.{file}")
        _loaded.add(file)


def _load_all() -> None:
    for files in FILES_BY_PACKAGE.values():
        for file in files:
            try:
                _load(file)
            except ModuleNotFoundError as error:  # that library's types cannot be met here
                if not file.startswith("libraries.") or str(error.name).startswith("safepickle"):
                    raise
