"""Workers on Windows that never import the user's `__main__`."""

from __future__ import annotations

import importlib
import marshal
import os
import socket
import subprocess
import sys
from typing import Any

from safepickle.pool.backends import multiprocess
from safepickle.pool.starting import clean_process
from safepickle.pool.transport.sockets import Ends
from safepickle.pool.worker import life

assert sys.platform == "win32"

import _winapi  # noqa: E402

_BOOT = (
    "import marshal, signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); "
    "sys.path[:], *request = marshal.loads(sys.stdin.buffer.read()); "
    "from safepickle.pool.starting.windows_process import be_worker; be_worker(*request)"
)


def be_worker(identity: dict[str, Any], shared_sockets: list[bytes]) -> None:
    ends = Ends(*map(socket.fromshare, shared_sockets))
    parent = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, identity["_parent_pid"])
    sys.exit(clean_process.live(identity, ends, parent, life.Inheritance()))


class _Popen(importlib.import_module("multiprocess.popen_spawn_win32").Popen):  # type: ignore[misc]
    """Starts an interpreter, and tells it who it is on its standard input."""

    def __init__(self, process: Any) -> None:
        executable, environment = multiprocess.spawn.get_executable(), None
        if executable == sys.executable != sys._base_executable:  # type: ignore[attr-defined]
            # A virtual environment's python.exe only starts the real one, under another pid.
            environment = {**os.environ, "__PYVENV_LAUNCHER__": executable}
            executable = sys._base_executable  # type: ignore[attr-defined]
        command = [executable, *multiprocess.util._args_from_interpreter_flags(), "-c", _BOOT]
        child: Any = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment)
        self.pid, self.returncode = child.pid, None
        self.sentinel = self._handle = int(child._handle)
        self.finalizer = child.poll  # this keeps `child`, which closes the handle when dropped
        with child.stdin:  # if this fails, the child reads nothing and ends
            shared = [end.share(child.pid) for end in process._args[0]]
            request = clean_process.import_path(), clean_process.identity(process), shared
            child.stdin.write(marshal.dumps(request))


class SpawnProcess(multiprocess.process.BaseProcess):  # type: ignore[misc]
    """A worker that is a fresh interpreter."""

    _Popen = _Popen

    def __init__(self, ends: Ends) -> None:
        super().__init__(args=(ends,))
