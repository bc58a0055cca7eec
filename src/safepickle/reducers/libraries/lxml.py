"""lxml. An element travels with its whole document, so it keeps its parent and its siblings."""

from __future__ import annotations

import copyreg
import itertools
import operator
import sys
from collections.abc import Iterator
from typing import Any

from lxml import etree

from safepickle.errors import UnpicklableError
from safepickle.introspect.collector import parts_of
from safepickle.rebuild.libraries import lxml_built, lxml_nodes, lxml_with_empty_texts
from safepickle.reducers.builtin import Family, Holds
from safepickle.reducers.calls import Call, Reduction
from safepickle.reducers.context import Context

builtin = Family(Holds.VIEW)

_NOT_FAITHFUL = "its document cannot be made again as it is; send etree.tostring() of it"
_TEXTS = ("text", "tail")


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
    for make, *arguments in _ways(top, nodes):
        try:
            again = make(*arguments)
        except (etree.XMLSyntaxError, ValueError):  # or a name or text that only a parser takes
            continue
        if _facts(again) == wanted:
            return Call(make, *arguments), {node: n for n, node in enumerate(nodes)}
    raise UnpicklableError(_NOT_FAITHFUL)


def _ways(top: Any, nodes: list[Any]) -> Iterator[tuple[Any, ...]]:
    """The parser decides the elements' classes. One for HTML repairs what it takes for faults."""
    tree = top.getroottree()
    if not isinstance(top.tag, str):
        return
    html = sys.modules.get("lxml.html")
    has_html_classes = html and isinstance(tree.parser, (html.HTMLParser, html.XHTMLParser))
    family: Any = html if has_html_classes else etree
    whole, url = tree if tree.getroot() is top else top, tree.docinfo.URL
    empty = [
        (n, part) for n, node in enumerate(nodes) for part in _TEXTS if getattr(node, part) == ""
    ]

    def parsed(parser: type, method: str) -> tuple[Any, ...]:
        text = etree.tostring(whole, method=method, encoding="utf-8", with_tail=False)
        way = lxml_nodes, parser, text, url, top.tail
        return (lxml_with_empty_texts, way, empty) if empty else way

    if isinstance(tree.parser, etree.HTMLParser):
        yield parsed(family.HTMLParser, "html")
        if not any(_beside(top)):
            ids = (tree.docinfo.public_id, tree.docinfo.system_url) if _doctype(top) else None
            yield lxml_built, family.HTMLParser, list(map(_row, nodes)), url, ids
    yield parsed(family.XHTMLParser if has_html_classes else etree.XMLParser, "xml")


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
    facts: list[object] = [_doctype(top), etree.tostring(top, method="html")]
    for node in itertools.chain(nodes, *_beside(top)):
        names = type(node), node.tag, node.prefix, node.nsmap
        facts.append((*names, node.text, node.tail, node.items(), len(node)))
        facts.append(getattr(node, "__dict__", None))
    return facts
