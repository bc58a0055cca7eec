"""What a class's own statement said, which the hooks of imported bases must see at the load.

A finished class also holds what those hooks added: generated methods, and often a marker that
tells them to do nothing the next time. Its source tells the two apart. Without source that is known
to be what ran, the hooks' code does.

A class does not remember its keywords, so they are read from its source too. Hooks that came by
value are not run: their effects are in the payload.
"""

from __future__ import annotations

import copy
import functools
import itertools
import sys
from types import FunctionType, SimpleNamespace
from typing import Any

from safepickle.errors import UnpicklableError
from safepickle.introspect import source
from safepickle.introspect.classes import FIELD_OPTIONS
from safepickle.introspect.collector import reachable
from safepickle.rebuild import classes as rebuild
from safepickle.rebuild.bytecode import facts_of
from safepickle.rebuild.classes import Outline
from safepickle.rebuild.constants import HEAP_TYPE, is_constant
from safepickle.rebuild.definition import functions_in, is_dunder
from safepickle.reducers import code_names
from safepickle.reducers.calls import Call
from safepickle.reducers.context import Context
from safepickle.reducers.definitions import unwrapping
from safepickle.reducers.definitions.functions import lazy_annotations

_ALWAYS = ("__module__", "__qualname__", "__doc__", "__orig_bases__")
_MOST_OBJECTS = 5000  # looked at in one attribute, before it is taken to lead back to its class


def statement_of(
    cls: type, body: dict[str, Any], hooks: list[FunctionType], context: Context
) -> tuple[dict[str, Any], dict[str, Any]]:
    """The namespace and keywords for the hooks. `body` has what the class must be made with."""
    outline = rebuild.OUTLINES.get(cls) or _outline_of(cls, hooks)
    own = vars(cls)
    late_steps(cls, context).clear()  # those of an earlier pass
    unwrapper = unwrapping.Unwrapper(cls, hooks, context)
    unwrapper.note_added()
    namespace = {k: v for k, v in body.items() if k in _ALWAYS or not is_constant(v)}
    by_hooks = (
        "__slots__" in body
        and "__slots__" not in outline.names
        and "__slots__" in code_names.mentioned(hooks)
    )
    if by_hooks:
        namespace.pop("__slots__", None)
    elif "__slots__" in body:
        namespace["__slots__"] = body["__slots__"]
    fields = own.get("__dataclass_fields__", {})
    for name in outline.names:
        if name in namespace or name in ("__annotations__", "__dict__", "__weakref__"):
            continue
        if name in body.get("__slots__", ()) and not by_hooks:
            continue
        if name in fields and (field := _field(fields[name], cls, context)):
            namespace[name] = field
        elif name in outline.literals:  # a hook may have changed it
            namespace[name] = copy.deepcopy(outline.literals[name])
        elif name in own and not _is_slot(cls, own[name]):
            value = unwrapper.as_stated(name)
            namespace.update(early(cls, name, value, context))
    annotations = annotations_of(cls)
    if declared := [name for name in outline.annotated if name in annotations]:
        namespace["__annotations__"] = {
            name: object if _leads_to(cls, annotations[name], context) else annotations[name]
            for name in declared
        }
    return namespace, dict(outline.keywords)


def annotations_of(cls: type) -> dict[str, Any]:
    if sys.version_info >= (3, 14):
        return lazy_annotations(cls, portable=True).get("__annotations__", {})
    found = vars(cls).get("__annotations__")
    return found if isinstance(found, dict) else {}


def _is_slot(cls: type, value: Any) -> bool:
    return type(value).__name__ == "member_descriptor" and value.__objclass__ is cls


def early(cls: type, name: str, value: Any, context: Context) -> dict[str, Any]:
    """An attribute as it can be loaded before its class exists, if it can."""
    if not _leads_to(cls, value, context):
        # The real one is put in its place afterwards, without what the hooks add to this copy.
        return {name: copy.copy(value) if type(value) in (list, dict, set) else value}
    kind = type(value)
    if kind not in (FunctionType, classmethod, staticmethod, property):
        return {}
    if kind is property:
        return {name: Call(property)}
    func = getattr(value, "__func__", value)
    marks = {k: v for k, v in getattr(func, "__dict__", {}).items() if is_constant(v)}
    holder: list[Any] = holder_of(cls, context)
    if value is not vars(cls).get(name):  # the class has it wrapped, as the stand-in will be
        holder = [SimpleNamespace()]
        late_steps(cls, context).append(Call(setattr, holder[0], name, value))
    stand_in = Call(rebuild.forwarder, holder, name, marks)
    return {name: stand_in if kind is FunctionType else Call(kind, stand_in)}


def holder_of(cls: type, context: Context) -> list[type]:
    """The list in which the load puts the class."""
    return context.shared(("made", id(cls)), cls, list)


def late_steps(cls: type, context: Context) -> list[Call]:
    """What the load must do once the class exists, for the stand-ins to work."""
    return context.shared(("late", id(cls)), cls, list)


def _field(field: Any, cls: type, context: Context) -> Call | None:
    """A call of `dataclasses.field`, where a plain default would not say as much."""
    import dataclasses

    plain = dataclasses.field(default=field.default, kw_only=False)
    options = {name: getattr(field, name) for name in FIELD_OPTIONS}
    changed = {k: v for k, v in options.items() if v is not getattr(plain, k)}
    if field.kw_only is dataclasses.MISSING:
        del changed["kw_only"]
    if not changed and not field.metadata:
        return None
    if field.default is not dataclasses.MISSING:
        changed["default"] = field.default
    changed = {k: object if _leads_to(cls, v, context) else v for k, v in changed.items()}
    metadata = {k: v for k, v in field.metadata.items() if not _leads_to(cls, v, context)}
    return Call(functools.partial(dataclasses.field, metadata=metadata, **changed))


def _leads_to(cls: type, value: Any, context: Context) -> bool:
    """Whether loading `value` may need `cls`."""

    def inside(code: Any) -> list[Any]:
        if type(code) is FunctionType and not context.by_name(code):
            names = facts_of(code.__code__).global_names
            used = [code.__globals__[name] for name in names if name in code.__globals__]
            hints = lazy_annotations(code, portable=False)
            defaults = code.__defaults__, code.__kwdefaults__
            return [used, code.__closure__, *defaults, vars(code), hints]
        if isinstance(code, type) and code.__flags__ & HEAP_TYPE and not context.by_name(code):
            return [*vars(code).values(), *code.__bases__, type(code)]
        return []

    if is_constant(value):
        return False
    found = list(itertools.islice(reachable([value], inside), _MOST_OBJECTS))
    return len(found) == _MOST_OBJECTS or any(obj is cls for obj in found)


def _outline_of(cls: type, hooks: list[FunctionType]) -> Outline:
    """The outline from the class's source, if that is known to be what ran."""
    statement = source.class_statement(cls)
    if statement is None:
        return _guess_outline(cls, hooks)
    outline, computed, is_current = statement
    if is_current and not computed:  # every keyword is known, whichever the hooks read
        return outline
    acting = [hook for hook in hooks if not _only_sets_attributes(hook)]
    wanted = {name for hook in acting for name in _keywords_of(hook)}
    if is_current:
        read = wanted | code_names.quoted(acting) | ({"**"} if acting else set())
        if unknown := sorted(read.intersection(computed)):
            raise UnpicklableError(
                f"its keyword {unknown[0]} is no literal, so the hooks of its bases cannot be "
                "given it again; make it one, or define the class in an importable module"
            )
        return outline
    if wanted or (acting and (outline.keywords or computed)):
        raise UnpicklableError(
            "its source was written after this program began, or has two classes of this name, so "
            "the keywords for its bases' hooks are unknown; define it in an importable module"
        )
    return _guess_outline(cls, hooks)


def _only_sets_attributes(hook: FunctionType) -> bool:
    """Whether a hook leaves nothing behind but attributes, which the original's then replace."""
    code = hook.__code__
    others = {*code.co_names, *code.co_freevars} - code_names.assigned([hook])
    return others <= {"super", "__class__", "__init_subclass__"}


def _keywords_of(hook: FunctionType) -> tuple[str, ...]:
    """The parameters that a class statement's keywords can fill."""
    code = hook.__code__
    given = 1 if hook.__name__ == "__init_subclass__" else 4  # a metaclass gets three more
    positional = code.co_varnames[given : code.co_argcount]
    return positional + code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]


def _guess_outline(cls: type, hooks: list[FunctionType]) -> Outline:
    """All but generated methods, and the flags and private names that the hooks assign."""
    by_hooks = code_names.assigned(code_names.with_helpers(hooks, cls))

    def was_added(name: str, value: Any) -> bool:
        if functions := functions_in(value):
            generated = functions[-1].__code__.co_filename == "<string>"
            return is_dunder(name) and generated and "__dataclass_fields__" in vars(cls)
        if is_dunder(name):
            return name in by_hooks or not is_constant(value)
        return name == "_abc_impl" or (name in by_hooks and (name[0] == "_" or value is True))

    annotated = tuple(annotations_of(cls))
    names = [k for k, v in vars(cls).copy().items() if type(k) is str and not was_added(k, v)]
    return Outline(tuple(dict.fromkeys([*annotated, *names])), annotated, {}, {})
