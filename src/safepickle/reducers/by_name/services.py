"""Shared services: signals, metrics and the like, which a module makes so that everyone uses one.

A copy would take writes that nobody reads, so a module's instance of a listed type goes by name.
"""

from __future__ import annotations

from safepickle.reducers import instances
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.by_name import places
from safepickle.reducers.calls import Reduction
from safepickle.reducers.context import Context

builtin = Family(Holds.SETTINGS)


@builtin(
    "celery.utils.dispatch.signal.Signal",
    "django.apps.registry.Apps",
    "django.utils.connection.BaseConnectionHandler",
    "django.utils.connection.ConnectionProxy",
    "opentelemetry.metrics.Instrument",
    "opentelemetry.metrics.Meter",
    "opentelemetry.metrics._internal.Meter",
    "opentelemetry.metrics._internal.instrument.Instrument",
    "opentelemetry.trace.Tracer",
    "prometheus_client.registry.CollectorRegistry",
    "werkzeug.local.LocalProxy",
)
def reduce_service(obj: object, context: Context) -> Reduction:
    """An instance of a type that exists to be shared, whichever module makes it."""
    if reduction := by_name(obj, context):
        return reduction
    plain = instances.reducer_for_plain(type(obj))
    return NotImplemented if plain is None else plain(obj, context)


def by_name(obj: object, context: Context) -> Reduction:
    """The reduction of an object that some module makes on import, or None."""
    place = places.first_made_on_import(places.likely_places(obj, context, any_library=True))
    return place and places.by_place(obj, place)
