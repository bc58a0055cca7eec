"""Processes that never import the user's `__main__`: forked by our server, or spawned."""

from __future__ import annotations

import array
import atexit
import importlib
import marshal
import os
import socket
import sys
import threading
from typing import Any

from safepickle.pool.descriptors import private, socket_pair
from safepickle.pool.forkserver import Request
from safepickle.pool.libraries import multiprocess

# Slow to import, and known to survive a fork. The server loads those that the parent has loaded.
_PRELOADED = ("numpy", "numpy.random", "pyarrow", "pandas", "scipy", "sklearn", "torch")
# The interpreter or those libraries read these as they start, so a change calls for a new server.
_READ_AT_START = (
    *("PYTHON", "LD_", "LC_", "LANG", "MALLOC_", "OMP_", "GOMP_", "OPENBLAS_", "MKL_", "BLIS_"),
    *("NUMPY_", "NPY_", "ARROW_", "PANDAS_", "SCIPY_", "SKLEARN_", "TORCH", "PYTORCH_", "CUDA_"),
)
_BOOT = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = {path!a}; "
    "from safepickle.pool.forkserver import {entry}; {entry}(*{fds})"
)


def _import_path() -> list[str]:
    return [entry for entry in sys.path if type(entry) is str]


def _spawn(entry: str, fds: list[int]) -> int:
    executable = multiprocess.spawn.get_executable()
    boot = _BOOT.format(path=_import_path(), entry=entry, fds=fds)
    command = [executable, *multiprocess.util._args_from_interpreter_flags(), "-c", boot]
    return int(multiprocess.util.spawnv_passfds(executable, command, fds))


class _Server:
    """The parent's side of the fork server. A server ends once its control socket is closed."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._control: socket.socket | None = None
        self._environment: dict[str, str] = {}
        self._unreaped: list[int] = []

    def request(self, fds: list[int], is_retry: bool) -> None:
        environment = {k: os.environ[k] for k in os.environ if k.startswith(_READ_AT_START)}
        with self._lock:
            if self._control is None or is_retry or environment != self._environment:
                self._control = self._restart()
                self._environment = environment
            rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, array.array("i", fds)
            self._control.sendmsg([b"."], [rights], getattr(socket, "MSG_NOSIGNAL", 0))

    def _restart(self) -> socket.socket:
        self.close()
        self._unreaped = [pid for pid in self._unreaped if not _reap(pid)]
        near, far = socket_pair()
        with far:
            far.setblocking(True)
            self._unreaped.append(_spawn("serve", [far.fileno()]))
        return near

    def close(self) -> None:
        if self._control is not None:
            self._control.close()
            self._control = None


def _reap(pid: int) -> bool:
    try:
        return os.waitpid(pid, os.WNOHANG)[0] == pid
    except ChildProcessError:
        return True


_server = _Server()
atexit.register(_server.close)
os.register_at_fork(after_in_child=lambda: _Server.__init__(_server))


class _Popen(importlib.import_module("multiprocess.popen_fork").Popen):  # type: ignore[misc]
    def _open_status(self, process: Any) -> Any:
        """Returns the child's end."""
        self._status, far = map(private, multiprocess.connection.Pipe())
        self.sentinel, self.finalizer = self._status.fileno(), self._status.close
        names = "_name", "_identity", "_parent_pid", "_parent_name"
        identity = {name: getattr(process, name) for name in names}
        preload = [name for name in _PRELOADED if name in sys.modules]
        self._status.send_bytes(marshal.dumps(tuple(Request(identity, preload, _import_path()))))
        return far


class _SpawnPopen(_Popen):
    def _launch(self, process: Any) -> None:
        with self._open_status(process) as far:
            self.pid = _spawn("be_worker", [far.fileno(), *(s.fileno() for s in process._args[0])])


class _ServerPopen(_Popen):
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
            _server.request([far.fileno(), *(s.fileno() for s in process._args[0]), 1, 2], is_retry)
        self.pid = int(self._status.recv_bytes())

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


class ServerProcess(multiprocess.process.BaseProcess):  # type: ignore[misc]
    _Popen = _ServerPopen


class SpawnProcess(multiprocess.process.BaseProcess):  # type: ignore[misc]
    _Popen = _SpawnPopen
