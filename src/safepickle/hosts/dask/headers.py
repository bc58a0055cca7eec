"""The parts of distributed's messages that msgpack encodes, and that it refuses or flattens."""

from __future__ import annotations

import enum
import pickle
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from safepickle.errors import UnpicklableError, noted_refusal, type_name
from safepickle.hosts.changes import Changes
from safepickle.imports import lazy_module

if TYPE_CHECKING:
    from safepickle.dumping import pickler
else:
    pickler = lazy_module("dumping.pickler")

_PICKLED = "safepickle-fields"  # a header's entry for those of its others that are pickled
_ATOMS = frozenset({type(None), bool, float, str, bytes})


def patch_serialize(module: Any, changes: Changes) -> None:
    # msgpack takes these, the last ones with dask's help.
    accepted = (int, float, str, bytes, bytearray, memoryview, enum.Enum, module.Serialize)

    def serialize(stock: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            header, frames = stock(*args, **kwargs)
        except TypeError as error:
            if isinstance(error, UnpicklableError) or error.__cause__ is None:
                raise
            raise _with_paths(error, error.__cause__) from _reason(error.__cause__)
        if header.get("serializer", "pickle") != "pickle":
            fields = {k: v for k, v in header.items() if not _survives(v, accepted)}
            if fields:
                header = {k: v for k, v in header.items() if k not in fields}
                header[_PICKLED] = pickler.dumps(fields)
        return header, frames

    def deserialize(stock: Callable[..., Any], header: Any, *args: Any, **kwargs: Any) -> Any:
        if _PICKLED in header:
            header = dict(header)
            header.update(pickle.loads(header.pop(_PICKLED)))
        return stock(header, *args, **kwargs)

    changes.redirect(module.serialize, serialize)
    changes.redirect(module.deserialize, deserialize)


def _with_paths(vague: TypeError, cause: BaseException) -> TypeError:
    """In place of "Could not serialize object", and still the TypeError that callers catch."""
    if isinstance(cause, UnpicklableError):
        return cause
    return noted_refusal(cause) or UnpicklableError(f"{vague.args[0]}: {_describe(cause)}")


def _describe(error: BaseException) -> str:
    return f"{type_name(type(error))}: {error}"


def _reason(cause: BaseException) -> BaseException | None:
    return cause.__cause__ if isinstance(cause, UnpicklableError) else cause


def _survives(value: Any, accepted: tuple[type, ...]) -> bool:
    kind = type(value)
    if kind is int:
        return bool(-(2**63) <= value < 2**64)
    if kind in _ATOMS:
        return True
    if isinstance(value, dict):
        value = [*value, *value.values()]
    if isinstance(value, (list, tuple, set)):
        return all(_survives(item, accepted) for item in value)
    return isinstance(value, accepted) and not _is_numpy_scalar(value)


def _is_numpy_scalar(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("numpy"), "generic", ()))


def patch_log_event(class_name: str, module: Any, changes: Changes) -> None:
    def log_event(stock: Callable[..., Any], self: Any, topic: Any, msg: Any) -> Any:
        return stock(self, topic, _plain(msg))

    changes.wrap(getattr(module, class_name), "log_event", log_event)


def _plain(value: Any) -> Any:
    """Events are plain data, which the scheduler keeps and any client may read."""
    if isinstance(value, dict):
        return {_plain(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        items = map(_plain, value)
        return list(items) if isinstance(value, list) else tuple(items)
    return value.item() if _is_numpy_scalar(value) else value
