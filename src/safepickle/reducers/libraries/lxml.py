"""lxml. An element travels with its whole document, so it keeps its parent and its siblings."""

from __future__ import annotations

import copyreg
import itertools
import operator
import re
import sys
from collections.abc import Iterator
from typing import Any

from lxml import etree

from safepickle.errors import UnpicklableError
from safepickle.introspect.collector import parts_of
from safepickle.rebuild import libraries as rebuild
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import Call, Reduction
from safepickle.reducers.context import Context

builtin = Family(Holds.VIEW)

_NOT_FAITHFUL = "its document cannot be made again as it is; send etree.tostring() of it"
_TEXTS = ("text", "tail")
_LAST_LINE = 65535  # the most that an element holds. Past it, libxml2 asks a text nearby
# The first group is a start tag less its end. The rest may hold what looks like one.
_MARKUP = re.compile(r"<!--.*?-->|<!\[CDATA\[.*?]]>|<\?.*?\?>|(<[^/!?][^>]*?)(?=/?>)", re.DOTALL)


@builtin("lxml.etree._Element")
def reduce_element(element: Any, context: Context) -> Reduction:
    if type(element) in copyreg.dispatch_table:  # objectify's own
        return copyreg.dispatch_table[type(element)](element)
    top = [element, *element.iterancestors()][-1]
    root = element.getroottree().getroot()
    if top is element and root is not None and root is not top:
        for before, siblings in zip((True, False), _beside(root), strict=True):
            if element in siblings:
                found = Call(
                    list, Call(operator.methodcaller("itersiblings", preceding=before), root)
                )
                return operator.getitem, (found, siblings.index(element))
    nodes, indexes = context.shared(("lxml", id(top)), top, lambda: _document(top))
    if element not in indexes:  # added since this pickler wrote the document
        nodes, indexes = _document(top)
    return operator.getitem, (nodes, indexes[element])


@builtin("lxml.etree._ElementTree", subclasses=False)
def reduce_tree(tree: Any, context: Context) -> Reduction:
    """Importing `objectify` registers a reducer that gives every tree its own kind of elements."""
    objectify = sys.modules.get("lxml.objectify")
    if objectify and isinstance(tree.getroot(), objectify.ObjectifiedElement):
        return copyreg.dispatch_table[type(tree)](tree)
    return etree.ElementTree, (tree.getroot(),)


@builtin("lxml.etree._Attrib")
def reduce_attributes(attributes: Any, context: Context) -> Reduction:
    """An element's `.attrib` is a view, which holds nothing but the element."""
    (element,) = parts_of(attributes)
    return getattr, (element, "attrib")


@builtin("lxml.etree.QName", subclasses=False)
def reduce_name(name: Any, context: Context) -> Reduction:
    return etree.QName, (name.text,)


def _document(top: Any) -> tuple[Call, dict[Any, int]]:
    """The first way of making the document that is seen to give the same nodes."""
    nodes = list(top.iter())
    wanted = _facts(nodes)
    lines = [
        min(node.sourceline or 0, _LAST_LINE) for node in itertools.chain(nodes, *_beside(top))
    ]
    for way in _ways(top, nodes):
        again = _made((rebuild.lxml_with_lines, way, lines))
        if again and _facts(again) == wanted:
            indexes = {node: n for n, node in enumerate(nodes)}
            return Call(rebuild.lxml_with_lines, way, lines), indexes
    raise UnpicklableError(_NOT_FAITHFUL)


def _made(way: tuple[Any, ...]) -> list[Any]:
    try:
        return list(way[0](*way[1:]))
    except (etree.XMLSyntaxError, ValueError, LookupError):  # or what only a parser takes
        return []


def _ways(top: Any, nodes: list[Any]) -> Iterator[tuple[Any, ...]]:
    """The parser decides the elements' classes. One for HTML repairs what it takes for faults."""
    tree = top.getroottree()
    if not isinstance(top.tag, str):
        return
    html = sys.modules.get("lxml.html")
    has_html_classes = html and isinstance(tree.parser, (html.HTMLParser, html.XHTMLParser))
    family: Any = html if has_html_classes else etree
    whole, info = tree if tree.getroot() is top else top, _info(top)
    url, encoding = info.URL, info.encoding or "UTF-8"
    empty = [
        (n, part) for n, node in enumerate(nodes) for part in _TEXTS if getattr(node, part) == ""
    ]

    def parsing(parser: type, text: str) -> tuple[Any, ...]:
        way = rebuild.lxml_parsed, parser, _encoded(text, encoding), encoding, url, top.tail
        return (rebuild.lxml_with_empty_texts, way, empty) if empty else way

    def parsed(parser: type, method: str) -> tuple[Any, ...]:
        text = etree.tostring(whole, method=method, encoding="unicode", with_tail=False)
        text = _declaration(info) + text if method == "xml" else text
        if any((node.sourceline or 0) >= _LAST_LINE for node in nodes):
            text = _padded(text, nodes, _made(parsing(parser, text)), method)
        return parsing(parser, text)

    if isinstance(tree.parser, etree.HTMLParser):
        yield parsed(family.HTMLParser, "html")
        if not any(_beside(top)):
            ids = (info.public_id, info.system_url) if _doctype(top) else None
            stub = _encoded("<html></html>", encoding)
            start = rebuild.lxml_parsed, family.HTMLParser, stub, encoding, None, None
            yield rebuild.lxml_built_on, start, list(map(_row, nodes)), url, ids
    yield parsed(family.XHTMLParser if has_html_classes else etree.XMLParser, "xml")


def _info(top: Any) -> Any:
    return top.getroottree().docinfo


def _encoded(text: str, encoding: str) -> bytes:
    try:
        return text.encode(encoding, "xmlcharrefreplace")
    except LookupError:  # only libxml2 knows it. Most have ASCII in them
        return text.encode("ascii", "xmlcharrefreplace")


def _declaration(info: Any) -> str:
    if info.standalone is None and info.xml_version in (None, "1.0"):  # it had none
        return ""
    standalone = ' standalone="yes"' if info.standalone else ""
    return f'<?xml version="{info.xml_version or "1.0"}"{standalone}?>'


def _padded(text: str, nodes: list[Any], again: list[Any], method: str) -> str:
    """The text with line ends inside its start tags, for the lines that only a parser can set."""
    pairs = [
        (node.sourceline or 0, copy.sourceline or 0)
        for node, copy in zip(nodes, again, strict=False)
        if isinstance(node.tag, str)
    ]
    first = next((n for n, (line, _) in enumerate(pairs) if line >= _LAST_LINE), 0)
    gaps = [line - got if n >= first - 1 else 0 for n, (line, got) in enumerate(pairs)]
    totals = list(itertools.accumulate(gaps, max, initial=0))
    steps = [after - before for before, after in itertools.pairwise(totals)]
    # A script may hold what looks like a tag, so HTML has it all in its first one.
    counts = iter(steps if method == "xml" else totals[-1:])
    return _MARKUP.sub(lambda tag: tag[0] + "\n" * (next(counts, 0) if tag[1] else 0), text)


def _row(node: Any) -> tuple[Any, ...]:
    """What `lxml_built` makes a node from. An attribute with no value shows only in the text."""
    if not isinstance(node.tag, str):
        names = [getattr(node, name) for name in ("target", "name") if hasattr(node, name)]
        return node.tag, names, node.text, node.tail, 0
    attributes = node.items()
    if "" in node.values():
        start = etree.tostring(node, method="html", encoding="unicode").partition(">")[0]
        attributes = [(k, v if v or f' {k}=""' in start else None) for k, v in attributes]
    return node.tag, attributes, node.text, node.tail, len(node)


def _beside(top: Any) -> list[list[Any]]:
    """The comments and instructions before and after a document's root, nearest first."""
    return [list(top.itersiblings(preceding=before)) for before in (True, False)]


def _doctype(top: Any) -> str:
    tree = top.getroottree()
    return tree.docinfo.doctype if tree.getroot() is top else ""


def _facts(nodes: list[Any]) -> list[object]:
    """All that shows of a document. Written as HTML, it tells an empty value from none."""
    top = nodes[0]
    info = _info(top)
    facts: list[object] = [_doctype(top), etree.tostring(top, method="html")]
    facts += [info.URL, (info.encoding or "UTF-8").upper(), info.externalDTD is None]
    facts += [info.xml_version or "1.0", bool(info.standalone)]
    for node in itertools.chain(nodes, *_beside(top)):
        names = type(node), node.tag, node.prefix, node.nsmap, node.sourceline
        facts.append((*names, node.text, node.tail, node.items(), len(node)))
        facts.append(getattr(node, "__dict__", None))
    return facts
