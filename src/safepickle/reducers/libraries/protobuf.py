"""protobuf's message classes, which are made from the descriptions of their files."""

from __future__ import annotations

from typing import Any

from safepickle.rebuild import messages as rebuild
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import LEFT_TO_PICKLE, Call, Reduction
from safepickle.reducers.context import Context

builtin = Family(Holds.VIEW)


@builtin("google._upb._message.MessageMeta")
def reduce_message_class(cls: Any, context: Context) -> Reduction:
    """protoc names a class's module after its .proto file, wherever the module is then put."""
    if context.by_name(cls):
        return LEFT_TO_PICKLE
    return rebuild.message_class, (_file(cls.DESCRIPTOR.file, context), cls.DESCRIPTOR.full_name)


def _file(file: Any, context: Context) -> Call:
    def make() -> Call:
        pool = file.pool
        is_default = pool is rebuild.pool(is_default=True)
        made = context.shared(("pool", id(pool)), pool, lambda: Call(rebuild.pool, is_default))
        needs = [_file(dependency, context) for dependency in file.dependencies]
        return Call(rebuild.add_file, made, file.name, file.serialized_pb, needs)

    return context.shared(("proto", id(file)), file, make)
