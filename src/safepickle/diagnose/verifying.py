"""`verify`: whether an object comes back from a fresh interpreter with the state that it had."""

from __future__ import annotations

import dataclasses
import itertools
import re
import sys
import time
import traceback
from collections.abc import Callable, Iterable
from typing import Any

from safepickle.diagnose import fresh_load
from safepickle.diagnose.comparing import Comparison
from safepickle.diagnose.state import StateGraph
from safepickle.dumping.context import DumpContext
from safepickle.dumping.culprits import root_name
from safepickle.dumping.pickler import dumps
from safepickle.errors import UnpicklableError, attempt, printable
from safepickle.hashing.differences import Difference
from safepickle.imports import public
from safepickle.registry import Registry

_SHOWN, _KEPT = 20, 1000


@dataclasses.dataclass(frozen=True, repr=False)
class Verification:
    """What `verify` found. It is true if the copy is faithful, so a test can assert it."""

    name: str
    differences: list[Difference]
    """Each has the `path` to a part that the copy lost or changed, and the `reason`."""
    unread: list[str] = dataclasses.field(default_factory=list)
    """The paths of native objects, such as sockets, of which only the type could be compared."""

    @property
    def ok(self) -> bool:
        return not self.differences

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        verdict = "comes back as it was" if self.ok else "does not come back as it was:"
        lines = [f"{self.name} {verdict}", *(f"  {found}" for found in self.differences[:_SHOWN])]
        if len(self.differences) > _SHOWN:
            lines.append(f"  and {len(self.differences) - _SHOWN:,} more")
        if self.unread:
            lines.append(printable(f"Compared by type alone: {', '.join(self.unread[:_SHOWN])}"))
        return "\n".join(lines)


@public
def verify(
    obj: Any, *, ignore: Iterable[str] = (), timeout: float = 30, **options: Any
) -> Verification:
    """Dump `obj`, load it in a fresh interpreter, and compare the copy's state with its own.

    A refusal, and a load that raises, crashes or takes over `timeout` seconds, are differences
    too. `ignore` has the paths that are meant to differ, such as ".cache", with "*" for any text.
    The other options are those of `dumps`.
    """
    root, is_ignored = root_name(obj), _matcher(ignore)
    if not timeout > 0:
        raise ValueError(f"timeout must be a positive number of seconds, not {timeout!r}")
    if options.get("buffer_callback") is not None:
        raise TypeError("verify takes no buffer_callback: the buffers must reach the other process")
    dumps(None, **options)  # a bad option is the caller's fault, and no finding
    context = DumpContext(registry=Registry(None), by_value=options.get("by_value"))
    graph = StateGraph(context, lambda part: isinstance(_dumped(part, options), bytes))
    start = time.monotonic()
    original = graph.add(obj)  # before the dump, since a hook may damage the original too
    reading = 10 * (time.monotonic() - start)
    payload = _dumped(obj, options)
    if not isinstance(payload, bytes):
        return Verification(root, _refusals(payload, root))
    by_value = [name for name in sys.modules.copy() if context.module_by_value(name)]
    try:
        copy = fresh_load.load_elsewhere(payload, by_value, timeout, reading)
    except fresh_load.LoadFailedError as failure:
        return Verification(root, [Difference(root, str(failure))])
    comparison = Comparison(root, graph.addresses(), copy.places)
    found = (found for found in comparison.run(original, copy.root) if not is_ignored(found.path))
    differences = list(dict.fromkeys(itertools.islice(found, _KEPT)))
    return Verification(root, differences, comparison.unread)


def _dumped(obj: object, options: dict[str, Any]) -> bytes | Exception:
    outcome = attempt(lambda: dumps(obj, **options))
    return outcome[0] if outcome[1] is None else outcome[1]


def _refusals(error: Exception, root: str) -> list[Difference]:
    if isinstance(error, UnpicklableError) and error.culprits:
        return [Difference(c.path, f"the dump refuses it: {c.reason}") for c in error.culprits]
    text = " ".join("".join(traceback.format_exception_only(error)).split())
    return [Difference(root, f"the dump raised {text}")]


def _matcher(ignore: Iterable[str]) -> Callable[[str], bool]:
    """A pattern matches any whole steps of a path, and so everything below them too."""
    patterns = [ignore] if isinstance(ignore, str) else list(ignore)
    if not all(isinstance(pattern, str) and pattern for pattern in patterns):
        raise TypeError(f"ignore takes paths such as '.cache', not {ignore!r}")
    texts = [
        ("" if pattern[0] in ".[" else r"\b") + re.escape(pattern).replace(r"\*", ".*")
        for pattern in patterns
    ]
    return lambda path: any(re.search(rf"{text}(?=[.\[]|$)", path) for text in texts)
