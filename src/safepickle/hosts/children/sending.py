"""An offer of the script's globals, put before a message. The receiver takes what it needs."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import io
import os
import sys
import tempfile
import weakref
from types import CodeType, FunctionType
from typing import Any

from safepickle.dumping.context import DumpContext
from safepickle.dumping.destination import used_globals
from safepickle.dumping.driver import dump_chunks
from safepickle.errors import UnpicklableError, rerooted
from safepickle.hosts.children import needs, receiving
from safepickle.hosts.children.family import Route
from safepickle.hosts.patching import destinations, picklers, unshared
from safepickle.hosts.patching.state import Dump
from safepickle.introspect.origins import package_defining
from safepickle.introspect.uses import probed_globals
from safepickle.pool.transport.shared_arrays import is_private, shared_owner
from safepickle.rebuild import script
from safepickle.rebuild.bytecode import facts_of
from safepickle.rebuild.constants import SCRIPT_NAMES
from safepickle.reducers.by_name import settings
from safepickle.reducers.calls import Call, Reduction, two_phase
from safepickle.reducers.context import BuiltinReducer, Context, Globals
from safepickle.reducers.definitions.functions import submodules_used
from safepickle.script import namespace, own_parts
from safepickle.script.loader import script_name

_LARGE = 1 << 20  # a larger offer waits in a file, so that a map's chunks do not each carry it
_SHARED = "a copy would not share it; pass it as an argument, or in the pool's initargs"


class InChild(destinations.LoadersGlobals):
    """What the script offers by name keeps its name. The rest uses the receiver's globals."""

    def __init__(self, library: str) -> None:
        self._library = library

    def by_name(self, obj: FunctionType | type, context: Context) -> bool:
        if getattr(obj, "__module__", None) not in SCRIPT_NAMES:
            return destinations.HostDestination.by_name(self, obj, context)
        return _name_of(obj, self._library) is not None

    def script_globals(self) -> Call:
        return Call(needs.script_globals, self._library)


def _name_of(obj: object, library: str) -> str | None:
    name = getattr(obj, "__qualname__", "")
    return script_name(obj) or (name if needs.script_globals(library).get(name) is obj else None)


def offer(dump: Dump, route: Route, roots: list[needs.Root], is_ours: bool) -> bytes:
    """Opcodes to put before the message. `is_ours` says that the host could not have sent it."""
    if route.job is None:
        return _make_offer(dump, route, roots, is_ours)
    made = vars(route.job).setdefault("_safepickle_offers", {})
    key = is_ours, *(id(obj) for obj, _ in roots)
    if key not in made:
        made[key] = roots, _make_offer(dump, route, roots, is_ours)
    return made[key][1]  # type: ignore[no-any-return]


def _make_offer(dump: Dump, route: Route, roots: list[needs.Root], is_ours: bool) -> bytes:
    library: str = dump.host.library  # type: ignore[attr-defined]
    has_names = dump.has_sent_names or not dump.host.sends_code
    named = [obj for obj, _ in roots if has_names and _name_of(obj, library)]
    names = sorted({obj.__qualname__.partition(".")[0] for obj in named})
    lacked = [name for name in names if not all(r.has(name) for r in route.receivers)]
    is_whole = is_ours or (route.is_task and bool(lacked))
    is_certain = is_ours or all(receiver.is_certain for receiver in route.receivers)
    contents = _Offer(dump, route, roots, is_whole, is_whole and is_certain)
    variables = contents.first_variables(names)
    if not variables:
        return b""
    payload = contents.payload(variables)
    digest = hashlib.blake2b(payload, digest_size=16).digest()
    is_large = route.job is not None and len(payload) > _LARGE
    terms = receiving.Terms(
        library=library,
        sender=os.getpid(),
        is_ours=is_ours,
        is_start=route.is_start,
        needed=tuple(lacked) if is_whole else (),
        withheld=tuple(sorted(contents.withheld)),
        names=tuple(sorted(contents.names)),
    )
    source = _stored(payload, route.job) if is_large else payload
    return picklers.preface(Call(receiving.accept, tuple(terms), digest, source))


def _stored(payload: bytes, job: object) -> str:
    """The path of a private file that lasts as long as the job."""
    descriptor, path = tempfile.mkstemp(prefix="safepickle-")
    weakref.finalize(job, _remove, path, os.getpid())
    with open(descriptor, "wb") as file:
        file.write(payload)
    return path


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        with contextlib.suppress(FileNotFoundError):
            os.remove(path)


def _exact_reads(code: CodeType) -> needs.Reads:
    facts = facts_of(code)
    return needs.Reads(
        facts.global_names, (*facts.names, *facts.quoted_names), probed_globals(code)
    )


class _Offer(InChild):
    """The destination of an offer. A `whole` one has all that the code reaches, and any other only
    what a receiver may lack. In one that `must_arrive`, a needed global that cannot is refused.
    """

    sends_script_globals = True

    def __init__(
        self, dump: Dump, route: Route, roots: list[needs.Root], is_whole: bool, must_arrive: bool
    ) -> None:
        super().__init__(dump.host.library)  # type: ignore[attr-defined]
        self._dump, self._route, self._roots = dump, route, roots
        self._is_whole, self._must_arrive = is_whole, must_arrive
        reach = self._reach = needs.Reach(roots, _exact_reads)
        idle = (member for members in reach.idle.values() for member in members)
        self._idle = {id(func) for member in idle for func in script.functions_of(member)}
        self._idle -= reach.functions.keys()
        # Code that can tell that a global is missing works without it, and so it stays missing.
        facts = [facts_of(func.__code__) for func in reach.functions.values()]
        if any(name in fact.names for fact in facts for name in ("globals", "NameError")):
            self.withheld = set(reach.variables)
        else:  # a name in quotes may be given to `hasattr`
            probing = (fact for fact in facts if not {"hasattr", "getattr"}.isdisjoint(fact.names))
            self.withheld = reach.probed.union(*(fact.quoted_names for fact in probing))
        self._inside: dict[str, Any] = {}  # the offered globals of which receivers have their own
        self._paths: tuple[int, dict[int, own_parts.Path]] = 0, {}
        self.names: set[str] = set()

    def first_variables(self, named: list[str]) -> dict[str, Any]:
        """The globals that the message itself refers to. Each brings along what it needs."""
        own = script.namespace() | needs.script_globals(self._library)
        variables = {name: own[name] for name in named if name in own}
        self.withheld = self.withheld - variables.keys()
        if self._is_whole:
            for obj, _ in self._roots:
                for func in _functions_of(obj):
                    variables |= used_globals(func)
        variables |= self._reach.variables
        return {name: value for name, value in variables.items() if self._is_offered(name)}

    def payload(self, variables: dict[str, Any]) -> bytes:
        context = DumpContext(destination=self, wrappers=[settings.always_named, self._keep_apart])
        try:
            return b"".join(dump_chunks(_Variables(variables), context))
        except UnpicklableError as refusal:
            rerooted(refusal, "the task", "", {"": "<globals>"})
            raise

    def _is_offered(self, name: str) -> bool:
        receivers = self._route.receivers
        if name.startswith("__"):  # such as `__name__`, of which each process has its own
            return False
        if self._is_whole:
            return not receivers or not all(name in receiver.sets for receiver in receivers)
        return name not in self.withheld and not all(r.has(name) for r in receivers)

    def _steps(self, variables: dict[str, Any], context: Context) -> list[object]:
        """The calls that bind those of these globals that are offered."""
        steps: list[object] = []
        for name, value in variables.items():
            if not self._is_offered(name):
                continue
            if self._is_required(name, value) or context.mark_optional(value):
                self.names.add(name)
                receivers = self._route.receivers
                if receivers and all(r.has_its_own(name, value) for r in receivers):
                    self._inside[name] = value
                make = functools.partial(Call, receiving.bind, name, value)
                steps.append(context.shared(("global", name), value, make))
        return steps

    def _is_required(self, name: str, value: object) -> bool:
        receivers = self._route.receivers
        is_needed = (
            self._must_arrive and name in self._reach.variables and name not in self.withheld
        )
        return (
            is_needed and bool(receivers) and not any(r.has_its_own(name, value) for r in receivers)
        )

    def _steps_for(self, func: FunctionType, context: Context) -> list[object]:
        if not needs.is_scripts(func) or (not self._is_whole and id(func) in self._idle):
            return []
        variables = used_globals(func)
        return [*self._steps(variables, context), *submodules_used(func, variables.values())]

    def stand_in_for(self, obj: object) -> Reduction | None:
        if self._paths[0] != len(self._inside):
            self._paths = len(self._inside), own_parts.paths_in(self._inside)
        path = self._paths[1].get(id(obj))
        return path and (receiving.own_part, (*path, type(obj).__qualname__))

    def by_name(self, obj: FunctionType | type, context: Context) -> bool:
        is_scripts = getattr(obj, "__module__", None) in SCRIPT_NAMES
        return not is_scripts and super().by_name(obj, context)

    def globals_of(self, func: FunctionType, context: Context) -> Globals:
        found = super().globals_of(func, context)
        return found._replace(steps=[*found.steps, *self._steps_for(func, context)])

    def wrap(self, cls: type, inner: BuiltinReducer | None) -> BuiltinReducer | None:
        if cls is _Variables:
            return lambda root, context: (len, (self._steps(dict(vars(root)), context),))
        if inner is None or not (cls in namespace.FUNCTION_TYPES or issubclass(cls, type)):
            return inner

        def reduce(obj: Any, context: Context) -> Reduction:
            is_scripts = getattr(obj, "__module__", None) in SCRIPT_NAMES
            name = _name_of(obj, self._library) if is_scripts else None
            if name is None or ("." in name and not isinstance(obj, type)):
                return inner(obj, context)
            return self._reduce_definition(obj, name, inner, context)

        return reduce

    def _reduce_definition(
        self, obj: Any, name: str, inner: BuiltinReducer, context: Context
    ) -> Reduction:
        """A name, and a copy for the receiver that has another function or class there, or none."""
        receivers = self._route.receivers
        is_everywhere = receivers and all(r.has(name.partition(".")[0]) for r in receivers)
        has_copy = (self._is_whole or not is_everywhere) and (
            not is_everywhere or context.mark_optional(obj)
        )
        steps = (
            self._class_contents(obj, context) if self._is_whole and isinstance(obj, type) else []
        )
        copy: Any = None, (), None, None
        if has_copy and isinstance(recipe := inner(obj, context), tuple):
            copy = destinations.in_two_steps(recipe)
        else:
            steps += [step for f in _functions_of(obj) for step in self._steps_for(f, context)]
        made = name, receiving.shape_of(obj), *copy[:2]
        return two_phase(receiving.definition, made, receiving.fill_definition, (*copy[2:], steps))

    def _class_contents(self, cls: type, context: Context) -> list[object]:
        """The receiver keeps its own class, so the parent's methods and data are put on that."""
        if not receiving.has_plain_metaclass(cls):
            return []
        contents = dict(filter(receiving.is_class_content, vars(cls).copy().items()))
        kept = [item for item in contents.items() if context.mark_optional(item[1])]
        steps: list[object] = [Call(receiving.bind_attribute, cls, *item) for item in kept]
        return [*steps, Call(receiving.drop_attributes, cls, tuple(contents))]

    def _keep_apart(self, cls: type, inner: BuiltinReducer | None) -> BuiltinReducer | None:
        """The user did not ask for these copies, so none may act on what the original owns."""
        host, pickler = self._dump.host, self._dump.pickler
        hands_over = cls in host.table(pickler) and host.is_registered(pickler, cls)
        is_array = issubclass(cls, getattr(sys.modules.get("numpy"), "ndarray", ()))
        has_finalizer = type(getattr(cls, "__del__", None)) is FunctionType
        is_written_to = unshared.may_be_written_to(cls)
        if not (hands_over or is_array or has_finalizer or is_written_to):
            return inner

        def reduce(obj: Any, context: Context) -> Reduction:
            if hands_over and _is_shared(obj, host.table(pickler)[cls]):
                if not self._route.is_start:
                    raise UnpicklableError(_SHARED)
                return self._dump.answer_once(obj)
            if is_array and shared_owner(obj) is not None:
                raise UnpicklableError(_SHARED)
            if issubclass(cls, io.IOBase) and unshared.is_written_to(obj, context):
                raise UnpicklableError(unshared.APPEND_INSTEAD)
            answer = NotImplemented if inner is None else inner(obj, context)
            answer = unshared.for_task(obj, answer, context)
            if has_finalizer and answer is NotImplemented:
                answer = obj.__reduce_ex__(context.protocol)
            if has_finalizer and type(answer) is tuple:
                return receiving.never_finalized, answer[:2], *answer[2:]
            return answer

        return reduce


def _is_shared(obj: Any, reducer: object) -> bool:
    """Whether a reducer of the pickler's table would hand over a descriptor, or shared memory."""
    package = package_defining(reducer)
    return package in ("torch", "multiprocessing", "multiprocess") and not is_private(obj, reducer)


def _functions_of(definition: object) -> list[FunctionType]:
    """The script's functions behind a function, or in a class and its bases."""
    lineage = definition.__mro__ if isinstance(definition, type) else [definition]
    own = (p for p in lineage if not isinstance(p, type) or p.__module__ in SCRIPT_NAMES)
    return [func for part in own for func in script.functions_of(part) if needs.is_scripts(func)]


class _Variables:
    """The root of an offer. Its attributes give a refusal's path the names of the globals."""

    def __init__(self, variables: dict[str, Any]) -> None:
        self.__dict__ = variables
