"""A fork server that is one fork of the script, made as the pool is.

Every worker comes from it, so all start with the same state, and none is forked beside the threads
that the script starts later. It is also the record of what they have: see `Witness`.
"""

from __future__ import annotations

import _thread
import contextlib
import gc
import os
import pickle
import resource
import signal
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

from safepickle.introspect import collector
from safepickle.pool import signals
from safepickle.pool.backends import multiprocess
from safepickle.pool.starting import forkserver, forkserver_client
from safepickle.pool.transport.descriptors import local_pair
from safepickle.pool.worker import life
from safepickle.script.in_step.publisher import AtFork, Publisher
from safepickle.script.in_step.worker_slots import Address

_POOLS_OWN = (signal.SIGTERM, signal.SIGCHLD)  # a worker must end on the first
_never_finalized: list[object] = []  # the script's values, which a task may unbind
_LEAST_PATIENCE, _SLOWDOWN = 30.0, 20  # for the witness, beside the time that the parent took


class ForkedServer:
    """The parent's side."""

    name = "Fork"

    def __init__(self, inheritance: life.Inheritance, publisher: Publisher, workers: int) -> None:
        self._control, far = local_pair()
        for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
            if stream is not None and not getattr(stream, "closed", False):
                getattr(stream, "flush", bool)()
        with far, signals.deferred():
            control = os.dup(far.fileno())  # the child closes `far`, as it does all of ours
            try:
                pid = forkserver.fork()
                if pid == 0:
                    _be_server(control, inheritance, publisher, workers)
            finally:
                os.close(control)
            self.close = weakref.finalize(self, forkserver_client.end_server, self._control, pid)

    def request(self, fds: list[int], is_retry: bool, kind: bytes = forkserver.WORKER) -> None:
        """On a retry, the spare server has taken over the same socket."""
        forkserver_client.send_request(self._control, kind, fds)


class Witness:
    """Asks what a slot held at the fork. A child of the server answers, since hooks must run."""

    def __init__(self, server: ForkedServer) -> None:
        self._server = server
        self._connection: Any = None
        self._answers: dict[Address, AtFork] = {}
        self._is_in_step = True  # not once an exception has cut a message short

    def ask(self, address: Address) -> Callable[[], AtFork | None]:
        """Returns a function that waits for the answer. Without one, the slot is simply sent."""
        asked = time.monotonic()
        self._talk(lambda: self._send(address))
        return lambda: self._answer(address, asked)

    def _send(self, address: Address) -> None:
        if self._connection is None:
            near, far = forkserver_client.connection_pair()
            with far:
                self._server.request([far.fileno()], False, forkserver.WITNESS)
            self._connection = near
        while self._connection.poll():  # or each might wait for the other to read
            self._receive()
        self._connection.send_bytes(pickle.dumps(address))

    def _receive(self) -> None:
        self._answers.update([pickle.loads(self._connection.recv_bytes())])

    def _answer(self, address: Address, asked: float) -> AtFork | None:
        patience = max(_LEAST_PATIENCE, _SLOWDOWN * (time.monotonic() - asked))

        def wait() -> None:
            while self._connection is not None and address not in self._answers:
                if not self._connection.poll(patience):
                    raise EOFError
                self._receive()

        self._talk(wait)
        return self._answers.pop(address, None)

    def _talk(self, step: Callable[[], None]) -> None:
        if not self._is_in_step:
            self.close()
        self._is_in_step = False
        with contextlib.suppress(EOFError, ConnectionError):  # it has died, or is stuck
            step()
            self._is_in_step = True

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection is not None:
            connection.close()


def _be_server(
    control: int,
    inheritance: life.Inheritance,
    publisher: Publisher,
    workers: int,
) -> NoReturn:
    try:
        gc.disable()  # the parent's garbage is the parent's to finalize
        _never_finalized.extend(owner.variables() for owner in publisher.owners)
        handlers = _ignore_signals()
        _release_locks()
        gc.freeze()

        def prepare() -> None:
            for number, handler in handlers.items():
                signal.signal(number, handler)
            if inheritance.collects_garbage:
                gc.enable()

        def testify(fd: int) -> None:
            assert inheritance.settings is not None
            for state in inheritance.settings.inherited:
                state.adopt()
            # Pickling a writer flushes it, which here would write the parent's bytes twice.
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
            connection = multiprocess.connection.Connection(fd)
            with contextlib.suppress(EOFError, ConnectionError):
                while True:
                    address = pickle.loads(connection.recv_bytes())
                    connection.send_bytes(pickle.dumps((address, publisher.look_at_fork(address))))

        forkserver.Loop(control, forkserver.Script(inheritance, prepare, testify, workers)).run()
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(1)


def _ignore_signals() -> dict[int, Any]:
    """The server runs none of the script's handlers. Returns those that its workers get."""
    handlers: dict[int, Any] = {n: signal.getsignal(n) for n in signal.valid_signals()}
    handlers = {number: handler for number, handler in handlers.items() if callable(handler)}
    handlers[signal.SIGINT] = signal.default_int_handler
    for number in handlers:
        signal.signal(number, signal.SIG_IGN)
    for number in _POOLS_OWN:
        signal.signal(number, signal.SIG_DFL)
        handlers.pop(number, None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    return handlers


def _release_locks() -> None:
    """Reset every lock of the process. Whoever held one will never release it here."""
    gc.unfreeze()
    locks = _thread.LockType, _thread.RLock
    for obj in collector.referrers(*locks, threading.BoundedSemaphore):
        if type(obj) in locks:
            obj._at_fork_reinit()
        elif type(obj) is threading.BoundedSemaphore:
            vars(obj)["_value"] = vars(obj)["_initial_value"]
