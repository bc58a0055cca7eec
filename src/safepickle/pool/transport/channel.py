"""Frames over a socket. Half a frame is simply kept, so a peer that dies in one blocks nobody."""

from __future__ import annotations

import collections
import errno
import socket
import struct
import sys
from typing import Any

from safepickle.pool.transport.descriptors import Descriptor
from safepickle.pool.transport.payloads import EMPTY, Payload

if sys.platform == "win32":
    from safepickle.pool.transport import windows_handles

# To a worker.
FILE, STACK_FILE, SETTINGS, START, SHARE, FORGET, TASK, STOP = range(8)
# From a worker. A task's reply has its serial for a number, and its nanoseconds for the bytes.
READY, NOT_READY, VALUE, ERROR, LOG = range(8, 13)

Frame = tuple[int, int, bytes, Payload]  # kind, a number, a few bytes, a payload

# Kind, whether a descriptor comes along, the number, and the sizes of bytes, layout and data.
_HEADER = struct.Struct("=B?QIIQ")
_HEADER_SIZE = _HEADER.size
_FD = struct.Struct("i")
_BUFFER_SIZE = 1 << 17
_NO_SIGPIPE = getattr(socket, "MSG_NOSIGNAL", 0)  # a program may have made that signal fatal
_CLOSE_ON_EXEC = getattr(socket, "MSG_CMSG_CLOEXEC", 0)
_PASSES_DESCRIPTORS = sys.platform != "win32"
_FD_SPACE = socket.CMSG_SPACE(_FD.size) if _PASSES_DESCRIPTORS else 0
_TRUNCATED = int(getattr(socket, "MSG_CTRUNC", 0))


class Channel:
    """Frames in both directions. It blocks only if its socket does."""

    def __init__(self, sock: socket.socket) -> None:
        self.socket = sock
        self.peer = 0  # on Windows, the handle of the process that is given descriptors
        self._small: list[Any] = []  # joined, so that many frames take one system call
        self._outgoing: collections.deque[tuple[Any, Descriptor | None]] = collections.deque()
        self._buffer = memoryview(bytearray(_BUFFER_SIZE))
        self._filled = 0
        self._descriptors: collections.deque[Descriptor] = collections.deque()

    def put(self, kind: int, number: int = 0, meta: bytes = b"", payload: Payload = EMPTY) -> None:
        for file in payload.files:
            self.put(FILE, 0, b"", Payload(b"", segment=file))
        data, layout, segment = payload.data, payload.layout, payload.segment
        has_segment = segment is not None
        if sys.platform == "win32" and segment is not None:  # only a file, whose number is free
            number, segment = windows_handles.give(segment, self.peer), None
        head = _HEADER.pack(kind, has_segment, number, len(meta), len(layout), len(data))
        if segment is None and len(data) < _BUFFER_SIZE:
            self._small += head, meta, layout, data
            return
        self._seal()
        self._outgoing.append((head + meta + layout, segment))
        if data:
            self._outgoing.append((data, None))

    def send(self, kind: int, number: int, meta: bytes, payload: Payload) -> None:
        """For a socket that blocks."""
        data = payload.data
        if payload.layout or len(data) >= _BUFFER_SIZE:
            self.put(kind, number, meta, payload)
            self.flush()
        else:
            head = _HEADER.pack(kind, False, number, len(meta), 0, len(data))
            self.socket.sendall(head + meta + data, _NO_SIGPIPE)

    def _seal(self) -> None:
        if self._small:
            small, self._small = self._small, []
            self._outgoing.append((b"".join(small), None))

    def flush(self) -> bool:
        """Send what the socket takes, and tell whether that was all."""
        self._seal()
        outgoing = self._outgoing
        while outgoing:
            data, segment = outgoing[0]
            try:
                if segment is None:
                    sent = self.socket.send(data, _NO_SIGPIPE)
                else:
                    rights = socket.SOL_SOCKET, socket.SCM_RIGHTS, _FD.pack(segment.fd)
                    sent = self.socket.sendmsg([data], [rights], _NO_SIGPIPE)
            except BlockingIOError:
                return False
            except OSError as error:
                if error.errno != errno.EMSGSIZE:  # how macOS says that a descriptor must wait
                    raise
                return False
            if sent == len(data):
                outgoing.popleft()
            else:
                outgoing[0] = memoryview(data)[sent:], None
        return True

    def receive(self) -> list[Frame]:
        """The frames that one read completes. Raises EOFError once the peer has gone."""
        buffer = self._buffer
        end = self._filled + self._read(buffer[self._filled :])
        frames, start, stop = [], 0, 0
        # The usual buffer is used again, so frames are cut from a copy of it.
        view: Any = buffer if len(buffer) > _BUFFER_SIZE else bytes(buffer[:end])
        while (meta_at := start + _HEADER_SIZE) <= end:
            kind, has_segment, number, meta, layout, data = _HEADER.unpack_from(view, start)
            layout_at = meta_at + meta
            data_at = layout_at + layout
            stop = data_at + data
            if stop > end:
                break
            segment = self._descriptor(number) if has_segment else None
            payload = Payload(
                view[data_at:stop], bytes(view[layout_at:data_at]) if layout else b"", segment
            )
            frames.append((kind, number, bytes(view[meta_at:layout_at]) if meta else b"", payload))
            start = stop
        if start == end and len(buffer) == _BUFFER_SIZE:
            self._filled = 0
        else:
            self._keep(start, end, max(stop - start, _BUFFER_SIZE))
        return frames

    def _descriptor(self, number: int) -> Descriptor:
        if sys.platform == "win32":
            return windows_handles.Handle(number)
        return self._descriptors.popleft()

    def _keep(self, start: int, end: int, size: int) -> None:
        """Move the unfinished frame to the front. One that is large gets a buffer of its own."""
        old = self._buffer
        if size != len(old):
            self._buffer = memoryview(bytearray(size))
        if end > start and (start or self._buffer is not old):
            self._buffer[: end - start] = old[start:end]
        self._filled = end - start

    def _read(self, into: memoryview) -> int:
        try:
            if not _PASSES_DESCRIPTORS:
                count = self.socket.recv_into(into)
            else:
                count, extras, flags, _ = self.socket.recvmsg_into(
                    [into], _FD_SPACE, _CLOSE_ON_EXEC
                )
                if extras or flags & _TRUNCATED:  # at the limit of open files, it is dropped
                    fd = _FD.unpack(extras[0][2])[0] if extras and extras[0][2] else -1
                    self._descriptors.append(Descriptor(fd))
        except ConnectionError as error:
            raise EOFError from error
        if not count:
            raise EOFError
        return count

    def close(self) -> None:
        self.socket.close()
        self._small.clear()
        self._outgoing.clear()
        self._descriptors.clear()
        self._buffer = memoryview(b"")
