"""The check of a payload for a file: it holds a credential only in the user's own data.

It looks at the finished bytes, so it covers every reducer and option. The slow steps, a dump by
plain pickle and the search for paths, are taken only once a credential has been found.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from safepickle.dumping.buffers import KeptBuffers
from safepickle.dumping.fast import truncate
from safepickle.dumping.pickler import Pickler
from safepickle.errors import UnpicklableError
from safepickle.imports import lazy_module
from safepickle.introspect.origins import package_of
from safepickle.reducers import credentials
from safepickle.reducers.by_name import settings
from safepickle.reducers.calls import LEFT_TO_PICKLE, Reduction
from safepickle.reducers.context import BuiltinReducer, Context
from safepickle.reducers.instances import from_state, raw_attributes

if TYPE_CHECKING:
    from safepickle.dumping import leak_paths, own_data
    from safepickle.dumping.context import DumpContext
else:
    leak_paths = lazy_module("dumping.leak_paths")
    own_data = lazy_module("dumping.own_data")


def for_file(cls: type, inner: BuiltinReducer | None) -> BuiltinReducer | None:
    """A wrapper that notes the clients that hold credentials, and refuses `os.environ`."""
    # Parts of a boto3 client keep `os.environ` to look settings up in, so they mean the loader's.
    looks_up = package_of(cls.__module__) in ("botocore", "aiobotocore")
    if not (looks_up or cls is os._Environ or credentials.attributes_to_check(cls)):
        return inner

    def reduce(obj: object, context: Context) -> Reduction:
        if obj is os.environ or obj is getattr(os, "environb", None):
            raise UnpicklableError(
                "it would load as the loader's own environment; save dict(os.environ), "
                "or only the variables that you need"
            )
        if credentials.held_by(obj):
            clients_met(context)[id(obj)] = obj
        if looks_up and id(os.environ) in map(id, raw_attributes(obj)[0].values()):
            return from_state(obj, settings.referred_in(vars(obj), context))
        return LEFT_TO_PICKLE if inner is None else inner(obj, context)

    return reduce


def clients_met(context: Context) -> dict[int, object]:
    """The clients with credentials that `for_file` has met in this dump, by their ids."""
    return context.once_per_dump(_no_clients, None)


def _no_clients(_: None) -> dict[int, object]:
    return {}


def refuse(obj: object, chunks: Sequence[Any], context: DumpContext) -> None:
    """Raise if the payload of `obj` holds a credential that its plain data does not."""
    variables, clients = _found_in(chunks, credentials.in_environment()), clients_met(context)
    if not (variables or clients):
        return
    own_chunks, own_objects = own_data.written(obj, context.protocol)
    for value in _found_in(own_chunks, variables):
        del variables[value]
    if variables or clients.keys() - own_objects:
        leak_paths.refuse(obj, context, variables, own_objects, None)


class SecretFreePickler(Pickler):
    """A pickler that refuses every credential, for what pickle cannot write at all."""

    def __init__(self, file: Any, protocol: int, kept: KeptBuffers, context: DumpContext) -> None:
        super().__init__(file, protocol, kept, context=context)
        self._kept_buffers = kept.buffers

    def _fill_chunks(self, obj: object) -> None:
        earlier = len(self._kept_buffers)
        super()._fill_chunks(obj)
        written = [*self._chunks, *self._kept_buffers[earlier:]]
        variables = _found_in(written, credentials.in_environment())
        if variables or clients_met(self.dump_context):
            memo = self._take_memo().copy()
            truncate(memo, self._size_before(memo, with_marker=True))
            leak_paths.refuse(obj, self.dump_context, variables, (), memo)


def _found_in(chunks: Sequence[Any], secrets: Mapping[str, str]) -> dict[str, str]:
    """The `secrets` that a payload holds, each with the name of its variable."""
    if not secrets:
        return {}
    # In the place of a callable, joblib will write an array.
    searched = [chunk for chunk in chunks if not callable(chunk)]
    return {
        value: name
        for value, name in secrets.items()
        if any(credentials.is_in(chunk, credentials.spellings(value)) for chunk in searched)
    }
