"""What joins the parent to one worker: a channel, tickets and a lifeline.

Each task has a serial number and a ticket, which lies in a socket that both sides can read. The
worker acknowledges a task by taking its ticket, and the parent withdraws one in the same way. The
kernel hands each to one side only, so a task that never started can go elsewhere, and none runs
twice.

The sockets may be any byte streams. On Windows they are TCP, where what was sent may arrive late
or in pieces. So a ticket is one byte, the serial's lowest, and neither side concludes anything
from a ticket that is not there yet.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Iterator
from typing import NamedTuple

from safepickle.pool.transport.channel import Channel
from safepickle.pool.transport.descriptors import private, socket_pair

_TICKET_COUNT = 256
# A ticket names one task only while no serial is much further than this past the latest reply's.
WINDOW = _TICKET_COUNT // 2
_SEND_BUFFER = 1 << 20
_LONGEST_DELAY, _TICK = 2.0, 0.0005  # seconds, for bytes that are on their way


class Ends(NamedTuple):
    """The worker's sockets."""

    channel: socket.socket
    tickets: socket.socket
    lifeline: socket.socket


class WorkerSockets:
    """The parent's side. `lifeline` becomes readable when the worker has ended.

    It keeps the worker's end of the channel open too. Windows would otherwise reset the connection
    at the worker's death, and discard the replies that had not been read.
    """

    def __init__(self) -> None:
        with contextlib.ExitStack() as opened:
            pairs = [tuple(map(opened.enter_context, socket_pair())) for _ in Ends._fields]
            opened.pop_all()
        (near, self._ticket_writer, self.lifeline), far = zip(*pairs, strict=True)
        self.ends = Ends(*far)
        for sock in (near, self.ends.channel):
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER)
        near.setblocking(False)
        self.ends.tickets.setblocking(False)
        self.channel = Channel(near)
        self.serial = 0  # the latest
        self._is_blank = False  # whether no task has that serial
        self._unissued = bytearray()

    def next_ticket(self) -> int:
        self.serial += 1
        self._is_blank = False
        self._unissued.append(self.serial % _TICKET_COUNT)
        return self.serial

    def flush(self) -> bool:
        self._issue()
        return self.channel.flush()

    def _issue(self) -> None:
        if self._unissued:
            self._ticket_writer.sendall(self._unissued)
            self._unissued.clear()

    def withdraw(self) -> set[int]:
        """The serials of the tickets that have arrived, and that the worker has not taken."""
        serials = self._serials(_take(self.ends.tickets, _TICKET_COUNT) or b"")
        if self.serial in serials:  # the worker needs a later ticket, to pass over these tasks
            self.serial -= self._is_blank
            self.next_ticket()
            self._is_blank = True
            self._issue()
        return serials

    def withdraw_all(self) -> set[int]:
        """Withdraw the tickets of a worker that has ended, waiting for those on their way."""
        self._issue()
        _end(self._ticket_writer)
        tickets = b""
        for _ in attempts():
            if (taken := _take(self.ends.tickets, _TICKET_COUNT)) == b"":
                break
            tickets += taken or b""
        return self._serials(tickets)

    def _serials(self, tickets: bytes) -> set[int]:
        return {self.serial - (self.serial - ticket) % _TICKET_COUNT for ticket in tickets}

    def end_replies(self) -> None:
        """Put the channel's end behind the replies that the worker has sent."""
        _end(self.ends.channel)

    def close(self) -> None:
        self.channel.close()
        for sock in (self._ticket_writer, self.lifeline, *self.ends):
            sock.close()


def attempts() -> Iterator[None]:
    """Turns of a loop that waits for bytes which have been sent."""
    deadline = time.monotonic() + _LONGEST_DELAY
    yield
    while time.monotonic() < deadline:
        time.sleep(_TICK)
        yield


def _take(sock: socket.socket, count: int) -> bytes | None:
    """None if nothing has arrived, and no bytes at the stream's end."""
    try:
        return sock.recv(count)
    except BlockingIOError:
        return None
    except ConnectionError:
        return b""


def _end(sock: socket.socket) -> None:
    with contextlib.suppress(OSError):  # it has ended already
        sock.shutdown(socket.SHUT_WR)


class Tickets:
    """The worker's side of the tickets."""

    def __init__(self, sock: socket.socket) -> None:
        sock.setblocking(False)
        self._socket = sock
        self._held = 0

    def claim(self, serial: int) -> bool:
        """False if the task was withdrawn, as a later ticket shows. That is kept for its task."""
        while self._held < serial:
            ticket = _take(self._socket, 1)
            if ticket is None:  # one is always on its way
                time.sleep(_TICK)
            elif not ticket:
                raise EOFError
            else:
                self._held += (ticket[0] - self._held) % _TICKET_COUNT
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
