"""PyTorch: a tensor counts by its values, not by the storage that it is a view of."""

from __future__ import annotations

import ctypes
from typing import Any

import torch

from safepickle.hashing.nodes import Node, contents, record
from safepickle.hashing.objects import describe_reduced, own_attributes
from safepickle.hashing.reader import Reader

_SPARSE_PARTS = {
    "torch.sparse_coo": ("_indices", "_values", "is_coalesced"),
    "torch.sparse_csr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_bsr": ("crow_indices", "col_indices", "values"),
    "torch.sparse_csc": ("ccol_indices", "row_indices", "values"),
    "torch.sparse_bsc": ("ccol_indices", "row_indices", "values"),
}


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
        ".grad_dtype": str(getattr(tensor, "grad_dtype", None)) if tensor.is_leaf else None,
        ".grad_fn": tensor.grad_fn and _history(tensor),
        ".retains_grad": tensor.retains_grad,
        ".is_inference()": tensor.is_inference(),
        ".names": None if tensor.is_nested else getattr(tensor, "names", None),
        ".<tangent>": torch.autograd.forward_ad.unpack_dual(tensor).tangent,
        ".<hooks>": _hooks(tensor),
        **_values(tensor.detach()),
        **own_attributes(tensor),
    }
    return record("tensor", parts, has_identity=True)


def _hooks(tensor: Any) -> Node:
    before = tensor._backward_hooks or {}
    after = getattr(tensor, "_post_accumulate_grad_hooks", None) or {}
    return Node("hooks", [*before.values(), *(("after", hook) for hook in after.values())])


def _history(tensor: Any) -> Node:
    """The operations that `backward` would go through, each with the numbers of the next ones."""
    steps, numbers = [tensor.grad_fn], {tensor.grad_fn: 0}
    rows: list[Any] = [tensor.output_nr]
    for step in steps:
        for following, _ in step.next_functions:
            if following is not None and following not in numbers:
                numbers[following] = len(steps)
                steps.append(following)
        inputs = tuple((numbers.get(other), output) for other, output in step.next_functions)
        parts = {f".{name}": getattr(step, name, None) for name in ("variable", "_forward_cls")}
        parts.update({".next_functions": inputs, **_saved(step), **own_attributes(step)})
        rows.append(record(step.name(), parts))
    return Node("history", rows)


def _saved(step: Any) -> dict[str, Any]:
    """What an operation keeps for its gradient."""
    parts: dict[str, Any] = {}
    for name in (name for name in dir(step) if name.startswith(("_saved_", "saved_tensors"))):
        try:
            raw = getattr(step, f"_raw_{name.lstrip('_')}", ())
            if any(getattr(item, "unpack_hook", None) for item in _as_tuple(raw)):
                continue  # reading it would run the user's code, such as a checkpointed layer
            values = _as_tuple(getattr(step, name))
        except RuntimeError:  # `backward` has freed it, or it was changed in place
            continue
        parts[f".{name}"] = tuple(v.detach() if torch.is_tensor(v) else v for v in values)
    return parts


def _as_tuple(value: Any) -> tuple[Any, ...]:
    return value if type(value) is tuple else (value,)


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
        names = _SPARSE_PARTS[str(tensor.layout)]
        return {**shape, **{f".{name}()": getattr(tensor, name)() for name in names}}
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
