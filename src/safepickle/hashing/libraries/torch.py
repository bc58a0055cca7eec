"""PyTorch: a tensor counts by its values, not by the storage that it is a view of."""

from __future__ import annotations

import ctypes
from typing import Any

import torch

from safepickle.hashing.nodes import Node, contents, record
from safepickle.hashing.objects import describe_reduced, own_attributes
from safepickle.hashing.reader import Reader


def describe_tensor(tensor: Any, graph: Reader) -> Node:
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        return describe_reduced(tensor, graph)  # a wrapper, with no values of its own
    with torch._C.DisableTorchFunctionSubclass():  # a subclass's hook sees every attribute read
        return _describe_values(tensor)


def _describe_values(tensor: Any) -> Node:
    parts = {
        ".__class__": type(tensor),
        ".dtype": str(tensor.dtype),
        ".layout": str(tensor.layout),
        ".device": tensor.device.type,
        ".requires_grad": tensor.requires_grad,
        ".grad": tensor.grad if tensor.is_leaf or tensor.retains_grad else None,
        ".<hooks>": tuple((tensor._backward_hooks or {}).values()),
        **_values(tensor.detach()),
        **own_attributes(tensor),
    }
    return record("tensor", parts, has_identity=True)


def _values(tensor: Any) -> dict[str, Any]:
    if tensor.is_nested:
        return {"": tuple(tensor.unbind())}
    shape = {".shape": tuple(tensor.shape)}
    if tensor.is_meta:
        return shape
    if tensor.is_quantized:
        return {"": tensor.dequantize(), ".int_repr()": tensor.int_repr(), **_scales(tensor)}
    if tensor.is_mkldnn:
        return {"": tensor.to_dense()}
    if tensor.layout != torch.strided:
        entries = tensor.to_sparse().coalesce()
        return {**shape, ".indices()": entries.indices(), ".values()": entries.values()}
    dense = tensor.cpu().resolve_conj().resolve_neg().contiguous()
    return {**shape, "": _memory(dense.data_ptr(), dense.numel() * dense.element_size())}


def _scales(tensor: Any) -> dict[str, Any]:
    if tensor.qscheme() == torch.per_tensor_affine:
        return {".<scales>": (tensor.q_scale(), tensor.q_zero_point())}
    scales = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
    return {".<scales>": (*scales, tensor.q_per_channel_axis())}


def _memory(address: int, size: int) -> Node:
    """A tensor offers its memory only through numpy, which is optional and lacks some dtypes."""
    return contents(
        [memoryview((ctypes.c_char * size).from_address(address)).cast("B")] if size else []
    )


def describe_storage(storage: Any, graph: Reader) -> Node:
    """A storage counts by its bytes, since its own pickle has its address in it."""
    memory = getattr(storage, "_untyped_storage", storage).cpu()
    parts = {
        ".dtype": str(getattr(storage, "dtype", None)),
        "": _memory(memory.data_ptr(), memory.nbytes()),
    }
    return record("storage", parts, has_identity=True)


def describe_module(module: Any, graph: Reader) -> Node:
    """Hooks are kept under numbers that count every hook the process has made."""
    tables = {
        name: table
        for name, table in vars(module).items()
        if "_hooks" in name and isinstance(table, dict) and table
    }
    node = describe_reduced(module, graph, without=tables)
    if not tables:
        return node
    numbers = sorted({number for table in tables.values() for number in table})
    hooks = {
        f".{name}": tuple((numbers.index(number), hook) for number, hook in table.items())
        for name, table in tables.items()
    }
    return record(node.kind, {"": node, **hooks}, has_identity=True)


def describe_compiled(module: Any, graph: Reader) -> Node:
    return record("compiled", {".__class__": type(module), "._orig_mod": module._orig_mod})
