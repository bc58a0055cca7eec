"""prometheus_client. What a copy of a registered metric counted would never be reported."""

from __future__ import annotations

from typing import Any

import prometheus_client

from safepickle.rebuild import names
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.by_name import services
from safepickle.reducers.calls import Reduction
from safepickle.reducers.context import Context
from safepickle.reducers.instances import expect

builtin = Family(Holds.VIEW)


@builtin("prometheus_client.metrics.MetricWrapperBase")
def reduce_metric(metric: Any, context: Context) -> Reduction:
    """What `labels()` returned is asked for again, if its parent goes by name."""
    expect(metric, "_labelvalues", "_name")
    if labels := metric._labelvalues:
        registry = prometheus_client.REGISTRY
        expect(registry, "_names_to_collectors")
        parent = registry._names_to_collectors.get(metric._name)
        is_parent = getattr(parent, "_metrics", {}).get(labels) is metric
        if is_parent and services.by_name(parent, context):
            return names.provided, (parent.labels, *labels)
    return services.reduce_service(metric, context)
