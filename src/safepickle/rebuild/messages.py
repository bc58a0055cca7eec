"""protobuf's message classes, from the descriptions of their files."""

from __future__ import annotations

import importlib
from typing import Any

__all__ = ["add_file", "message_class", "pool"]


def pool(is_default: bool) -> Any:
    pools = importlib.import_module("google.protobuf.descriptor_pool")
    return pools.Default() if is_default else pools.DescriptorPool()


def add_file(pool: Any, name: str, description: bytes, dependencies: list[Any]) -> Any:
    """The pool's file of this name. Its dependencies are passed so that they load first."""
    try:
        return pool.FindFileByName(name)
    except KeyError:
        pool.AddSerializedFile(description)
        return pool.FindFileByName(name)


def message_class(file: Any, full_name: str) -> Any:
    factory = importlib.import_module("google.protobuf.message_factory")
    return factory.GetMessageClass(file.pool.FindMessageTypeByName(full_name))
