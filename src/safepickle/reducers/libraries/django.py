"""Django's caches and databases, which each thread gets by an alias in the settings."""

from __future__ import annotations

import operator
import sys
from typing import Any

from safepickle.errors import UnpicklableError
from safepickle.rebuild import names
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import LEFT_TO_PICKLE, Reduction
from safepickle.reducers.context import Context
from safepickle.reducers.instances import expect

builtin = Family(Holds.VIEW)


@builtin("django.core.cache.backends.base.BaseCache")
def reduce_cache(cache: Any, context: Context) -> Reduction:
    return _by_alias(cache, sys.modules["django.core.cache"].caches)


@builtin("django.db.backends.base.base.BaseDatabaseWrapper")
def reduce_database(database: Any, context: Context) -> Reduction:
    expect(database, "in_atomic_block", "autocommit")
    is_manual = database.connection is not None and not database.autocommit
    if database.in_atomic_block or (is_manual and database.settings_dict["AUTOCOMMIT"]):
        raise UnpicklableError("its transaction cannot move; commit it first")
    return _by_alias(database, sys.modules["django.db"].connections)


def _by_alias(obj: Any, handler: Any) -> Reduction:
    expect(handler, "_connections")
    for alias in handler if sys.modules["django.conf"].settings.configured else ():
        if getattr(handler._connections, alias, None) is obj:
            return names.provided, (operator.getitem, handler, alias)
    return LEFT_TO_PICKLE
