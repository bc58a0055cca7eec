"""What joins the parent to one worker: a channel, tickets and a lifeline.

Each task has a ticket, which lies in a socket that both sides can read. The worker acknowledges a
task by taking its ticket, and the parent withdraws one in the same way. The kernel hands each to
one side only, so a task that never started can go elsewhere, and none runs twice.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import struct
import sys
import threading
from typing import NamedTuple

from safepickle.pool.channel import Channel
from safepickle.pool.descriptors import private, socket_pair

_TICKET = struct.Struct("=Q")
_SEND_BUFFER = 1 << 20


class Ends(NamedTuple):
    """The worker's sockets."""

    channel: socket.socket
    tickets: socket.socket
    lifeline: socket.socket


class WorkerSockets:
    """The parent's side."""

    def __init__(self) -> None:
        with contextlib.ExitStack() as opened:
            pairs = [tuple(map(opened.enter_context, socket_pair())) for _ in Ends._fields]
            opened.pop_all()
        (near, self._ticket_writer, self._lifeline), far = zip(*pairs, strict=True)
        self.ends = Ends(*far)
        for sock in (near, self.ends.channel):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
        near.setblocking(False)
        self.ends.tickets.setblocking(False)
        self.channel = Channel(near)
        self._serial = 0
        self._unissued = b""

    def close_far_ends(self) -> None:
        self.ends.channel.close()
        self.ends.lifeline.close()

    def next_ticket(self) -> int:
        self._serial += 1
        self._unissued += _TICKET.pack(self._serial)
        return self._serial

    def flush(self) -> bool:
        if self._unissued:  # first, or the worker would take its task for withdrawn
            self._ticket_writer.sendall(self._unissued)
            self._unissued = b""
        return self.channel.flush()

    def withdraw(self) -> int:
        """Take back the tasks that have not started, which are the latest, and count them."""
        try:
            return len(self.ends.tickets.recv(1 << 16)) // _TICKET.size
        except BlockingIOError:
            return 0

    def close(self) -> None:
        self.channel.close()
        for sock in (self._ticket_writer, self._lifeline, *self.ends):
            sock.close()


class Tickets:
    """The worker's side of the tickets."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self._socket = sock
        self._held = 0

    def claim(self, serial: int) -> bool:
        """False if the task was withdrawn. The ticket found then is kept for a task to come."""
        if self._held < serial:
            try:
                ticket = self._socket.recv(_TICKET.size)
            except BlockingIOError:
                return False
            self._held = _TICKET.unpack(ticket)[0] if ticket else 0
        return self._held == serial


def take_over(ends: Ends) -> None:
    """In a new worker: keep the sockets from its children, and end when the parent does."""
    for sock in ends:
        private(sock).set_inheritable(False)
    ends.channel.setblocking(True)
    ends.lifeline.setblocking(True)
    if sys.platform == "linux":
        _have_kernel_kill(ends.lifeline)
    else:
        threading.Thread(target=_exit_at_end, args=(ends.lifeline,), daemon=True).start()


def _have_kernel_kill(lifeline: socket.socket) -> None:
    """The only event on a lifeline is its end. This needs no thread, and so no GIL."""
    import fcntl

    fcntl.fcntl(lifeline, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):  # raised unless the parent has gone already
        _exit_at_end(lifeline)


def _exit_at_end(lifeline: socket.socket) -> None:
    with contextlib.suppress(ConnectionError):
        lifeline.recv(1)
    os._exit(1)
