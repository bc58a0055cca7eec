"""`show`: what a file holds, as a tree, without loading it."""

from __future__ import annotations

import dataclasses
import html
import itertools
from collections.abc import Iterator
from typing import Any

from safepickle.diagnose import contents
from safepickle.diagnose.contents.descriptions import MOST_PARTS, cut, describe
from safepickle.diagnose.contents.sketch import Node
from safepickle.errors import printable
from safepickle.imports import public

_SCREEN_LINES, _SCREEN_WIDTH = 24, 120
_FIRST_ITEMS = 5  # of a sequence, on one screen
_MOST_LINES, _MOST_LEVELS = 5000, 50  # whatever depth is asked for
_MOST_WORK = 50_000  # a few bytes can repeat a frame of thousands of blocks
_LITERALS = frozenset({"NoneType", "bool", "int", "float", "str", "bytes", "list", "tuple", "set"})

Tree = dict[str, Any]


@dataclasses.dataclass(frozen=True, repr=False)
class Overview:
    """What a file holds. It prints as a tree, and a notebook shows it as HTML."""

    format: str
    protocol: int
    versions: dict[str, str]
    """The versions of Python and of libraries that the file records."""
    notes: tuple[str, ...]
    """What the file has that was not read."""
    tree: Tree
    width: int | None = None
    """Where printed lines are cut."""

    def as_dict(self) -> dict[str, Any]:
        """The report in JSON's types."""
        fields = dataclasses.asdict(self)
        del fields["width"]
        return {**fields, "notes": list(self.notes)}

    def __repr__(self) -> str:
        lines = map(printable, [*self._heading(), *_lines(self.tree, "")])
        return "\n".join(cut(line, self.width) if self.width else line for line in lines)

    def _repr_html_(self) -> str:
        heading = "".join(f"<div>{_escaped(line)}</div>" for line in self._heading())
        style = "font-family:monospace;white-space:pre-wrap"
        return f'<div style="{style}">{heading}{_html(self.tree)}</div>'

    def _heading(self) -> list[str]:
        lines = [f"{self.format}, protocol {self.protocol or '0 or 1'}"]
        if self.versions:
            lines.append("Saved with " + ", ".join(map(" ".join, self.versions.items())))
        return [*lines, *self.notes]


@public
def show(data: Any, *, depth: int | None = None) -> Overview:
    """Tell what a file holds, without running or importing anything that it names.

    `data` is what `scan` takes. The tree is cut to one screen, or else to `depth` levels below its
    root. A malformed file raises an UnpicklingError.
    """
    if depth is not None and (type(depth) is not int or depth < 0):
        raise ValueError(f"depth must be a number from 0 up, or None, not {depth!r}")
    found = contents.read(data, for_values=True)
    versions = {name: " and ".join(each) for name, each in found.versions.items()}
    if manifest := found.manifest:
        ours = {"Python": manifest["python"], "safepickle": manifest.get("safepickle")}
        versions = ours | manifest["distributions"] | versions
    versions = {cut(name): cut(str(version)) for name, version in versions.items()}
    notes = list(found.unread)
    if found.trailing:
        notes.append(f"{found.trailing:,} more bytes follow it, and were not read")
    room = _SCREEN_LINES - 1 - bool(versions) - len(notes) if depth is None else _MOST_LINES
    tree = _grow(found.value, room, depth)
    width = _SCREEN_WIDTH if depth is None else None
    return Overview(found.format, found.survey.protocol, versions, tuple(notes), tree, width)


class _Branch:
    """A line of the tree, with the parts that are yet to be shown below it."""

    def __init__(
        self, key: str | None, value: Any, path: str, shown: dict[Node, str], is_brief: bool
    ) -> None:
        found = describe(value)
        self.path, self.work = path, found.work
        self.tree: Tree = {} if key is None else {"key": key}
        self.tree |= {"type": found.type, **found.facts}
        most = _FIRST_ITEMS if is_brief and found.is_sequence else MOST_PARTS
        self.parts: Iterator[tuple[str, Any]] = itertools.islice(found.parts, most)
        if found.total and value in shown:
            self.tree["same_as"], self.parts = shown[value], iter(())
        elif found.total:
            shown[value] = path or "the root"
            self.tree["omitted"] = found.total

    def lines_for_next(self) -> int:
        """The lines that one more part adds. A last line counts the parts that are left out."""
        return 1 + ("children" not in self.tree) - (self.tree.get("omitted") == 1)

    def add(self, child: _Branch) -> None:
        self.tree.setdefault("children", []).append(child.tree)
        if omitted := self.tree.pop("omitted", 1) - 1:
            self.tree["omitted"] = omitted


def _grow(value: Any, room: int, depth: int | None) -> Tree:
    """Fill `room` lines level by level. Branches take turns, so that none crowds out the rest."""
    shown: dict[Node, str] = {}
    root = _Branch(None, value, "", shown, depth is None)
    level, room, work = [root], room - 1, 0
    for _ in range(_MOST_LEVELS if depth is None else min(depth, _MOST_LEVELS)):
        below = []
        while level:
            growing = []
            for branch in level:
                lines = branch.lines_for_next()
                if lines <= room and work < _MOST_WORK and (part := next(branch.parts, None)):
                    key, inner = part
                    step = key if key.startswith((".", "[")) else f"[{key}]"
                    child = _Branch(key, inner, cut(branch.path + step, 200), shown, depth is None)
                    branch.add(child)
                    room, work = room - lines, work + child.work
                    growing.append(branch)
                    below.append(child)
            level = growing
        level = below
    return root.tree


def _line(tree: Tree) -> str:
    is_literal = "value" in tree and tree["type"] in _LITERALS
    words = [] if is_literal or tree["type"] in ("name", "column") else [tree["type"]]
    if "value" in tree:
        words.append(tree["value"])
    if "shape" in tree:
        words.append(str(tuple(tree["shape"])))
    if "dtype" in tree:
        words.append(tree["dtype"])
    text = " ".join(words)
    if "length" in tree and (not is_literal or tree["type"] in ("str", "bytes")):
        text += f", length {tree['length']:,}"
    if "size" in tree:
        text += f", {tree['size']:,} bytes"
    if "same_as" in tree:
        text += f", the same object as {tree['same_as']}"
    elif "omitted" in tree and "children" not in tree:
        text += " ..."
    return f"{tree['key']}: {text}" if "key" in tree else text


def _rest(tree: Tree) -> list[str]:
    return [f"... {tree['omitted']:,} more"] if "children" in tree and "omitted" in tree else []


def _lines(tree: Tree, indent: str) -> Iterator[str]:
    yield indent + _line(tree)
    for child in tree.get("children", ()):
        yield from _lines(child, indent + "  ")
    yield from (f"{indent}  {line}" for line in _rest(tree))


def _escaped(text: str) -> str:
    # A notebook would hand what stands between two dollar signs to MathJax.
    return html.escape(printable(text)).replace("$", "<span>$</span>")


def _html(tree: Tree) -> str:
    line = _escaped(_line(tree))
    if "children" not in tree:
        return f"<div>{line}</div>"
    inner = "".join([*map(_html, tree["children"]), *(f"<div>{end}</div>" for end in _rest(tree))])
    indented = f'<div style="margin-left:2em">{inner}</div>'
    return f"<details open><summary>{line}</summary>{indented}</details>"
