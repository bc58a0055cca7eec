"""Writing a module's variables as one pickle, without those that cannot be carried.

One pickler dumps them in turn, so that what they share stays shared, and a variable that fails
leaves the others as they were written. Each dump's STOP becomes a POP, which joins them all.
"""

from __future__ import annotations

import pickle
from collections.abc import Iterable
from types import FrameType, FunctionType, GeneratorType, ModuleType
from typing import Any

from safepickle import hashing
from safepickle.dumping import leaks
from safepickle.dumping.context import DumpContext
from safepickle.dumping.driver import Chunks
from safepickle.dumping.pickler import Pickler
from safepickle.errors import Culprit, UnpicklableError, noted_refusal
from safepickle.files import streams
from safepickle.files.archive.writer import Contents
from safepickle.files.saved_modules.imports import imported_names, imported_submodules, is_watched
from safepickle.introspect import collector
from safepickle.loading.salvaging import is_objects_fault
from safepickle.rebuild import names, saved_modules, script
from safepickle.rebuild.constants import is_constant
from safepickle.reducers.calls import Call
from safepickle.reducers.context import Variables
from safepickle.registry import Registry
from safepickle.script import namespace
from safepickle.script.saved_module import SavedModule

_PROTOCOL = 5
_MANY = 10_000
_NOT_ENTERED = (type, ModuleType, FunctionType, GeneratorType, FrameType)
_HOOKS = ("__setstate__", "__hash__", "__reduce__", "__reduce_ex__", "__new__")


class _Binding:
    """One variable in the payload. Its attribute gives a culprit's path the variable's name."""

    def __init__(self, module: ModuleType, name: str, value: object) -> None:
        vars(self)[name] = value
        vars(self)["<call>"] = saved_modules.bind, (module, name, value)

    def __reduce_ex__(self, protocol: object) -> Any:
        return vars(self)["<call>"]


class ModuleWriter:
    """Fills `contents` with the payload of one module."""

    def __init__(
        self, module: ModuleType, registry: Registry | None, portable: bool, secrets: bool
    ) -> None:
        self.contents = Contents()
        self.sizes: dict[str, int] = {}
        self.culprits: dict[str, list[Culprit]] = {}
        self.imported: dict[str, str] = {}
        self._module = module
        self._context = DumpContext(
            _PROTOCOL,
            registry,
            portable=portable,
            destination=SavedModule(module),
            wrappers=[self.contents.wrap, leaks.for_file],
        )
        self._chunks = Chunks()
        file: Any = self._chunks
        self._pickler = (Pickler if secrets else leaks.SecretFreePickler)(
            file, _PROTOCOL, self.contents.buffer_callback, context=self._context
        )

    def write(self, variables: Variables) -> None:
        self.imported = imported_names(self._module, variables, self._context)
        self._write_imports(variables)
        for name in _in_load_order({k: v for k, v in variables.items() if k not in self.imported}):
            self._write_variable(name, variables[name])
        self._pickler.dump(self._module)
        self.contents.chunks = self._chunks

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
        self._append([*steps, *(call for call, _ in stand_ins)])
        # From here on, whatever holds one of these objects gets the reference, and no copy.
        memo = self._pickler.memo.copy()
        for call, obj in stand_ins:
            if id(obj) not in memo:
                memo[id(obj)] = memo.pop(id(call))[0], obj
        self._pickler.memo = memo

    def _write_variable(self, name: str, value: object) -> None:
        binding = _Binding(self._module, name, value)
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
        """The fingerprints of the imported data, which may have changed since its import."""
        data = (n for n, source in self.imported.items() if is_watched(source, variables[n]))
        found = {name: fingerprint_if_any(variables[name]) for name in data}
        return {name: digest for name, digest in found.items() if digest}


def _culprits(error: Exception) -> list[Culprit]:
    """The culprits of a failed dump of one `_Binding`. An error that has none is raised again."""
    if isinstance(error, UnpicklableError) and error.culprits:
        found = error.culprits
    elif refusal := noted_refusal(error):
        found = refusal.culprits
    else:
        raise error
    return [culprit._replace(path=culprit.path.partition(".")[2]) for culprit in found]


def fingerprint_if_any(value: object) -> str | None:
    try:
        return hashing.fingerprint(value)
    except Exception as error:  # it goes by reference, so it need have no readable state
        if not is_objects_fault(error):
            raise
        return None


def _in_load_order(variables: Variables) -> list[str]:
    """The variables' names: code first, then data that pickling hooks may use, then the rest."""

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
    return list(dict.fromkeys([*code, *namespace.closure(hooked, needs), *data]))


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
