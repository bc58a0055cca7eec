"""wrapt's proxies and decorators. They forward every attribute, and refuse pickle themselves."""

from __future__ import annotations

from typing import Any

import wrapt

from safepickle.introspect import origins
from safepickle.rebuild import wrappers as rebuild
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import Reduction, two_phase
from safepickle.reducers.context import Context
from safepickle.reducers.instances import expect, raw_attributes

builtin = Family(Holds.VIEW)

_BaseProxy = getattr(wrapt, "BaseObjectProxy", wrapt.ObjectProxy)


@builtin("_wrappers.ObjectProxy", "wrapt.wrappers.ObjectProxy")
def reduce_proxy(proxy: Any, context: Context) -> Reduction:
    if isinstance(proxy, wrapt.BoundFunctionWrapper):
        expect(proxy, "_self_parent", "_self_owner")
        parent, instance, owner = proxy._self_parent, proxy._self_instance, proxy._self_owner
        return rebuild.bound, (parent, None if instance is owner else instance, owner)
    if issubclass(type(proxy), wrapt.FunctionWrapper):
        return _reduce_decorated(proxy, context)
    expect(proxy, "__self_dict__")
    arguments = type(proxy), _BaseProxy, (proxy.__wrapped__,)
    return two_phase(rebuild.proxy, arguments, rebuild.fill_proxy, _attributes(proxy))


def _reduce_decorated(proxy: Any, context: Context) -> Reduction:
    module, name = getattr(proxy, "__module__", ""), getattr(proxy, "__qualname__", "<")
    if origins.resolve(module, name) is proxy and context.by_name(proxy):
        return name
    expect(proxy, "__self_dict__")
    parts = proxy.__wrapped__, proxy._self_wrapper, proxy._self_enabled
    arguments = type(proxy), wrapt.FunctionWrapper, parts
    return two_phase(rebuild.proxy, arguments, rebuild.fill_proxy, _attributes(proxy))


def _attributes(proxy: Any) -> dict[str, Any]:
    return {**proxy.__self_dict__, **raw_attributes(proxy)[1]}
