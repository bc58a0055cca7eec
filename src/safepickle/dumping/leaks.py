"""The check of a payload for a file: it holds a credential only if pickle's own would.

It looks at the finished bytes, so it covers every reducer and option. The slow steps, a dump by
plain pickle and the search for paths, are taken only once a credential has been found.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from safepickle.dumping.buffers import KeptBuffers
from safepickle.dumping.fast import Chunks, CPickler, Memo, try_dump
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
    from safepickle.dumping import leak_paths
    from safepickle.dumping.context import DumpContext
else:
    leak_paths = lazy_module("dumping.leak_paths")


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
    """Raise if the payload of `obj` holds a credential that pickle would not have written."""
    variables, clients = _variables_in(chunks), clients_met(context)
    if not (variables or clients):
        return
    pickles_chunks, pickles_objects = _as_pickle_writes(obj, context.protocol)
    for name in _variables_in(pickles_chunks):
        variables.pop(name, None)
    if variables or clients.keys() - pickles_objects:
        leak_paths.refuse(obj, context, variables, pickles_objects, None)


class SecretFreePickler(Pickler):
    """A pickler that refuses every credential, for what pickle cannot write at all."""

    def __init__(self, file: Any, protocol: int, kept: KeptBuffers, context: DumpContext) -> None:
        super().__init__(file, protocol, kept, context=context)
        self._kept_buffers = kept.buffers

    def _fill_chunks(self, obj: object) -> None:
        earlier = len(self._kept_buffers)
        super()._fill_chunks(obj)
        variables = _variables_in([*self._chunks, *self._kept_buffers[earlier:]])
        if variables or clients_met(self.dump_context):
            memo: Memo = self._memo_before(self._start_of_dump[0], with_marker=True)
            leak_paths.refuse(obj, self.dump_context, variables, (), memo)


def _as_pickle_writes(obj: object, protocol: int) -> tuple[list[Any], dict[int, object]]:
    """Plain pickle's payload, and the instances in it. Both are empty if pickle refuses."""
    chunks, met = Chunks(), {}

    def note(part: object) -> Reduction:
        met[id(part)] = part
        return LEFT_TO_PICKLE

    return ([], {}) if try_dump(CPickler(chunks, protocol, note), obj) else (chunks, met)


def _variables_in(chunks: Sequence[Any]) -> dict[str, frozenset[bytes]]:
    """The environment's credentials that a payload holds, each with the ways it may be written."""
    secrets = credentials.in_environment()
    if not secrets:
        return {}
    wanted = {name: credentials.spellings(value) for name, value in secrets.items()}
    # In the place of a callable, joblib will write an array.
    searched = [chunk for chunk in chunks if not callable(chunk)]
    return {
        name: ways
        for name, ways in wanted.items()
        if any(credentials.is_in(chunk, ways) for chunk in searched)
    }
