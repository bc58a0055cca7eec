"""What is done about each row of `corrections`.

A mend takes the object, the reducer that `dumps` would use, and the dump. It may answer
NotImplemented, and the host then writes the object after all.
"""

from __future__ import annotations

import io
import os
import traceback
from typing import Any, Protocol

from safepickle.errors import attempt
from safepickle.hosts.patching import destinations, unshared
from safepickle.hosts.patching.host import Host
from safepickle.hosts.patching.state import Dump
from safepickle.introspect.hooks import outgrew_its_hook
from safepickle.rebuild import enums, files, names, script
from safepickle.rebuild.definition import definition
from safepickle.reducers import catalog, instances
from safepickle.reducers.by_name import places
from safepickle.reducers.calls import LEFT_TO_PICKLE, Call, Reduction, value_after
from safepickle.reducers.context import BuiltinReducer, Context
from safepickle.reducers.stdlib import exceptions

Inner = BuiltinReducer | None


class Saving(Protocol):
    """The part of `Rescue` that a mend uses."""

    dump: Dump
    host: Host
    taken: dict[int, object]
    linking: set[int]

    def has_answer(self, obj: object) -> bool: ...

    def hosts_answer(self, obj: object) -> Reduction: ...

    def nested_payload(self, obj: object) -> bytes: ...


def ours(obj: Any, inner: Inner, context: Context, saving: Saving) -> Reduction:
    """An object that the host cannot write, as `dumps` writes it, but safe to send to a task."""
    answer = NotImplemented if inner is None else inner(obj, context)
    if issubclass(type(obj), io.IOBase):
        _take_layers(obj, saving)
    return unshared.for_task(obj, answer, context) if saving.host.to_process else answer


def _as_dumps(obj: Any, inner: Inner, context: Context, saving: Saving) -> Reduction:
    return NotImplemented if inner is None else inner(obj, context)


logger = held_lock = method = unloadable = module = _as_dumps


def file(obj: Any, inner: Inner, context: Context, saving: Saving) -> Reduction:
    if saving.host.writer(saving.dump.pickler, type(obj)) is None:
        return ours(obj, inner, context, saving)
    return NotImplemented if inner is None else layer(obj, inner, context, saving)


def layer(obj: Any, inner: BuiltinReducer, context: Context, saving: Saving) -> Reduction:
    """A file that dill would have emptied, or its buffer. As with dill, the load may create it."""
    answer = inner(obj, context)
    _take_layers(obj, saving)
    if not isinstance(answer, tuple) or answer[0] is not files.writer or type(obj.name) is int:
        return answer
    _, mode, position = answer[1]
    create = Call(io.FileIO.close, Call(io.FileIO, obj.name, "a"))
    return files.writer, (value_after([create], os.fspath(obj.name)), mode, position)


def _take_layers(file: Any, saving: Saving) -> None:
    for name in ("buffer", "raw"):
        if (part := getattr(file, name, None)) is not None:
            saving.taken[id(part)] = part


def enum_class(obj: Any, inner: Inner, context: Context, saving: Saving) -> Reduction:
    """A copy, under a key that is the same in each run, as dill's bytes are."""
    answer = _as_dumps(obj, inner, context, saving)
    if not isinstance(answer, tuple) or answer[0] is not enums.bare_enum:
        return answer
    make, (*named, key, _, member_type, members), *rest = answer
    digest = definition(obj)
    key = key if digest is None else digest.hex()
    return make, (*named, key, digest, member_type, members), *rest


def cached_function(obj: Any, inner: Inner, context: Context, saving: Saving) -> Reduction:
    return destinations.own_or_copy(obj, _as_dumps(obj, inner, context, saving))


def sentinel(obj: object, inner: Inner, context: Context, saving: Saving) -> Reduction:
    if saving.dump.has_failed and not saving.host.is_standalone:  # as in the globals that it gets
        return _as_dumps(obj, inner, context, saving)
    place = next(places.likely_places(obj, context, any_library=True), None)
    return NotImplemented if place is None else (names.sentinel, (*place, object))


def subclass(obj: object, inner: Inner, context: Context, saving: Saving) -> Reduction:
    if saving.has_answer(obj):  # its hook has run
        return LEFT_TO_PICKLE
    reducer = context.once_per_dump(catalog.reducer_for_subclass, type(obj))
    is_container = reducer is instances.reduce_container
    if is_container and not all(map(context.mark_optional, getattr(obj, "__dict__", {}).values())):
        return LEFT_TO_PICKLE  # an attribute cannot be copied, and the host may leave it out
    return _as_dumps(obj, reducer, context, saving)


def error(obj: BaseException, inner: Inner, context: Context, saving: Saving) -> Reduction:
    """An error, without its traceback or a context that `from None` has hidden."""
    is_hidden = obj.__suppress_context__ and obj.__context__ is not obj.__cause__
    shown = None if is_hidden else obj.__context__
    cause, earlier = (_link(obj, link, context, saving) for link in (obj.__cause__, shown))
    links = cause, earlier, obj.__suppress_context__, None, vars(obj).get("__notes__")
    ask_host = None if outgrew_its_hook(type(obj)) else saving.hosts_answer
    return exceptions.with_links(obj, links, context, ask_host)


def _link(owner: BaseException, link: Any, context: Context, saving: Saving) -> object:
    """A cause goes in a payload of its own, so that the error loads where its cause cannot."""
    if link is None or any(link is part for part in (owner, *owner.args, *vars(owner).values())):
        return link
    if id(link) in saving.linking:  # the chain is a circle
        return None
    saving.linking.add(id(link))
    try:
        return context.shared(("cause", id(link)), link, lambda: _isolated(link, saving))
    finally:
        saving.linking.remove(id(link))


def _isolated(link: BaseException, saving: Saving) -> Call:
    # The host would not have sent it at all. Without a payload, it arrives as a stand-in.
    payload = attempt(saving.nested_payload, link)[0] or b""
    message = "".join(traceback.format_exception_only(link)).partition(": ")[2].strip()
    return Call(script.cause, payload, type(link).__module__, type(link).__qualname__, message)
