"""msgspec, whose metaclass reads a struct's fields and options once, from the class statement."""

from __future__ import annotations

import functools
import typing
from typing import Any

import msgspec

from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import Call, Reduction
from safepickle.reducers.context import Context
from safepickle.reducers.definitions import class_hooks
from safepickle.reducers.definitions.classes import reduce_class

builtin = Family(Holds.VIEW)


@builtin("msgspec._core.StructMeta", over_hooks=True)
def reduce_struct_class(cls: Any, context: Context) -> Reduction:
    return reduce_class(cls, context, statement=_statement)


def _statement(cls: Any, body: dict[str, Any], context: Context) -> tuple[Any, Any]:
    """The fields that the class itself declares, and every option, inherited or not."""
    names, defaults = cls.__struct_fields__, cls.__struct_defaults__
    defaults = (msgspec.NODEFAULT,) * (len(names) - len(defaults)) + defaults
    positional = len(cls.__match_args__)
    own = class_hooks.annotations_of(cls)
    namespace = {k: v for k, v in body.items() if k not in ("__slots__", *names)}
    namespace["__annotations__"] = {name: typing.Any for name in names if name in own}
    for name, encoded, default in zip(names, cls.__struct_encode_fields__, defaults, strict=True):
        if name in own:
            namespace[name] = Call(functools.partial(msgspec.field, name=encoded, **_as(default)))
    if "__post_init__" in vars(cls):  # the metaclass keeps the one that it sees
        namespace.update(class_hooks.early(cls, "__post_init__", cls.__post_init__, context))
    config = cls.__struct_config__
    keywords = {name: getattr(config, name) for name in dir(config) if not name.startswith("_")}
    keywords["kw_only"] = any(name in own for name in names[positional:])
    return namespace, keywords


def _as(default: Any) -> dict[str, Any]:
    if type(default).__name__ == "Factory" and type(default).__module__.startswith("msgspec"):
        return {"default_factory": default.factory}
    return {} if default is msgspec.NODEFAULT else {"default": default}
