"""Classes that came by value, where the loader has one of the same name or `rename=` gives one."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any

from safepickle.errors import printable, warn_of_load
from safepickle.loading.finder import Finder
from safepickle.loading.opcodes import Name
from safepickle.rebuild import classes, enums, functions, registrations, source
from safepickle.rebuild.definition import attribute_digests, definition

_MAKERS = classes.bare_class, classes.stated_class, enums.bare_enum
_FILLERS = (
    *(classes.attach, classes.fill_class, enums.fill_enum, registrations.fill_and_register),
    *(source.fill_dataclass, source.fill_named_tuple),
)
_NAMES_SHOWN = 6


class ClassChooser:
    """Stands between a payload and the functions that make and fill its classes."""

    def __init__(self, choice: str, finder: Finder | None) -> None:
        self._classes = choice
        self._finder = finder
        self._replacements: dict[int, type] = {}
        self._namesakes: list[tuple[type, type]] = []  # the payload's class, and the loader's
        # By address, each method of a class that was replaced, with the new class and its name.
        self._methods: dict[int, tuple[object, type, str]] = {}

    def intercept(self, found: Any) -> Any:
        """What the payload gets in place of a function of rebuild/."""
        if found is functions.method:
            return self._bind
        if found in _MAKERS:
            return functools.partial(self._make, found)
        return functools.partial(self._fill, found) if found in _FILLERS else found

    def _make(self, make: Callable[..., type], *arguments: Any) -> type:
        body = arguments[3]
        name = Name(str(body.get("__module__")), body["__qualname__"])
        chosen = self._renamed(name)
        if chosen is None and _extends_namesake(name, arguments[2]):
            return make(*arguments)
        if chosen is None and self._classes == "current":
            chosen = _own_class(name, may_import=True)
        if chosen is not None:
            self._replacements[id(chosen)] = chosen
            return chosen
        made = make(*arguments)
        own = _own_class(name, may_import=False) if self._classes == "warn" else None
        if own is None or own is made:
            return made
        _, _, bases, _, _, digest, *_ = arguments
        is_alike = type(own) is type(made) and own.__bases__ == bases
        if is_alike and digest and definition(own) == digest:
            self._replacements[id(own)] = own  # its statement was run again, in this process
            return own
        self._namesakes.append((made, own))
        return made

    def _fill(self, fill: Callable[..., None], cls: type, state: Any, *more: Any) -> None:
        if id(cls) not in self._replacements:
            return fill(cls, state, *more)
        for name, value in _attributes_in(state).items():
            func = value.__func__ if isinstance(value, classmethod) else value
            self._methods.setdefault(id(func), (func, cls, name))

    def _bind(self, func: Any, instance: Any) -> object:
        """Bind a method. That of a replaced class is taken from the new class, as by pickle."""
        if id(func) not in self._methods:
            return functions.method(func, instance)
        _, cls, name = self._methods[id(func)]
        getattr(cls, name)  # for its error, if the method is gone
        found = inspect.getattr_static(cls, name)
        is_of_class = isinstance(found, classmethod) and isinstance(instance, type)
        bind = getattr(type(found), "__get__", None)
        if bind is None:
            return found
        return bind(found, None, instance) if is_of_class else bind(found, instance, type(instance))

    def _renamed(self, name: Name) -> type | None:
        if self._finder is None:
            return None
        new = self._finder.renamed(name)
        if self._finder.renames_exactly(name):  # perhaps to the loader's class of the same name
            return self._finder.look_up(new)  # type: ignore[no-any-return]
        return None if new == name else _own_class(new, may_import=True, finder=self._finder)

    def warn(self) -> None:
        """Warn of saved classes that differ from those here. Call it once they are whole."""
        pairs, self._namesakes = self._namesakes, []
        lines = [
            f"  {saved.__qualname__}: {how}"
            for saved, own in pairs
            if (how := _difference(saved, own, [pair[0] for pair in pairs]))
        ]
        if lines:
            warn_of_load(
                "\n".join(
                    [
                        "this file's classes differ from those of the same name here, "
                        "so its objects run the saved code:",
                        *map(printable, lines),
                        "Load with classes='current' to use the classes here, "
                        "or with classes='saved' to keep the file's",
                    ]
                )
            )


def _attributes_in(state: object) -> dict[str, Any]:
    """The class attributes in a filler's state. They come first, perhaps in a nested state."""
    while isinstance(state, tuple):
        state = next((part for part in state if not callable(part)), None)
    return state if isinstance(state, dict) else {}


def _extends_namesake(name: Name, bases: tuple[type, ...]) -> bool:
    """Whether a saved class derives from the class that has its name here.

    `sessionmaker` makes such subclasses. They are not older forms of their base.
    """
    own = _own_class(name, may_import=False)
    return any(base is own for base in bases)


def _own_class(name: Name, may_import: bool, finder: Finder | None = None) -> type | None:
    found: Any = finder.objects.get(name.module) if finder else None
    found = found or sys.modules.get(name.module)
    if found is None and may_import:
        try:
            found = importlib.import_module(name.module)
        except ModuleNotFoundError as error:
            if not f"{name.module}.".startswith(f"{error.name}."):
                raise
    for part in name.qualname.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def _difference(saved: type, own: type, loaded: list[type]) -> str:
    old, new = attribute_digests(saved), attribute_digests(own)
    groups = {
        "changed": [name for name in old if name in new and old[name] != new[name]],
        "added": [name for name in new if name not in old],
        "removed": [name for name in old if name not in new],
    }
    if [base.__qualname__ for base in saved.__bases__] != [b.__qualname__ for b in own.__bases__]:
        groups["changed"].append("its bases")
    else:
        groups["changed"] += [
            f"its base {base.__qualname__}"
            for base, own_base in zip(saved.__bases__, own.__bases__, strict=True)
            if base in loaded and _difference(base, own_base, loaded)
        ]
    return "; ".join(f"{_listed(names)} {verb}" for verb, names in groups.items() if names)


def _listed(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(map(str, names[:_NAMES_SHOWN])) + (f" and {more} more" if more > 0 else "")
