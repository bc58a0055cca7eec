"""What `show` says of one value of a sketch. The work for a value is bounded, whatever it holds."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from safepickle.diagnose.contents import arrays, frames
from safepickle.diagnose.contents.sketch import (
    Blob,
    Node,
    argument,
    bytes_of,
    is_made_by,
    item,
    items_of,
    maker_of,
)
from safepickle.loading.opcodes import Name

MOST_PARTS = 1000
_LONGEST_VALUE = 60
_BRACKETS = {"list": "[]", "tuple": "()", "dict": "{}", "set": "{}", "frozenset": "{}"}
# These make an instance of the class that is their first argument.
_INSTANCE_MAKERS = {
    "copyreg": ("_reconstructor", "__newobj__", "__newobj_ex__"),
    "safepickle": ("blank", "derived", "constructed", "new_or_blank", "value_or_blank", "remade"),
}
# These make a class that travels by value, and their first string is its name.
_CLASS_MAKERS = {
    "safepickle": ("bare_class", "stated_class"),
    "cloudpickle": ("_make_skeleton_class", "_make_skeleton_enum"),
    "dill": ("_create_type",),
}
_FUNCTION_MAKERS = {
    "safepickle": ("function",),
    "cloudpickle": ("_make_function",),
    "dill": ("_create_function",),
}


class Description(NamedTuple):
    """A value's type, what else is known of it, and its first parts with their keys."""

    type: str
    facts: dict[str, Any]
    parts: Iterable[tuple[str, Any]] = ()
    total: int = 0  # of all its parts
    is_sequence: bool = False
    work: int = 1  # what it took to describe, beside a plain value


def cut(text: str, width: int = _LONGEST_VALUE) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def describe(value: Any) -> Description:
    if type(value) is Description:
        return value
    if type(value) is Name:
        return Description("name", {"value": cut(str(value), 200)})
    if type(value) is Blob:
        facts = {"size": value.size} if value.size is not None else {}
        if value.kind == "str":
            return Description("str", {**facts, "value": _short(value)})
        return Description(value.kind, facts)
    if type(value) is not Node:
        return _scalar(value)
    if array := arrays.array_of(value):
        size = {} if array.size is None else {"size": array.size}
        shape = list(array.shape)
        return Description(
            cut(array.type, 200), {"shape": shape, "dtype": cut(array.dtype.name), **size}
        )
    if (number := arrays.number_of(value)) is not None:
        return Description(
            f"numpy.{arrays.dtype_of(argument(value, 0)).name}", {"value": repr(number)}
        )
    if (text := arrays.text_of(value)) is not None:
        return Description("numpy.str_", {"value": _short(text)})
    if is_made_by(value, "numpy", "dtype"):
        return Description("numpy.dtype", {"value": cut(arrays.dtype_of(value).name)})
    if frame := frames.frame_of(value):
        return _frame(_type_of(value), frame)
    if moment := _moment(value):
        return Description(_type_of(value), {"value": moment})
    if _is_made_by_any(value, _FUNCTION_MAKERS):
        return Description("function", {"value": "(carried as code)"})
    if _is_made_by_any(value, _CLASS_MAKERS):
        return Description("class", {"value": f"{_class_name(value)} (carried as code)"})
    return _container(value) if value.kind in _BRACKETS else _object(value)


def _scalar(value: Any) -> Description:
    facts: dict[str, Any] = {"value": _short(value)}
    if type(value) in (str, bytes) and len(value) > _LONGEST_VALUE:
        facts["length"] = len(value)
    return Description(type(value).__name__, facts)


def _short(value: Any, levels: int = 1) -> str:
    """A value in a few characters, for a key or for a list on one line."""
    if type(value) is Blob:
        is_text = value.kind == "str"
        return _short(value.start.decode("utf-8", "replace")) if is_text else f"<{value.kind}>"
    if type(value) is Name:
        return cut(str(value))
    if type(value) is not Node:
        return cut(repr(value[:_LONGEST_VALUE] if type(value) in (str, bytes) else value))
    if (number := arrays.number_of(value)) is not None:
        return repr(number)
    if (text := arrays.text_of(value)) is not None:
        return _short(text)
    if value.kind == "tuple" and levels:
        inner = ", ".join(_short(part, levels - 1) for part in value.items[:_LONGEST_VALUE])
        return cut(f"({inner},)" if value.count == 1 else f"({inner})")
    return _moment(value) or cut(f"<{_type_of(value)}>")


def _on_one_line(values: list[Any]) -> str | None:
    if len(values) > _LONGEST_VALUE // 3 or any(type(value) in (Node, Blob) for value in values):
        return None
    text = ", ".join(map(_short, values))
    return text if len(text) < _LONGEST_VALUE else None


def _length(node: Node) -> int:
    return node.count // 2 if node.has_pairs else node.count


def _items(node: Node) -> Iterable[tuple[str, Any]]:
    if node.has_pairs:
        return ((_short(key), value) for key, value in node.pairs())
    return ((f"[{index}]", value) for index, value in enumerate(node.items))


def _container(node: Node) -> Description:
    facts: dict[str, Any] = {"length": _length(node)}
    if node.count and not node.has_pairs and (text := _on_one_line(node.items)):
        left, right = tuple(_BRACKETS[node.kind])
        comma = "," if node.kind == "tuple" and node.count == 1 else ""
        return Description(node.kind, {**facts, "value": f"{left}{text}{comma}{right}"})
    return Description(node.kind, facts, _items(node), _length(node), not node.has_pairs)


def _object(node: Node) -> Description:
    arguments = [] if _is_made_by_any(node, _INSTANCE_MAKERS) else items_of(node.arguments)
    if is_made_by(node, "copyreg", "_reconstructor") and argument(node, 2) is not None:
        arguments = [argument(node, 2)]  # the value of a built-in base
    facts: dict[str, Any] = {"length": _length(node)} if node.count else {}
    if arguments and (text := _on_one_line(arguments)):
        facts["value"], arguments = f"({text})", []
    parts = [(f"argument {index}", value) for index, value in enumerate(arguments)]
    if items_of(node.keywords):
        parts.append(("keywords", node.keywords))
    tables = _attribute_tables(node.state)
    if not tables and node.state is not None:
        parts.append(("state", node.state))
    attributes = (
        (cut(f".{key}") if type(key) is str else _short(key), value)
        for table in tables
        for key, value in table.pairs()
    )
    count = len(parts) + _length(node) + sum(map(_length, tables))
    return Description(
        _type_of(node), facts, itertools.chain(parts, _items(node), attributes), count
    )


def _attribute_tables(state: Any) -> list[Node]:
    """The dicts of a state that is a `__dict__`, or a pair of that and the slots."""
    is_pair = type(state) is Node and state.kind == "tuple" and state.count == 2
    tables = [part for part in (state.items if is_pair else [state]) if part is not None]
    return tables if all(type(part) is Node and part.kind == "dict" for part in tables) else []


def _frame(name: str, frame: frames.Frame) -> Description:
    facts: dict[str, Any] = {"shape": list(frame.shape)}
    work = 50 + 2 * len(frame.blocks)
    if len(frame.shape) == 1:
        block = frame.blocks[0][0] if frame.blocks else None
        return Description(name, {**facts, "dtype": cut(frames.dtype_name(block))}, work=work)

    def columns() -> Iterable[tuple[str, Any]]:
        for label, block in frames.columns_of(frame, MOST_PARTS):
            yield _short(label), Description("column", {"dtype": cut(frames.dtype_name(block))})

    found = [arrays.array_of(block) for block, _ in frame.blocks]
    sizes = [array.size for array in found if array and array.size is not None]
    if sizes and len(sizes) == len(found):
        facts["size"] = sum(sizes)
    return Description(name, facts, columns(), frame.shape[1], work=work)


def _moment(node: Node) -> str | None:
    """A date or a time of day, from the bytes that `datetime` pickles."""
    data = bytes_of(argument(node, 0)) if is_made_by(node, "datetime", "date", "datetime") else b""
    if len(data) not in (4, 10):
        return None
    year, month, day = struct.unpack_from(">HBB", data)
    text = f"{year:04}-{month & 127:02}-{day:02}"  # the month's top bit is `fold`
    if len(data) == 10:
        text += " {:02}:{:02}:{:02}".format(*data[4:7])
    return text if argument(node, 1) is None else f"{text} (with a time zone)"


def _is_made_by_any(value: Any, makers: Mapping[str, tuple[str, ...]]) -> bool:
    return any(is_made_by(value, package, *names) for package, names in makers.items())


def _class_name(value: Any) -> str | None:
    if not _is_made_by_any(value, _CLASS_MAKERS):
        return None
    return next((cut(name) for name in items_of(value.arguments)[:8] if type(name) is str), None)


def _type_of(node: Node) -> str:
    if node.kind != "call":
        return node.kind
    maker = node.maker
    if _is_made_by_any(node, _INSTANCE_MAKERS) or maker_of(node).qualname.startswith("__pyx_unp"):
        maker = item(node.arguments, 0)
    if type(maker) is Name:
        return cut(str(maker).removeprefix("builtins."), 200)
    return _class_name(maker) or "object"
