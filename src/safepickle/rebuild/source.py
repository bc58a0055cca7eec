"""Functions and classes sent as source, which the loader's own Python compiles."""

from __future__ import annotations

import collections
import dataclasses
import functools
import hashlib
import linecache
import sys
from types import CellType, CodeType, FunctionType
from typing import Any, ClassVar

from safepickle.errors import LoadError
from safepickle.rebuild import classes, functions, tracking

__all__ = ["fill_dataclass", "fill_named_tuple", "function"]

_KINDS = {"_FIELD": Any, "_FIELD_CLASSVAR": ClassVar, "_FIELD_INITVAR": dataclasses.InitVar}


def function(
    text: str, depth: int, origin: str, namespace: dict[str, Any], cells: dict[str, CellType]
) -> FunctionType:
    """`text` defines the function inside `depth` scopes, which declare its free variables."""
    code = _compile(text, depth, origin)
    closure = tuple(cells.get(name, CellType()) for name in code.co_freevars)
    return functions.function(code, namespace, closure or None)


def innermost(code: CodeType, depth: int) -> CodeType:
    for _ in range(depth + 1):
        code = next(constant for constant in code.co_consts if type(constant) is CodeType)
    return code


@functools.lru_cache(maxsize=256)
def _compile(text: str, depth: int, origin: str) -> CodeType:
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=4).hexdigest()
    filename = f"<portable {digest} from {origin}>"
    try:
        code = compile(text, filename, "exec", dont_inherit=True)
    except SyntaxError as error:
        version = "{}.{}".format(*sys.version_info)
        raise LoadError(f"the code from {origin} is not valid Python {version}: {error}") from error
    # For tracebacks, and so that the copy can be sent on in the same way.
    linecache.cache[filename] = len(text), None, text.splitlines(keepends=True), filename
    return innermost(code, depth)


def fill_dataclass(cls: Any, state: tuple[classes.ClassState, dict[str, Any]]) -> None:
    """Fill the class, then let this Python's `dataclasses` write its methods."""
    class_state, recipe = state
    classes.fill_class(cls, class_state)
    with tracking.lock:
        if "__dataclass_fields__" in vars(cls):
            return
        written = dict(vars(cls))
        annotations = cls.__annotations__
        # Annotations in strings would be read in a module that is not here, so the kinds are told.
        cls.__annotations__ = {name: _KINDS[kind] for name, (kind, _) in recipe["fields"].items()}
        for name, (_, options) in recipe["fields"].items():
            setattr(cls, name, dataclasses.field(**options))
        dataclasses.dataclass(cls, **recipe["options"])
        cls.__annotations__ = annotations
        for name in recipe["fields"]:
            cls.__dataclass_fields__[name].type = annotations[name]
            if name in written:  # a default, or a slot
                setattr(cls, name, written[name])
        for name in recipe["state_hooks"]:  # a frozen class with slots needs them
            setattr(cls, f"__{name}__", getattr(dataclasses, f"_dataclass_{name}"))


def fill_named_tuple(cls: Any, state: tuple[classes.ClassState, dict[str, Any]]) -> None:
    class_state, recipe = state
    classes.fill_class(cls, class_state)
    if tracking.copy_record(cls):
        template = collections.namedtuple(cls.__name__, rename=True, **recipe)  # type: ignore[misc]
        for name, value in vars(template).items():
            if name not in vars(cls):
                setattr(cls, name, value)
