"""Reading a payload without running it.

The opcodes act on a stack of stand-ins: short strings are themselves, an import is a `Name`, a
tuple is a `_Key`, and the rest is None. `pickletools` has each opcode's layout and effect.
"""

from __future__ import annotations

import _compat_pickle
import copyreg
import dataclasses
import io
import pickle
import pickletools
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from safepickle.errors import LoadError
from safepickle.loading import other_formats
from safepickle.loading.cautious import limits

_CHUNK = 1 << 20  # a length field is never trusted with a larger read than this
_LONGEST_NAME = 4096
_KEPT_START = 512  # of a longer value
_LIGHT_KEY = 32  # hashing a key of up to this weight is not counted
_ABSENT: Any = object()
_LENGTH_FIELDS = {
    pickletools.TAKEN_FROM_ARGUMENT1: 1,
    pickletools.TAKEN_FROM_ARGUMENT4: 4,
    pickletools.TAKEN_FROM_ARGUMENT4U: 4,
    pickletools.TAKEN_FROM_ARGUMENT8U: 8,
}

# Opcodes that make a tuple, that add items to a container, and that change an object in any way.
TUPLE_MAKERS = (pickle.TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3)
ITEM_ADDERS = (pickle.APPEND, pickle.APPENDS, pickle.SETITEM, pickle.SETITEMS, pickle.ADDITEMS)
FILLERS = (*ITEM_ADDERS, pickle.BUILD)

# Functions that import what their first arguments say: a module, then perhaps a place in it.
IMPORTERS = {
    "safepickle.rebuild.names.module": 1,
    "safepickle.rebuild.names.placed": 2,
    "safepickle.rebuild.names.sentinel": 2,
    "cloudpickle.cloudpickle.subimport": 1,
    "dill._dill._import_module": 1,
    "importlib.import_module": 1,
    "builtins.__import__": 1,
}


class Name(NamedTuple):
    """Something imported. A whole module has an empty `qualname`."""

    module: str
    qualname: str = ""

    def __str__(self) -> str:
        return f"{self.module}.{self.qualname}" if self.qualname else self.module

    def then(self, attribute: str) -> Name:
        return Name(self.module, f"{self.qualname}.{attribute}" if self.qualname else attribute)


EVAL = Name("builtins", "eval")
GETATTR = Name("builtins", "getattr")
INTERPRETER_TYPE = Name("safepickle.rebuild.names", "interpreter_type")


@dataclasses.dataclass
class Survey:
    """What one payload holds."""

    size: int = 0
    protocol: int = 0
    names: set[Name] = dataclasses.field(default_factory=set)
    # What getattr reads from a class or other named object, as in `Outer.Inner`.
    attributes: set[Name] = dataclasses.field(default_factory=set)
    # For the functions whose arguments matter here, the first two arguments of each call.
    calls: dict[Name, set[tuple[Any, ...]]] = dataclasses.field(default_factory=dict)
    # Names that are handed to other code, which may make calls that `calls` lacks.
    passed: set[Name] = dataclasses.field(default_factory=set)
    extension_codes: set[int] = dataclasses.field(default_factory=set)
    # What cannot be known without running.
    unknown: set[str] = dataclasses.field(default_factory=set)
    # Whether it only builds the built-in values, with no import, call or outside object.
    is_plain: bool = True
    # Whether a memo index is so far ahead that pickle's table would be out of all proportion.
    has_sparse_memo: bool = False
    # How deeply its tuples nest, and the steps that hashing its large keys and tuples would take.
    depth: int = 0
    hashing: int = 0

    def include(self, other: Survey) -> None:
        """Add what another payload of the same file holds."""
        self.size += other.size
        self.names |= other.names
        self.attributes |= other.attributes
        self.passed |= other.passed
        self.unknown |= other.unknown
        self.depth = max(self.depth, other.depth)
        for function, calls in other.calls.items():
            self.calls.setdefault(function, set()).update(calls)


class LongValue(NamedTuple):
    """An opcode's argument that was passed over, but for its start."""

    start: bytes
    size: int


# It is called with each opcode that the machine has accepted, and that opcode's argument.
Follower = Callable[[bytes, Any], None]


def survey(
    file: Any,
    fix_imports: bool = True,
    memo: dict[int, Any] | None = None,
    follower: Follower | None = None,
) -> Survey:
    """Read one payload, to its last byte and no further. Raises LoadError if it is malformed.

    The payloads of one pickler share a `memo`.
    """
    return _Machine(file, fix_imports, {} if memo is None else memo, follower).run()


def survey_to_load(
    file: Any, fix_imports: bool = True, memo: dict[int, Any] | None = None
) -> Survey:
    """As `survey`, but refuses a file of joblib's by name. Its arrays would look like damage."""
    machine = _Machine(file, fix_imports, {} if memo is None else memo)
    try:
        return machine.run()
    finally:
        if any(other_formats.is_joblibs_wrapper(*name) for name in machine.found.names):
            raise other_formats.OtherFormatError(other_formats.JOBLIB) from None


def pass_over(file: Any, size: int) -> int:
    """Go `size` bytes on, or to the end of the file, and return how far that was."""
    # Other files may seek by reading, or by expanding everything again.
    is_direct = type(file) is io.BytesIO or type(getattr(file, "raw", None)) is io.FileIO
    if size > io.DEFAULT_BUFFER_SIZE and is_direct and file.seekable():
        start = file.tell()
        return int(file.seek(min(start + size, file.seek(0, io.SEEK_END))) - start)
    left = size
    while left and (chunk := file.read(min(left, _CHUNK))):
        left -= len(chunk)
    return size - left


def interpreter_type_name(key: str) -> Name:
    """The name of what `rebuild.names.interpreter_type` gives for a key."""
    return Name("types" if key in vars(types) else "builtins", key)


def modern_name(module: str, qualname: str) -> Name:
    """What pickle makes of a name from Python 2, in a payload below protocol 3."""
    if (module, qualname) in _compat_pickle.NAME_MAPPING:
        return Name(*_compat_pickle.NAME_MAPPING[module, qualname])
    return Name(_compat_pickle.IMPORT_MAPPING.get(module, module), qualname)


def extension_name(code: int) -> tuple[str, str] | None:
    """The name that this process has registered for an extension code."""
    return copyreg._inverted_registry.get(code)  # type: ignore[attr-defined,no-any-return]


def values_taken(opcode: bytes) -> int | None:
    """How many values an opcode takes from the stack. None means all since the last mark.

    The object that one of `FILLERS` changes is not counted, since it stays there.
    """
    layout = _LAYOUTS[opcode]
    if layout.takes_mark:
        return None
    return layout.pops - 1 if opcode in FILLERS else layout.pops


class _Key(NamedTuple):
    """Stands for a value whose hash or comparison takes many steps: a tuple, or a long value."""

    start: tuple[Any, ...] | None  # a tuple's first two items, if it is one
    depth: int
    weight: int  # its items, and theirs, each counted as often as it is reached


@dataclasses.dataclass(frozen=True, slots=True)
class _Layout:
    """How to read one opcode, and what it does to the stack."""

    runs_code: bool
    is_plain_value: bool  # it only pushes something that cannot be part of a name
    width: int  # of the argument, or pickletools' code for how to find that
    takes_mark: bool
    pops: int  # below the mark, if it takes one
    pushes: int
    action: Callable[[_Machine, Any, list[Any]], Any] | None


class _Machine:
    """Follows the opcodes of one payload."""

    def __init__(
        self, file: Any, fix_imports: bool, memo: dict[int, Any], follower: Follower | None = None
    ) -> None:
        self.follower = follower
        self.file = file  # or the frame that is being read
        self.fix_imports = fix_imports
        self.found = Survey()
        self.stack: list[Any] = []
        self.marked: list[list[Any]] = []  # the stacks that marks have set aside
        self.memo = memo
        self.at = 0
        self.first = b""
        self.has_stopped = self.is_in_frame = False
        self.heaviest = _LIGHT_KEY + 1 if memo else 0  # earlier payloads may have left large keys
        self.names: dict[Name, Name] = {}  # one copy of each, however often it is worked out
        self.names_length = 0

    def run(self) -> Survey:
        try:
            self.first = self.file.read(1)
            self._step(self.first)
            while not self.has_stopped:
                self._step(self.file.read(1))
        except EOFError:
            raise self._error(None) from None
        except IndexError:
            raise self._error("an opcode finds too little on the stack") from None
        except KeyError as error:
            raise self._error(f"memo entry {error} was never stored") from None
        except ValueError as error:
            raise self._error(str(error)) from None
        self.found.size = self.at
        self.found.hashing += self.heaviest  # a function may hash any tuple that it is given
        for name in self.found.passed:
            if str(name) in IMPORTERS or name in (GETATTR, INTERPRETER_TYPE):
                self.found.unknown.add(f"{name} is handed to other code, which may call it")
        return self.found

    def _step(self, code: bytes) -> None:
        if not code:
            raise EOFError
        layout = _LAYOUTS.get(code)
        if layout is None:
            raise ValueError(f"{code!r} is no opcode")
        self.at += 1
        argument = self._argument(layout) if layout.width else None
        if type(argument) is LongValue:
            self.stack.append(self._key(None, 0, argument.size // 64))
        elif layout.is_plain_value:
            self.stack.append(None)
        else:
            self._apply(layout, argument)
        if self.follower:
            self.follower(code, argument)

    def _argument(self, layout: _Layout) -> bytes | LongValue:
        width = layout.width
        if width > 0:
            return self._bytes(width)
        if width == pickletools.UP_TO_NEWLINE:
            return self._line() + self._line() if layout.action in _TWO_LINES else self._line()
        size = int.from_bytes(self._bytes(_LENGTH_FIELDS[width]), "little")
        if size <= _LONGEST_NAME:
            return self._bytes(size)
        start = self._bytes(_KEPT_START)  # more than a name could take is passed over
        passed = pass_over(self.file, size - len(start))
        self.at += passed
        if len(start) + passed < size:
            raise EOFError
        return LongValue(start, size)

    def _bytes(self, size: int) -> bytes:
        data: bytes = self.file.read(size)
        self.at += len(data)
        if len(data) < size:
            raise EOFError
        return data

    def _chunks(self, size: int) -> Iterator[bytes]:
        while size:
            chunk = self.file.read(min(size, _CHUNK))
            if not chunk:
                raise EOFError
            self.at += len(chunk)
            size -= len(chunk)
            yield chunk

    def _line(self) -> bytes:
        line: bytes = self.file.readline()
        self.at += len(line)
        if self.at == len(line) + 1:
            self.first += line[:32]
        if not line.endswith(b"\n"):
            raise EOFError
        return line

    def _apply(self, layout: _Layout, argument: object) -> None:
        pops, action = layout.pops, layout.action
        if layout.runs_code:
            self.found.is_plain = False
        taken: list[Any] = []
        if layout.takes_mark:
            taken, self.stack = self.stack, self.marked.pop()
        stack = self.stack
        if pops:
            if len(stack) < pops:
                raise IndexError
            taken[:0] = stack[-pops:]
            del stack[-pops:]
        if action is None and taken:
            self._pass_on(taken)
        result = action(self, argument, taken) if action else None
        if layout.pushes:
            stack.append(result)

    def _pass_on(self, values: list[Any]) -> None:
        if Name in map(type, values):
            self.found.passed.update(value for value in values if type(value) is Name)

    def _key(self, start: tuple[Any, ...] | None, depth: int, weight: int) -> _Key:
        if depth > self.found.depth:
            self.found.depth = depth
        if weight > self.heaviest:
            self.heaviest = weight = min(weight, 1 << 62)
        return _Key(start, depth, weight)

    def _hash(self, keys: list[Any]) -> None:
        if self.heaviest > _LIGHT_KEY:
            weights = [key.weight for key in keys if type(key) is _Key]
            self.found.hashing += sum(weight for weight in weights if weight > _LIGHT_KEY)

    def _error(self, fault: str | None) -> LoadError:
        """The error for a malformed payload. No `fault` means that the data ran out."""
        if not self.first:
            return LoadError("this is not a pickle: it is empty")
        if self.first[:1] == pickle.PROTO:
            if fault is None:
                return LoadError(
                    f"the pickle is truncated, or a length in it is false: "
                    f"it ends after {self.at:,} bytes, before its STOP"
                )
            return LoadError(f"the pickle is damaged at byte {self.at:,}: {fault}")
        start = self.first + self.file.read(32) if self.at <= 1 else self.first
        if described := other_formats.described(start):
            return LoadError(described)
        if fault is None:
            return LoadError(f"this is not a pickle, or it is truncated after {self.at:,} bytes")
        return LoadError(f"this is not a pickle, or it is damaged at byte {self.at:,}: {fault}")

    def _import(self, module: str, qualname: str) -> Name:
        if not module or not qualname:
            raise ValueError("a name is empty")
        if max(len(module), len(qualname)) > _LONGEST_NAME:
            raise ValueError(f"a name is longer than {_LONGEST_NAME:,} characters")
        old = self.fix_imports and self.found.protocol < 3
        return self._mention(modern_name(module, qualname) if old else Name(module, qualname))

    def _mention(self, name: Name) -> Name:
        name = self._kept(name)
        self.found.names.add(name)
        return name

    def _kept(self, name: Name) -> Name:
        """The one copy of a name that the scan keeps.

        A few bytes can join two long strings into a new name, so the total length is limited.
        """
        if name not in self.names:
            self.names_length += len(name.module) + len(name.qualname)
            if self.names_length > limits.allowance(self.at):
                raise ValueError("its names are out of all proportion to its size")
        return self.names.setdefault(name, name)

    def _call(self, function: Any, arguments: Any) -> Name | None:
        if type(function) is not Name or function.qualname not in _WATCHED:
            return None
        start = arguments.start if type(arguments) is _Key else None
        first, second = (None, None) if start is None else (*start, _ABSENT, _ABSENT)[:2]
        self.found.calls.setdefault(function, set()).add((first, second))
        if function == GETATTR:
            return self._attribute(first, second)
        count = IMPORTERS.get(str(function))
        if count is None and function != INTERPRETER_TYPE:
            return None
        # Where one argument names the module, a second would change its meaning.
        if type(first) is str and (type(second) is str if count == 2 else second is _ABSENT):
            name = Name(first, second if count == 2 else "")
            return self._mention(name if count else interpreter_type_name(first))
        self.found.unknown.add(f"{function} imports a name that is worked out during the load")
        return None

    def _attribute(self, owner: Any, attribute: Any) -> Name | None:
        if type(attribute) is not str:
            self.found.unknown.add("getattr reads a name that is worked out during the load")
        elif type(owner) is Name and len(owner.qualname) <= _LONGEST_NAME:
            name = self._kept(owner.then(attribute))
            (self.found.attributes if owner.qualname else self.found.names).add(name)
            return name
        return None

    # Each action gets the opcode's argument and what it took from the stack.

    def on_proto(self, argument: bytes, taken: list[Any]) -> None:
        if argument[0] > pickle.HIGHEST_PROTOCOL:
            raise ValueError(f"unsupported pickle protocol: {argument[0]}")
        self.found.protocol = argument[0]

    def on_frame(self, argument: bytes, taken: list[Any]) -> None:
        if self.is_in_frame:
            raise ValueError("a frame starts inside another")
        frame = b"".join(self._chunks(int.from_bytes(argument, "little")))
        end = self.at
        self.at -= len(frame)
        file, self.file, self.is_in_frame = self.file, io.BytesIO(frame), True
        try:
            while self.at < end and not self.has_stopped:
                self._step(self.file.read(1))
        except EOFError:  # unpicklers disagree on what this means
            raise ValueError("an opcode runs past the end of its frame") from None
        self.at = end  # an unpickler takes the whole frame, even what follows a STOP
        self.file, self.is_in_frame = file, False

    def on_stop(self, argument: None, taken: list[Any]) -> None:
        self._pass_on(taken)
        self.has_stopped = True

    def on_mark(self, argument: None, taken: list[Any]) -> None:
        self.marked.append(self.stack)
        self.stack = []

    def on_pop(self, argument: None, taken: list[Any]) -> None:
        if self.stack:
            self.stack.pop()
        else:
            self.stack = self.marked.pop()

    def on_dup(self, argument: None, taken: list[Any]) -> Any:
        return self.stack[-1]

    def on_memoize(self, argument: None, taken: list[Any]) -> None:
        self.memo[len(self.memo)] = self.stack[-1]

    def on_binary_put(self, argument: bytes, taken: list[Any]) -> None:
        self._store(int.from_bytes(argument, "little"))

    def on_put(self, argument: bytes, taken: list[Any]) -> None:
        self._store(_index(argument))

    def _store(self, index: int) -> None:
        if index > self.at + len(self.memo) + 255:
            self.found.has_sparse_memo = True
        self.memo[index] = self.stack[-1]

    def on_binary_get(self, argument: bytes, taken: list[Any]) -> Any:
        return self.memo[int.from_bytes(argument, "little")]

    def on_get(self, argument: bytes, taken: list[Any]) -> Any:
        return self.memo[_index(argument)]

    def on_text(self, argument: bytes, taken: list[Any]) -> str:
        return argument.decode("utf-8", "surrogatepass")

    def on_escaped_text(self, argument: bytes, taken: list[Any]) -> str | _Key:
        text = argument[:-1].decode("raw-unicode-escape")
        return text if len(text) <= _LONGEST_NAME else self._key(None, 0, len(text) // 64)

    def on_old_text(self, argument: bytes | None, taken: list[Any]) -> str | None:
        """A string from Python 2, if it is ASCII. Any other depends on the loader's `encoding`."""
        return argument.decode() if argument is not None and argument.isascii() else None

    def on_quoted_text(self, argument: bytes, taken: list[Any]) -> str | None:
        if len(argument) < 3 or argument[0] != argument[-2] or argument[0] not in b"'\"":
            raise ValueError("a string has no quotes")
        plain = b"\\" not in argument and len(argument) <= _LONGEST_NAME
        return self.on_old_text(argument[1:-2] if plain else None, taken)

    def on_integer(self, argument: bytes, taken: list[Any]) -> _Key | None:
        if len(argument) > _LONGEST_NAME:
            return self._key(None, 0, len(argument) // 64)
        int(argument.removesuffix(b"L\n"), 16 if b"x" in argument.lower() else 10)
        return None

    def on_float(self, argument: bytes, taken: list[Any]) -> None:
        float(argument)

    def on_tuple(self, argument: None, taken: list[Any]) -> _Key:
        """A tuple's stand-in. It keeps the first two items, since only they can be names."""
        depth, weight = 0, len(taken)
        for item in taken:
            if type(item) is _Key:
                depth, weight = max(depth, item.depth), weight + item.weight
            elif type(item) is Name:
                self.found.passed.add(item)
        start = tuple([item if type(item) in (str, Name) else None for item in taken[:2]])
        return self._key(start, depth + 1, weight)

    def on_frozenset(self, argument: None, taken: list[Any]) -> _Key:
        self._hash(taken)
        return self.on_tuple(None, taken)._replace(start=None)

    def on_dict(self, argument: None, taken: list[Any]) -> None:
        self._hash(taken[::2])
        self._pass_on(taken)

    def on_set_items(self, argument: None, taken: list[Any]) -> Any:
        self._hash(taken[1::2])
        return self.on_change(None, taken)

    def on_add_items(self, argument: None, taken: list[Any]) -> Any:
        self._hash(taken[1:])
        return self.on_change(None, taken)

    def on_global(self, argument: bytes, taken: list[Any]) -> Name:
        module, qualname, _ = argument.decode().split("\n")
        return self._import(module, qualname)

    def on_stack_global(self, argument: None, taken: list[Any]) -> Name | None:
        if type(taken[0]) is str and type(taken[1]) is str:
            return self._import(*taken)
        self.found.unknown.add("a name is worked out during the load")
        return None

    def on_extension(self, argument: bytes, taken: list[Any]) -> None:
        code = int.from_bytes(argument, "little")
        self.found.extension_codes.add(code)
        self.found.unknown.add(f"extension code {code} is whatever the loader has registered")

    def on_persistent_id(self, argument: bytes | None, taken: list[Any]) -> None:
        self._pass_on(taken)
        self.found.unknown.add("a persistent id is whatever the loader's persistent_load gives")

    def on_reduce(self, argument: None, taken: list[Any]) -> Name | None:
        return self._call(taken[0], taken[1])

    def on_obj(self, argument: None, taken: list[Any]) -> Name | None:
        return self._call(taken[0], self.on_tuple(None, taken[1:]))

    def on_inst(self, argument: bytes, taken: list[Any]) -> Name | None:
        return self._call(self.on_global(argument, taken), self.on_tuple(None, taken))

    def on_change(self, argument: None, taken: list[Any]) -> Any:
        """The object stays on the stack, and takes the rest."""
        self._pass_on(taken[1:])
        return taken[0]


def _index(line: bytes) -> int:
    index = int(line)
    if not 0 <= index < 1 << 32:
        raise ValueError("a memo index is out of range")
    return index


_TWO_LINES = (_Machine.on_global, _Machine.on_inst)
# Calls to these have their arguments recorded.
_WATCHED = frozenset(
    {name.rpartition(".")[2] for name in IMPORTERS}
    | {"code", "eval", "getattr", "interpreter_type", "_builtin_type", "resolve_name"}
)
_ACTIONS: dict[str, Any] = {
    opcode: action
    for action, opcodes in {
        _Machine.on_proto: "PROTO",
        _Machine.on_frame: "FRAME",
        _Machine.on_stop: "STOP",
        _Machine.on_mark: "MARK",
        _Machine.on_memoize: "MEMOIZE",
        _Machine.on_pop: "POP",
        _Machine.on_dup: "DUP",
        _Machine.on_binary_put: "BINPUT LONG_BINPUT",
        _Machine.on_put: "PUT",
        _Machine.on_binary_get: "BINGET LONG_BINGET",
        _Machine.on_get: "GET",
        _Machine.on_text: "SHORT_BINUNICODE BINUNICODE BINUNICODE8",
        _Machine.on_escaped_text: "UNICODE",
        _Machine.on_old_text: "SHORT_BINSTRING BINSTRING",
        _Machine.on_quoted_text: "STRING",
        _Machine.on_integer: "INT LONG",
        _Machine.on_float: "FLOAT",
        _Machine.on_frozenset: "FROZENSET",
        _Machine.on_dict: "DICT",
        _Machine.on_set_items: "SETITEM SETITEMS",
        _Machine.on_add_items: "ADDITEMS",
        _Machine.on_tuple: "EMPTY_TUPLE TUPLE1 TUPLE2 TUPLE3 TUPLE",
        _Machine.on_global: "GLOBAL",
        _Machine.on_stack_global: "STACK_GLOBAL",
        _Machine.on_extension: "EXT1 EXT2 EXT4",
        _Machine.on_persistent_id: "PERSID BINPERSID",
        _Machine.on_reduce: "REDUCE",
        _Machine.on_obj: "OBJ",
        _Machine.on_inst: "INST",
        _Machine.on_change: "BUILD APPEND APPENDS READONLY_BUFFER",
    }.items()
    for opcode in opcodes.split()
}
# These actions work on the stack themselves. Each has the number of results to push.
_PUSHES_WITHOUT_POPS = {"MARK": 0, "POP": 0, "MEMOIZE": 0, "DUP": 1}
# These import, call, or bring in an object from outside the payload.
_RUN_CODE = frozenset(
    {"GLOBAL", "STACK_GLOBAL", "EXT1", "EXT2", "EXT4", "PERSID", "BINPERSID", "NEXT_BUFFER"}
    | {"REDUCE", "OBJ", "INST", "NEWOBJ", "NEWOBJ_EX", "BUILD"}
)


def _layout(opcode: pickletools.OpcodeInfo) -> _Layout:
    before = opcode.stack_before
    takes_mark = pickletools.markobject in before
    pops = before.index(pickletools.markobject) if takes_mark else len(before)
    pushes = len(opcode.stack_after)
    if opcode.name in _PUSHES_WITHOUT_POPS:
        pops, pushes = 0, _PUSHES_WITHOUT_POPS[opcode.name]
    width = opcode.arg.n if opcode.arg else 0
    action = _ACTIONS.get(opcode.name)
    runs_code = opcode.name in _RUN_CODE
    is_plain_value = not (before or action or runs_code) and pushes == 1
    return _Layout(runs_code, is_plain_value, width, takes_mark, pops, pushes, action)


_LAYOUTS = {opcode.code.encode("latin-1"): _layout(opcode) for opcode in pickletools.opcodes}
