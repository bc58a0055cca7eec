"""What a code object uses, read once and remembered for as long as the code lives."""

from __future__ import annotations

import dis
import functools
import hashlib
import itertools
import linecache
import marshal
import re
import weakref
from types import CodeType, FunctionType
from typing import Any, NamedTuple

__all__: list[str] = []

_GLOBAL_OPCODES = frozenset(
    {"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS"}
)
_LOOK_UP_BY_STRING = frozenset({"globals", "eval", "exec"})
_NOTEBOOK_CELL = re.compile(r"ipykernel_\d+[/\\](\d+)\.py$")
_HAS_DOCSTRING = 0x4000000  # a flag since 3.14
# The last marshal format without back references, which vary with reference counts.
_STABLE_MARSHAL = 2


class Import(NamedTuple):
    """An import statement: `from ..name import names` has the level 2."""

    name: str
    level: int
    names: tuple[str, ...]


class Facts:
    """Facts about one code object and the code nested in it. They hold no reference to it."""

    def __init__(self, code: CodeType) -> None:
        self._code = weakref.ref(code, functools.partial(_FACTS.pop, id(code)))
        inner = [facts_of(c) for c in code.co_consts if type(c) is CodeType]
        instructions = [i for i in dis.get_instructions(code) if i.opname != "EXTENDED_ARG"]
        used = [i.argval for i in instructions if i.opname in _GLOBAL_OPCODES]
        if not _LOOK_UP_BY_STRING.isdisjoint(used):
            used += [word for text in code.co_consts if type(text) is str for word in _words(text)]
        used += [name for facts in inner for name in facts.global_names]
        self.global_names: tuple[str, ...] = tuple(
            name for name in dict.fromkeys(used) if name != "__builtins__"
        )
        self.names: tuple[str, ...] = tuple(
            dict.fromkeys([*code.co_names, *(name for facts in inner for name in facts.names)])
        )
        quoted = [text.split(".") for text in _strings(code.co_consts) if _is_dotted(text)]
        # Strings that may name an attribute, as in `getattr(package, "submodule")`.
        self.quoted_names: tuple[str, ...] = tuple(
            dict.fromkeys(itertools.chain(*quoted, *(facts.quoted_names for facts in inner)))
        )
        self.imports: tuple[Import, ...] = (
            *(
                Import(i.argval, instructions[at - 2].argval, instructions[at - 1].argval or ())
                for at, i in enumerate(instructions)
                if i.opname == "IMPORT_NAME"
            ),
            *(statement for facts in inner for statement in facts.imports),
        )
        self.doc = _docstring(code)
        self._marshalled: bytes | None = None
        self._behaviour: str | None = None

    # Not cached_property: before 3.12 it holds a lock, which a fork could leave held.
    @property
    def marshalled(self) -> bytes | None:
        """The code as bytes, or None if marshal cannot hold one of its constants."""
        if self._marshalled is None:
            code: Any = self._code()
            self._marshalled = marshal_code(code) if _marshals(code) else b""
        return self._marshalled or None

    @property
    def behaviour(self) -> str:
        """A digest that ignores the code's file and line numbers."""
        if self._behaviour is None:
            code: Any = self._code()
            constants = [_describe(constant) for constant in code.co_consts]
            signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
            names = code.co_names, code.co_varnames, code.co_freevars
            handlers = getattr(code, "co_exceptiontable", b"")
            text = ascii((code.co_code, handlers, code.co_flags, signature, names, constants))
            self._behaviour = hashlib.blake2b(text.encode(), digest_size=16).hexdigest()
        return self._behaviour


_FACTS: dict[int, Facts] = {}


def facts_of(code: CodeType) -> Facts:
    facts = _FACTS.get(id(code))
    # A dead code object's entry stays if its callback failed, as it does at the recursion limit.
    if facts is None or facts._code() is not code:
        facts = _FACTS[id(code)] = Facts(code)
    return facts


def nested_codes(code: CodeType) -> list[CodeType]:
    """The code, and that of the functions and classes inside it."""
    codes = [code]
    for constant in code.co_consts:
        if type(constant) is CodeType:
            codes += nested_codes(constant)
    return codes


def marshal_code(code: CodeType) -> bytes:
    if cell := _NOTEBOOK_CELL.search(code.co_filename):
        # Its path has the kernel's process id, which would make each run's payload differ.
        name, lines = f"<cell {cell[1]}>", linecache.getlines(code.co_filename)
        linecache.cache[name] = sum(map(len, lines)), None, lines, name
        code = _moved(code, name)
    return marshal.dumps(code, _STABLE_MARSHAL)


def _moved(code: CodeType, filename: str) -> CodeType:
    constants = tuple(_moved(c, filename) if type(c) is CodeType else c for c in code.co_consts)
    return code.replace(co_filename=filename, co_consts=constants)


def closure_variables(func: FunctionType) -> dict[str, Any]:
    """The function's free variables that have a value."""
    variables: dict[str, Any] = {}
    if func.__closure__ is None:
        return variables
    for name, cell in zip(func.__code__.co_freevars, func.__closure__, strict=True):
        try:
            variables[name] = cell.cell_contents
        except ValueError:  # an empty cell
            continue
    return variables


def _strings(constants: Any) -> list[str]:
    nested = (c if type(c) in (tuple, frozenset) else (c,) for c in constants)
    return sorted(text for group in nested for text in group if type(text) is str)


def _is_dotted(text: str) -> bool:
    return text.replace(".", "_").isidentifier()


def _words(text: str) -> list[str]:
    return "".join(c if c.isalnum() or c == "_" else " " for c in text).split()


def _docstring(code: CodeType) -> str | None:
    first = code.co_consts[0] if code.co_consts else None
    flagged = code.co_flags & _HAS_DOCSTRING or _HAS_DOCSTRING not in dis.COMPILER_FLAG_NAMES
    return first if flagged and type(first) is str else None


def _marshals(constant: Any) -> bool:
    if type(constant) in (tuple, frozenset):
        return all(map(_marshals, constant))
    if type(constant) is CodeType:
        return all(map(_marshals, constant.co_consts))
    return constant is ... or type(constant) in (type(None), bool, int, float, complex, str, bytes)


def _describe(constant: Any) -> Any:
    if type(constant) is CodeType:
        return facts_of(constant).behaviour
    if type(constant) is frozenset:
        return sorted(map(ascii, constant))
    return hex(constant) if type(constant) is int else constant
