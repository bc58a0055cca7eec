"""What `verify` knows of libraries: where their values are, and which attributes are no state."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

from safepickle.diagnose import settings
from safepickle.diagnose.attributes import real_attributes
from safepickle.errors import type_name
from safepickle.hashing import catalog
from safepickle.hashing.nodes import Node, record
from safepickle.hashing.packages import release_of
from safepickle.hashing.reader import Reader
from safepickle.introspect.hooks import CONTENT_HOOKS, REDUCE_HOOKS, STATE_HOOKS
from safepickle.rebuild import names as by_name

# The fingerprint reads these by their values, whatever their layout in memory, and past any hook.
_READ_BY_VALUE = frozenset(
    {"numpy.ndarray", "numpy.generic", "torch.Tensor", "_regex.Pattern"}
    | {"torch.storage.TypedStorage", "torch.storage.UntypedStorage"}
    | {"pyarrow.lib.Table", "pyarrow.lib.RecordBatch", "pyarrow.lib.Array"}
    | {"pyarrow.lib.ChunkedArray", "pandas.core.generic.NDFrame", "pandas.Index"}
    | {"pandas.core.indexes.base.Index", "pandas.core.arrays.base.ExtensionArray"}
    | {"pandas.api.extensions.ExtensionArray", "numba.core.dispatcher.Dispatcher"}
    | {"numba.np.ufunc.dufunc.DUFunc", "numba.np.ufunc.gufunc.GUFunc"}
)
# These go by name, or their public attributes are a connection or a table of addresses.
_NO_PUBLIC_STATE = frozenset(
    {"logging.Logger", "blinker.base.Signal", "django.dispatch.dispatcher.Signal"}
    | {"aiohttp.client_reqrep.ClientResponse", "threading.Condition"}
)
_COUNT_ANYWHERE = ("torch.Tensor", "_ssl._SSLContext")
_SQL_EXPRESSIONS = ("sqlalchemy.sql.base.Executable", "sqlalchemy.sql.elements.ColumnElement")
# A library makes these on first use, and they hold nothing.
PLACEHOLDERS = frozenset({"sqlalchemy.event.attr._EmptyListener"})
_CACHE = re.compile(r"^_.*(cache|memo(?!ry)|hash)", re.IGNORECASE)
# Attributes that a library's hook leaves out because they are derived, or are a spent connection.
_DERIVED = {
    "fsspec.spec.AbstractFileSystem": "_fs_token_ _pid",
    "httpx.Request": "stream",
    "httpx.Response": "stream extensions",
    "matplotlib.artist.Artist": "stale_callback",
    "pydantic_core._pydantic_core.ValidationError": "args",
    "requests.models.Response": "connection raw",
    "sqlalchemy.sql.elements.quoted_name": "lower upper",
    "sympy.core.basic.Basic": "_assumptions",
    "torch.nn.modules.module.Module": "_compiled_call_impl",
    # A scheduler wraps `step`, only to warn of calls in the wrong order.
    "torch.optim.optimizer.Optimizer": "step _opt_called _warned_capturable_if_run_uncaptured",
}
T = TypeVar("T")


def _by_class(question: Callable[[type], T]) -> Callable[[type], T]:
    """Keep the answers, since each is asked for every attribute of every instance."""
    return functools.lru_cache(maxsize=256)(question)


def describer_for(cls: type) -> catalog.Describer | None:
    """How to read a type whose attributes alone would mislead."""
    names = _lineage(cls)
    if "PIL.Image.Image" in names:
        return _describe_image
    if not names.isdisjoint(_SQL_EXPRESSIONS) and "sqlalchemy.sql.schema.SchemaItem" not in names:
        return _describe_sql
    if names.isdisjoint(_READ_BY_VALUE):
        return None
    describer = catalog.describer_for(cls)

    def describe(obj: Any, graph: Reader) -> Node:
        node = describer(obj, graph)
        parts = dict(zip(node.labels, node.parts, strict=False))
        if "torch.Tensor" in names:
            # A copy is always a leaf, so gradients stop flowing to what the original was made from.
            parts[".grad_fn"] = obj.grad_fn and obj.grad_fn.name()
            parts.pop(".is_inference()", None)  # a copy can do all that such a tensor can
        if ".<reduction>" in parts:  # an array's subclass with a hook, which is not to be believed
            del parts[".<reduction>"]
            parts.update(real_attributes(obj))
        return record(node.kind, parts, node.has_identity, node.content) if parts else node

    return describe


@_by_class
def settings_reader(cls: type) -> settings.SettingsReader | None:
    return settings.reader_for(map(type_name, cls.__mro__))


def public_state(obj: Any, maker: object) -> dict[str, Any]:
    """What shows of an object that a built-in reducer rebuilds, whatever that reducer says."""
    names = _lineage(type(obj))
    if getattr(maker, "__module__", None) == by_name.__name__ or names & _NO_PUBLIC_STATE:
        return {}
    # A handler's copy opens its file when it first writes, and then appends.
    found = real_attributes(obj, ("stream", "mode") if "logging.FileHandler" in names else ())
    parts = {label: part for label, part in found.items() if label[:2] != "._"}
    if "lxml.etree._Element" in names:
        parts[".sourceline"] = tuple(node.sourceline for node in obj.iter())
    return parts


@_by_class
def is_librarys(cls: type) -> bool:
    return bool(release_of(str(cls.__module__)))


def is_users_data(obj: object) -> bool:
    """Whether it counts wherever it is, even in a library's private attribute."""
    if type(obj) is FunctionType:
        return not release_of(str(obj.__module__))
    cls = type(obj)
    return not is_librarys(cls) or not _lineage(cls).isdisjoint(_COUNT_ANYWHERE)


@_by_class
def answers_for_itself(cls: type) -> bool:
    """Whether a library wrote both the class and a hook that picks what to pickle of it."""
    if settings_reader(cls):
        return False
    return is_librarys(cls) and any(
        type(class_attribute(cls, hook)) is FunctionType for hook in CONTENT_HOOKS
    )


def has_users_hook(cls: type) -> bool:
    hooks = (*REDUCE_HOOKS, *STATE_HOOKS)
    return any(
        any(hook in vars(base) for hook in hooks) and not is_librarys(base) for base in cls.__mro__
    )


def is_derived(cls: type, name: str) -> bool:
    """Whether a library's hook is right to leave an attribute out."""
    if settings_reader(cls):
        return False
    return is_pickled_by_a_library(cls) and (name in _derived(cls) or bool(_CACHE.search(name)))


@_by_class
def _derived(cls: type) -> list[str]:
    return [name for base in _lineage(cls) for name in _DERIVED.get(base, "").split()]


@_by_class
def is_pickled_by_a_library(cls: type) -> bool:
    return any(map(is_librarys, cls.__mro__[:-1])) and not has_users_hook(cls)


def is_lazy(cls: type, name: str) -> bool:
    """Whether the class works an attribute out when it is missing, as `cached_property` does."""
    kind = type(class_attribute(cls, name))
    return hasattr(kind, "__get__") and not hasattr(kind, "__set__") and kind is not FunctionType


def class_attribute(cls: type, name: str) -> object:
    """Unlike getattr, this runs no descriptor: a mock's would add a child to the original."""
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), None)


@_by_class
def _lineage(cls: type) -> frozenset[str]:
    return frozenset(map(type_name, cls.__mro__))


def _describe_sql(expression: Any, graph: Reader) -> Node:
    """An expression is read as the database would read it, since its tree gathers memos."""
    compiled = expression.compile()
    return record("SQL expression", {".<sql>": str(compiled), ".<params>": compiled.params})


def _describe_image(image: Any, graph: Reader) -> Node:
    """A picture that was opened from a file also has a decoder, which is of no more use."""
    parts = {
        ".__class__": type(image),
        ".mode": image.mode,
        ".size": image.size,
        "": image.tobytes(),
        ".palette": image.getpalette(None),
        ".info": image.info,
        ".quantization": getattr(image, "quantization", None),  # a JPEG's quality
    }
    with contextlib.suppress(AttributeError):  # a still has no frames, and a copy has lost them
        if image.n_frames > 1:
            parts.update({".n_frames": image.n_frames, ".tell()": image.tell()})
    return record(type_name(type(image)), parts, has_identity=True)
