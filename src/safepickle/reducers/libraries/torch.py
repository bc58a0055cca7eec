"""PyTorch."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch

from safepickle.errors import UnpicklableError
from safepickle.rebuild import functions, wrappers
from safepickle.rebuild.instances import blank
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.by_name import settings
from safepickle.reducers.by_name.places import Place, by_place
from safepickle.reducers.calls import LEFT_TO_PICKLE, Call, Reduction, two_phase
from safepickle.reducers.context import Context
from safepickle.reducers.instances import attributes_of, expect

builtin = Family(Holds.DATA)

_Parameter = torch.nn.Parameter


@builtin("torch.storage.TypedStorage", subclasses=False)
def reduce_storage(storage: Any, context: Context) -> Reduction:
    """Each tensor wraps its memory anew, so pickle would give every view a copy of its own."""
    expect(storage, "_untyped_storage")
    first = context.shared(("storage", storage._untyped_storage._cdata), storage, lambda: storage)
    if first is storage:
        return LEFT_TO_PICKLE
    memory = Call(getattr, first, "_untyped_storage")
    cls: Any = type(storage)
    wrap = functools.partial(cls, wrap_storage=memory, dtype=storage.dtype, _internal=True)
    return wrap, ()


@builtin("torch.storage.UntypedStorage", subclasses=False)
def reduce_untyped(memory: Any, context: Context) -> Reduction:
    """The storage of a newer dtype, such as float8. torch cannot load its own pickle of it.

    It arrives as a storage of bytes, as from `torch.load`.
    """
    cls: Any = torch.TypedStorage
    return functions.same, (cls(wrap_storage=memory, dtype=torch.uint8, _internal=True),)


@builtin("torch.Tensor", "torch.nn.parameter.Parameter")
def reduce_tensor(tensor: Any, context: Context) -> Reduction:
    """torch's own pickle drops the gradient, its dtype and its hooks, which training needs."""
    autograd = _autograd(tensor)
    if _inherits_parameters_hook(type(tensor)):  # which makes a plain one, whatever the class
        arguments = type(tensor), tensor.data, tensor.requires_grad
        state = (attributes_of(tensor), None), autograd
        return two_phase(wrappers.parameter, arguments, wrappers.fill_tensor, state)
    if not autograd:
        return LEFT_TO_PICKLE
    if "_backward_hooks" in autograd:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "backward hook .* will not be serialized")
            make, arguments = tensor.__reduce_ex__(context.protocol)
    else:
        make, arguments = tensor.__reduce_ex__(context.protocol)
    return two_phase(make, arguments, wrappers.fill_tensor, (None, autograd))


def _inherits_parameters_hook(cls: Any) -> bool:
    return cls is not _Parameter and cls.__reduce_ex__ is _Parameter.__reduce_ex__


def _autograd(tensor: Any) -> dict[str, Any]:
    """The attributes of autograd's that a new tensor lacks, in the order in which to set them."""
    found = {}
    is_leaf, dtype = tensor.is_leaf, tensor.dtype
    if is_leaf and (allowed := getattr(tensor, "grad_dtype", dtype)) != dtype:
        found["grad_dtype"] = dtype = allowed
    if (is_leaf or tensor.retains_grad) and (gradient := tensor.grad) is not None:
        fits = gradient.device == tensor.device and dtype in (None, gradient.dtype)
        if not fits or not (tensor.is_nested or gradient.shape == tensor.shape):
            raise UnpicklableError(
                "its gradient has another shape, dtype or device than torch lets a copy take; "
                "set its .grad to None"
            )
        found["grad"] = gradient
    for name in "_backward_hooks", "_post_accumulate_grad_hooks":
        if hooks := getattr(tensor, name, None):
            kept = [(k, f) for k, f in hooks.items() if not hasattr(f, "__torch_unserializable__")]
            # A handle that removes a hook refers to the dict itself.
            found[name] = hooks if len(kept) == len(hooks) else type(hooks)(kept)
    return found


def reduce_parametrized(module: Any, context: Context) -> Reduction:
    """torch gives the module a class of its own, whose `__getstate__` only refuses."""
    expect(torch.nn.utils.parametrize, "_inject_new_class", "_inject_property")
    cls = type(module)
    state = super(cls, module).__getstate__(), list(module.parametrizations)
    return two_phase(blank, cls.__bases__, wrappers.fill_parametrized, state)


@builtin("torch._C.Generator")
def reduce_generator(generator: Any, context: Context) -> Reduction:
    return settings.reduce_global_generator(generator, context)


@builtin("torch._ops.OpOverload", "torch._ops.OpOverloadPacket")
def reduce_operator(operator: Any, context: Context) -> Reduction:
    """One such as `torch.ops.aten.add.Tensor`, which prints as its own path."""
    return by_place(operator, Place("torch", f"ops.{operator}"))
