"""`torch.save`, in both of its formats. Tensors are still stored by torch."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from types import ModuleType
from typing import Any

from safepickle.hosts import stores
from safepickle.hosts.changes import Changes


class _Host(stores.Store):
    takes_corrections = False  # by default `torch.load` refuses any function that it does not know


_PICKLE = stores.pickle_for(_Host())


def _save(
    stock: Callable[..., None], obj: object, file: object, module: object, *rest: Any, **named: Any
) -> None:
    """Any other `pickle_module` is the user's own choice."""
    stock(obj, file, _PICKLE if module is pickle else module, *rest, **named)


def _patch(serialization: ModuleType, changes: Changes) -> None:
    changes.wrap(serialization, "_save", _save)
    changes.wrap(serialization, "_legacy_save", _save)


SEAMS = {"torch.serialization": _patch}
