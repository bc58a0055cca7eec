"""Workers that never import the user's `__main__`: forked by a server of ours, or spawned."""

from __future__ import annotations

import array
import importlib
import marshal
import os
import resource
import socket
import threading
import time
import weakref
from typing import Any

from safepickle.pool import signals
from safepickle.pool.backends import multiprocess
from safepickle.pool.starting.clean_process import identity, import_path
from safepickle.pool.starting.forkserver import PID, WORKER, Request
from safepickle.pool.starting.preloading import imported_here
from safepickle.pool.transport.descriptors import local_pair, private
from safepickle.pool.transport.sockets import Ends
from safepickle.pool.worker.parent_environment import LIMITS

# The interpreter or a preloaded library reads these as it starts, so a change needs a new server.
_READ_AT_START = (
    *("PYTHON", "LD_", "LC_", "LANG", "MALLOC_", "OMP_", "GOMP_", "OPENBLAS_", "MKL_", "BLIS_"),
    *("NUMPY_", "NPY_", "ARROW_", "PANDAS_", "SCIPY_", "SKLEARN_", "TORCH", "PYTORCH_", "CUDA_"),
)
_LONGEST_END, _TICK, _SIGNAL_TICK = 1.0, 0.0005, 0.05  # seconds
_BOOT = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = {path!a}; "
    "signal.pthread_sigmask(signal.SIG_SETMASK, ()); "
    "from safepickle.pool.starting.forkserver import {entry}; {entry}(*{fds})"
)


def _spawn(entry: str, fds: list[int]) -> int:
    executable = multiprocess.spawn.get_executable()
    boot = _BOOT.format(path=import_path(), entry=entry, fds=fds)
    command = [executable, *multiprocess.util._args_from_interpreter_flags(), "-c", boot]
    return int(multiprocess.util.spawnv_passfds(executable, command, fds))


class Server:
    """The parent's side of a clean fork server, which ends once no pool holds this."""

    name = "Server"

    def __init__(self, origin: object) -> None:
        self.origin = origin
        self._lock = threading.Lock()
        self._control: socket.socket | None = None

    def request(self, fds: list[int], is_retry: bool) -> None:
        with self._lock:
            if self._control is None or is_retry:
                self._control = self._start()
            send_request(self._control, WORKER, fds)

    def _start(self) -> socket.socket:
        if self._control is not None:
            self._control.close()
        _unreaped[:] = [pid for pid in _unreaped if not _reap(pid)]
        near, far = local_pair()
        weakref.finalize(self, near.close)
        with far:
            _unreaped.append(_spawn("serve", [far.fileno()]))
        return near


def send_request(control: socket.socket, kind: bytes, fds: list[int]) -> None:
    rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds)
    control.sendmsg([kind], [rights], getattr(socket, "MSG_NOSIGNAL", 0))


def connection_pair() -> list[Any]:
    return [private(multiprocess.connection.Connection(end.detach())) for end in local_pair()]


def end_server(control: socket.socket, pid: int) -> None:
    """A server ends once it has no worker. Wait for that a little, so that no zombie is left."""
    if control.fileno() < 0:  # this is a forked child of its owner
        return
    control.close()
    _unreaped.append(pid)
    deadline = time.monotonic() + _LONGEST_END
    while not _reap(pid) and time.monotonic() < deadline:
        time.sleep(_TICK)
    _unreaped[:] = [pid for pid in _unreaped if not _reap(pid)]


_latest = Server(None)
_unreaped: list[int] = []


def current_server() -> Server:
    """A server with all that a worker could not change for itself, as this process has it now."""
    global _latest
    environment = {k: os.environ[k] for k in os.environ if k.startswith(_READ_AT_START)}
    user = os.getuid(), os.geteuid(), os.getgid(), os.getegid(), os.getgroups()
    hard_limits = [resource.getrlimit(limit)[1] for limit in LIMITS]
    origin = os.getpid(), environment, user, os.nice(0), hard_limits
    if origin != _latest.origin:
        _latest = Server(origin)
    return _latest


def _reap(pid: int) -> bool:
    try:
        return os.waitpid(pid, os.WNOHANG)[0] == pid
    except ChildProcessError:
        return True


class _Popen(importlib.import_module("multiprocess.popen_fork").Popen):  # type: ignore[misc]
    """Starts a process, and tells it who it is over a status connection."""

    def _open_status(self, process: Any) -> Any:
        """Returns the child's end."""
        self._status, far = connection_pair()
        self.sentinel, self.finalizer = self._status.fileno(), self._status.close
        request = Request(identity(process), imported_here(), process.preloads_all, import_path())
        self._status.send_bytes(marshal.dumps(tuple(request)))
        return far


class _SpawnPopen(_Popen):
    """The worker is a fresh interpreter, and this process's own child."""

    def _launch(self, process: Any) -> None:
        with self._open_status(process) as far:
            self.pid = _spawn("be_worker", [far.fileno(), *(s.fileno() for s in process._args[0])])


class _ServerPopen(_Popen):
    """The worker is the server's child, so the server reports its exit code."""

    returncode: int | None

    def _launch(self, process: Any) -> None:
        self._poll_lock = threading.Lock()
        try:
            self._request(process, is_retry=False)
        except (EOFError, ConnectionError):  # someone has killed the server
            try:
                self._request(process, is_retry=True)
            except (EOFError, ConnectionError) as error:
                raise RuntimeError("the fork server failed; its error is on stderr") from error

    def _request(self, process: Any, is_retry: bool) -> None:
        with self._open_status(process) as far:
            process.server.request(
                [far.fileno(), *(s.fileno() for s in process._args[0]), 1, 2], is_retry
            )
        while not self._status.poll(_SIGNAL_TICK):
            signals.run_arrived()
        message = self._status.recv_bytes()
        if not message.startswith(PID):  # it is the exit code
            raise EOFError
        self.pid = int(message.removeprefix(PID))

    def poll(self, flag: int = os.WNOHANG) -> int | None:
        if self.returncode is None and not flag:
            multiprocess.connection.wait([self.sentinel])
        with self._poll_lock:  # any thread that starts a Process polls all the others
            if self.returncode is None and self._status.poll():
                try:
                    self.returncode = int(self._status.recv_bytes())
                except (EOFError, ConnectionError):  # the server went first
                    self.returncode = 255
        return self.returncode


class CleanProcess(multiprocess.process.BaseProcess):  # type: ignore[misc]
    """A worker that `server` forks, or that is spawned if there is none."""

    def __init__(self, server: Any, ends: Ends, preloads_all: bool) -> None:
        super().__init__(args=(ends,))
        self.name = self._name.replace("Clean", server.name if server else "Spawn")
        self.server, self.preloads_all = server, preloads_all

    @staticmethod
    def _Popen(process: CleanProcess) -> _Popen:
        try:
            return (_ServerPopen if process.server else _SpawnPopen)(process)
        finally:
            process.server = None  # or a finished worker would keep its server running


def _forget_in_child() -> None:
    """multiprocess does this itself only in a child of its own, and would poll these workers."""
    children = multiprocess.process._children
    children -= {child for child in children if isinstance(child, CleanProcess)}


os.register_at_fork(after_in_child=_forget_in_child)
