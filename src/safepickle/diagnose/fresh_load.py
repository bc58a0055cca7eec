"""Loading a payload in a fresh interpreter, which sends back the graph of what it got.

The two processes talk through files in a folder, so nothing that the payload prints gets between.
"""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import marshal
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple, NoReturn

from safepickle.diagnose.comparing import Place
from safepickle.diagnose.state import StateGraph
from safepickle.dumping.context import DumpContext
from safepickle.dumping.destination import Destination
from safepickle.hashing.nodes import Form, Node
from safepickle.loading.unpickler import loads
from safepickle.rebuild.constants import is_constant
from safepickle.registry import Registry

# It binds no name, so the child's `__main__` is as empty as a stranger's.
_START = (
    "__import__('sys').path[:] = __import__('sys').argv[2:];"
    f"__import__('importlib').import_module({__name__!r}).main()"
)
_NOT_CONSTANT = object()


class LoadFailedError(Exception):
    """The fresh interpreter gave no copy. The message says what happened instead."""


class Copy(NamedTuple):
    """The graph of a copy, and those of its nodes that are objects of the loader's own modules."""

    root: Node
    places: dict[Node, Place]


def load_elsewhere(payload: bytes, by_value: list[str], timeout: float, reading: float) -> Copy:
    """`timeout` is for the load, and `reading` more seconds are for making the copy's graph."""
    with tempfile.TemporaryDirectory(prefix="safepickle-", ignore_cleanup_errors=True) as name:
        folder = Path(name)
        (folder / "payload").write_bytes(payload)
        (folder / "by_value").write_bytes(marshal.dumps(by_value))
        (folder / "progress").touch()
        with open(folder / "output", "wb") as output:
            process = subprocess.Popen(
                [sys.executable, "-c", _START, name, *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        try:
            has_ended = _wait(process, folder, timeout, reading)
        finally:
            _stop(process)
        if (folder / "graph").exists():
            return _from_rows(marshal.loads((folder / "graph").read_bytes()))
        raise LoadFailedError(_failure(folder, process.returncode if has_ended else None, timeout))


def _wait(process: subprocess.Popen[bytes], folder: Path, timeout: float, reading: float) -> bool:
    """Each new import starts the clock again: a large library on a busy machine is no hang."""
    progress, since = -1, 0.0
    while process.poll() is None:
        if progress != (latest := (folder / "progress").stat().st_size):
            progress, since = latest, time.monotonic()
        # Until its first sign of life, the child is only starting Python.
        extra = 60 if not progress else reading if (folder / "loaded").exists() else 0
        if time.monotonic() - since > timeout + extra:
            return False
        time.sleep(0.01)
    return True


def _stop(process: subprocess.Popen[bytes]) -> None:
    """End the child, and any process that the load started."""
    if sys.platform != "win32":
        with contextlib.suppress(ProcessLookupError, PermissionError):  # they have all ended
            os.killpg(process.pid, signal.SIGKILL)
    process.kill()
    process.wait()


def _failure(folder: Path, status: int | None, timeout: float) -> str:
    action = "reading the copy" if (folder / "loaded").exists() else "the load"
    if (folder / "error").exists():
        return f"{action} raised {marshal.loads((folder / 'error').read_bytes())}"
    if status is None:
        return f"{action} did not end in {timeout:g} s"
    how = f"crashed ({signal.strsignal(-status)})" if status < 0 else f"exited with status {status}"
    lines = (folder / "output").read_text(errors="replace").strip().splitlines()
    where = [line.strip() for line in lines if line.startswith('  File "')] if status < 0 else []
    return ": ".join([f"{action} {how}", *(where[:1] or lines[-1:])])


def main() -> NoReturn:
    """The child's whole life. It leaves at once, whatever threads the load has started."""
    folder = Path(sys.argv[1])
    del sys.argv[1:]
    faulthandler.enable()
    _report_imports(folder / "progress")
    try:
        copy = loads((folder / "payload").read_bytes())
        (folder / "loaded").touch()
        gc.collect()  # so that what only weak references lead to is gone, as it soon would be
        # These modules went by value, though the child may be able to import them.
        by_value = frozenset(marshal.loads((folder / "by_value").read_bytes()))
        sent = Destination(by_value.__contains__)
        graph = StateGraph(DumpContext(registry=Registry(None), destination=sent), lambda _: True)
        (folder / "rows").write_bytes(marshal.dumps(_to_rows(graph.add(copy))))
        (folder / "rows").rename(folder / "graph")
    except BaseException as error:  # the finding that the parent reports
        last = traceback.extract_tb(error.__traceback__)[-1]
        text = "".join(traceback.format_exception_only(error)).strip()
        (folder / "error").write_bytes(marshal.dumps(f"{text} ({last.filename}:{last.lineno})"))
    os._exit(0)


def _report_imports(path: Path) -> None:
    seen: set[str] = set()
    descriptor = os.open(path, os.O_WRONLY)
    os.write(descriptor, b".")

    class Watcher:
        """A finder that finds nothing."""

        @staticmethod
        def find_spec(name: str, *_: object) -> None:
            if name not in seen:
                seen.add(name)
                os.write(descriptor, b".")

    sys.meta_path.insert(0, Watcher)


def _module_places() -> dict[int, Place]:
    """By id, what the modules and their classes hold. Nothing that the load copied is among it."""
    places: dict[int, Place] = {}
    for name, module in sys.modules.copy().items():
        if name == "__main__" or not issubclass(type(module), ModuleType):
            continue
        variables = vars(ModuleType)["__dict__"].__get__(module)
        for key, value in [("__dict__", variables), *variables.copy().items()]:
            places.setdefault(id(value), (name, str(key)))
            if issubclass(type(value), type) and vars(value).get("__module__") == name:
                for attribute, member in vars(value).items():
                    places.setdefault(id(member), (name, f"{key}.{attribute}"))
    return places


def _to_rows(root: Node) -> list[tuple[Any, ...]]:
    """A flat table, so that depth is no limit. A part that is a node is its row, in a list."""
    nodes, numbers, rows, places = [root], {root: 0}, [], _module_places()
    for node in nodes:
        for part in node.parts:
            if type(part) is Node and part not in numbers:
                numbers[part] = len(nodes)
                nodes.append(part)
        parts = [[numbers[part]] if type(part) is Node else part for part in node.parts]
        fields = node.kind, parts, node.form.value, node.has_identity, node.labels, node.content
        place = None if node.obj is None else places.get(id(node.obj))
        rows.append((*fields, place))
    # Keys are matched and named by their values.
    keys = {
        numbers[key]: key.obj
        for node in nodes
        if node.form in (Form.MAPPING, Form.SET)
        for key in node.parts[:: 2 if node.form is Form.MAPPING else 1]
        if type(key) is Node and is_constant(key.obj)
    }
    return [(*row, [keys[number]] if number in keys else []) for number, row in enumerate(rows)]


def _from_rows(rows: list[tuple[Any, ...]]) -> Copy:
    nodes, places = [], {}
    for kind, parts, form, has_identity, labels, content, place, constant in rows:
        node = Node(kind, parts, Form(form), has_identity, labels, content)
        node.obj = constant[0] if constant else _NOT_CONSTANT
        nodes.append(node)
        if place:
            places[node] = place
    for node in nodes:
        node.parts = [nodes[part[0]] if type(part) is list else part for part in node.parts]
    return Copy(nodes[0], places)
