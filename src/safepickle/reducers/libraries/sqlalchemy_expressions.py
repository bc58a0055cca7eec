"""SQLAlchemy's statements and other expressions that mention a mapped class.

The class goes by name, so the loader has its own table for it. A copy of that table would count as
a second one: `SELECT ... FROM users, users`. `sqlalchemy.ext.serializer` has the same aim, but
drops what ties a column to its class, and with that the filter of a single-table subclass.
"""

from __future__ import annotations

import functools
import io
import operator
import pickle
from typing import Any

import sqlalchemy
from sqlalchemy.sql import ClauseElement, visitors
from sqlalchemy.sql.annotation import Annotated

from safepickle.rebuild import libraries as rebuild
from safepickle.reducers import instances
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import Call, Reduction
from safepickle.reducers.context import BuiltinReducer, Context, leave_to_pickle
from safepickle.reducers.instances import inherited, named_instances

builtin = Family(Holds.VIEW)

_BUILT_IN = frozenset({type(None), bool, int, str, tuple, list, set, frozenset, dict})


@builtin("sqlalchemy.sql.elements.ClauseElement", over_hooks=True)
def reduce_expression(expression: Any, context: Context) -> Reduction:
    mappers = [
        entity.mapper
        for element in visitors.iterate(expression)
        for name, entity in getattr(element, "_annotations", {}).items()
        if name in ("parententity", "parentmapper")
    ]
    if not mappers:
        return _usual_reducer(expression.__class__)(expression, context)
    file = io.BytesIO()
    pickler = _ExpressionPickler(file, mappers)
    pickler.dump(expression)
    return rebuild.sql_expression, (file.getvalue(), pickler.parts)


@functools.lru_cache(maxsize=256)
def _usual_reducer(cls: type) -> BuiltinReducer:
    reducer = named_instances.wrap(cls, inherited.wrap(cls, instances.reducer_for_plain(cls)))
    return reducer or leave_to_pickle


class _ExpressionPickler(pickle.Pickler):
    """Writes the expression's tree. What that refers to is left to the dump, in `parts`."""

    def __init__(self, file: io.BytesIO, mappers: list[Any]) -> None:
        super().__init__(file, 4)
        self.parts: list[object] = []
        self._places: dict[int, tuple[object, int]] = {}
        # For each MetaData, how the loader gets its own.
        self._schemas = {
            table.metadata: Call(getattr, _item(mapper, "tables", place), "metadata")
            for mapper in mappers
            for place, table in enumerate(mapper.tables)
            if isinstance(table, sqlalchemy.Table)
        }

    def persistent_id(self, obj: Any) -> int | None:
        if type(obj) in _BUILT_IN:
            return None
        if id(obj) not in self._places:
            part = self._reference(obj)
            if part is obj and _is_in_tree(obj):
                return None
            self._places[id(obj)] = obj, len(self.parts)
            self.parts.append(part)
        return self._places[id(obj)][1]

    def _reference(self, obj: Any) -> object:
        """How the loader finds its own table, column or relationship. The rest stays as it is."""
        if isinstance(obj, Annotated):  # it is pickled as the element that it annotates
            return obj
        if isinstance(obj, sqlalchemy.Table) and obj.metadata in self._schemas:
            return _item(self._schemas[obj.metadata], "tables", obj.key)
        if isinstance(obj, sqlalchemy.Column) and isinstance(obj.table, sqlalchemy.Table):
            return _item(self._reference(obj.table), "c", obj.key)
        if isinstance(obj, sqlalchemy.orm.interfaces.MapperProperty):
            return Call(operator.methodcaller("get_property", obj.key), obj.parent)
        return obj


def _item(owner: object, attribute: str, key: object) -> Call:
    return Call(operator.getitem, Call(getattr, owner, attribute), key)


def _is_in_tree(obj: object) -> bool:
    if isinstance(obj, Annotated):
        return True
    if isinstance(
        obj, (sqlalchemy.Table, sqlalchemy.orm.Mapper, sqlalchemy.types.TypeEngine, type)
    ):
        return False
    return isinstance(obj, ClauseElement) or type(obj).__module__.startswith("sqlalchemy.")
