"""`scan`: what a payload would import and run."""

from __future__ import annotations

import dataclasses
from typing import Any

from safepickle.diagnose import contents
from safepickle.dumping.standalone import BOOTSTRAP
from safepickle.errors import printable
from safepickle.imports import public
from safepickle.loading import opcodes
from safepickle.loading.finder import RESOLVER
from safepickle.loading.opcodes import Name, Survey

_OUR_BYTECODE = Name("safepickle.rebuild.functions", "code")
_OUR_SOURCE = "safepickle.rebuild.source.function"
_UNTAGGED_BYTECODE = frozenset(
    {"types.CodeType", "marshal.loads", "dill._dill._create_code", "dill.dill._create_code"}
    | {"dill._dill._unmarshal", "dill.dill._unmarshal", "cloudpickle.cloudpickle._make_function"}
)
_CLOUDPICKLE_TYPE = Name("cloudpickle.cloudpickle", "_builtin_type")
_RUNS_TEXT = frozenset({"builtins.eval", "builtins.exec", "builtins.compile"})
_LOADS_A_PICKLE = frozenset(
    {f"{module}.loads" for module in ("pickle", "_pickle", "dill._dill", "safepickle")}
    | {"safepickle.unpickler.loads", "safepickle.loading.unpickler.loads"}
    | {"torch.storage._load_from_bytes", "safepickle.rebuild.script.named_or_copy"}
)
_FINDS_A_NAME = frozenset(
    {"pkgutil.resolve_name", "pydoc.locate", "runpy.run_module", "dill._dill._eval_repr"}
    | {"safepickle.rebuild.script.named"}
)


@dataclasses.dataclass(frozen=True, repr=False)
class Scan:
    """What loading a payload would do, as far as its opcodes tell."""

    names: set[str]
    """Each "module.qualname" that it would import, and each module that it would import whole."""
    carries_code: bool
    python: str | None
    """Such as "cpython 3.11 (bytecode 3495)", or "any" for source. None if it does not say."""
    unknown: tuple[str, ...]
    """What cannot be known without running it. If there is any, `names` may be incomplete."""
    protocol: int
    size: int
    trailing: int
    """The bytes after the payload's end. They were not scanned, and `loads` ignores them."""
    manifest: dict[str, Any] | None = None
    """That of an archive, whose sums were all right. None for a plain pickle."""
    signed: bool = False
    """Whether an archive has a signature. Only `load` with the key can tell if it is good."""

    def as_dict(self) -> dict[str, Any]:
        """The report in JSON's types."""
        fields = dataclasses.asdict(self)
        if self.manifest is None:
            del fields["manifest"], fields["signed"]
        return {**fields, "names": sorted(self.names), "unknown": list(self.unknown)}

    def __repr__(self) -> str:
        protocol = self.protocol or "0 or 1"
        lines = self._archive_lines(self.manifest) if self.manifest else []
        lines += [f"Pickle of {self.size:,} bytes, protocol {protocol}", self._code_line()]
        is_whole = not (self.trailing or self.unknown)
        nothing = "Imports nothing" if is_whole else "No import is named in what was scanned"
        lines += _section("Imports:", sorted(self.names)) or [nothing]
        lines += _section("Cannot be known without running it:", self.unknown)
        if self.trailing:
            lines.append(f"{self.trailing:,} more bytes follow it, and were not scanned")
        return "\n".join(lines)

    def _archive_lines(self, manifest: dict[str, Any]) -> list[str]:
        sizes = manifest["buffers"]
        versions = {"Python": manifest["python"], "safepickle": manifest.get("safepickle")}
        versions |= manifest["distributions"]
        return [
            f"Archive of format {manifest['version']}, whose checksums are right",
            "Has a signature, which was not checked" if self.signed else "Has no signature",
            *_section("Saved with:", [f"{name} {version}" for name, version in versions.items()]),
            f"Buffers: {len(sizes):,}, of {sum(sizes):,} bytes in all",
        ]

    def _code_line(self) -> str:
        if not self.carries_code:
            return "Carries no code"
        if self.python == "any":
            return "Carries code as source, for any Python"
        return f"Carries code for {printable(self.python or 'a Python that it does not name')}"


@public
def scan(data: Any) -> Scan:
    """Read a pickle, an archive or a file of joblib's or torch's, and run nothing that it names.

    `data` is bytes-like, a binary file, a path or a URL, and may be compressed. A malformed payload
    or a wrong checksum raises an UnpicklingError.
    """
    found = contents.read(data, for_values=False)
    survey = found.survey
    names = set(map(str, survey.names | survey.attributes))
    resolved = (text for text, _ in survey.calls.get(Name(*RESOLVER), ()) if type(text) is str)
    names |= {str(Name(*text.split(":", 1))) for text in resolved}
    pythons = _pythons(survey, names)
    unknown = survey.unknown | _opaque(names)
    return Scan(
        names=names,
        carries_code=bool(pythons),
        python=None if None in pythons else ", ".join(sorted(filter(None, pythons))) or None,
        unknown=tuple(sorted(unknown)),
        protocol=survey.protocol,
        size=survey.size,
        trailing=found.trailing,
        manifest=found.manifest,
        signed=found.is_signed,
    )


def _pythons(survey: Survey, names: set[str]) -> set[str | None]:
    """What each kind of code in the payload is for. None stands for code that does not say."""
    found: set[str | None] = set()
    if str(_OUR_BYTECODE) in names:
        calls = survey.calls.get(_OUR_BYTECODE, {(None, None)})
        found |= {tag if type(tag) is str else None for tag, _ in calls}
    if any(kind == "CodeType" for kind, _ in survey.calls.get(_CLOUDPICKLE_TYPE, ())):
        found.add(None)
    if names & _UNTAGGED_BYTECODE or _OUR_BYTECODE in survey.passed:
        found.add(None)
    if any(text == BOOTSTRAP for text, _ in survey.calls.get(opcodes.EVAL, ())):
        found.add(None)  # a standalone payload, whose calls of our functions cannot be followed
    if not found and (_OUR_SOURCE in names or names & _RUNS_TEXT):
        found.add("any")
    return found


def _opaque(names: set[str]) -> set[str]:
    """Well-known functions that lead to more names. Any function may, so this is no full list."""
    notes = {
        _RUNS_TEXT: "runs text, which may import anything",
        _LOADS_A_PICKLE: "loads another pickle, which was not scanned",
        _FINDS_A_NAME: "looks up a name of its own",
    }
    return {f"{name} {note}" for group, note in notes.items() for name in names & group}


def _section(heading: str, items: Any) -> list[str]:
    return [heading, *(f"  {printable(item)}" for item in items)] if items else []
