"""The destination of a patched pool or pipe: a child, which has a `__main__` of its own.

Code goes as the host sends it, and uses the child's globals. We step in only where that would fail,
or would run the old form of a function that was defined again.
"""

from __future__ import annotations

import dis
import functools
import weakref
from collections.abc import Sequence
from types import FunctionType, ModuleType
from typing import Any

from safepickle.dumping.context import DumpContext
from safepickle.dumping.destination import Destination, used_globals
from safepickle.dumping.driver import dump_chunks
from safepickle.errors import UnpicklableError
from safepickle.rebuild import script, tracking
from safepickle.rebuild.bytecode import facts_of
from safepickle.rebuild.constants import SCRIPT_NAMES, is_constant
from safepickle.rebuild.definition import body_digest, stamp
from safepickle.reducers import origins
from safepickle.reducers.calls import Call, Reduction, filled
from safepickle.reducers.context import BuiltinReducer, Context, Globals, Variables
from safepickle.reducers.functions import module_identity, submodules_used
from safepickle.script import class_rules, namespace
from safepickle.script.loader import home_module, script_name
from safepickle.script.namespace import is_definition, is_small_and_plain
from safepickle.script.snapshots import Has, MainSnapshot, relatives


def _asks(func: FunctionType) -> bool:
    """Whether a function may test which globals are set, and so work where one is lacking."""
    names, opcodes = facts_of(func.__code__).names, func.__code__.co_code[::2]
    tests_a_key = "get" in names or dis.opmap["CONTAINS_OP"] in opcodes
    return "NameError" in names or ("globals" in names and tests_a_key)


def _reduce_weak_method(
    inner: BuiltinReducer, ref: weakref.WeakMethod[Any], context: Context
) -> Reduction:
    """The receiver's own class keeps its own function alive, and not a copy of it."""
    method = ref()
    is_scripts = method is not None and namespace.is_from_script(type(method.__self__))
    if (
        method is None
        or not is_scripts
        or getattr(method.__self__, method.__name__, None) != method
    ):
        return inner(ref, context)
    return weakref.WeakMethod, (Call(getattr, method.__self__, method.__name__),)


class Child(Destination):
    """`by_value` is how multiprocess sends the script's code; multiprocessing sends names.

    The payload goes to one of `receivers`: by default a running child, or the parent.
    """

    def __init__(self, by_value: bool, receivers: Sequence[MainSnapshot] = ()) -> None:
        self._by_value = by_value
        self._known_receivers = receivers
        self._assigners: dict[FunctionType, frozenset[str]] | None = None
        self._is_copying = False  # this is the dump of a copy that goes beside a name

    @property
    def _receivers(self) -> Sequence[MainSnapshot]:
        """With no process to send to yet, the receiver is taken for one that is forked later."""
        self._known_receivers = self._known_receivers or relatives() or [MainSnapshot("fork")]
        return self._known_receivers

    def wrap(self, cls: type, inner: BuiltinReducer | None) -> BuiltinReducer | None:
        if inner is not None and cls is weakref.WeakMethod and self._by_value:
            return functools.partial(_reduce_weak_method, inner)
        if inner is None or not (cls in namespace.FUNCTION_TYPES or issubclass(cls, type)):
            return inner
        return functools.partial(self._reduce_definition, inner)

    def by_name(self, obj: FunctionType | type, context: Context) -> bool:
        if getattr(obj, "__module__", None) not in SCRIPT_NAMES:
            return super().by_name(obj, context)
        has_it = self._have_definition(obj) == {Has.SAME}
        return has_it and not (self._by_value and context.mark_optional(obj))

    def class_digest(self, cls: type) -> bytes | None:
        return None if self._by_value else super().class_digest(cls)

    def globals_of(self, func: FunctionType, context: Context) -> Globals:
        if not namespace.is_main(func.__globals__):
            return home_module(func, context) or super().globals_of(func, context)
        own = context.shared("script's globals", None, lambda: Call(script.namespace))
        steps, lacking = self._supplies([func], context, goes_by_value=True)
        # A function that the host could not have run sees what the parent has bound since.
        host_fails = lacking and not lacking.isdisjoint(namespace.always_read(func.__code__))
        rebound = self._rebound(func) if host_fails or not self._by_value else {}
        rebound = {name: value for name, value in rebound.items() if context.mark_optional(value)}
        if not rebound:
            return Globals(own, {}, steps)
        steps += submodules_used(func, rebound.values())
        if namespace.assigned_globals(func.__code__):  # what it sets must reach the real globals
            steps += [self._delivery(*item, context, replaces=True) for item in rebound.items()]
            return Globals(own, {}, steps)
        view = module_identity(func.__globals__)  # of its own, so that no other task sees them
        return Globals(view, rebound, [*steps, Call(dict.update, view, own)])

    def _reduce_definition(self, inner: BuiltinReducer, obj: Any, context: Context) -> Reduction:
        is_scripts = getattr(obj, "__module__", None) in SCRIPT_NAMES
        if is_scripts and self.by_name(obj, context):
            return self._with_supplies(obj, context, script.named, obj.__qualname__)
        if self._by_value:
            parent = next(filter(None, (receiver.pid for receiver in self._receivers)), None)
            reduction = inner(obj, context)
            if not isinstance(obj, type):
                return reduction
            return class_rules.like_dill(obj, reduction, script_name(obj), parent)
        may_have_it = is_scripts and self._have_definition(obj) & {Has.SAME, Has.UNKNOWN}
        if self._is_copying or not may_have_it:
            return inner(obj, context)
        return self._name_and_copy(obj, context)

    def _name_and_copy(self, obj: Any, context: Any) -> Reduction:
        """Only the receiver can tell whether it has `obj`."""
        copier = Child(False, self._receivers)
        copier._is_copying = True
        nested = DumpContext(context.protocol, destination=copier, table=context.table)
        try:
            copy = context.shared(
                ("copy", id(obj)), obj, lambda: b"".join(dump_chunks(obj, nested))
            )
        except UnpicklableError:  # those that have it need no copy
            return script.named, (obj.__qualname__,)
        name = obj.__qualname__.partition(".")[0]
        older = self._have_older(name, origins.resolve("__main__", name))
        arguments = obj.__qualname__, script.family, older, copy
        return self._with_supplies(obj, context, script.named_or_copy, *arguments)

    def _with_supplies(self, obj: Any, context: Context, find: Any, *args: object) -> Reduction:
        goes_up = all(receiver.pid for receiver in self._receivers)
        steps = [] if goes_up else self._supplies(namespace.script_functions(obj), context)[0]
        if not steps and find is script.named:
            return NotImplemented  # the very name that the host would send
        return filled(find, args, script.settled, steps or None)

    def _supplies(
        self, functions: list[FunctionType], context: Context, goes_by_value: bool = False
    ) -> tuple[list[object], set[str]]:
        """The steps that bind what these functions reach and a receiver may lack.

        Also the names that are lacking for certain.
        """
        variables, supplied = script.namespace(), {}
        direct = namespace.global_names(functions)
        is_new = goes_by_value and not self._by_value  # the host could not have sent them

        asked = set(namespace.global_names(filter(_asks, functions)))

        def visit(name: str) -> list[str]:
            if name not in variables:
                return []
            is_offered = is_new or is_definition(variables[name]) or name not in asked
            is_needed = goes_by_value and name in direct and (is_new or not self._setters(name))
            if is_offered and self._is_supplied(name, variables[name], context, is_needed):
                supplied[name] = variables[name]
                return []  # its own reduction brings what it needs
            reached = namespace.script_functions(variables[name])
            functions.extend(reached)
            asked.update(namespace.global_names(filter(_asks, reached)))
            return namespace.global_names(reached)

        namespace.closure(direct, visit)
        steps: list[object] = [self._delivery(*item, context) for item in supplied.items()]
        for func in functions if supplied else ():
            steps += submodules_used(func, supplied.values())
        lacking = (name for name in supplied if self._have(name, supplied[name]) == {Has.NOTHING})
        return steps, {name for name in lacking if not self._setters(name)}

    def _is_supplied(self, name: str, value: object, context: Context, is_needed: bool) -> bool:
        have = self._have(name, value)
        if have <= {Has.SAME, Has.OLDER}:
            is_news = Has.OLDER in have and self._is_defined_again(name, value)
            return is_news and context.mark_optional(value)
        if is_definition(value) or isinstance(value, ModuleType):
            return context.mark_optional(value)
        setters = self._setters(name)
        if have == {Has.NOTHING} and not setters:
            return is_needed or context.mark_optional(value)
        if have == {Has.NOTHING} and is_needed:
            return context.mark_optional(value)
        # The receiver may well have its own, so only what costs nothing is offered.
        is_private = setters and (any(map(_asks, setters)) or any(r.pid for r in self._receivers))
        return not is_private and is_small_and_plain(value)

    def _rebound(self, func: FunctionType) -> Variables:
        """The function's globals of which a receiver has an older value."""
        return {
            name: value
            for name, value in used_globals(func).items()
            if Has.OLDER in (have := self._have(name, value))
            and (is_constant(value) or have <= {Has.OLDER, Has.NOTHING})
            and not (self._setters(name) or self._is_defined_again(name, value))
        }

    def _delivery(self, name: str, value: Any, context: Context, replaces: bool = False) -> Call:
        def make() -> Call:
            is_news = replaces or self._is_defined_again(name, value)
            older = self._have_older(name, value) if is_news else ()
            return Call(script.settle, name, value, self._version(value), older)

        return context.shared(("global", name, id(value), replaces), value, make)

    def _version(self, value: object) -> object:
        """Changes when a global does, so that a child's copy is replaced then. None is unknown."""
        if not is_definition(value):
            return stamp(value)
        if any(map(self._rebound, namespace.script_functions(value))):
            return None
        if not isinstance(value, type):
            return tracking.key_of(value)
        digest = body_digest(value)
        return digest and (tracking.key_of(value), digest)

    def _is_defined_again(self, name: str, value: object) -> bool:
        """Whether a `def` or `class` bound the name, as opposed to an assignment."""
        is_own_name = namespace.is_from_script(value) and getattr(value, "__name__", "") == name
        return is_own_name and not self._setters(name)

    def _setters(self, name: str) -> list[FunctionType]:
        """The functions that set a global, so that each process has a value of its own."""
        if self._assigners is None:
            self._assigners = namespace.assignments(script.namespace())
        return [func for func, names in self._assigners.items() if name in names]

    def _have(self, name: str, value: object) -> set[Has]:
        return {receiver.has(name, value) for receiver in self._receivers}

    def _have_older(self, name: str, value: object) -> tuple[bytes, ...]:
        return tuple(r.token for r in self._receivers if r.has(name, value) is Has.OLDER)

    def _have_definition(self, obj: object) -> set[Has]:
        name = (script_name(obj) or "").partition(".")[0]
        return self._have(name, origins.resolve("__main__", name)) if name else {Has.NOTHING}
