"""The list of `allow=`, and the guards that keep listed functions from leading round it."""

from __future__ import annotations

import inspect
import marshal
import sys
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from safepickle.errors import LoadError, printable, type_name
from safepickle.introspect.origins import is_users
from safepickle.loading import opcodes
from safepickle.loading.cautious import limits
from safepickle.loading.cautious.ownership import Ownership
from safepickle.loading.cautious.ready_lists import STDLIB_NAMES
from safepickle.loading.cautious.reviewed import GUARDED, REVIEWED, Guarded
from safepickle.loading.finder import Finder, name_of
from safepickle.loading.opcodes import GETATTR, IMPORTERS, INTERPRETER_TYPE, Name, Survey
from safepickle.rebuild import names
from safepickle.rebuild.definition import is_dunder

# These build code, or reach other names in ways of their own.
_BARRED_PACKAGES = ("safepickle.rebuild.", "cloudpickle.", "dill.")
_BARRED_NAMES = frozenset(
    {"types.CodeType", "types.FunctionType", "types.LambdaType", "marshal.loads", "marshal.load"}
)
_BARRED_OBJECTS = (types.CodeType, types.FunctionType, marshal.loads, marshal.load)
_MEMBERS = (types.FunctionType, classmethod, staticmethod, type)
_MISSING: Any = object()


class GuardedFinder(Finder):
    """Finds only what `allow=` lists."""

    def __init__(self, allow: Iterable[Any], rename: Mapping[str, Any] | None) -> None:
        super().__init__(rename)
        self._names: set[str] = set()
        self._listed: dict[int, Any] = {}
        self._found: dict[int, tuple[Any, Name]] = {}
        self.ownership = Ownership()
        self.budget = limits.Budget()
        self.nesting = limits.Nesting()
        for entry in _entries(allow):
            if isinstance(entry, str):
                self._names.add(entry)
                continue
            self._listed[id(entry)] = entry
            if name := name_of(entry):
                self._names.add(name)
                self.objects[name] = entry

    def start(self, survey: Survey) -> None:
        """Get ready for the payload that was scanned, or refuse it."""
        self.check(survey)
        limits.check_depth(survey.depth)
        self.ownership.start()
        self.budget.start(survey.size)
        self.budget.spend(survey.hashing)

    def check(self, survey: Survey) -> None:
        """Refuse a payload before any of it runs, with every name that the list lacks."""
        wanted = {*survey.names, *filter(None, map(_extension, survey.extension_codes))}
        if GETATTR in wanted and not self._is_listed(GETATTR) and GETATTR not in survey.passed:
            calls = survey.calls.get(GETATTR, ())
            paths = [owner.then(a) for owner, a in calls if type(owner) is Name and type(a) is str]
            # Below protocol 4 this is how a name inside a class is written.
            if len(paths) == len(calls) > 0 and all(
                self._is_listed(self.renamed(p)) for p in paths
            ):
                wanted.remove(GETATTR)
        self._refuse(map(self.renamed, wanted))

    def decides(self, module: str, qualname: str) -> bool:
        return True

    def admit(self, name: Name) -> Name:
        name = self.renamed(name)
        self._refuse([name])
        return name

    def find(self, module: str, qualname: str) -> Any:
        name = self.renamed(Name(module, qualname))
        if name == GETATTR:
            return self._getattr
        found = super().find(module, qualname)
        if found is getattr:
            return self._getattr
        if name == INTERPRETER_TYPE:
            return self._interpreter_type
        if str(name) in IMPORTERS:
            return lambda *arguments: self._note(found(*arguments), name)
        if str(name) in GUARDED:
            return Guarded(found, str(name), self.ownership, self.budget, self.nesting)
        return self._note(found, name)

    def _is_listed(self, name: Name) -> bool:
        return str(name) in self._names or id(_already_imported(name)) in self._listed

    def _refuse(self, wanted: Iterable[Name]) -> None:
        barred, missing = [], []
        for name in wanted:
            text = str(name)
            if text in REVIEWED:
                continue
            if text in _BARRED_NAMES or text.startswith(_BARRED_PACKAGES):
                barred.append(text)
            elif not self._is_listed(name):
                missing.append(text)
        if barred or missing:
            raise LoadError(_refusal(barred, missing))

    def _note(self, found: Any, name: Name) -> Any:
        """Remember what was found by name, unless it is something barred under another name."""
        own_name = name_of(found) or str(name)
        if any(found is barred for barred in _BARRED_OBJECTS) or own_name.startswith(
            _BARRED_PACKAGES
        ):
            raise LoadError(_refusal([own_name], []))
        self._found[id(found)] = found, name
        self.ownership.note_shared(found)
        return found

    def _interpreter_type(self, key: str) -> Any:
        found = names.interpreter_type(key)
        name = opcodes.interpreter_type_name(key)
        return self._note(found, name if id(found) in self._listed else self.admit(name))

    def _getattr(self, owner: Any, attribute: str) -> Any:
        """Gives a listed name. If getattr is listed, also a method of a listed class."""
        is_named = id(owner) in self._found
        holder = owner if is_named else type(owner)
        if id(holder) not in self._found or type(attribute) is not str:
            raise LoadError(f"allow= forbids getattr on a {printable(type_name(type(owner)))}")
        name = self.renamed(self._found[id(holder)][1].then(attribute))
        member = inspect.getattr_static(holder, attribute, _MISSING)
        is_own_method = (
            isinstance(holder, type)
            and type(member) in _MEMBERS
            and not is_dunder(attribute)
            # Libraries' classes have methods that write files, as Path, ndarray and DataFrame do.
            and is_users(next((c for c in holder.__mro__ if attribute in vars(c)), object))
        )
        if not (self._is_listed(GETATTR) and (is_own_method or str(name) in STDLIB_NAMES)):
            self._refuse([name])
        if is_named:
            return self._note(getattr(owner, attribute), name)
        # Not through the instance, whose attributes and `__getattr__` the payload has set up.
        return (
            member.__get__(owner, holder)
            if hasattr(member, "__get__")
            else getattr(holder, attribute)
        )


def _entries(allow: Iterable[Any]) -> Iterator[Any]:
    if isinstance(allow, (str, bytes, type)) or not isinstance(allow, Iterable):
        raise TypeError(f"allow takes a list of names and objects, such as [{allow!r}]")
    for entry in allow:
        yield from entry if type(entry) in (list, tuple, set, frozenset) else (entry,)


def _extension(code: int) -> Name | None:
    registered = opcodes.extension_name(code)
    return Name(*registered) if registered else None


def _already_imported(name: Name) -> Any:
    """What has a name now, found without an import or any hook."""
    found = sys.modules.get(name.module, _MISSING)
    for attribute in name.qualname.split(".") if name.qualname else ():
        if not issubclass(type(found), (type, types.ModuleType)):
            return _MISSING
        found = vars(found).get(attribute, _MISSING)
    return found


def _refusal(barred: list[str], missing: list[str]) -> str:
    sections = {
        "it uses names that allow= does not list:": missing,
        "it carries code by value, or something else that allow= never admits:": barred,
    }
    lines = [
        line
        for heading, found in sections.items()
        if found
        for line in (f"  {heading}", *(f"    {printable(name)}" for name in sorted(set(found))))
    ]
    return "\n".join(["this pickle was not loaded:", *lines])
