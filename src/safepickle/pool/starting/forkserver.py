"""A fork server's loop. The clean one is a fresh interpreter that runs none of the user's code.

multiprocess's own is one per program, imports `__main__`, and fixes its preloads at its start.
`forked_server` starts the other kind.
"""

from __future__ import annotations

import atexit
import contextlib
import gc
import marshal
import os
import signal
import socket
import sys
import traceback
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from safepickle.pool.backends import LIBRARIES, multiprocess
from safepickle.pool.starting import clean_process
from safepickle.pool.starting.preloading import Preloader
from safepickle.pool.transport.descriptors import keep_in_child, local_pair, private
from safepickle.pool.transport.sockets import Ends
from safepickle.pool.worker import life as worker
from safepickle.pool.worker import native_threads

WORKER, WITNESS = b".", b"?"  # what a request asks for
PID = b"pid "  # marks the first message of a status connection. The exit code follows
_Connection = multiprocess.connection.Connection
_STREAMS = (1, 2)


class Request(NamedTuple):
    """Comes over a status connection, which then carries the worker's pid and its exit code."""

    identity: dict[str, Any]  # the attributes of its Process
    preload: list[str]  # the libraries that the parent has imported
    preloads_all: bool  # or else only those that a worker has used
    path: list[str]


class Script(NamedTuple):
    """What a server has if it is a fork of the script."""

    inheritance: worker.Inheritance
    prepare: Callable[[], None]  # for each worker
    testify: Callable[[int], None]  # the life of a witness, given its connection
    workers: int


def serve(control_fd: int) -> None:
    Loop(control_fd, None).run()


class Loop:
    """Forks a child for each request."""

    def __init__(self, control_fd: int, script: Script | None) -> None:
        self._control = private(socket.socket(fileno=control_fd))
        self._control.setblocking(True)
        self._script = script
        self._preloader = Preloader()
        self._statuses: dict[int, Any] = {}
        self._helpers: list[int] = []  # the pids of the children that are no workers
        self._forks = 0

    def run(self) -> NoReturn:
        """Until the parent has closed the control socket, and every worker has ended."""
        woken, waker = local_pair()
        waker.setblocking(False)
        signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        multiprocess.util._close_stdin()
        watched = [self._control, woken]
        while self._control in watched or self._statuses:
            for ready in multiprocess.connection.wait(watched):
                if ready is woken:
                    woken.recv(4096)
                    self._report_exits()
                    continue
                kind, fds, *_ = socket.recv_fds(self._control, 1, 16)
                if not kind:
                    watched.remove(self._control)
                elif fds:
                    self._answer(kind, fds)
        for pid in self._helpers:
            os.kill(pid, signal.SIGKILL)
        for pid in self._helpers:
            os.waitpid(pid, 0)
        os._exit(0)  # it has nothing of its own to save

    def _report_exits(self) -> None:
        self._helpers = [pid for pid in self._helpers if not os.waitpid(pid, os.WNOHANG)[0]]
        for pid in list(self._statuses):
            ended, code = os.waitpid(pid, os.WNOHANG)
            if ended:
                with self._statuses.pop(pid) as status, contextlib.suppress(ConnectionError):
                    status.send_bytes(b"%d" % os.waitstatus_to_exitcode(code))

    def _answer(self, kind: bytes, fds: list[int]) -> None:
        script = self._script
        if script is not None and kind == WITNESS:
            self._helpers.append(_start_child(lambda: script.testify(fds[0])))
            os.close(fds[0])
            return
        self._fork_worker(_Connection(fds[0]), fds[1:])
        self._forks += 1  # the spare comes after the first workers, so as not to delay them
        if script is not None and self._forks == script.workers:
            self._fork_spare()

    def _fork_spare(self) -> None:
        """A twin that takes over if this process is killed: nothing else has the script's state."""
        self._alive, watcher = local_pair()

        def stand_by() -> None:
            watcher.recv(1)
            watcher.close()
            self._statuses, self._helpers = {}, []
            self._fork_spare()
            self.run()

        with keep_in_child((self._control, watcher)):
            self._helpers.append(_start_child(stand_by))
        watcher.close()

    def _fork_worker(self, status: Any, fds: list[int]) -> None:
        """`fds` are the worker's ends, and the parent's output streams."""
        with contextlib.suppress(EOFError, ConnectionError):  # the parent gave up, as on Ctrl-C
            request = _read_request(status)
            inheritance = self._script.inheritance if self._script else self._preload(request)
            pid = _start_child(lambda: self._be_worker(request, status, fds, inheritance))
            self._statuses[pid] = private(status)
        for fd in fds:
            os.close(fd)

    def _preload(self, request: Request) -> worker.Inheritance:
        sys.path[:] = request.path
        self._preloader.load(request.preload, request.preloads_all)
        thread_pools = native_threads.find_thread_pools()
        gc.freeze()  # or each worker's collector would copy the pages that it visits
        return worker.Inheritance(thread_pools=thread_pools)

    def _be_worker(
        self, request: Request, status: Any, fds: list[int], inheritance: worker.Inheritance
    ) -> int:
        # Not from the server, which may be killed just now, and leave the parent waiting.
        status.send_bytes(PID + b"%d" % os.getpid())
        self._script.prepare() if self._script else self._preloader.report_imports()
        for stream, fd in zip(_STREAMS, fds[len(Ends._fields) :], strict=True):
            os.dup2(fd, stream)
            os.close(fd)
        atexit._clear()
        code = _live(request, status, fds[: len(Ends._fields)], inheritance)
        atexit._run_exitfuncs()
        multiprocess.util._flush_std_streams()
        return code


def fork() -> int:
    """As `os.fork`, for a caller that has seen to the threads. The child keeps the trackers."""
    trackers: Any = (
        sys.modules.get(f"{library.__name__}.resource_tracker") for library in LIBRARIES
    )
    intents = [tracker._fork_intent for tracker in trackers if hasattr(tracker, "_fork_intent")]
    for intent in intents:  # with a tracker of its own, a child would unlink shared memory
        intent.preserve_fd = True
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return os.fork()
    finally:
        for intent in intents:
            intent.preserve_fd = False


def _start_child(life: Callable[[], int | None]) -> int:
    """Returns the pid of a child that ends with its `life`."""
    if pid := fork():
        return pid
    code = 1
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        code = life() or 0
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def _read_request(status: Any) -> Request:
    return Request(*marshal.loads(status.recv_bytes()))


def be_worker(status_fd: int, *fds: int) -> None:
    """For spawn, where the fresh interpreter is the worker itself."""
    status = _Connection(status_fd)
    sys.exit(_live(_read_request(status), status, list(fds), worker.Inheritance()))


def _live(request: Request, status: Any, fds: list[int], inheritance: worker.Inheritance) -> int:
    # The worker holds its status connection too, so it does not look dead if only the server is.
    os.set_inheritable(private(status).fileno(), False)
    ends = Ends(*(socket.socket(fileno=fd) for fd in fds))
    return clean_process.live(request.identity, ends, ends.lifeline.fileno(), inheritance)
