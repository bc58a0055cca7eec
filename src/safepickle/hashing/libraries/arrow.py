"""Arrow: columns count by their values, whatever their chunks, offsets and hidden bytes."""

from __future__ import annotations

from typing import Any

import pyarrow as pa
import pyarrow.compute

from safepickle.hashing.nodes import Node, contents, record
from safepickle.hashing.reader import Reader

_types = pa.types


def describe_table(table: Any, graph: Reader) -> Node:
    parts = {".__class__": type(table), ".num_rows": table.num_rows}
    parts[".schema"] = _schema(table.schema)
    for position, (name, column) in enumerate(zip(table.column_names, table.columns, strict=True)):
        label = f"[{name!r}]"
        parts[f"[{position}]" if label in parts else label] = _values(column)
    return record("table", parts)


def describe_column(column: Any, graph: Reader) -> Node:
    parts = {".__class__": type(column), ".type": _type(column.type), "": _values(column)}
    return record("column", parts)


def _schema(schema: Any) -> Node:
    fields = Node("fields", [_field(field) for field in schema])
    return record("schema", {"": fields, ".metadata": _metadata(schema)})


def _field(field: Any) -> Node:
    parts = {".name": field.name, ".nullable": field.nullable, ".metadata": _metadata(field)}
    return record("field", {**parts, ".type": _type(field.type)})


def _metadata(owner: Any) -> tuple[Any, ...]:
    return tuple((owner.metadata or {}).items())


def _type(kind: Any) -> Any:
    """A type's text has all of it but its fields' metadata and an extension's parameters."""
    if isinstance(kind, pa.BaseExtensionType):
        return kind
    return Node(str(kind), [_field(kind.field(index)) for index in range(kind.num_fields)])


def _values(column: Any) -> Node:
    if isinstance(column, pa.Array):
        column = pa.chunked_array([column])
    kind = column.type
    if isinstance(kind, pa.BaseExtensionType):
        return _values(pa.chunked_array([c.storage for c in column.chunks], kind.storage_type))
    if _types.is_dictionary(kind):
        whole = _whole(column)
        return record(
            "encoded", {"": _values(whole.indices), ".dictionary": _values(whole.dictionary)}
        )
    if str(kind) in ("string_view", "binary_view"):  # by name, as pyarrow 15 has neither
        column = column.cast(pa.large_binary())
    parts: dict[str, Any] = {".<length>": len(column)}
    if column.null_count and not _types.is_null(kind):
        parts[".is_null()"] = _flat(column.is_null())
        column = column.drop_null()
    return record("values", {**parts, "": _present(column)})


def _present(column: Any) -> Any:
    """The values of a column that has no nulls at its top level."""
    kind = column.type
    if not len(column) or _types.is_null(kind):
        return None
    if _types.is_struct(kind):
        fields = zip(kind, column.flatten(), strict=True)
        return record(
            "struct", {f"[{i}:{f.name!r}]": _values(c) for i, (f, c) in enumerate(fields)}
        )
    if _types.is_map(kind):
        entries = pa.struct([kind.key_field, kind.item_field])
        return _present(column.cast(pa.list_(entries)))
    if hasattr(column.chunk(0), "value_lengths") and hasattr(column.chunk(0), "flatten"):
        lengths = pa.chunked_array([chunk.value_lengths() for chunk in column.chunks])
        items = pa.chunked_array([chunk.flatten() for chunk in column.chunks], kind.value_type)
        return record("lists", {".<lengths>": _flat(lengths), "": _values(items)})
    if kind in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
        return _texts(_whole(column.cast(pa.large_binary())))
    if _types.is_union(kind) or _types.is_run_end_encoded(kind):
        return Node("items", [_scalar(item) for item in column])
    return _flat(column)


def _scalar(item: Any) -> Any:
    return getattr(item, "type_code", None), item.as_py()


def _texts(array: Any) -> Node:
    _, offsets, data = array.buffers()
    bounds = memoryview(offsets)[: offsets.size // 8 * 8].cast("q")
    start, end = bounds[array.offset], bounds[array.offset + len(array)]
    lengths = _flat(pa.chunked_array([pyarrow.compute.binary_length(array)]))
    return record("texts", {".<lengths>": lengths, "": contents([(data or b"")[start:end]])})


def _flat(column: Any) -> Node:
    """Values of one width."""
    array = _whole(column.cast(pa.uint8()) if _types.is_boolean(column.type) else column)
    width = array.type.bit_width // 8
    return contents([array.buffers()[1].slice(array.offset * width, len(array) * width)])


def _whole(column: Any) -> Any:
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
