"""lxml. An element travels with its whole document, so it keeps its parent and its siblings."""

from __future__ import annotations

import itertools
import operator
import sys
from collections.abc import Iterator
from typing import Any

from lxml import etree

from safepickle.errors import UnpicklableError
from safepickle.rebuild.libraries import lxml_nodes
from safepickle.reducers.calls import Call, Reduction
from safepickle.reducers.context import Context
from safepickle.reducers.referents import parts_of

_NOT_FAITHFUL = "parsing its text does not give it back; send etree.tostring() of it"


def reduce_element(element: Any, context: Context) -> Reduction:
    top = [element, *element.iterancestors()][-1]
    nodes, indexes = context.shared(("lxml", id(top)), top, lambda: _document(top))
    if element not in indexes:  # added since this pickler wrote the document
        nodes, indexes = _document(top)
    return operator.getitem, (nodes, indexes[element])


def reduce_tree(tree: Any, context: Context) -> Reduction:
    return etree.ElementTree, (tree.getroot(),)


def reduce_attributes(attributes: Any, context: Context) -> Reduction:
    """An element's `.attrib` is a view, which holds nothing but the element."""
    (element,) = parts_of(attributes)
    return getattr, (element, "attrib")


def reduce_name(name: Any, context: Context) -> Reduction:
    return etree.QName, (name.text,)


def _document(top: Any) -> tuple[Call, dict[Any, int]]:
    """The first way of writing and parsing the document that is seen to give the same nodes."""
    tree, nodes = top.getroottree(), list(top.iter())
    whole = tree if tree.getroot() is top else top
    for parser, method in _ways(tree.parser):
        text = etree.tostring(whole, method=method, encoding="utf-8", with_tail=False)
        arguments = parser, text, tree.docinfo.URL if whole is tree else None, top.tail
        try:
            again = lxml_nodes(*arguments)
        except etree.XMLSyntaxError:
            continue
        if all(a == b for a, b in itertools.zip_longest(map(_facts, nodes), map(_facts, again))):
            return Call(lxml_nodes, *arguments), {node: n for n, node in enumerate(nodes)}
    raise UnpicklableError(_NOT_FAITHFUL)


def _ways(parser: Any) -> Iterator[tuple[type, str]]:
    """The parser decides the elements' classes. One for HTML adds what a fragment lacks."""
    html = sys.modules.get("lxml.html")
    has_html_classes = html and isinstance(parser, (html.HTMLParser, html.XHTMLParser))
    family: Any = html if has_html_classes else etree
    if isinstance(parser, etree.HTMLParser):
        yield family.HTMLParser, "html"
    yield family.XHTMLParser if has_html_classes else etree.XMLParser, "xml"


def _facts(node: Any) -> tuple[object, ...]:
    text = node.text or None, node.tail or None
    return type(node), node.tag, text, node.items(), len(node), getattr(node, "__dict__", None)
