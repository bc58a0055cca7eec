"""Arrow: columns count by their values, whatever their chunks, offsets and hidden bytes."""

from __future__ import annotations

import bisect
import contextlib
import itertools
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
    if _types.is_dictionary(kind):
        return Node(str(kind), [_type(kind.value_type)])
    return Node(str(kind), [_field(kind.field(index)) for index in range(kind.num_fields)])


def _values(column: Any) -> Node:
    if isinstance(column, pa.Array):
        column = pa.chunked_array([column])
    kind = column.type
    if isinstance(kind, pa.BaseExtensionType):
        return _values(pa.chunked_array([c.storage for c in column.chunks], kind.storage_type))
    if _types.is_dictionary(kind):
        return _encoded(column)
    if str(kind) in ("string_view", "binary_view"):  # by name, as pyarrow 15 has neither
        column = column.cast(pa.large_binary())
    parts: dict[str, Any] = {".<length>": len(column)}
    if column.null_count and not _types.is_null(kind):
        parts[".is_null()"] = _flat(column.is_null())
        column = _without_nulls(column)
    return record("values", {**parts, "": _present(column)})


def _encoded(column: Any) -> Node:
    chunks = column.chunks
    # Arrow cannot join dictionaries that hold nulls or lists. Then each chunk counts on its own.
    with contextlib.suppress(pa.ArrowInvalid, pa.ArrowNotImplementedError):
        chunks = [_whole(column)] if chunks else []
    pairs = ({"": _values(c.indices), ".dictionary": _values(c.dictionary)} for c in chunks)
    return Node("encoded", [record("chunk", pair) for pair in pairs])


def _without_nulls(column: Any) -> Any:
    if not _types.is_nested(column.type):
        return column.drop_null()
    valid = (pyarrow.compute.indices_nonzero(chunk.is_valid()) for chunk in column.chunks)
    pieces = (piece for pair in zip(column.chunks, valid, strict=True) for piece in _take(*pair))
    return pa.chunked_array(list(pieces), column.type)


def _take(array: Any, indexes: Any) -> list[Any]:
    """The items at some indexes, as chunks."""
    indexes = pa.array(indexes, pa.uint64()) if type(indexes) is list else indexes
    try:
        return [array.take(indexes)]
    except pa.ArrowNotImplementedError:  # for views and runs, at any depth
        runs = itertools.groupby(enumerate(indexes.to_pylist()), lambda pair: pair[1] - pair[0])
        return [array.slice(run[0][1], len(run)) for run in (list(run) for _, run in runs)]


def _present(column: Any) -> Any:
    """The values of a column that has no nulls at its top level."""
    kind = column.type
    if not len(column) or _types.is_null(kind):
        return None
    if _types.is_struct(kind):
        # Not by `flatten`, which ends the process if a field is a union.
        fields = {
            f"[{i}:{field.name!r}]": pa.chunked_array([c.field(i) for c in column.chunks])
            for i, field in enumerate(kind)
        }
        return record("struct", {label: _values(field) for label, field in fields.items()})
    if _types.is_map(kind):
        return _lists([_as_list(chunk) for chunk in column.chunks if len(chunk)])
    if hasattr(column.chunk(0), "value_lengths") and hasattr(column.chunk(0), "flatten"):
        return _lists([chunk for chunk in column.chunks if len(chunk)])
    if kind in (pa.string(), pa.binary(), pa.large_string(), pa.large_binary()):
        return _texts(_whole(column.cast(pa.large_binary())))
    if _types.is_union(kind):
        return _union(column)
    if _types.is_run_end_encoded(kind):
        pieces = [piece for chunk in column.chunks for piece in _decoded_runs(chunk)]
        return _values(pa.chunked_array(pieces, kind.value_type))
    return _flat(column)


def _as_list(maps: Any) -> Any:
    return pa.ListArray.from_arrays(maps.offsets, maps.values)


def _lists(chunks: list[Any]) -> Node:
    lengths = pa.chunked_array([chunk.value_lengths() for chunk in chunks])
    items = pa.chunked_array([chunk.flatten() for chunk in chunks])
    return record("lists", {".<lengths>": _flat(lengths), "": _values(items)})


def _decoded_runs(array: Any) -> list[Any]:
    ends, positions = array.run_ends.to_pylist(), range(array.offset, array.offset + len(array))
    return _take(array.values, [bisect.bisect_right(ends, at) for at in positions])


def _union(column: Any) -> Node:
    """Which member each item is of, and then each member's items."""
    kind, all_codes = column.type, []
    members: list[list[Any]] = [[] for _ in kind]
    for chunk in filter(len, column.chunks):
        codes = _numbers(chunk, 1, pa.int8())
        places = _numbers(chunk, 2, pa.int32()) if kind.mode == "dense" else range(len(chunk))
        for number, code in enumerate(kind.type_codes):
            chosen = [place for place, own in zip(places, codes, strict=True) if own == code]
            members[number] += _take(chunk.field(number), chosen)
        all_codes += codes
    items = (pa.chunked_array(m, field.type) for m, field in zip(members, kind, strict=True))
    return Node("union", [contents([bytes(all_codes)]), *map(_values, items)])


def _numbers(array: Any, buffer: int, kind: Any) -> Any:
    """One of a union's own buffers. Its `type_codes` and `offsets` ignore that it is a slice."""
    buffers = [None, array.buffers()[buffer]]
    return pa.Array.from_buffers(kind, len(array), buffers, offset=array.offset).to_pylist()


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
