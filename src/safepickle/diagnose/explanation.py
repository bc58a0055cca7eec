"""The report of `explain`, and how it looks in a terminal and in a notebook."""

from __future__ import annotations

import dataclasses
import html
import sys
import textwrap
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from safepickle.errors import Culprit, printable
from safepickle.introspect.origins import has_standard_name, package_of

# These keep the report to one screen. Its attributes have everything.
_PROBLEMS_SHOWN = 4
_ROWS_SHOWN = 12
_NAMES_SHOWN = 6
_WIDTH = 100
_LABEL_WIDTH = 50
_BAR_WIDTH = 16
_TO_ASCII = str.maketrans("├└─│█░…", "|`-|#.~")


class Part(NamedTuple):
    """Something that takes space: where it is, what it is, and its bytes in the payload."""

    path: str
    type: str
    size: int


class Branch(NamedTuple):
    """A part, with the parts inside it that are worth a line."""

    path: str
    type: str
    size: int
    children: list[Branch]


class _Row(NamedTuple):
    lines: str  # the drawing of the tree, to the left of the label
    label: str
    branch: Branch


@dataclasses.dataclass(frozen=True, repr=False)
class Explanation:
    """What a dump would meet. Print it, or let a notebook show it."""

    problems: list[Culprit]
    largest: list[Part]
    size: int
    """The payload's bytes. If there are problems, an estimate for the rest."""
    by_value: list[str]
    """The functions, classes and modules that travel inside the payload."""
    modules: list[str]
    """The modules that the loader must be able to import."""
    tree: Branch

    def __repr__(self) -> str:
        lines = [self._headline()]
        for path, kind, reason in self.problems[:_PROBLEMS_SHOWN]:
            lines.append(f"  {_cut(path, _WIDTH - 40)}  ({_cut(kind, 34)})")
            lines += _wrapped(reason, " " * 6, " " * 6)
        lines += [f"  {more}" for more in _more(self.problems, _PROBLEMS_SHOWN, ".problems")]
        lines += ["", *self._tree_lines(), ""]
        for heading, names in self._lists():
            lines += _wrapped(names, f"{heading}:".ljust(14), " " * 14)
        text = "\n".join(lines)
        encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
        if encoding.lower().startswith("utf"):
            return text
        return text.translate(_TO_ASCII).encode(encoding, "backslashreplace").decode(encoding)

    def _tree_lines(self) -> Iterator[str]:
        rows = self._rows()
        labels = [
            row.lines + _cut(row.label, max(_LABEL_WIDTH - len(row.lines), 12)) for row in rows
        ]
        width = max(map(len, labels))
        for label, (_, _, branch) in zip(labels, rows, strict=True):
            filled = max(round(self._share(branch) * _BAR_WIDTH), 1)
            bar = ("█" * filled).ljust(_BAR_WIDTH, "░")
            kind = _cut(_short(branch.type), 20)
            yield f"{label:{width}}  {bar} {_bytes(branch.size):>8}  {kind}"

    def _repr_html_(self) -> str:
        problems = [
            _cells(_code(path), _escaped(kind, 60), _escaped(reason, 400))
            for path, kind, reason in self.problems[:_ROWS_SHOWN]
        ]
        problems += map(_cells, _more(self.problems, _ROWS_SHOWN, ".problems"))
        colour = "#d9480f" if problems else "inherit"
        lists = [
            _cells(f"<b>{heading}</b>", _escaped(names, 600)) for heading, names in self._lists()
        ]
        return "".join(
            [
                f'<div><p style="color:{colour}"><b>{html.escape(self._headline())}</b></p>',
                *(_table(rows) for rows in (problems, list(self._html_rows()), lists) if rows),
                "</div>",
            ]
        )

    def _html_rows(self) -> Iterator[str]:
        for lines, label, branch in self._rows():
            bar = (
                '<div style="width:12em;background:rgba(128,128,128,.2)">'
                f'<div style="width:{self._share(branch):.1%};height:.9em;background:#3b82c4">'
                "</div></div>"
            )
            size = f'<div style="text-align:right;white-space:nowrap">{_bytes(branch.size)}</div>'
            yield _cells(
                _code(lines + _cut(label, 80)), bar, size, _escaped(_short(branch.type), 40)
            )

    def _headline(self) -> str:
        name = _cut(self.tree.path, 40)
        if not self.problems:
            return f"{name} pickles to {_bytes(self.size)}"
        count = len(self.problems)
        return f"{name} cannot be pickled: {count:,} problem{'s' * (count > 1)}"

    def _share(self, branch: Branch) -> float:
        return min(branch.size / max(self.size, 1), 1)

    def _lists(self) -> Iterator[tuple[str, str]]:
        if self.largest and self.tree.children:
            yield "Largest", _cut(self.largest[0].path, _WIDTH - 15)
        # The standard library is everywhere, and one line is enough for each package.
        packages = {package_of(name) for name in self.modules if not has_standard_name(name)}
        whole = set(self.by_value)  # a class stands for its methods
        outermost = [name for name in self.by_value if name.rpartition(".")[0] not in whole]
        yield "By value", _listing(outermost, ".by_value") or "nothing"
        yield "Loader needs", _listing(sorted(packages), ".modules") or "only the standard library"

    def _rows(self) -> list[_Row]:
        """The heaviest branches that fit on a screen, in the order of the tree."""
        everything = list(_flattened(self.tree, "", "", "", None))
        heaviest = sorted(everything, key=lambda row: -row.branch.size)[:_ROWS_SHOWN]
        return list(_flattened(self.tree, "", "", "", {id(row.branch) for row in heaviest}))


def _flattened(
    branch: Branch, above: str, first: str, rest: str, shown: set[int] | None
) -> Iterator[_Row]:
    # Steps that lead to one part and little else share its line.
    while above and len(branch.children) == 1 and branch.children[0].size >= 0.95 * branch.size:
        branch = branch.children[0]
    if shown is None or id(branch) in shown:
        yield _Row(first, branch.path.removeprefix(above), branch)
    children = [child for child in branch.children if shown is None or _holds(child, shown)]
    for child in children:
        joints = ("└─ ", "   ") if child is children[-1] else ("├─ ", "│  ")
        yield from _flattened(child, branch.path, rest + joints[0], rest + joints[1], shown)


def _holds(branch: Branch, shown: set[int]) -> bool:
    return id(branch) in shown or any(_holds(child, shown) for child in branch.children)


def _short(kind: str) -> str:
    """A type's package and its own name."""
    parts = kind.split(".")
    return (
        f"{parts[0]}.{parts[-1]}"
        if len(parts) > 2 and "<locals>" not in parts
        else kind.rpartition(">.")[2]
    )


def _bytes(size: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.95:
            return f"{size:.0f} B" if unit == "B" else f"{size:.1f} {unit}"
        size /= 1000
    return f"{size:,.1f} TB"


def _cut(text: str, width: int) -> str:
    """Users' text, made harmless and short. Both ends of a path matter more than its middle."""
    text = printable(text)
    head = width // 3
    return text if len(text) <= width else f"{text[:head]}…{text[head + 1 - width :]}"


def _wrapped(text: str, first: str, rest: str) -> list[str]:
    indents = {"initial_indent": first, "subsequent_indent": rest}
    return textwrap.wrap(printable(text), _WIDTH, max_lines=2, placeholder=" …", **indents)  # type: ignore[arg-type]


def _more(items: Sequence[object], shown: int, attribute: str) -> list[str]:
    return [f"and {len(items) - shown:,} more in {attribute}"] if len(items) > shown else []


def _listing(names: list[str], attribute: str) -> str:
    short = [_cut(name.removeprefix("__main__."), 40) for name in names[:_NAMES_SHOWN]]
    return ", ".join([*short, *_more(names, _NAMES_SHOWN, attribute)])


def _escaped(text: str, width: int) -> str:
    # A notebook would typeset what lies between two dollar signs, unless they are in separate tags.
    return html.escape(_cut(text, width)).replace("$", "<span>$</span>")


def _code(text: str) -> str:
    return f'<code style="white-space:pre;background:none">{_escaped(text, 120)}</code>'


def _cells(*cells: str) -> str:
    style = "text-align:left;padding:.1em .6em;vertical-align:middle"
    return "<tr>" + "".join(f'<td style="{style}">{cell}</td>' for cell in cells) + "</tr>"


def _table(rows: list[str]) -> str:
    return f'<table style="border-collapse:collapse;margin:.6em 0">{"".join(rows)}</table>'
