"""The source keeps to the layers that docs/architecture.md lists."""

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
BYTECODE_MODULES = ("dis", "opcode")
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


def reads_bytecode(module):
    for node in ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import) and any(a.name in BYTECODE_MODULES for a in node.names):
            return True
        if isinstance(node, ast.ImportFrom) and node.module in BYTECODE_MODULES:
            return True
        if isinstance(node, ast.Attribute) and node.attr in ("co_code", "opname"):
            return True
    return False


def test_only_introspect_reads_bytecode():
    outside = [module for module in FILES if not module.startswith("safepickle.introspect.")]
    # A load needs this one, and `rebuild/` cannot import `introspect/`.
    assert list(filter(reads_bytecode, outside)) == ["safepickle.rebuild.bytecode"]


def names_used(module):
    """The modules that one imports, and each attribute that it reads of a plain name."""
    for node in ast.walk(ast.parse(FILES[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
        elif isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name):
            yield f"{node.value.id}.{node.attr}"


def users_of(*names):
    """The modules that use any of these, but for `introspect/`, and `rebuild/` below it."""
    outside = (m for m in FILES if f"{m}.".split(".")[1] not in ("introspect", "rebuild"))
    return [module for module in outside if not set(names).isdisjoint(names_used(module))]


def test_only_introspect_parses_the_users_source():
    # This one reads our own.
    assert users_of("ast", "tokenize", "linecache.cache") == ["safepickle.dumping.rebuild_source"]


def test_only_introspect_asks_the_collector():
    questions = "get_referents", "get_referrers", "get_objects", "is_tracked"
    assert users_of("sys.getrefcount", *(f"gc.{name}" for name in questions)) == []


def test_only_introspect_says_whose_a_module_is():
    assert users_of("sys.stdlib_module_names", "sysconfig", "site") == []


def lazy_bindings(statements):
    """The names that some statements bind to `lazy_module(...)`."""
    for node in statements:
        if isinstance(node, ast.Assign) and "lazy_module(" in ast.unparse(node.value):
            yield from (name.id for name in ast.walk(node.targets[0]) if isinstance(name, ast.Name))


def test_a_lazy_module_has_the_name_that_the_type_checker_knows():
    """mypy and ruff read only the first branch of `if TYPE_CHECKING`."""
    for module, path in FILES.items():
        for node in ast.parse(path.read_text(encoding="utf-8")).body:
            if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING":
                imports = [part for part in node.body if isinstance(part, ast.ImportFrom)]
                typed = {alias.asname or alias.name for part in imports for alias in part.names}
                assert set(lazy_bindings(node.orelse)) <= typed, module
