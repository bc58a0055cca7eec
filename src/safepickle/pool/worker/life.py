"""A worker's life: set itself up, run the initializer, then one task at a time."""

from __future__ import annotations

import collections
import copyreg
import marshal
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from safepickle.dumping.driver import dump_chunks
from safepickle.errors import UnpicklableError, rerooted
from safepickle.pool import log_forwarding
from safepickle.pool.errors import UnpicklableResultError
from safepickle.pool.parent.encoder import context_for_globals
from safepickle.pool.policy import Policy
from safepickle.pool.starting import open_files
from safepickle.pool.transport import channel as kinds
from safepickle.pool.transport import payloads, tasks
from safepickle.pool.transport.channel import Channel, Frame
from safepickle.pool.transport.descriptors import Descriptor
from safepickle.pool.transport.packer import Packer
from safepickle.pool.transport.payloads import EMPTY, Payload, is_tiny, pack_call, pack_plain
from safepickle.pool.transport.remote_errors import RemoteError
from safepickle.pool.transport.shared_objects import Handles
from safepickle.pool.transport.sockets import Ends, Tickets, take_over
from safepickle.pool.worker import daemons, native_threads, run_settings, stacks
from safepickle.pool.worker.parent_environment import enter_other_library
from safepickle.registry import Entry, default_registry
from safepickle.script.in_step.destinations import FromWorker
from safepickle.script.in_step.generators import GlobalSeeds
from safepickle.script.in_step.owners import Owners
from safepickle.script.in_step.subscriber import Subscriber

_QUICKER_THAN_OPEN = 10_000  # nanoseconds: such a task has opened no file


class ParentState(Protocol):
    """Something that the parent noted of itself when the pool was made."""

    def adopt(self) -> None: ...


class Settings(NamedTuple):
    """What every worker of a pool is told at its start."""

    policy: Policy
    starter: str  # the library whose Process this is
    is_forked: bool
    has_log_handlers: bool
    inherited: list[ParentState]
    seeds: GlobalSeeds | None
    may_share_memory: bool


class Start(NamedTuple):
    """The user's code that a worker starts with."""

    initializer: Callable[..., object] | None
    initargs: tuple[object, ...]
    reducers: Sequence[Entry] = ()
    copyreg_entries: Sequence[tuple[type, Any]] = ()


class Inheritance(NamedTuple):
    """What a forked worker is spared from unpickling or finding."""

    settings: Settings | None = None
    start: Start | None = None
    thread_pools: Any = None
    owners: Owners | None = None
    collects_garbage: bool = True


def run(ends: Ends, inheritance: Inheritance) -> None:
    take_over(ends)
    # Ctrl-C is for the parent to act on. Unlike SIG_IGN, a handler is not passed to subprocesses.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, _ignore)
    worker = _Worker(ends, inheritance)
    try:
        worker.serve()
    except (EOFError, ConnectionError):  # the parent has gone
        return
    finally:
        worker.finish()


def _ignore(number: int, frame: object) -> None: ...


class _Worker:
    """The state of this process, as a worker."""

    def __init__(self, ends: Ends, inheritance: Inheritance) -> None:
        self._pid = os.getpid()
        self._inheritance = inheritance
        self._channel = Channel(ends.channel)
        self._tickets = Tickets(ends.tickets)
        self._unsent: collections.deque[tuple[int, int, bytes, Payload]] = collections.deque()
        self._send_lock = threading.RLock()
        self._is_sending = False
        self._shared: dict[int, Payload] = {}
        self._loaded: dict[int, Any] = {}  # the functions and the orders among those
        self._number = self._next_descriptor = 0
        self._policy = Policy()
        self._levels: log_forwarding.Levels = (
            log_forwarding.levels() if inheritance.settings else {}
        )
        self._levels_serial = 0
        self._meta = b""
        self._mode = self._function_serial = 0
        self._settings_payload = EMPTY
        self._other_library: Any = None

    def serve(self) -> None:
        for kind, number, meta, payload in self._frames():
            if kind == kinds.TASK:
                if self._tickets.claim(number):
                    self._run_task(number, meta, payload)
            elif kind == kinds.SHARE:
                self._shared[number] = payload
            elif kind == kinds.FORGET:
                del self._shared[number]
                self._loaded.pop(number, None)
                self._globals.forget(number)
            elif kind == kinds.STACK_FILE and payload.segment:
                stacks.listen(payload.segment.open_again())
            elif kind == kinds.SETTINGS:
                self._settings_payload, self._number = payload, number
            elif kind == kinds.STOP or not self._start(meta, payload):
                return
            del payload  # or it would hold its shared memory while this waits

    def _frames(self) -> Iterator[Frame]:
        """Each frame, with the files that came ahead of it."""
        files: list[Descriptor] = []
        while True:
            frames = self._channel.receive()
            frames.reverse()
            while frames:
                if frames[-1][0] == kinds.FILE:
                    files += filter(None, [frames.pop()[3].segment])
                    continue
                if files:
                    frames[-1][3].files, files = tuple(files), []
                yield frames.pop()

    def finish(self) -> None:
        """A Process does this only for its own library. It flushes what was put on queues."""
        if self._other_library is not None:
            self._other_library.util._exit_function()

    def _start(self, meta: bytes, payload: Payload) -> bool:
        try:
            self._adopt(self._inheritance.settings or self._settings_payload.load())
            self._settings_payload = EMPTY  # or its files would stay open
            owners = self._inheritance.owners
            self._globals = Subscriber(self._number, context_for_globals, self._load, owners)
            self._apply_header(meta)
            self._initialize(self._inheritance.start or payload.load(may_map=True))
        except BaseException as error:
            self._send(kinds.NOT_READY, self._pack_error(error))
            return False
        self._send(kinds.READY, EMPTY)
        return True

    def _adopt(self, settings: Settings) -> None:
        policy = self._policy = settings.policy
        payloads.may_share_memory, daemons.is_pool_worker = settings.may_share_memory, True
        for state in settings.inherited:
            state.adopt()
        self._other_library = enter_other_library(
            settings.starter, settings.is_forked, policy.workers_are_daemons
        )
        if policy.tunes_libraries:
            thread_pools = self._inheritance.thread_pools
            if thread_pools is None:
                thread_pools = native_threads.find_thread_pools()
            native_threads.cap_threads(policy.workers, thread_pools, settings.is_forked)
        if settings.seeds is not None:
            settings.seeds.adopt(self._number)
        if not policy.leaves_ctrl_c_to_parent and signal.getsignal(signal.SIGINT) is _ignore:
            signal.signal(signal.SIGINT, signal.default_int_handler)
        if policy.forwards_logs:
            log_forwarding.forward(self._send_record, settings.is_forked, settings.has_log_handlers)

    def _initialize(self, start: Start) -> None:
        for entry in start.reducers:
            default_registry.register(**entry._asdict())
        copyreg.dispatch_table.update(start.copyreg_entries)
        if self._policy.host is not None:
            self._policy.host.initialize(start.initializer, start.initargs)
        elif start.initializer is not None:
            self._globals.initialize(start.initializer, start.initargs)
            open_files.note_writers()

    def _packer(self) -> Packer:
        return Packer(FromWorker(self._globals.parents_classes), Handles())

    def _dump_error(self, error: object) -> bytes:
        if (host := self._policy.host) is not None:
            return pack_call(host.loads, host.dump_result(error)).data  # type: ignore[no-any-return]
        return b"".join(map(payloads.flat, dump_chunks(error, self._packer().context)))

    def _remote(self, error: BaseException) -> tuple[bytes, str]:
        return tuple(RemoteError.of(error, self._dump_error))  # type: ignore[return-value]

    def _apply_header(self, meta: bytes) -> None:
        self._meta = b""  # if this fails, the next task tries again
        self._mode, self._function_serial, levels, orders = marshal.loads(meta)
        if levels != self._levels_serial and self._policy.forwards_logs:
            old, self._levels = self._levels, self._shared[levels].load()
            self._levels_serial = levels
            log_forwarding.follow_levels(old, self._levels)
        if orders:
            module_count = len(sys.modules)
            self._globals.follow(self._load_once(orders))
            if len(sys.modules) != module_count:
                open_files.note_writers()
        self._meta = meta

    def _run_task(self, serial: int, meta: bytes, payload: Payload) -> None:
        started = time.perf_counter_ns()
        try:
            run_settings.catch_up()
            if meta != self._meta:
                self._apply_header(meta)
            kind, reply = kinds.VALUE, self._pack_value(self._outcome_of(payload, started))
        except BaseException as error:
            kind, reply = kinds.ERROR, self._pack_error(error)
        self._send(kind, reply, serial, (time.perf_counter_ns() - started).to_bytes(8, "little"))
        if self._policy.host is not None:
            self._policy.host.end_task()

    def _outcome_of(self, payload: Payload, started: int) -> Any:
        try:
            return self._compute(payload.load(may_map=True))
        finally:
            if self._policy.host is None:
                self._flush_files(started)

    def _flush_files(self, started: int) -> None:
        if time.perf_counter_ns() - started > _QUICKER_THAN_OPEN:
            earlier, self._next_descriptor = self._next_descriptor, open_files.next_descriptor()
            if earlier != self._next_descriptor:
                open_files.note_writers()
        open_files.flush()

    def _compute(self, content: Any) -> Any:
        mode = self._mode
        if mode == tasks.CALL:
            func, args, kwargs = content
            return func(*args, **kwargs)
        func, content = (
            content if self._policy.host else (self._load_once(self._function_serial), content)
        )
        if mode == tasks.ONE:
            return func(content)
        if mode == tasks.MAP:
            return [func(item) for item in content]  # `map` would take StopIteration for the end
        if mode == tasks.STARMAP:
            return [func(*item) for item in content]
        return [self._outcome(func, item) for item in content]

    def _load(self, serial: int) -> Any:
        return self._shared[serial].load(may_map=True)

    def _load_once(self, serial: int) -> Any:
        if serial not in self._loaded:
            self._loaded[serial] = self._load(serial)
        return self._loaded[serial]

    def _outcome(self, func: Any, item: Any) -> tuple[bool, Any]:
        try:
            return True, func(item)
        except BaseException as error:
            return False, self._remote(error)

    def _pack_value(self, value: Any) -> Payload:
        if is_tiny(value):
            return pack_plain(value)
        try:
            if (host := self._policy.host) is not None:
                return pack_call(host.loads, host.dump_result(value))
            return self._packer().pack(value)
        except UnpicklableError as refusal:
            root = "result" if self._mode in (tasks.CALL, tasks.ONE) else "results"
            rerooted(refusal, root)
            raise UnpicklableResultError(refusal) from None

    def _pack_error(self, error: BaseException) -> Payload:
        return pack_plain(self._remote(error))

    def _send_record(self, payload: bytes) -> None:
        self._send(kinds.LOG, Payload(payload))

    def _send(self, kind: int, payload: Payload, serial: int = 0, meta: bytes = b"") -> None:
        """From any thread. A finalizer or signal handler that logs may even interrupt it."""
        if os.getpid() != self._pid:  # a task forked, and its child has come back here
            os._exit(0)
        self._unsent.append((kind, serial, meta, payload))
        with self._send_lock:
            if self._is_sending:
                return
            self._is_sending = True
            try:
                while self._unsent:
                    self._channel.send(*self._unsent.popleft())
            finally:
                self._is_sending = False
