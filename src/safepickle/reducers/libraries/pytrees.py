"""The tables in which JAX, flax and torch keep how to take a class's instances apart."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import Any

from safepickle.rebuild import registrations as rebuild
from safepickle.rebuild.bytecode import closure_variables
from safepickle.reducers.instances import expect

Step = tuple[Any, ...]  # a function, and what it takes after the class


def registrations(cls: type, has_hooks: bool) -> Iterator[Step]:
    """The calls that register a copy of `cls` wherever the original is."""
    if tree_util := sys.modules.get("jax._src.tree_util"):
        expect(tree_util, "_registry")
        yield from _with_jax(cls, tree_util._registry, has_hooks)
    handlers = getattr(sys.modules.get("flax.serialization"), "_STATE_DICT_REGISTRY", {})
    if cls in handlers and not has_hooks:
        yield rebuild.with_flax, *handlers[cls]
    nodes = getattr(sys.modules.get("torch.utils._pytree"), "SUPPORTED_NODES", {})
    if cls in nodes and not has_hooks:
        node = nodes[cls]
        yield rebuild.with_torch, node.flatten_fn, node.unflatten_fn, node.flatten_with_keys_fn


def _with_jax(cls: type, registry: dict[type, Any], has_hooks: bool) -> Iterator[Step]:
    if cls not in registry:
        return
    flatten, unflatten = registry[cls]
    captured = closure_variables(flatten) if getattr(flatten, "__closure__", None) else {}
    if {"data_fields", "meta_fields"} <= captured.keys():
        yield rebuild.with_jax_as_dataclass, captured["data_fields"], captured["meta_fields"]
    elif not (has_hooks and any(base in registry for base in cls.__mro__[1:] if _is_own(base))):
        # JAX does not give back the function that names the children, so it is looked for.
        with_keys = captured.get("flatten_with_keys") or vars(cls).get("tree_flatten_with_keys")
        yield rebuild.with_jax, flatten, unflatten, with_keys


def _is_own(base: type) -> bool:
    """A registered base of a library, such as `equinox.Module`, registers its subclasses."""
    return base.__module__ not in ("builtins", "collections", "__main__")
