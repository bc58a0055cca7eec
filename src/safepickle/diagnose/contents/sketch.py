"""A sketch of a payload's values, made by following the opcode machine.

Short scalars are themselves, an import is a `Name`, and all else is a `Blob` or a `Node`. Nothing
is called and no container is hashed, so neither nesting nor sharing costs more than its opcodes do.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import pickle
import re
import struct
from collections.abc import Callable, Iterator
from typing import Any

from safepickle.loading import opcodes
from safepickle.loading.finder import RESOLVER
from safepickle.loading.opcodes import LongValue, Name

KEPT_ITEMS = 2000  # of one container; a dict's keys and values both count
_LONGEST_NUMBER = 128  # in bytes or digits
_SEARCHED = 64
_LIBRARY_BY_VERSION_KEY = {
    "_sklearn_version": "scikit-learn",
    "pytorch-lightning_version": "pytorch-lightning",
    "transformers_version": "transformers",
}


@dataclasses.dataclass(eq=False, slots=True)
class Blob:
    """A long string, number or run of bytes, of which only the start is kept."""

    kind: str
    start: bytes
    size: int | None


@dataclasses.dataclass(eq=False, repr=False, slots=True)
class Node:
    """A container, or the result of a call."""

    kind: str  # "call", "persistent id", or the name of a built-in container
    maker: Any = None
    arguments: Any = None
    keywords: Any = None
    state: Any = None
    items: list[Any] = dataclasses.field(default_factory=list)
    count: int = 0  # of the items, with those that were not kept
    has_pairs: bool = False  # whether the items are keys and values in turn

    def add(self, items: list[Any]) -> Node:
        self.items += items[: KEPT_ITEMS - len(self.items)]
        self.count += len(items)
        return self

    def pairs(self) -> Iterator[tuple[Any, Any]]:
        items = iter(self.items)
        return zip(items, items, strict=False)


# These readers take any value, since a file may have anything in any place.


def items_of(value: Any) -> list[Any]:
    return value.items if type(value) is Node else []


def item(value: Any, index: int) -> Any:
    items = items_of(value)
    return items[index] if index < len(items) else None


def argument(value: Any, index: int) -> Any:
    return item(value.arguments, index) if type(value) is Node else None


def state_of(value: Any) -> Any:
    return value.state if type(value) is Node else None


def entry(value: Any, key: str) -> Any:
    """What a dict has under a key, if that is among its first few."""
    has_pairs = type(value) is Node and value.has_pairs
    pairs = itertools.islice(value.pairs(), 16) if has_pairs else ()
    return next((found for name, found in pairs if type(name) is str and name == key), None)


def maker_of(value: Any) -> Name:
    """The name that was called to make a value. It is empty if there is none."""
    return value.maker if type(value) is Node and type(value.maker) is Name else Name("")


def is_made_by(value: Any, package: str, *qualnames: str) -> bool:
    """Whether a call of one of a package's names made a value, whichever submodule it is in."""
    maker = maker_of(value)
    return maker.qualname in qualnames and maker.module.partition(".")[0] == package


def bytes_of(value: Any) -> bytes:
    """A value's bytes, or as many as were kept. Python 2 wrote them as a string."""
    if type(value) is str:
        return value.encode("latin-1", "replace")
    if is_made_by(value, "builtins", "bytearray") and type(argument(value, 0)) is not Node:
        return bytes_of(argument(value, 0))
    return value.start if type(value) is Blob else value if type(value) is bytes else b""


def search(value: Any, read: Callable[[Any], Any]) -> Any:
    """What `read` gives for the nearest part of a value where that is not None."""
    waiting = [value]
    for part in waiting:
        if (found := read(part)) is not None:
            return found
        if type(part) is Node and len(waiting) < _SEARCHED:
            inner = part.arguments, part.state, *part.items[:16]
            waiting += [other for other in inner if type(other) is Node]
    return None


class Sketcher:
    """Follows one payload. The machine has checked each opcode, so the stack is never short."""

    def __init__(
        self,
        versions: dict[str, list[str]],
        buffer_sizes: Iterator[int],
        on_build: Callable[[Node], None] | None = None,
    ) -> None:
        self.result: Any = None
        self._versions, self._buffer_sizes, self._on_build = versions, buffer_sizes, on_build
        self._stack: list[Any] = []
        self._marked: list[list[Any]] = []
        self._memo: dict[int, Any] = {}
        self._encoded: dict[str | Blob, bytes | Blob] = {}
        self._protocol = 0

    def follow(self, code: bytes, data: Any) -> None:
        stack = self._stack
        if code in _SCALARS:
            kind, read = _SCALARS[code]
            is_long = type(data) is LongValue
            stack.append(Blob(kind, *data) if is_long else read(data))
        elif code == pickle.MEMOIZE:
            self._memo[len(self._memo)] = stack[-1]
        elif code in (pickle.BINGET, pickle.LONG_BINGET, pickle.GET):
            stack.append(self._memo[_index(code, data)])
        elif code in (pickle.BINPUT, pickle.LONG_BINPUT, pickle.PUT):
            self._memo[_index(code, data)] = stack[-1]
        elif code == pickle.MARK:
            self._marked.append(stack)
            self._stack = []
        elif code == pickle.POP:
            self._pop()
        elif code == pickle.PROTO:
            self._protocol = data[0]
        elif code == pickle.STOP:
            self.result = stack.pop()
        elif code in opcodes.FILLERS:
            taken = self._take(code)
            if type(target := self._stack[-1]) is Node:
                self._fill(target, code, taken)
        elif code == pickle.POP_MARK:
            self._take(code)
        elif code not in (pickle.FRAME, pickle.READONLY_BUFFER):
            made = self._make(code, data, self._take(code))
            self._stack.append(made)

    def _take(self, code: bytes) -> list[Any]:
        count = opcodes.values_taken(code)
        if count is None:
            taken, self._stack = self._stack, self._marked.pop()
            return taken
        return [self._stack.pop() for _ in range(count)][::-1]

    def _pop(self) -> None:
        if not self._stack:
            self._stack = self._marked.pop()
            return
        dropped = self._stack.pop()
        # A reduction's state setter is written as the call `setter(obj, state)`, which is dropped.
        target = argument(dropped, 0)
        if type(target) is Node and self._stack and target is self._stack[-1]:
            target.state = argument(dropped, 1)

    def _fill(self, target: Node, code: bytes, taken: list[Any]) -> Node:
        if code == pickle.BUILD:
            target.state = taken[0]
            if self._on_build:
                self._on_build(target)
            return target
        if code in (pickle.SETITEM, pickle.SETITEMS):
            target.has_pairs = True
            for key, value in zip(taken[::2], taken[1::2], strict=False):
                if type(key) is str and key in _LIBRARY_BY_VERSION_KEY and type(value) is str:
                    known = self._versions.setdefault(_LIBRARY_BY_VERSION_KEY[key], [])
                    if value not in known and len(known) < 5:
                        known.append(value)
        return target.add(taken)

    def _make(self, code: bytes, data: Any, taken: list[Any]) -> Any:
        if code in _CONTAINERS:
            is_dict = _CONTAINERS[code] == "dict"
            filler = pickle.SETITEMS if is_dict else pickle.APPENDS
            return self._fill(Node(_CONTAINERS[code]), filler, taken)
        if code in (pickle.GLOBAL, pickle.INST):
            name = self._name(*data.decode().split("\n")[:2])
            return name if code == pickle.GLOBAL else self._call(name, Node("tuple").add(taken))
        if code == pickle.STACK_GLOBAL:
            return self._name(*taken)
        if code == pickle.OBJ:
            return self._call(taken[0], Node("tuple").add(taken[1:]))
        if code in (pickle.REDUCE, pickle.NEWOBJ, pickle.NEWOBJ_EX):
            return self._call(*taken)
        if code in (pickle.PERSID, pickle.BINPERSID):
            key = taken or [data[:-1].decode("latin-1")]
            return Node("persistent id", arguments=Node("tuple").add(key))
        if code == pickle.NEXT_BUFFER:
            return Blob("bytes", b"", next(self._buffer_sizes, None))
        if code == pickle.DUP:
            return self._stack[-1]
        return Name(f"<extension code {int.from_bytes(data, 'little')}>")

    def _name(self, module: Any, qualname: Any) -> Name:
        if type(module) is not str or type(qualname) is not str:
            return Name("<a name that is worked out during the load>")
        return (opcodes.modern_name if self._protocol < 3 else Name)(module, qualname)

    def _call(self, maker: Any, arguments: Any, keywords: Any = None) -> Any:
        node = Node("call", maker, arguments, keywords)
        text = argument(node, 0)
        # A dumped placeholder looks its class up by a call, and wraps copyreg's maker in a partial.
        if maker_of(node) == RESOLVER and type(text) is str:
            return Name(*text.split(":", 1))
        if is_made_by(maker, "functools", "partial") and not items_of(item(maker.state, 1)):
            node.maker = argument(maker, 0)
        if not (is_made_by(node, "_codecs", "encode") and type(text) in (str, Blob)):
            return node
        # This is how bytes are written below protocol 3. A text that is used again is not copied.
        if text not in self._encoded:
            self._encoded[text] = _encoded(text)
        return self._encoded[text]


def _encoded(text: str | Blob) -> bytes | Blob:
    if isinstance(text, str):
        return bytes_of(text)
    return Blob("bytes", bytes_of(text.start.decode("utf-8", "ignore")), None)


def _index(code: bytes, data: bytes) -> int:
    return int(data) if code in (pickle.GET, pickle.PUT) else int.from_bytes(data, "little")


def _signed(data: bytes) -> int | Blob:
    if len(data) > _LONGEST_NUMBER:
        return Blob("int", b"", len(data))
    return int.from_bytes(data, "little", signed=True)


def _decimal(line: bytes) -> int | Blob:
    if len(line) > _LONGEST_NUMBER:
        return Blob("int", b"", None)
    if line in (b"00\n", b"01\n"):
        return line == b"01\n"
    return int(line.removesuffix(b"L\n"), 16 if b"x" in line.lower() else 10)


def _escaped(line: bytes) -> str | Blob:
    text = line[:-1].decode("raw-unicode-escape")
    if len(text) <= 4096:
        return text
    return Blob("str", text[:512].encode("utf-8", "replace"), None)


def _quoted(line: bytes) -> str | Blob:
    if len(line) > 4096:
        return Blob("str", line[1:512], None)
    # Only the escapes that Python 2 wrote: the codec warns of others.
    escape = r"""\\(x[0-9a-f]{2}|[\\'"nrt])"""
    text = line[1:-2].decode("latin-1")
    return re.sub(escape, lambda found: found[0].encode().decode("unicode-escape"), text)


_unsigned = functools.partial(int.from_bytes, byteorder="little")
_READERS: list[tuple[str, str, Callable[[Any], Any]]] = [
    ("NONE", "None", lambda data: None),
    ("NEWTRUE", "bool", lambda data: True),
    ("NEWFALSE", "bool", lambda data: False),
    ("BININT1 BININT2", "int", _unsigned),
    ("BININT LONG1 LONG4", "int", _signed),
    ("INT LONG", "int", _decimal),
    ("FLOAT", "float", float),
    ("BINFLOAT", "float", lambda data: struct.unpack(">d", data)[0]),
    ("SHORT_BINUNICODE BINUNICODE BINUNICODE8", "str", lambda d: d.decode("utf8", "surrogatepass")),
    ("UNICODE", "str", _escaped),
    ("SHORT_BINSTRING BINSTRING", "str", lambda data: data.decode("latin-1")),
    ("STRING", "str", _quoted),
    ("SHORT_BINBYTES BINBYTES BINBYTES8", "bytes", bytes),
    ("BYTEARRAY8", "bytearray", lambda data: Blob("bytearray", data, len(data))),
]
_SCALARS = {
    getattr(pickle, name): (kind, read) for names, kind, read in _READERS for name in names.split()
}
_CONTAINERS = {
    **dict.fromkeys((pickle.EMPTY_TUPLE, *opcodes.TUPLE_MAKERS), "tuple"),
    **dict.fromkeys((pickle.EMPTY_LIST, pickle.LIST), "list"),
    **dict.fromkeys((pickle.EMPTY_DICT, pickle.DICT), "dict"),
    pickle.EMPTY_SET: "set",
    pickle.FROZENSET: "frozenset",
}
