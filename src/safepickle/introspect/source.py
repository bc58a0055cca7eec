"""The source of functions and classes, checked against the code that is running."""

from __future__ import annotations
import __future__

import ast
import contextlib
import copy
import functools
import linecache
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import Any, NamedTuple

from safepickle.imports import IMPORTED_AT, importing
from safepickle.introspect import comparing
from safepickle.introspect.statements import parsed
from safepickle.rebuild.classes import Outline
from safepickle.rebuild.definition import functions_in, is_dunder
from safepickle.rebuild.source import innermost

Definition = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


class ClassStatement(NamedTuple):
    """What a file says of a class."""

    outline: Outline
    computed: list[str]  # the keywords that are no literals; "**" stands for any
    is_current: bool  # the file is known to hold the text that ran


class _Index(NamedTuple):
    """The definitions in a file or a notebook's cell, by name."""

    classes: dict[str, list[ast.ClassDef]]
    functions: dict[str, list[tuple[Definition, str | None]]]  # each with its innermost class


@functools.lru_cache(maxsize=8)
def _index(text: str) -> _Index:
    index = _Index({}, {})
    try:
        tree = parsed(text)
    except SyntaxError:  # the file has been edited
        return index
    for node, class_name in _nodes_in(tree, None):
        if isinstance(node, ast.ClassDef):
            index.classes.setdefault(node.name, []).append(node)
        elif isinstance(node, Definition):
            name = getattr(node, "name", "<lambda>")
            index.functions.setdefault(name, []).append((node, class_name))
    return index


def _nodes_in(node: ast.AST, class_name: str | None) -> Iterator[tuple[ast.AST, str | None]]:
    for child in ast.iter_child_nodes(node):
        yield child, class_name
        yield from _nodes_in(child, child.name if isinstance(child, ast.ClassDef) else class_name)


def class_statement(cls: type) -> ClassStatement | None:
    """The statement that holds one of the class's methods, or the only one with its name."""
    prefix = cls.__qualname__ + "."
    functions = [func for value in vars(cls).copy().values() for func in functions_in(value)]
    codes = [func.__code__ for func in functions if func.__qualname__.startswith(prefix)]
    module_file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    files = dict.fromkeys([*(code.co_filename for code in codes), module_file])
    for file in (file for file in files if isinstance(file, str)):
        linecache.checkcache(file)
        text = "".join(linecache.getlines(file))
        namesakes = _index(text).classes.get(cls.__name__, [])
        lines = [code.co_firstlineno for code in codes if code.co_filename == file]
        nodes = [n for n in namesakes if any(n.lineno <= at <= (n.end_lineno or 0) for at in lines)]
        if text and not _is_current(file, text):
            if namesakes:
                return _statement((nodes or namesakes)[0], cls, False)
            return ClassStatement(Outline((), (), {}, {}), [], False)
        if nodes or (file == module_file and len(namesakes) == 1):
            return _statement((nodes or namesakes)[0], cls, True)
        if file == module_file and any(k.arg != "metaclass" for n in namesakes for k in n.keywords):
            return ClassStatement(Outline((), (), {}, {}), ["**"], False)  # which one is unknown
    return None


def _is_current(file: str, text: str) -> bool:
    """Whether a file's text is what ran. A module's own code is kept only while it runs."""
    entry = linecache.cache.get(file, ())
    modified = entry[1] if len(entry) > 1 else None
    if modified is None:  # it is in no file, as a notebook's cell
        return True
    for top in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(top):
            if frame.f_code.co_name == "<module>" and frame.f_code.co_filename == file:
                return _compiled(text, file) == frame.f_code
    return modified < IMPORTED_AT


@functools.lru_cache(maxsize=8)
def _compiled(text: str, file: str) -> CodeType | None:
    try:
        return compile(text, file, "exec", dont_inherit=True)
    except SyntaxError:  # the file has been edited
        return None


def _statement(node: ast.ClassDef, cls: type, is_current: bool) -> ClassStatement:
    def mangled(name: str) -> str:
        private = name.startswith("__") and not is_dunder(name)
        return f"_{cls.__name__.lstrip('_')}{name}" if private else name

    names, annotated = [], []
    for part in _in_scope(node.body):
        if isinstance(part, ast.AnnAssign) and isinstance(part.target, ast.Name):
            annotated.append(mangled(part.target.id))
        elif isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store):
            names.append(mangled(part.id))
        elif isinstance(part, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)):
            names.append(mangled(part.name))
    keywords = _literals((k.arg, k.value) for k in node.keywords if k.arg)
    assignments = [
        (mangled(target.id), part.value)
        for part in node.body
        if isinstance(part, (ast.Assign, ast.AnnAssign)) and part.value
        for target in (part.targets if isinstance(part, ast.Assign) else [part.target])
        if isinstance(target, ast.Name) and names.count(mangled(target.id)) == 1
    ]
    outline = Outline(
        tuple(dict.fromkeys(names)), tuple(annotated), keywords, _literals(assignments)
    )
    computed = [k.arg or "**" for k in node.keywords if k.arg not in (*keywords, "metaclass")]
    return ClassStatement(outline, computed, is_current)


def _literals(expressions: Iterable[tuple[str, ast.expr]]) -> dict[str, Any]:
    values = {}
    for name, expression in expressions:
        with contextlib.suppress(ValueError, TypeError):  # not a literal, so its value is gone
            values[name] = ast.literal_eval(expression)
    return values


def _in_scope(nodes: Any) -> Iterator[ast.AST]:
    for node in nodes:
        yield node
        if not isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)):
            yield from _in_scope(ast.iter_child_nodes(node))


def file_text(func: FunctionType) -> str:
    """The text of the file or notebook cell that a function is from, which may be empty."""
    return "".join(linecache.getlines(func.__code__.co_filename, func.__globals__))


def function_source(code: CodeType, text: str) -> tuple[str, int] | None:
    """The definition in `text` that compiles to `code`, and how many scopes are put around it."""
    candidates = _index(text).functions.get(code.co_name, [])
    running = comparing.outline(code)
    nearest_first = sorted(candidates, key=lambda c: abs(c[0].lineno - code.co_firstlineno))
    for node, class_name in nearest_first:
        with importing:  # in 3.11, two threads in the parser at once raise SystemError
            module, depth = _standalone(node, class_name, code)
            try:
                compiled = compile(module, code.co_filename, "exec", dont_inherit=True)
            except SyntaxError:  # a namesake with other nonlocal variables
                continue
        if comparing.outline(innermost(compiled, depth)) == running:
            return ast.unparse(module) + "\n", depth
    return None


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
