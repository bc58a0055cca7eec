"""Registering a class that came by value with the libraries that knew its original."""

from __future__ import annotations

import dataclasses
import importlib
import sys
from typing import Any

from safepickle.rebuild import tracking

__all__ = [
    "fill_and_register",
    "in_table",
    "table",
    "with_flax",
    "with_jax",
    "with_jax_as_dataclass",
    "with_torch",
]


def fill_and_register(cls: type, state: tuple[Any, Any, list[tuple[Any, ...]]]) -> None:
    """Each step is a function, and what it takes after the class."""
    fill, own_state, steps = state
    fill(cls, own_state)
    for register, *arguments in steps:
        register(cls, *arguments)


def table(holder: Any, route: tuple[tuple[Any, type | None], ...]) -> Any:
    """A table within a registry. Each step is an attribute, or a key and its table's type."""
    for key, kind in route:
        holder = getattr(holder, key) if kind is None else holder.setdefault(key, kind())
    return holder


def in_table(cls: type, registry: Any, key: Any, value: Any) -> None:
    """Enter a copy of a class in a dict, list or set, unless the script here has its own."""
    own = getattr(sys.modules.get("__main__"), "__dict__", {}).get(cls.__name__)
    if not tracking.copy_record(cls) or (isinstance(own, type) and not tracking.copy_record(own)):
        return
    if isinstance(registry, dict):
        registry[key] = value
    elif isinstance(registry, set):
        registry.add(value)
    elif value not in registry:
        registry.append(value)


def with_jax(cls: type, flatten: Any, unflatten: Any, flatten_with_keys: Any) -> None:
    trees = importlib.import_module("jax.tree_util")
    if not _is_jax_node(cls):
        trees.register_pytree_node(cls, flatten, unflatten, flatten_with_keys)


def with_jax_as_dataclass(cls: Any, data: tuple[str, ...], meta: tuple[str, ...]) -> None:
    trees = importlib.import_module("jax.tree_util")
    if not _is_jax_node(cls):
        fields = dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ()
        dropped = [field.name for field in fields if field.name not in (*data, *meta)]
        trees.register_dataclass(cls, data, meta, dropped)


def _is_jax_node(cls: type) -> bool:
    return cls in importlib.import_module("jax._src.tree_util")._registry


def with_flax(cls: type, to_state: Any, from_state: Any) -> None:
    serialization = importlib.import_module("flax.serialization")
    if cls not in serialization._STATE_DICT_REGISTRY:
        serialization.register_serialization_state(cls, to_state, from_state)


def with_torch(cls: type, flatten: Any, unflatten: Any, flatten_with_keys: Any) -> None:
    trees = importlib.import_module("torch.utils._pytree")
    if cls not in trees.SUPPORTED_NODES:
        trees.register_pytree_node(cls, flatten, unflatten, flatten_with_keys_fn=flatten_with_keys)
