"""Objects that libraries wrap around users' own: wrapt's proxies, torch's parameters."""

from __future__ import annotations

import importlib
from typing import Any

from safepickle.rebuild.instances import fill_raw, slots_of

__all__ = [
    "bound",
    "fill_parameter",
    "fill_parametrized",
    "fill_proxy",
    "fill_tensor",
    "parameter",
    "proxy",
]


def proxy(cls: Any, base: Any, arguments: tuple[Any, ...]) -> Any:
    """A wrapt proxy, made without the constructor of its subclass."""
    new = base.__new__(cls)
    base.__init__(new, *arguments)
    return new


def fill_proxy(new: Any, attributes: dict[str, Any]) -> None:
    slots = slots_of(type(new))
    for name, value in attributes.items():
        if name in slots:
            slots[name].__set__(new, value)
        else:
            new.__self_dict__[name] = value


def bound(descriptor: Any, instance: Any, owner: Any) -> Any:
    return descriptor.__get__(instance, owner)


def parameter(cls: Any, data: Any, requires_grad: bool) -> Any:
    """A subclass of torch's `Parameter`, made without its constructor."""
    return cls._make_subclass(cls, data, requires_grad)


def fill_parameter(new: Any, state: tuple[Any, Any]) -> None:
    attributes, gradient = state
    hook = type(new).__setstate__
    # The `__setstate__` of a tensor is for an old format.
    (fill_raw if hook.__module__ == "torch._tensor" else hook)(new, attributes)
    new.grad = gradient


def fill_tensor(new: Any, state: tuple[Any, dict[str, Any]]) -> None:
    """The state that `fill_parameter` takes, if any, and then autograd's attributes."""
    from torch.utils.hooks import RemovableHandle

    of_subclass, autograd = state
    if of_subclass is not None:
        fill_parameter(new, of_subclass)
    for name, value in autograd.items():
        setattr(new, name, value)
        if name.endswith("_hooks"):  # or the next hook could get the number of one, and replace it
            RemovableHandle.next_id = max(RemovableHandle.next_id, max(value, default=-1) + 1)


def fill_parametrized(module: Any, state: Any) -> None:
    """Fill a module of the plain class, then give it a class of its own, as torch does."""
    parametrize = importlib.import_module("torch.nn.utils.parametrize")
    own_state, names = state
    module.__setstate__(own_state)
    parametrize._inject_new_class(module)
    for name in names:
        parametrize._inject_property(module, name)
