"""Writing a module's variables as one pickle, without those that cannot be carried.

One pickler dumps them in turn, so that what they share stays shared, and a variable that fails
leaves the others as they were written. Each dump's STOP becomes a POP, which joins them all.
"""

from __future__ import annotations

import functools
import pickle
from collections.abc import Callable, Iterable
from types import FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

from safepickle.dumping import leaks
from safepickle.dumping.context import DumpContext
from safepickle.dumping.driver import Chunks
from safepickle.dumping.pickler import Pickler
from safepickle.errors import Culprit, UnpicklableError, noted_refusal
from safepickle.files import streams
from safepickle.files.archive.writer import Contents
from safepickle.files.saved_modules import imported_data
from safepickle.files.saved_modules.imported_data import Datum, fingerprint_if_any
from safepickle.files.saved_modules.imports import imported_names, imported_submodules, is_watched
from safepickle.files.saved_modules.own_modules import OwnModules, addresses_of, contents_lost
from safepickle.introspect import collector
from safepickle.loading.forgiving import is_objects_fault
from safepickle.rebuild import imported_data as restore
from safepickle.rebuild import names, saved_modules, script
from safepickle.rebuild.constants import is_constant
from safepickle.reducers.calls import LEFT_TO_PICKLE, Call, Reduction
from safepickle.reducers.context import BuiltinReducer, Context, Variables
from safepickle.reducers.instances import raw_attributes
from safepickle.registry import Registry
from safepickle.script import namespace
from safepickle.script.saved_module import SavedModule

_PROTOCOL = 5
_MANY = 10_000
_CONTAINERS = (dict, list, set, bytearray)  # pickle asks no reducer about these
_NOT_ENTERED = (type, ModuleType, FunctionType, GeneratorType, FrameType)
_HOOKS = ("__setstate__", "__hash__", "__reduce__", "__reduce_ex__", "__new__")


class _Binding:
    """One variable in the payload. Its attribute gives a culprit's path the variable's name."""

    def __init__(self, name: str, value: object, call: Call) -> None:
        vars(self)[name] = value
        vars(self)["<call>"] = call.function, call.arguments

    def __reduce_ex__(self, protocol: object) -> Any:
        return vars(self)["<call>"]


class ModuleWriter:
    """Fills `contents` with the payload of one module."""

    def __init__(
        self, module: ModuleType, registry: Registry | None, portable: bool, secrets: bool
    ) -> None:
        self._module, self._registry, self._portable = module, registry, portable
        self._secrets = secrets
        self.data: dict[int, Datum] = {}  # the imported data that is saved, by its address
        self.settings: list[Datum] = []
        self.failed_data: list[tuple[Datum, list[Culprit]]] = []
        self._by_value: set[int] = set()  # the addresses of all three
        self._start()

    def _start(self) -> None:
        module, registry, portable = self._module, self._registry, self._portable
        self.contents = Contents()
        self.sizes: dict[str, int] = {}
        self.culprits: dict[str, list[Culprit]] = {}
        self.imported: dict[str, str] = {}
        self._context = DumpContext(
            _PROTOCOL,
            registry,
            portable=portable,
            destination=SavedModule(module),
            wrappers=[self.contents.wrap, leaks.for_file, self._wrap],
        )
        self._chunks = Chunks()
        file: Any = self._chunks
        self._pickler = (Pickler if self._secrets else leaks.SecretFreePickler)(
            file, _PROTOCOL, self.contents.buffer_callback, context=self._context
        )

    def write(self, variables: Variables, is_wanted: Callable[[Datum], bool]) -> None:
        """Write the variables, with the imported data that they reach and `is_wanted` accepts."""
        own = OwnModules(self._module, self._context)
        new = imported_data.in_packages(self._module, variables, self._context)
        new += own.state_reached(addresses_of(variables.values()))
        while True:
            for datum in filter(is_wanted, new):
                self._add(datum)
            self._write_all(variables)
            # Only the memo tells what was met inside a variable, which is too late for that pass.
            new = own.state_reached(self._pickler.memo.copy()) if own else []
            failed = [d for d in (*self.data.values(), *self.settings) if d.name in self.culprits]
            self.settings = [d for d in self.settings if d.name not in self.culprits]
            for datum in failed:
                self.failed_data.append((datum, self.culprits.pop(datum.name)))
                if not datum.is_setting:
                    del self.data[id(datum.value)]
            # What holds a container that failed was given a reference to it, and must fail too.
            if not new and not any(type(datum.value) in _CONTAINERS for datum in failed):
                break
            self._start()
        self._pickler.dump(self._module)
        self.contents.chunks = self._chunks

    def _add(self, datum: Datum) -> None:
        if lost := contents_lost(datum.value):
            self.failed_data.append((datum, [c._replace(path=datum.attribute) for c in lost]))
            return
        if datum.is_setting or id(datum.value) in self._by_value:  # a second name is only bound
            self.settings.append(datum._replace(is_setting=True))
        else:
            self.data[id(datum.value)] = datum
        self._by_value.add(id(datum.value))

    def _write_all(self, variables: Variables) -> None:
        rest = {name: value for name, value in variables.items() if id(value) not in self._by_value}
        self.imported = imported_names(self._module, rest, self._context)
        self._write_imports(variables)
        early, late = _in_load_order({k: v for k, v in variables.items() if k not in self.imported})
        waiting = self.data.copy()
        for name in early:
            if datum := waiting.pop(id(variables[name]), None):
                self._write_datum(datum)
            self._write_variable(name, variables[name])
        for datum in waiting.values():
            self._write_datum(datum)
        for datum in self.settings:
            call = Call(restore.replace, datum.value, datum.name)
            self._write(datum.name, _Binding(datum.attribute, datum.value, call))
        for name in late:
            self._write_variable(name, variables[name])
        for name, value in variables.items():
            if (datum := self.data.get(id(value))) and name in self.sizes:
                self.sizes[name] += self.sizes.pop(datum.name, 0)

    def _wrap(self, cls: type, inner: BuiltinReducer | None) -> BuiltinReducer | None:
        """A context's wrapper, by which the loader's own object gets an imported one's state."""
        if all(type(datum.value) is not cls for datum in self.data.values()):
            return inner

        def reduce(obj: Any, context: Context) -> Reduction:
            reduction = LEFT_TO_PICKLE if inner is None else inner(obj, context)
            datum = self.data.get(id(obj))
            if datum is None or not restore.is_reusable(cls):
                return reduction
            if reduction is LEFT_TO_PICKLE:
                reduction = cls.__reduce_ex__(obj, _PROTOCOL)  # type: ignore[call-arg]
            if type(reduction) is not tuple:
                return reduction
            make, arguments, *rest = reduction
            has = {k: v is not None for part in raw_attributes(obj) for k, v in part.items()}
            return restore.instance, (datum.name, _creation(make, arguments), has), *rest

        return reduce

    def _write_imports(self, variables: Variables) -> None:
        module = self._module
        target = Call(saved_modules.target, vars(module)["__name__"])
        references = {
            name: Call(getattr, Call(names.module, source), name)
            for name, source in self.imported.items()
        }
        self.contents.modules.update(self.imported.values())
        packages = (value for value in variables.values() if value is not module)
        steps = [Call(names.module, name) for name in imported_submodules(packages)]
        steps += (Call(saved_modules.bind, target, *item) for item in references.items())
        stand_ins = [(target, module), (Call(vars, target), vars(module))]
        stand_ins += ((call, variables[name]) for name, call in references.items())
        stand_ins += (
            (Call(restore.container, datum.name, type(datum.value)), datum.value)
            for datum in self.data.values()
            if type(datum.value) in _CONTAINERS
        )
        self.contents.modules.update(datum.module for datum in self.data.values())
        self._append([*steps, *(call for call, _ in stand_ins)])
        # From here on, whatever holds one of these objects gets the reference, and no copy.
        memo = self._pickler.memo.copy()
        for call, obj in stand_ins:
            if id(obj) not in memo:
                memo[id(obj)] = memo.pop(id(call))[0], obj
        self._pickler.memo = memo

    def _write_variable(self, name: str, value: object) -> None:
        self._write(
            name, _Binding(name, value, Call(saved_modules.bind, self._module, name, value))
        )

    def _write_datum(self, datum: Datum) -> None:
        name, value = datum.name, datum.value
        last = Call(restore.replace, value, name)
        if type(value) not in _CONTAINERS:
            self._write(name, _Binding(datum.attribute, value, last))
            return
        items = value.copy()  # the memo has the container already, so a copy carries its items
        self._write(name, _Binding(datum.attribute, items, Call(restore.refill, value, items)))
        self._append(last)

    def _write(self, name: str, binding: _Binding) -> None:
        buffers, chunks = self.contents.buffers, self._chunks
        buffer_count, chunk_count = len(buffers), len(chunks)
        try:
            self._append(binding)
        except Exception as error:
            if not is_objects_fault(error):
                raise
            del buffers[buffer_count:]
            self.culprits[name] = _culprits(error)
        else:
            pieces = (*chunks[chunk_count:], *buffers[buffer_count:])
            self.sizes[name] = sum(streams.bytes_of(piece).nbytes for piece in pieces)

    def _append(self, obj: object) -> None:
        self._pickler.dump(obj)
        self._chunks[-1] = bytes(self._chunks[-1][:-1]) + pickle.POP

    def fingerprints(self, variables: Variables) -> dict[str, str]:
        """The fingerprints of the data that goes by reference, by which a load tells a change."""
        data = (n for n, source in self.imported.items() if is_watched(source, variables[n]))
        found = {name: fingerprint_if_any(variables[name]) for name in data}
        return {name: digest for name, digest in found.items() if digest}


def _creation(make: Any, arguments: tuple[Any, ...]) -> Call:
    """The first step of a reduction, as a call of its own."""
    if getattr(make, "__name__", None) in ("__newobj__", "__newobj_ex__"):
        # pickle accepts these names only from an instance of the class that they make.
        return Call(functools.partial(make), *arguments)
    return Call(make, *arguments)


def _culprits(error: Exception) -> list[Culprit]:
    """The culprits of a failed dump of one `_Binding`. An error that has none is raised again."""
    if isinstance(error, UnpicklableError) and error.culprits:
        found = error.culprits
    elif refusal := noted_refusal(error):
        found = refusal.culprits
    else:
        raise error
    return [culprit._replace(path=culprit.path.partition(".")[2]) for culprit in found]


def _in_load_order(variables: Variables) -> tuple[list[str], list[str]]:
    """The names of the code and of the data that pickling hooks may use; and the other names."""

    def is_early(value: object) -> bool:
        return is_constant(value) or issubclass(type(value), ModuleType)

    def rank(name: str) -> int:
        value = variables[name]
        if type(value) in namespace.FUNCTION_TYPES:
            return 1
        return 0 if is_early(value) else 2 if issubclass(type(value), type) else 3

    def needs(name: str) -> Iterable[str]:
        functions = script.functions_of(
            variables[name] if rank(name) < 3 else type(variables[name])
        )
        functions.sort(key=lambda func: func.__name__ not in _HOOKS)
        return [used for used in namespace.global_names(functions) if used in variables]

    ranked = sorted(variables, key=rank)
    classes = (name for name in ranked if rank(name) == 2)
    hooked = [name for name in classes if not vars(variables[name]).keys().isdisjoint(_HOOKS)]
    code = [name for name in ranked if rank(name) < 3]
    # Undoing a failed dump takes time for each object before it, and most that fail are small.
    data = sorted(ranked[len(code) :], key=lambda name: _has_many_parts(variables[name]))
    early = dict.fromkeys([*code, *namespace.closure(hooked, needs)])
    return list(early), [name for name in data if name not in early]


def _has_many_parts(value: object) -> bool:
    """Whether `value` leads to many objects. This estimate runs none of their code."""
    seen, level = {id(value)}, [value]
    while level:
        parts = collector.referents(
            *(obj for obj in level if not issubclass(type(obj), _NOT_ENTERED))
        )
        if len(seen) + len(parts) > _MANY:
            return True
        level = list({id(part): part for part in parts if id(part) not in seen}.values())
        seen.update(map(id, level))
    return False
