"""Imports point down the layers that docs/architecture.md lists, and never round in a circle."""

import ast
import graphlib

from support import ROOT

SOURCE = ROOT / "src" / "safepickle"
LAYERS = [
    {"__init__", "__main__", "auto", "dask", "released_paths"},
    {"hosts"},
    {"pool"},
    {"diagnose"},
    {"files"},
    {"hashing"},
    {"script"},
    {"dumping"},
    {"loading"},
    {"reducers"},
    {"introspect"},
    {"registry"},
    {"rebuild"},
    {"errors", "imports", "import_hooks"},
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}
FILES = {
    ".".join(path.relative_to(SOURCE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in SOURCE.rglob("*.py")
}


def imported_by(module):
    """Our modules that one imports, for a type checker or inside a function too."""
    for node in ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in FILES)
        elif isinstance(node, ast.ImportFrom) and node.module in FILES:
            for alias in node.names:
                name = f"{node.module}.{alias.name}"
                yield name if name in FILES else node.module


def depth(module):
    return DEPTH[f"{module}.__init__".split(".")[1]]


def test_imports_point_down():
    pairs = [(module, other) for module in FILES for other in imported_by(module)]
    assert [(module, other) for module, other in pairs if depth(other) < depth(module)] == []


def test_no_files_import_each_other_in_a_circle():
    order = graphlib.TopologicalSorter({module: set(imported_by(module)) for module in FILES})
    assert set(order.static_order()) == set(FILES)
