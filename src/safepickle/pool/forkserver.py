"""The fork server: a fresh interpreter that runs none of the user's code, and forks workers.

multiprocess's own is one per program, imports `__main__`, and fixes its preloads at its start.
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
from typing import Any, NamedTuple, NoReturn

from safepickle.pool import clean_process, worker_setup
from safepickle.pool.descriptors import private
from safepickle.pool.libraries import multiprocess
from safepickle.pool.preloading import Preloader
from safepickle.pool.sockets import Ends

_Connection = multiprocess.connection.Connection
_STREAMS = (1, 2)


class Request(NamedTuple):
    """Comes over a status connection, which then carries the worker's pid and its exit code."""

    identity: dict[str, Any]  # the attributes of its Process
    preload: list[str]  # the libraries that the parent has imported
    preloads_all: bool  # or else only those that a worker has used
    path: list[str]


def serve(control_fd: int) -> None:
    """Until the parent has closed the control socket, and every worker has ended."""
    control = private(socket.socket(fileno=control_fd))
    woken, waker = map(private, socket.socketpair())
    waker.setblocking(False)
    signal.set_wakeup_fd(waker.fileno(), warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    multiprocess.util._close_stdin()
    statuses: dict[int, Any] = {}
    watched, preloader = [control, woken], Preloader()
    while control in watched or statuses:
        for ready in multiprocess.connection.wait(watched):
            if ready is woken:
                woken.recv(4096)
                _report_exits(statuses)
            elif fds := socket.recv_fds(control, 1, 16)[1]:
                _fork_worker(fds, statuses, preloader)
            else:
                watched.remove(control)
    os._exit(0)  # the libraries that it preloaded have nothing to save


def _report_exits(statuses: dict[int, Any]) -> None:
    for pid in list(statuses):
        ended, code = os.waitpid(pid, os.WNOHANG)
        if ended:
            with statuses.pop(pid) as status, contextlib.suppress(ConnectionError):
                status.send_bytes(b"%d" % os.waitstatus_to_exitcode(code))


def _fork_worker(fds: list[int], statuses: dict[int, Any], preloader: Preloader) -> None:
    """`fds` are the status connection, the worker's ends, and the parent's output streams."""
    status, passed = _Connection(fds[0]), fds[1:]
    with contextlib.suppress(EOFError, ConnectionError):  # the parent gave up, as on Ctrl-C
        request = _read_request(status)
        sys.path[:] = request.path
        preloader.load(request.preload, request.preloads_all)
        thread_pools = worker_setup.find_thread_pools()
        gc.freeze()  # or each worker's collector would copy the pages that it visits
        pid = os.fork()
        if pid == 0:
            preloader.report_imports()
            _in_forked_worker(request, status, passed, thread_pools)
        statuses[pid] = private(status)
        status.send_bytes(b"%d" % pid)
    for fd in passed:
        os.close(fd)


def _read_request(status: Any) -> Request:
    return Request(*marshal.loads(status.recv_bytes()))


def _in_forked_worker(request: Request, status: Any, fds: list[int], thread_pools: Any) -> NoReturn:
    code = 1
    try:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        for stream, fd in zip(_STREAMS, fds[len(Ends._fields) :], strict=True):
            os.dup2(fd, stream)
            os.close(fd)
        atexit._clear()
        code = _live(request, status, fds[: len(Ends._fields)], thread_pools)
        atexit._run_exitfuncs()
        multiprocess.util._flush_std_streams()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(code)


def be_worker(status_fd: int, *fds: int) -> None:
    """For spawn, where the fresh interpreter is the worker itself."""
    status = _Connection(status_fd)
    sys.exit(_live(_read_request(status), status, list(fds), None))


def _live(request: Request, status: Any, fds: list[int], thread_pools: Any) -> int:
    # The worker holds its status connection too, so it does not look dead if only the server is.
    os.set_inheritable(private(status).fileno(), False)
    ends = Ends(*(socket.socket(fileno=fd) for fd in fds))
    return clean_process.live(request.identity, ends, ends.lifeline.fileno(), thread_pools)
