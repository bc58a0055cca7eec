"""For `portable=True`: a function's source, checked against the code that is running."""

from __future__ import annotations
import __future__

import ast
import copy
import linecache
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from safepickle.errors import UnpicklableError
from safepickle.introspect.comparing import outline
from safepickle.rebuild import source as rebuild
from safepickle.reducers.context import Context

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def function_from_source(func: FunctionType, namespace: Any, context: Context) -> tuple[Any, Any]:
    """The function that makes `func` from its source, and its arguments."""
    code = func.__code__
    text, depth = context.shared(("source", id(code)), code, lambda: _source_of(func, context))
    cells = dict(zip(code.co_freevars, func.__closure__ or (), strict=True))
    origin = f"{code.co_filename}:{code.co_firstlineno}"
    return rebuild.function, (text, depth, origin, namespace, cells)


def _source_of(func: FunctionType, context: Context) -> tuple[str, int]:
    code = func.__code__
    by_name = context.shared(("file", code.co_filename), None, lambda: _definitions(func))
    candidates = by_name.get(code.co_name, [])
    running = outline(code)
    for node, class_name in sorted(
        candidates, key=lambda c: abs(c[0].lineno - code.co_firstlineno)
    ):
        module, depth = _standalone(node, class_name, code)
        try:
            compiled = compile(module, code.co_filename, "exec", dont_inherit=True)
        except SyntaxError:  # a namesake with other nonlocal variables
            continue
        if outline(rebuild.innermost(compiled, depth)) == running:
            return ast.unparse(module) + "\n", depth
    raise UnpicklableError(
        f"its source in {code.co_filename} does not match the running code; "
        "define it again, or dump it without portable=True"
    )


def _definitions(func: FunctionType) -> dict[str, list[tuple[Definition, str | None]]]:
    """Every function in the file or notebook cell, by name, with its innermost class."""
    filename = func.__code__.co_filename
    text = "".join(linecache.getlines(filename, func.__globals__))
    if not text:
        raise UnpicklableError(
            f"it has no source in {filename}, and portable=True needs it; define it in a file"
        )
    by_name: dict[str, list[tuple[Definition, str | None]]] = {}
    try:
        tree = ast.parse(text, filename)
    except SyntaxError:  # the file has been edited, which the caller reports
        return by_name
    for node, class_name in _functions_in(tree, None):
        by_name.setdefault(getattr(node, "name", "<lambda>"), []).append((node, class_name))
    return by_name


def _functions_in(node: ast.AST, class_name: str | None) -> Iterator[tuple[Definition, str | None]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, Definition):
            yield child, class_name
        yield from _functions_in(
            child, child.name if isinstance(child, ast.ClassDef) else class_name
        )


def _standalone(node: Definition, class_name: str | None, code: CodeType) -> tuple[ast.Module, int]:
    """The definition in scopes that supply its free variables and mangle its private names."""
    free = ", ".join(name for name in code.co_freevars if not class_name or name != "__class__")
    lines = [f"def _scope({free}):"]
    if class_name:
        lines.append(f" class {class_name}: pass")
        if class_name not in code.co_freevars:
            lines.insert(1, f" global {class_name}")
    elif not isinstance(node, ast.Lambda) and node.name not in code.co_freevars:
        lines.append(f" global {node.name}")
    else:
        lines.append(" pass")
    if code.co_flags & __future__.annotations.compiler_flag:
        lines.insert(0, "from __future__ import annotations")
    module: Any = ast.parse("\n".join(lines))
    scope = module.body[-1]
    (scope.body[-1] if class_name else scope).body.append(_bare(node))
    return ast.fix_missing_locations(module), 2 if class_name else 1


def _bare(node: Any) -> ast.stmt:
    """Without decorators, defaults and annotations: they have run, and their values travel."""
    node = copy.deepcopy(node)
    arguments = node.args
    arguments.defaults, arguments.kw_defaults = [], [None] * len(arguments.kwonlyargs)
    for argument in ast.walk(arguments):
        if isinstance(argument, ast.arg):
            argument.annotation = None
    if isinstance(node, ast.Lambda):
        return ast.copy_location(ast.Expr(node), node)
    node.decorator_list, node.returns, node.type_params = [], None, []
    return node  # type: ignore[no-any-return]
