"""The environment variables that count in a fingerprint.

A variable's name may be anywhere in the object, as in an argument or a table of settings. So once
any code in it reads the environment, each variable that any of its strings names counts.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping
from types import CodeType

from safepickle.hashing.nodes import Node, contents, texts_in
from safepickle.introspect.origins import package_of
from safepickle.introspect.reading import reading_of
from safepickle.rebuild.bytecode import facts_of

_READERS = frozenset({"environ", "environb", "getenv", "getenvb", "expandvars"})
_READING_PACKAGES = frozenset({"decouple", "environ", "environs", "pydantic_settings"})
_IN_TEMPLATE = re.compile(r"(?:\$\{?|%)(\w+)")
_PLACEHOLDER = re.compile(r"\{\w*\}|%s")


def named_variables(nodes: Mapping[int, Node], names: set[str]) -> dict[str, Node]:
    """The variables that a graph may read, as parts. `names` has all that counts by name in it."""
    codes = [node.obj for node in nodes.values() if type(node.obj) is CodeType]
    words = {word for code in codes for word in (*facts_of(code).names, *reading_of(code).texts)}
    packages = set(map(package_of, names))
    runs_text = not names.isdisjoint(("builtins.eval", "builtins.exec"))
    readers = (getattr(module, n, None) for module in (os, os.path) for n in _READERS)
    if not (
        runs_text
        or words & _READERS
        or packages & _READING_PACKAGES
        or any(reader is not None and id(reader) in nodes for reader in readers)
    ):
        return {}
    variables = dict(os.environ)
    if not any(reading_of(code).lists_environment for code in codes):
        texts = texts_in(nodes.values(), str) | set(_decoded(texts_in(nodes.values(), bytes)))
        if runs_text:
            sources = [text for text in texts if any(reader in text for reader in _READERS)]
            texts.update(word for source in sources for word in re.findall(r"\w+", source))
        ignores_case = "upper" in words or "pydantic_settings" in packages
        variables = _named_by(texts, variables, ignores_case or sys.platform == "win32")
    # A digest, so that no report can show a value.
    return {f".<environ>.{n}": contents([os.fsencode(variables[n])]) for n in sorted(variables)}


def _decoded(texts: set[bytes]) -> list[str]:
    return [text.decode() for text in texts if text.isascii()]


def _named_by(texts: set[str], variables: dict[str, str], ignores_case: bool) -> dict[str, str]:
    """A text names a variable in full, as "$NAME", or by a piece such as "APP_" or "_URL"."""
    fold = str.upper if ignores_case else str
    pieces = {
        fold(piece)
        for text in texts
        for piece in (*_PLACEHOLDER.split(text), *_IN_TEMPLATE.findall(text))
        if piece.strip("_")  # "_" is a common separator, and a variable that shells set
    }
    starts = tuple(piece for piece in pieces if piece.endswith("_"))
    ends = tuple(piece for piece in pieces if piece.startswith("_"))
    return {
        name: value
        for name, value in variables.items()
        if fold(name) in pieces or fold(name).startswith(starts) or fold(name).endswith(ends)
    }
