"""`dump_module` and `load_module`: the variables of a script, a notebook or any module."""

from __future__ import annotations

import contextlib
import importlib
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import ModuleType
from typing import IO, Any

from safepickle.errors import Culprit, LoadError, UnpicklableError, printable, tabulate
from safepickle.files import compression, detection, streams, versions
from safepickle.files.archive import layout
from safepickle.files.archive.reader import Archive, open_archive
from safepickle.files.archive.writer import write_archive
from safepickle.files.saved_modules import dill_sessions as dill_files
from safepickle.files.saved_modules import imported_data, old_file
from safepickle.files.saved_modules.imported_data import Datum, fingerprint_if_any
from safepickle.files.saved_modules.old_file import FIELD
from safepickle.files.saved_modules.report import ModuleReport, VariableSize, listing, warn
from safepickle.files.saved_modules.writer import ModuleWriter
from safepickle.imports import public
from safepickle.loading.finder import Finder
from safepickle.loading.forgiving import is_objects_fault
from safepickle.loading.salvaging import SalvagingUnpickler
from safepickle.loading.unpickler import Unpickler
from safepickle.rebuild import saved_modules as rebuild
from safepickle.rebuild.imported_data import Restoration, replace, restoring
from safepickle.reducers.context import Variables
from safepickle.registry import Registry
from safepickle.script.shell import users_variables

Exclusion = str | type | re.Pattern[str]
Module = ModuleType | str | None
_Opener = Callable[[], contextlib.AbstractContextManager[Archive]]

_DILLS_DUMP_OPTIONS = {"byref", "fix_imports", "fmode", "protocol", "recurse"}
_DILLS_LOAD_OPTIONS = {"encoding", "errors", "fix_imports", "ignore"}
_CULPRITS_SHOWN = 3  # for one variable


@public
def dump_module(
    file: streams.File | None = None,
    module: Module = None,
    refimported: bool = False,
    *,
    exclude: Exclusion | Iterable[Exclusion] = (),
    strict: bool = False,
    secrets: bool = False,
    portable: bool = False,
    registry: Registry | None = None,
    compress: compression.Compress = False,
    key: layout.Key | None = None,
    progress: bool = False,
    storage_options: streams.StorageOptions = None,
    **dills: Any,
) -> ModuleReport:
    """Save the variables of `__main__`, or of another module, for `load_module`.

    A variable that cannot be carried is skipped with a warning, or with `strict` is an error. So it
    is if the file that would be replaced has that variable. Imported data is saved with its state.
    `exclude` takes names, compiled patterns for names, and types. The other options are those of
    `save`. dill's arguments are accepted; imported code goes by reference with or without them.
    """
    file, module = _with_dills_names(file, module, dills, _DILLS_DUMP_OPTIONS, "dump_module")
    compression.chosen(compress)  # a bad argument is reported before the work
    if key is not None:
        layout.new_hmac(key)
    source = _module_for(module or "__main__")
    name, everything = vars(source)["__name__"], users_variables(vars(source))
    if name == "__main__":
        everything.pop("__doc__", None)  # the loader is another script
    exclude = [exclude] if isinstance(exclude, (str, type, re.Pattern)) else list(exclude)
    variables = _without(everything, exclude, file, key)
    writer = ModuleWriter(source, registry, portable, secrets)
    held = set(map(id, variables.values()))
    excluded = set(map(id, everything.values())) - held

    def is_wanted(datum: Datum) -> bool:
        kept = _without({datum.name: datum.value}, exclude, file, key)
        return bool(kept) and (datum.is_setting or id(datum.value) not in excluded)

    writer.write(variables, is_wanted)
    failures = writer.culprits | {
        datum.name: found
        for datum, found in writer.failed_data
        if datum.is_setting or id(datum.value) not in held
    }
    if strict and failures:
        raise _refusal(f"cannot save {printable(name)}", failures)
    lacking = writer.culprits | {datum.name: found for datum, found in writer.failed_data}
    if lost := old_file.names_held(file, lacking, storage_options):
        names = [variable for variable in lost if variable in failures] or lost
        raise _refusal(
            "the file was not replaced, since it has variables that cannot be saved now. Use "
            f"another file, or give them up with {printable(f'exclude={names!r}')}",
            {variable: lacking[variable] for variable in names},
        )
    saved = [variable for variable in variables if variable not in writer.culprits]
    description = {
        "name": name,
        "is_imported": sys.modules.get(name) is source,
        "variables": saved,
        "left_out": sorted((everything.keys() | failures.keys()) - set(saved)),
        "sizes": writer.sizes,
        "imported_data": writer.fingerprints(variables),
        "module_data": imported_data.describe([*writer.data.values(), *writer.settings]),
    }
    write_archive(
        writer.contents,
        file,
        compress=compress,
        key=key,
        progress=progress,
        storage_options=storage_options,
        extra={FIELD: description},
        permissions=0o600,
    )
    skipped = {variable: _reason(found) for variable, found in failures.items()}
    if skipped:
        warn(
            f"{printable(name)} was saved without these variables:\n{listing(skipped)}",
            RuntimeWarning,
        )
    return _report("saved", description, skipped)


@public
def load_module(
    file: streams.File | None = None,
    module: Module = None,
    *,
    strict: bool = False,
    rename: Mapping[str, Any] | None = None,
    key: layout.Key | None = None,
    mmap_mode: str | None = None,
    progress: bool = False,
    storage_options: streams.StorageOptions = None,
    **dills: Any,
) -> ModuleReport | ModuleType:
    """Restore the variables that `dump_module`, ours or dill's, saved. Loading runs their code.

    They go into `module`, or else into the module that they came from. A variable that cannot be
    loaded is skipped with a warning, or with `strict` is an error. After an error the module is as
    it was. The other options are those of `load`.

    It returns a report. As with dill, it returns the module instead if that is not `__main__` and
    the caller did not pass the module itself.
    """
    file, module = _with_dills_names(file, module, dills, _DILLS_LOAD_OPTIONS, "load_module")
    loader = _Loader(module, strict, rename)
    with streams.opened(file, "rb", storage_options) as given, _seekable(given) as opened:
        start = opened.tell()

        def opener() -> contextlib.AbstractContextManager[Archive]:
            opened.seek(start)
            return open_archive(opened, key=key, mmap_mode=mmap_mode, progress=progress)

        if key is not None or layout.starts_like_zip(detection.head_of(opened)[0]):
            with opener() as archive:
                target, report = loader.load_archive(archive, opener)
        else:
            target, report = loader.load_dills(opened)
    return report if target is module or target is sys.modules["__main__"] else target


class _Loader:
    """The options of one call of `load_module`, and a way to load each kind of file with them."""

    def __init__(self, module: Module, strict: bool, rename: Mapping[str, Any] | None) -> None:
        self._module, self._strict, self._rename = module, strict, rename
        Finder(rename)  # a bad argument is no fault of a variable

    def load_archive(self, archive: Archive, opener: _Opener) -> tuple[ModuleType, ModuleReport]:
        description = archive.manifest.get(FIELD)
        if type(description) is not dict:
            raise LoadError(dill_files.NO_SAVED_MODULE)
        target = self._target(description["name"], description["is_imported"])
        is_comparable = imported_data.has_comparable_fingerprints(archive.manifest)
        plan = imported_data.plan(description.get("module_data", {}), is_comparable)
        with (
            versions.compared(archive.manifest),
            _undone_on_error(vars(target)),
            restoring(plan.objects) as restoration,
        ):
            with rebuild.loading_into(target):
                errors = self._load_payload(archive, opener, target, restoration)
            imported_data.settle(plan, restoration)
            skipped = self._check(errors)
            if doubts := {name: why for name, why in plan.doubts.items() if name not in skipped}:
                warn(f"check this imported data:\n{listing(doubts)}")
            if changed := _changed_imports(archive.manifest, vars(target), skipped):
                warn(
                    "these variables were imported again, and differ from what they were when "
                    f"they were saved: {printable(', '.join(changed))}"
                )
        return target, _report("restored", description, skipped)

    def _load_payload(
        self, archive: Archive, opener: _Opener, target: ModuleType, restoration: Restoration
    ) -> dict[str, Exception]:
        """Load with the fast unpickler, or if that fails, with one that skips what is broken."""
        try:
            with _undone_on_error(vars(target)):
                Unpickler(
                    archive.pickle, buffers=archive.buffers, rename=self._rename, classes="saved"
                ).load()
            return {}
        except Exception as error:
            if not is_objects_fault(error):
                raise
        restoration.undo_all()
        archive.buffers.clear()  # a hook of the first pass may have changed an array in place
        with opener() as fresh:
            salvager = SalvagingUnpickler(fresh.pickle, target, self._rename, buffers=fresh.buffers)
            salvager.load()
        failed = (call for call in salvager.skipped if call.function in (rebuild.bind, replace))
        errors = {call.arguments[1]: call.error for call in failed}
        for name in errors.keys() & restoration.objects.keys():
            restoration.undo(name)
        return errors

    def load_dills(self, file: IO[bytes]) -> tuple[ModuleType, ModuleReport]:
        saved = dill_files.saved_name(file)
        target = self._target(*dill_files.split_name(saved))
        with _undone_on_error(vars(target)):
            reader = dill_files.DillModuleReader(file, target, self._rename, saved)
            variables, errors = reader.read_variables()
            skipped = self._check(errors)
            if target is sys.modules["__main__"]:
                variables.pop("__doc__", None)
            vars(target).update(variables)
            reader.fill_other_modules()
        return target, ModuleReport("restored", list(variables), skipped, [], [])

    def _target(self, name: str, is_imported: bool) -> ModuleType:
        if self._module is None and not is_imported:
            return ModuleType(name)
        return _module_for(name if self._module is None else self._module)

    def _check(self, errors: dict[str, Exception]) -> dict[str, str]:
        skipped = {name: f"{type(error).__name__}: {error}" for name, error in errors.items()}
        if skipped and self._strict:
            message = f"nothing was restored, since these variables cannot be:\n{listing(skipped)}"
            raise LoadError(message) from next(iter(errors.values()))
        if skipped:
            warn(f"these variables could not be restored:\n{listing(skipped)}")
        return skipped


@contextlib.contextmanager
def _seekable(file: IO[bytes]) -> Iterator[IO[bytes]]:
    """The file, or a copy of a stream that cannot be read twice."""
    if streams.can_seek(file):
        yield file
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(file, copy)
        copy.seek(0)
        yield copy


@contextlib.contextmanager
def _undone_on_error(variables: Variables) -> Iterator[None]:
    before = variables.copy()
    try:
        yield
    except BaseException:
        for name in variables.keys() - before.keys():
            del variables[name]
        variables.update(before)
        raise


def _changed_imports(
    manifest: layout.Manifest, variables: Variables, skipped: Mapping[str, str]
) -> list[str]:
    """The names of the imported data whose fingerprints differ from the saved ones."""
    if not imported_data.has_comparable_fingerprints(manifest):
        return []
    digests = manifest[FIELD]["imported_data"]
    names = (name for name in digests if name not in skipped)
    return [name for name in names if fingerprint_if_any(variables[name]) != digests[name]]


def _with_dills_names(
    file: streams.File | None, module: Module, dills: Variables, ignored: set[str], function: str
) -> tuple[streams.File, Module]:
    for ours, theirs, value in ("file", "filename", file), ("module", "main", module):
        if value is not None and dills.get(theirs) is not None:
            raise TypeError(f"{function}() got both {ours!r} and {theirs!r}")
    if unknown := dills.keys() - ignored - {"filename", "main"}:
        raise TypeError(f"{function}() got an unexpected keyword argument {min(unknown)!r}")
    file = dills.get("filename") if file is None else file
    if file is None:
        file = os.path.join(tempfile.gettempdir(), "session.pkl")  # dill's default
    return file, dills.get("main") if module is None else module


def _module_for(module: ModuleType | str) -> ModuleType:
    if isinstance(module, str):
        return sys.modules.get(module) or importlib.import_module(module)
    if not isinstance(module, ModuleType):
        raise TypeError(f"module must be a module or its name, not {type(module).__name__}")
    return module


def _without(
    variables: Variables,
    rules: list[Exclusion],
    file: streams.File,
    key: layout.Key | None,
) -> Variables:
    """The variables, less those excluded, the file being written, and the key that signs it."""
    for rule in rules:
        if not isinstance(rule, (str, type, re.Pattern)):
            raise TypeError(f"exclude takes names, patterns and types, not {type(rule).__name__}")
    types = tuple(rule for rule in rules if isinstance(rule, type))
    patterns = [rule for rule in rules if isinstance(rule, re.Pattern)]
    return {
        name: value
        for name, value in variables.items()
        if type(name) is str
        and name not in rules
        and not issubclass(type(value), types)
        and not any(pattern.fullmatch(name) for pattern in patterns)
        and not (value is file and hasattr(file, "write"))
        and not (key is not None and type(value) is type(key) and value == key)
    }


def _refusal(heading: str, failures: Mapping[str, list[Culprit]]) -> UnpicklableError:
    culprits = [culprit for found in failures.values() for culprit in found]
    return UnpicklableError(f"{heading}:\n{tabulate(culprits)}", culprits)


def _reason(culprits: list[Culprit]) -> str:
    texts = [f"{path} ({kind}): {reason}" for path, kind, reason in culprits[:_CULPRITS_SHOWN]]
    more = len(culprits) - len(texts)
    return "; ".join(texts) + (f"; and {more:,} more" if more else "")


def _report(action: str, description: dict[str, Any], skipped: dict[str, str]) -> ModuleReport:
    sizes = (VariableSize(*item) for item in description["sizes"].items() if item[0] not in skipped)
    return ModuleReport(
        action,
        [name for name in description["variables"] if name not in skipped],
        skipped,
        sorted(sizes, key=lambda variable: -variable.size),
        description["left_out"],
    )


dump_session, load_session = dump_module, load_module
