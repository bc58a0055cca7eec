"""Which built-in describer serves which type. A library's file loads when its type is first met."""

from __future__ import annotations

import enum
import functools
import pickle
import types
import weakref
from collections.abc import Callable
from typing import Any

from safepickle.hashing import classes, functions, objects
from safepickle.hashing.nodes import Node
from safepickle.hashing.reader import Reader
from safepickle.imports import lazy_module
from safepickle.registry import Registry, Target

Describer = Callable[[Any, Reader], Node]

_EXACT: dict[type, Describer] = {
    tuple: objects.describe_tuple,
    list: objects.describe_list,
    dict: objects.describe_dict,
    str: objects.describe_text,
    bytes: objects.describe_bytes,
    bytearray: objects.describe_bytes,
    object: objects.describe_bare_object,
    pickle.PickleBuffer: objects.describe_buffer,
    types.FunctionType: functions.describe_function,
    types.TracebackType: objects.describe_traceback,
    types.CodeType: functions.describe_code,
    types.CellType: functions.describe_cell,
    types.MethodType: functions.describe_method,
}
_families = Registry(None)


def describer_for(cls: type) -> Describer:
    if cls in _EXACT:
        return _EXACT[cls]
    if issubclass(cls, type):
        return classes.describe_class
    if issubclass(cls, enum.Enum):
        return classes.describe_member
    return _families.lookup(cls, "fingerprint") or objects.describe_reduced


def _add(describer: Describer, *targets: Target) -> None:
    for target in targets:
        _families.register(target, describer, subclasses=True, purpose="fingerprint")


def _library(file: str, function: str) -> Describer:
    module = lazy_module(f"hashing.libraries.{file}")
    return lambda obj, graph: getattr(module, function)(obj, graph)


def _without(*caches: str) -> Describer:
    return functools.partial(objects.describe_reduced, without=caches)


_add(objects.describe_set, set, frozenset)
_add(objects.describe_weak_set, weakref.WeakSet)
_add(functions.describe_module, types.ModuleType)
_add(functions.describe_partial, functools.partial)
_add(_without("_method_cache"), functools.singledispatchmethod)

_add(_library("numpy", "describe_array"), "numpy.ndarray")
_add(_library("numpy", "describe_scalar"), "numpy.generic")
_add(_library("numpy", "describe_masked"), "numpy.ma.MaskedArray", "numpy.ma.core.MaskedArray")
_add(_library("pandas", "describe_frame"), "pandas.DataFrame", "pandas.core.frame.DataFrame")
_add(_library("pandas", "describe_series"), "pandas.Series", "pandas.core.series.Series")
_add(_library("pandas", "describe_index"), "pandas.Index", "pandas.core.indexes.base.Index")
_add(_library("pandas", "describe_array"), "pandas.core.arrays.base.ExtensionArray")
_add(_library("pandas", "describe_array"), "pandas.api.extensions.ExtensionArray")
_add(_without("_cache"), "pandas.core.dtypes.base.ExtensionDtype")
_add(_without("_cache"), "pandas.api.extensions.ExtensionDtype")
_add(_library("arrow", "describe_table"), "pyarrow.lib.Table", "pyarrow.lib.RecordBatch")
_add(_library("arrow", "describe_column"), "pyarrow.lib.Array", "pyarrow.lib.ChunkedArray")
_add(_library("torch", "describe_tensor"), "torch.Tensor")
_add(_library("torch", "describe_module"), "torch.nn.modules.module.Module")
_add(_library("torch", "describe_storage"), "torch.storage.TypedStorage")
_add(_library("torch", "describe_storage"), "torch.storage.UntypedStorage")
_add(
    _library("transformers", "describe_tokenizer"),
    "transformers.tokenization_utils_base.PreTrainedTokenizerBase",
)
_add(_library("numba", "describe_dispatcher"), "numba.core.dispatcher.Dispatcher")
_add(_library("numba", "describe_ufunc"), "numba.np.ufunc.dufunc.DUFunc")
_add(_library("numba", "describe_ufunc"), "numba.np.ufunc.gufunc.GUFunc")
_add(_library("joblib", "describe_cached"), "joblib.memory.MemorizedFunc")
_add(_library("tqdm", "describe_bar"), "tqdm.std.tqdm")
_add(_library("torch", "describe_compiled"), f"{functions.TORCH_COMPILER}.OptimizedModule")
_add(_library("regex", "describe_pattern"), "_regex.Pattern")
_add(_without("_ufunc"), "numpy.vectorize")
_add(_without("_transform", "_vertex_to_simplex"), "scipy.spatial._qhull.Delaunay")
_add(_library("trees", "describe_scipy_tree"), "scipy.spatial._ckdtree.cKDTree")
_add(_library("trees", "describe_sklearn_tree"), "sklearn.neighbors._kd_tree.KDTree")
_add(_library("trees", "describe_sklearn_tree"), "sklearn.neighbors._ball_tree.BallTree")
_add(objects.describe_without_cached_properties, "ipaddress._BaseNetwork")
_add(
    functools.partial(objects.describe_without_cached_properties, also=("__networkx_cache__",)),
    "networkx.classes.graph.Graph",
)
# These hold addresses.
_add(_without("_stop_words_id"), "sklearn.feature_extraction.text._VectorizerMixin")
_add(_without("cls_ref"), "pydantic._internal._decorators.Decorator")
_add(_without("_has_sorted_indices", "_has_canonical_format"), "scipy.sparse._base._spbase")
