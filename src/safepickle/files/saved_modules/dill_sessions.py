"""Reading the files of dill's `dump_module`: a module, and then its globals as its state."""

from __future__ import annotations

import pickle
import pickletools
import struct
import sys
from types import ModuleType
from typing import IO, Any

from safepickle.errors import LoadError
from safepickle.loading.forgiving import is_objects_fault
from safepickle.loading.salvaging import Rename, SalvagingUnpickler
from safepickle.reducers.context import Variables
from safepickle.script.shell import saved_users_variables

_NOT_IMPORTED = "__runtime__."  # dill's mark on the name of a module that was made by hand
_IMPORTER = "dill._dill._import_module"
NO_SAVED_MODULE = "this file holds no saved module: read it with safepickle.load"


def saved_name(file: IO[bytes]) -> str:
    """The module's name as dill wrote it, found without running anything."""
    start = file.tell()
    texts: list[str] = []
    try:
        for opcode, argument, _ in pickletools.genops(file):
            if opcode.name == "REDUCE" or len(texts) > 3:
                break
            if type(argument) is str:
                texts += argument.split(" ") if opcode.name == "GLOBAL" else [argument]
    except ValueError as error:
        raise LoadError(f"this file is no saved module, or it is damaged: {error}") from None
    file.seek(start)
    if len(texts) != 3 or ".".join(texts[:2]).replace("dill.dill", "dill._dill") != _IMPORTER:
        raise LoadError(NO_SAVED_MODULE)
    return texts[2]


def split_name(saved: str) -> tuple[str, bool]:
    """The module's own name, and whether it had been imported."""
    return saved.removeprefix(_NOT_IMPORTED), not saved.startswith(_NOT_IMPORTED)


class DillModuleReader(SalvagingUnpickler):
    """Loads the file's variables without binding any."""

    dispatch = SalvagingUnpickler.dispatch.copy()

    def __init__(self, file: IO[bytes], module: ModuleType, rename: Rename, saved: str) -> None:
        super().__init__(file, module, rename)
        self._saved = saved
        self._state: Variables | None = None
        self._others: list[tuple[ModuleType, Variables]] = []

    def read_variables(self) -> tuple[Variables, dict[str, Exception]]:
        """The variables that are whole, and the errors of the others."""
        try:
            self.load()
        except (EOFError, LookupError, ValueError, struct.error, pickle.UnpicklingError) as error:
            if not is_objects_fault(error):
                raise
            raise LoadError(f"the saved module is truncated or damaged ({error!r})") from None
        if self._state is None:
            raise LoadError(NO_SAVED_MODULE)
        variables = self._with_imports(self._state)
        errors = {name: e for name, value in variables.items() if (e := self.error_of(value))}
        return {name: value for name, value in variables.items() if name not in errors}, errors

    def fill_other_modules(self) -> None:
        """dill saves the user's other modules whole. One with a broken part stays as imported."""
        for module, state in self._others:
            if not self.error_of(state):
                vars(module).update(saved_users_variables(state))

    def _with_imports(self, state: Variables) -> Variables:
        """The variables, with the imports that dill lists by name under `refimported=True`."""
        for module, name in state.pop("__dill_imported", ()):
            state[name] = self.find_class(module, name)
        for module, name, alias in state.pop("__dill_imported_as", ()):
            state[alias] = self.find_class(module, name)
        for module, alias in state.pop("__dill_imported_top_level", ()):
            found = self.find_class(module, "__name__")
            state[alias] = found if self.error_of(found) else sys.modules[module]
        return saved_users_variables(state)

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("__builtin__", "__main__"):
            return vars(self._module)
        found = super().find_class(module, name)
        if name != "_import_module":
            return found
        return lambda wanted, *rest: self._module if wanted == self._saved else found(wanted, *rest)

    def _build(self) -> None:
        owner = self.stack[-2]
        if owner is self._module:
            self._state = self.stack.pop()
        elif type(owner) is ModuleType and sys.modules.get(owner.__name__) is owner:
            self._others.append((owner, self.stack.pop()))
        else:
            SalvagingUnpickler.dispatch[pickle.BUILD[0]](self)

    dispatch[pickle.BUILD[0]] = _build
