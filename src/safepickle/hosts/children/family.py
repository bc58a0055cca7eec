"""The processes that a message may be for, and which of the script's names each one has."""

from __future__ import annotations

import builtins
import copy
import os
import sys
import threading
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

from safepickle.hosts.children import needs
from safepickle.imports import lazy_module

if TYPE_CHECKING:
    from safepickle.introspect import statements
else:
    statements = lazy_module("introspect.statements")

# The functions that the standard pools' workers run. Each takes its queue of tasks first, and its
# initializer third.
_WORKER_LOOPS = {
    ("multiprocessing.pool", "worker"),
    ("multiprocess.pool", "worker"),
    ("concurrent.futures.process", "_process_worker"),
}


class Receiver:
    """A process that starts now, by this method. It keeps nothing of the script alive."""

    def __init__(self, library: str, method: str, initializer: object = None) -> None:
        self.method = method
        variables = needs.script_globals(library)
        self._addresses = {k: id(v) for k, v in variables.copy().items()} if self.is_forked else {}
        self._script = None if self.is_forked else _script_path()
        self.sets, self._read_by_initializer = needs.assigned_by(initializer)
        self.tasks: weakref.ref[Any] | None = None  # the queue of a pool's worker

    @property
    def is_forked(self) -> bool:
        return self.method == "fork"

    @property
    def is_certain(self) -> bool:
        """Whether it is known what the process lacks. A script that runs again may bind more."""
        return self._script is None

    def before_initializer(self) -> Receiver:
        """This process as it loads its initializer, which may read a global before it sets it."""
        earlier = copy.copy(self)
        earlier.sets = self.sets - self._read_by_initializer
        return earlier

    def has(self, name: str) -> bool:
        """Whether its code finds something under this name, be that a builtin."""
        return name in self.sets or name in vars(builtins) or self._starts_with(name)

    def has_its_own(self, name: str, value: object) -> bool:
        """Whether it has what stands for a value that cannot be copied."""
        if self.is_forked and name not in self.sets:
            return self._addresses.get(name) == id(value)
        return name in self.sets or self._starts_with(name)

    def _starts_with(self, name: str) -> bool:
        if self._script is None:
            return name in self._addresses
        return name in statements.names_bound(self._script)


def _script_path() -> str | None:
    """The file that a spawned child runs again, by the rules of `multiprocessing.spawn`."""
    variables = vars(sys.modules["__main__"])
    name = getattr(variables.get("__spec__"), "name", None)
    path = variables.get("__file__")
    if not isinstance(path, str) or (name and name.rpartition(".")[2] == "__main__"):
        return None
    return None if not name and os.path.basename(path).partition(".")[0] == "ipython" else path


class Route(NamedTuple):
    """Where one message is going. The tasks of one `job` share an edition of the globals."""

    receivers: list[Receiver]
    is_task: bool = False
    is_start: bool = False  # it is the Process itself
    job: object = None


# The children that were started under the patch. It is replaced, and never changed in place.
children: list[weakref.ref[Any]] = []
_receivers: dict[int, Receiver] = {}  # by the id of the Process, for as long as that lives
has_parent = False
_lock = threading.Lock()


def is_pool_worker(process: Any) -> bool:
    target = getattr(process, "_target", None)
    name = getattr(target, "__module__", None), getattr(target, "__name__", None)
    return name in _WORKER_LOOPS and len(process._args) > 3


def note_start(process: Any, library: str, method: str) -> None:
    global children
    is_worker = is_pool_worker(process)
    receiver = Receiver(library, method, process._args[2] if is_worker else None)
    if is_worker:
        receiver.tasks = weakref.ref(process._args[0])
    with _lock:
        _receivers[id(process)] = receiver
        weakref.finalize(process, _receivers.pop, id(process), None).atexit = False
        children = [*(child for child in children if _is_running(child())), weakref.ref(process)]


def _is_running(process: Any) -> bool:
    """As far as is known. To poll here would race with the thread that waits for the process."""
    if process is None or process._closed:
        return False
    return getattr(process._popen, "returncode", None) is None


def route_of(message: object) -> Route:
    """A pool's tasks are pickled by a thread of that pool's, which so tells whom they are for."""
    if id(message) in _receivers and getattr(message, "_popen", None) is None:
        return Route([_receivers[id(message)].before_initializer()], is_task=True, is_start=True)
    thread = threading.current_thread()
    target = getattr(thread, "_target", None)
    if getattr(target, "__qualname__", None) == "Pool._handle_tasks" and type(message) is tuple:
        *_, workers, jobs = thread._args  # type: ignore[attr-defined]
        return Route(receivers_among(workers), is_task=True, job=jobs.get(message[0]))
    running = receivers_among([child() for child in children])
    if type(message).__name__ != "_CallItem":
        return Route(running)
    fed = [r for r in running if r.tasks and getattr(r.tasks(), "_thread", None) is thread]
    return Route(fed, is_task=True)


def receivers_among(processes: list[Any]) -> list[Receiver]:
    found = (_receivers.get(id(process)) for process in list(processes) if _is_running(process))
    return [receiver for receiver in found if receiver]


def only_sends_up() -> bool:
    """Whether every message of this process goes to one that it did not start."""
    return has_parent and not any(_is_running(child()) for child in children)


def arrive() -> None:
    """In a new child, which has no children yet."""
    global children, has_parent, _lock
    children, has_parent, _lock = [], True, threading.Lock()
    _receivers.clear()
