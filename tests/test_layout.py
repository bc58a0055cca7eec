"""Imports point down the layers that docs/architecture.md lists, never up."""

import ast

from support import ROOT

SOURCE = ROOT / "src" / "safepickle"
LAYERS = [
    {"__init__", "__main__", "auto", "dask"},
    {"hosts"},
    {"pool"},
    {"diagnose"},
    {"hashing"},
    {"pickler", "dill_pickler", "unpickler", "loading", "copying", "storage"},
    {"walker", "buffers"},
    {"culprits"},
    {"opcodes"},
    {"reducers"},
    {"registry"},
    {"rebuild"},
    {"errors", "forking", "quiet_import"},
]
DEPTH = {part: depth for depth, layer in enumerate(LAYERS) for part in layer}


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, part, *_ = f"{prefix}{alias.name}.__init__".split(".")
                if package == "safepickle":
                    yield part if part in DEPTH else "__init__"


def test_imports_point_down():
    upward = [
        f"{path.relative_to(SOURCE)} imports {part}"
        for path in SOURCE.rglob("*.py")
        for part in imported_parts(path)
        if DEPTH[part] < DEPTH[path.relative_to(SOURCE).parts[0].removesuffix(".py")]
    ]
    assert upward == []
