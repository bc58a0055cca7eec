"""Type variables, new types and aliases, which `typing` pickles by name alone."""

from __future__ import annotations

from typing import Any

from safepickle.rebuild import tracking

__all__ = ["fill_lazy", "lazy", "variable"]


def variable(
    key: str, cls: Any, module: str | None, arguments: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    """A TypeVar, ParamSpec, TypeVarTuple or NewType. It stays one object in each process."""
    known = tracking.find(key)
    if known is not None:
        return known
    new = cls(*arguments, **options)
    new.__module__ = module
    return tracking.track_copy(new, key)


def lazy(key: str | None, name: str, module: str, parts: dict[str, int], values: list[Any]) -> Any:
    """An alias (no key) or a type parameter of 3.12's syntax, whose parts may refer back to it.

    Only that syntax makes the parts lazy. They read `values`, which is filled afterwards.
    """
    known = key and tracking.find(key)
    if known:
        return known
    if not name.isidentifier():
        raise ValueError(f"{name!r} is not a name")
    namespace: dict[str, Any] = {"__name__": module, "_values": values}
    if key is None:
        exec(f"type {name} = _values[0]", namespace)
        return namespace[name]
    indexes = [f"_values[{index}]" for index in range(sum(parts.values()))]
    default = f" = {indexes.pop()}" if parts["default"] else ""
    limit = f": ({', '.join(indexes)})" if indexes else ""
    exec(f"def _owner[{name}{limit}{default}](): pass", namespace)
    return tracking.track_copy(namespace["_owner"].__type_params__[0], key)


def fill_lazy(obj: Any, state: tuple[list[Any], tuple[Any, ...]]) -> None:
    values, parts = state
    values.extend(parts)
