"""Objects of third-party packages. Each function imports its own library."""

from __future__ import annotations

import io
import pickle
import weakref
from typing import Any

from safepickle.rebuild.instances import blank, fill

__all__ = [
    "engine",
    "engine_with_options",
    "fill_engine",
    "fill_frozen_list",
    "fill_signal",
    "fill_then_set",
    "h5py_dataset",
    "h5py_file",
    "h5py_reader",
    "lxml_built",
    "lxml_built_on",
    "lxml_nodes",
    "lxml_parsed",
    "lxml_with_empty_texts",
    "lxml_with_lines",
    "named_cursor",
    "netcdf_reader",
    "pygments_lexer",
    "sql_expression",
    "system_tls_context",
    "tensor_storage",
    "tls_context",
]


def fill_then_set(obj: Any, state: tuple[Any, dict[str, Any]]) -> None:
    """The library's own state, if any, then the attributes that it leaves out."""
    own, attributes = state
    if own is not None:
        obj.__setstate__(own)
    for name, value in attributes.items():
        setattr(obj, name, value)


def pygments_lexer(cls: Any) -> Any:
    """An empty lexer, whose class has compiled its rules as it does when it is first called."""
    if "_tokens" not in vars(cls):
        cls._all_tokens, cls._tmpname = {}, 0
        if not getattr(cls, "token_variants", False):  # then each instance has its own rules
            cls._tokens = cls.process_tokendef("", cls.get_tokendefs())
    return blank(cls)


def tensor_storage(data: Any, dtype: str) -> Any:
    """torch's storage on the writable bytes `data`, which are not copied."""
    import torch

    memory = torch.frombuffer(data, dtype=torch.uint8).untyped_storage()
    return torch.TypedStorage(wrap_storage=memory, dtype=vars(torch)[dtype], _internal=True)


def tls_context(protocol: int, settings: dict[str, int], ciphers: str, authorities: bytes) -> Any:
    import ssl

    context = ssl.SSLContext(protocol)
    _configure_tls(context, settings, ciphers, authorities)
    return context


def system_tls_context(
    cls: Any, protocol: int, settings: dict[str, int], ciphers: str, authorities: bytes
) -> Any:
    """truststore's context, which also trusts the authorities of the system that loads it."""
    context = cls(protocol)
    _configure_tls(context._ctx, settings, ciphers, authorities)
    return context


def _configure_tls(
    context: Any, settings: dict[str, int], ciphers: str, authorities: bytes
) -> None:
    context.check_hostname = False  # or verify_mode could not be lowered
    for name, value in settings.items():
        if getattr(context, name) != value:
            setattr(context, name, value)
    context.set_ciphers(ciphers)
    if authorities:
        context.load_verify_locations(cadata=authorities)


def engine(url: Any, options: dict[str, Any]) -> Any:
    import sqlalchemy

    is_async = url.get_dialect().is_async
    return sqlalchemy.create_engine(url, **options, **({"_is_async": True} if is_async else {}))


def engine_with_options(parent: Any, options: dict[str, Any]) -> Any:
    return parent.execution_options(**options)


def fill_engine(new: Any, listeners: list[dict[str, list[Any]]]) -> None:
    """The event listeners of the engine, its pool and its dialect, as SQLAlchemy wrapped them."""
    for target, events in zip((new, new.pool, new.dialect), listeners, strict=True):
        for name, functions in events.items():
            getattr(target.dispatch, name).for_modify(target.dispatch).listeners.extend(functions)
            target._has_events = True


def sql_expression(tree: bytes, parts: list[Any]) -> Any:
    """A pickle of SQLAlchemy's, whose persistent ids are places in `parts`."""

    class Unpickler(pickle.Unpickler):
        def persistent_load(self, place: int) -> Any:
            return parts[place]

    return Unpickler(io.BytesIO(tree)).load()


def fill_signal(signal: Any, state: tuple[Any, dict[str, Any], list[Any]]) -> None:
    """Connect a signal of blinker's or Django's to those of its listeners that are alive here."""
    base, attributes, connections = state
    base.__init__(signal, *([True] if attributes.get("use_caching") else []))
    for receiver, options in connections:
        given = {"receiver": receiver, **options}
        live = {k: v() if isinstance(v, weakref.ref) else v for k, v in given.items()}
        if all(value is not None for value in live.values()):
            base.connect(signal, weak=isinstance(receiver, weakref.ref), **live)
    vars(signal).update(attributes)


def h5py_reader(path: str, options: dict[str, Any]) -> Any:
    import h5py

    return h5py.File(path, "r", **options)


def h5py_dataset(file: Any, name: str, settings: dict[str, tuple[Any, ...]]) -> Any:
    """A dataset that is opened with these settings of its access list."""
    import h5py

    access = h5py.h5p.create(h5py.h5p.DATASET_ACCESS)
    for setting, values in settings.items():
        getattr(access, f"set_{setting}")(*values)
    path = name.encode("utf-8", "surrogateescape")
    return h5py.Dataset(h5py.h5d.open(file.id, path, access), readonly=not file.swmr_mode)


def h5py_file(cls: Any, reader: Any) -> Any:
    """A `File`, or a subclass of it or of a member, on the same handle as `reader`."""
    file = object.__new__(cls)
    vars(file).update(vars(reader))
    return file


def netcdf_reader(path: str, options: dict[str, Any], settings: dict[str, tuple[bool, ...]]) -> Any:
    import netCDF4

    dataset = netCDF4.Dataset(path, "r", **options)
    for name, (mask, scale, always_mask, chartostring) in settings.items():
        variable = dataset[name]
        variable.set_auto_mask(mask)
        variable.set_auto_scale(scale)
        variable.set_always_mask(always_mask)
        variable.set_auto_chartostring(chartostring)
    return dataset


def lxml_nodes(parser: Any, text: bytes, url: str | None, tail: str | None) -> list[Any]:
    return lxml_parsed(parser, text, "utf-8", url, tail)


def lxml_parsed(
    parser: Any, text: bytes, encoding: str | None, url: str | None, tail: str | None
) -> list[Any]:
    """The nodes of a document, in order. No entity is resolved, so nothing else is read."""
    from lxml import etree

    if issubclass(parser, etree.HTMLParser):
        options = {"default_doctype": False}
    else:
        options = {"resolve_entities": False, "strip_cdata": False}
    root = etree.fromstring(
        text, parser(encoding=encoding, huge_tree=True, **options), base_url=url
    )
    root.tail = tail
    return list(root.iter())


def lxml_with_empty_texts(way: tuple[Any, ...], empty: list[tuple[int, str]]) -> list[Any]:
    """The nodes from the call `way`. Parsing gives None for these empty texts and tails."""
    nodes: list[Any] = way[0](*way[1:])
    for index, part in empty:
        if index < len(nodes):  # a document that came out shorter is not used
            setattr(nodes[index], part, "")
    return nodes


def lxml_with_lines(way: tuple[Any, ...], lines: list[int]) -> list[Any]:
    """The nodes from the call `way`, with these line numbers. The root's siblings come last."""
    nodes: list[Any] = way[0](*way[1:])
    beside = [*nodes[0].itersiblings(preceding=True), *nodes[0].itersiblings()]
    for node, line in zip([*nodes, *beside], lines, strict=False):  # see `lxml_with_empty_texts`
        node.sourceline = line
    return nodes


def lxml_built(
    parser: Any, rows: list[tuple[Any, ...]], url: str | None, ids: tuple[Any, Any] | None
) -> list[Any]:
    return lxml_built_on((lambda: [parser().makeelement("html")],), rows, url, ids)


def lxml_built_on(
    way: tuple[Any, ...], rows: list[tuple[Any, ...]], url: str | None, ids: tuple[Any, Any] | None
) -> list[Any]:
    """The nodes of an HTML document that its parser would repair. `ids` are its doctype's.

    It replaces the document from the call `way`, since only parsing can give one an encoding.

    A row has a node's tag, attributes, text, tail and number of children. For a comment or the
    like, the tag is the function that makes it, and the attributes are its names.
    """
    from lxml import etree

    root = way[0](*way[1:])[0]
    root.clear()
    root.tag = rows[0][0]
    child = etree.SubElement(root, "p")
    del root  # asked for again, it gets the class for its new tag
    root = child.getparent()
    root.remove(child)
    nodes: list[Any] = []
    parents: list[Any] = []  # each once for every child that it still lacks
    for tag, attributes, text, tail, children in rows:
        if isinstance(tag, str):
            node = etree.SubElement(parents.pop(), tag) if nodes else root
            node.text = text
            for name, value in attributes:
                node.set(name, value)
            node.tail = tail
        else:
            arguments = attributes if tag is etree.Entity else (*attributes, text)
            parent = parents.pop()
            parent.append(tag(*arguments))
            node = parent[-1]  # asked for again, it gets its class from this document
            node.tail = tail
        nodes.append(node)
        parents += [node] * children
    info = nodes[0].getroottree().docinfo
    info.clear()
    info.URL = url
    if ids is not None:
        info.public_id, info.system_url = ids
    return nodes


def named_cursor(names: tuple[str, ...]) -> Any:
    """A cursor with these columns, from which a `sqlite3.Row` takes its keys."""
    import sqlite3

    connection = sqlite3.connect(":memory:")
    try:
        columns = ", ".join('NULL AS "{}"'.format(name.replace('"', '""')) for name in names)
        cursor = connection.execute(f"SELECT {columns}" if names else "")
        cursor.fetchall()
        return cursor
    finally:
        connection.close()


def fill_frozen_list(items: Any, state: tuple[Any, list[Any], bool, Any]) -> None:
    base, values, is_frozen, attributes = state
    base.extend(items, values)
    if is_frozen:
        base.freeze(items)
    fill(items, attributes)
