"""Signals. A module's goes by name. A copy is connected again, since it files listeners by id()."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from safepickle.errors import UnpicklableError
from safepickle.rebuild import libraries as rebuild
from safepickle.rebuild import names
from safepickle.rebuild.instances import blank
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.by_name import services
from safepickle.reducers.calls import Call, Reduction, two_phase
from safepickle.reducers.context import Context
from safepickle.reducers.instances import expect

builtin = Family(Holds.VIEW)

_BY_ADDRESS = "it knows a sender only by its address; define the signal in an importable module"


@builtin("blinker.base.Signal")
def reduce_blinker_signal(signal: Any, context: Context) -> Reduction:
    if reduction := services.by_name(signal, context):
        return reduction
    blinker = sys.modules["blinker.base"]
    if blinker.default_namespace.get(getattr(signal, "name", None)) is signal:
        return names.provided, (Call(getattr, blinker, "signal"), signal.name)
    tables = "receivers", "_by_receiver", "_by_sender", "_weak_senders"
    expect(signal, *tables)
    connections = []
    for key, receiver in list(signal.receivers.items()):
        for sender in signal._by_receiver[key]:
            options = {} if sender == blinker.ANY_ID else {"sender": _sender(signal, sender)}
            connections.append((_without_callback(receiver), options))
    return _connected_again(signal, blinker.Signal, tables, connections)


def _sender(signal: Any, key: object) -> object:
    if key in signal._weak_senders:
        return _without_callback(signal._weak_senders[key])
    if not isinstance(key, str):  # a number may be a sender, or the address of one
        raise UnpicklableError(_BY_ADDRESS)
    return key


@builtin("django.dispatch.dispatcher.Signal")
def reduce_django_signal(signal: Any, context: Context) -> Reduction:
    if reduction := services.by_name(signal, context):
        return reduction
    tables = "receivers", "sender_receivers_cache", "lock", "_dead_receivers"
    expect(signal, *tables)
    dispatcher = sys.modules["django.dispatch.dispatcher"]
    connections = []
    for (key, sender), receiver, *_ in list(signal.receivers):
        if sender != dispatcher.NONE_ID:
            raise UnpicklableError(_BY_ADDRESS)
        live = receiver() if isinstance(receiver, weakref.ref) else receiver
        options = {} if key == dispatcher._make_id(live) else {"dispatch_uid": key}
        connections.append((_without_callback(receiver), options))
    return _connected_again(signal, dispatcher.Signal, tables, connections)


def _without_callback(receiver: Any) -> Any:
    """A weak reference without its callback, which would tidy the original's tables."""
    if not isinstance(receiver, weakref.ref) or (live := receiver()) is None:
        return receiver
    return weakref.WeakMethod(live) if type(receiver) is weakref.WeakMethod else weakref.ref(live)


def _connected_again(
    signal: Any, base: type, tables: tuple[str, ...], connections: list[Any]
) -> Reduction:
    attributes = {name: value for name, value in vars(signal).items() if name not in tables}
    return two_phase(blank, (type(signal),), rebuild.fill_signal, (base, attributes, connections))
