"""Choosing how a pool's workers start, and starting them."""

from __future__ import annotations

import copyreg
import functools
import gc
import itertools
import logging
import os
import sys
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import TYPE_CHECKING, Any

from safepickle.dumping.context import DumpContext
from safepickle.dumping.copying import pickles
from safepickle.errors import rerooted
from safepickle.imports import lazy_module
from safepickle.introspect import origins
from safepickle.pool import log_forwarding, signals
from safepickle.pool.backends import LIBRARIES, multiprocess, multiprocessing
from safepickle.pool.parent.copy_warning import warn_of_copies
from safepickle.pool.parent.encoder import PoolEncoder
from safepickle.pool.parent.host_encoder import HostEncoder
from safepickle.pool.policy import Policy
from safepickle.pool.starting import fork_safety, openmp
from safepickle.pool.starting.open_files import OpenFiles
from safepickle.pool.transport import channel as kinds
from safepickle.pool.transport.descriptors import Descriptor, keep_in_child, make_room
from safepickle.pool.transport.payloads import EMPTY, Payload, pack
from safepickle.pool.transport.shared_objects import Handles
from safepickle.pool.transport.sockets import WorkerSockets
from safepickle.pool.transport.tasks import CALL
from safepickle.pool.worker import life, native_threads
from safepickle.pool.worker.daemons import allowed_children
from safepickle.pool.worker.parent_environment import MultiprocessingState, ParentEnvironment
from safepickle.pool.worker.run_settings import RunSettings
from safepickle.registry import default_registry
from safepickle.script.in_step import user_modules
from safepickle.script.in_step.generators import GlobalSeeds

if TYPE_CHECKING:
    from safepickle.pool.starting import forked_server, forkserver_client
else:
    forked_server = lazy_module("pool.starting.forked_server")
    forkserver_client = lazy_module("pool.starting.forkserver_client")
if sys.platform == "win32":
    from safepickle.pool.starting import windows_process

# Windows cannot fork. On macOS the system's frameworks, which numpy loads, do not survive it.
_FORKS_SAFELY = sys.platform not in ("win32", "darwin")
_START_PATHS = {".initializer": "initializer", ".initargs": "initargs"}
_DESCRIPTORS_PER_WORKER = 9
_WAYS = {
    "fork": "forked from the script",
    "forkserver": "from a clean fork server",
    "spawn": "spawned",
}


class _NeedsFork(Exception):
    """Only a forked worker will do, for the reason given."""


def resolve_context(context: Any) -> Any:
    if context is None or isinstance(context, str):
        return multiprocess.get_context(context)
    if not hasattr(context, "get_context"):
        raise TypeError(f"context must be a context or a start method's name, not {context!r}")
    return context.get_context() if isinstance(context, ModuleType) else context


class Launcher:
    """Everything that a worker starts with is taken now, so a replacement is like the first."""

    pool_encoder: PoolEncoder | HostEncoder

    def __init__(
        self,
        policy: Policy,
        initializer: Callable[..., object] | None,
        initargs: Iterable[object] | None,
        context: Any,
        make_process: Callable[..., Any],
    ) -> None:
        self.context = resolve_context(context)
        self.has_initializer = initializer is not None
        self._policy = policy
        self._make_process: Callable[..., Any] | None = make_process
        self._start = life.Start(initializer, tuple(initargs or ()))
        self._server: Any = None
        self._witness: forked_server.Witness | None = None
        self._numbers = itertools.count()
        self._inheritance = life.Inheritance()
        self._settings_payload = self._start_payload = EMPTY
        # An import in a worker would count as its task's time.
        self._preloads_all = context is not None or policy.times_tasks
        self._may_share_memory = make_room(policy.workers * _DESCRIPTORS_PER_WORKER)
        try:
            self._prepare(chooses=context is None)
        except BaseException:  # its traceback may be kept, as in a notebook
            self.end_server()
            raise

    def _prepare(self, chooses: bool) -> None:
        policy, initializer = self._policy, self._start.initializer
        self._method, why = self.context.get_start_method(), "that is the context"
        if policy.host is not None:
            self._prepare_as_host(HostEncoder(policy.host, self._method, initializer))
        else:
            self._seeds = GlobalSeeds()
            if chooses:
                why = self._choose()
            elif self._method == "fork":
                self._prepare_forked(only_if_safe=False)
            else:
                self._prepare_clean(self._method, may_fork=False)
            warn_of_copies(self._start.initargs)
        self.way = f"workers {_WAYS.get(self._method, self._method)}, since {why}"
        if policy.host is None:
            log_forwarding.announce(f"a pool has started, with {self.way}")

    def _choose(self) -> str:
        """Prepare the best kind of worker, and return the reason for it."""
        if not _FORKS_SAFELY:
            self._prepare_clean("spawn", may_fork=False)
            return "this system cannot fork safely"
        if (obstacle := self._prepare_forked(only_if_safe=True)) is None:
            return "a fork is safe"
        try:
            self._prepare_clean("forkserver", may_fork=True)
        except _NeedsFork as need:
            self.context = multiprocess.get_context("fork")
            self._prepare_forked(only_if_safe=False)
            return f"{need}, although {obstacle}"
        return obstacle

    def _settings(self, *inherited: life.ParentState) -> life.Settings:
        is_standard = isinstance(self.context, multiprocessing.context.BaseContext)
        starter = multiprocessing if is_standard and self._make_process else multiprocess
        is_ours = self._policy.host is None
        return life.Settings(
            policy=self._policy,
            starter=starter.__name__,
            is_forked=self._method == "fork",
            has_log_handlers=bool(logging.root.handlers) and is_ours,
            inherited=list(inherited),
            seeds=self._seeds if is_ours else None,
            may_share_memory=self._may_share_memory,
        )

    def _prepare_forked(self, only_if_safe: bool) -> str | None:
        """Returns what makes a fork unsafe, if that has stopped it."""
        if only_if_safe and not os.path.isdir("/proc/self/task"):
            return "this system does not list a process's threads"
        if only_if_safe and (obstacle := fork_safety.python_threads() or fork_safety.file_locks()):
            return obstacle
        thread_pools = native_threads.find_thread_pools()
        openmp.rest(thread_pools)
        if only_if_safe and (obstacle := fork_safety.named_native_threads()):
            return obstacle
        files = OpenFiles()
        if only_if_safe and files.obstacle:
            return files.obstacle
        make_process, self._make_process, self._method = self._make_process, None, "fork"
        encoder = self.pool_encoder = PoolEncoder(True, self._policy, self.has_initializer)
        inheritance = life.Inheritance(
            self._settings(files),
            self._start,
            thread_pools,
            encoder.publisher.owners,
            gc.isenabled(),
        )
        with signals.deferred():
            self._server = forked_server.ForkedServer(
                inheritance, encoder.publisher, self._policy.workers
            )
            self._witness = forked_server.Witness(self._server)
        if only_if_safe and (obstacle := fork_safety.remaining_native_threads()):
            self.end_server()
            self._make_process = make_process
            return obstacle
        encoder.publisher.ask_fork = self._witness.ask
        self._start_payload = self._settings_payload = EMPTY
        self._header = encoder.forked_start_header(self._start.initializer)
        return None

    def _prepare_clean(self, method: str, may_fork: bool) -> None:
        self._method = method
        if not (hasattr(sys, "frozen") and method == "spawn"):  # only multiprocess can start that
            self._make_process = None
        if method != "spawn" and _FORKS_SAFELY:
            self._server = forkserver_client.current_server()
            if may_fork and not os.access(sys.executable, os.X_OK, effective_ids=True):
                raise _NeedsFork("the script has become a user who cannot start this Python")
        finder = user_modules.Finder(user_modules.files())
        settings = self._settings(ParentEnvironment(), RunSettings(), finder)
        encoder = self.pool_encoder = PoolEncoder(False, self._policy, self.has_initializer)
        packer = encoder.packer("start")
        entries = list(copyreg.dispatch_table.items())
        entries = [entry for entry in entries if any(map(_is_users, entry)) and pickles(entry)]
        with packer.handles.spawning():
            try:
                self._pack_start(packer.pack, entries)
            except Exception:
                if packer.handles.needs_fork and may_fork:
                    raise _NeedsFork("only a fork can share the initargs") from None
                raise
            self._pack_settings(settings, packer.handles)
        self._header = encoder.start_header(packer, self._start.initializer)

    def _prepare_as_host(self, encoder: HostEncoder) -> None:
        self.pool_encoder, self._header = encoder, encoder.for_job(CALL, None).header
        settings = self._settings()
        if settings.is_forked:
            self._inheritance = life.Inheritance(settings, self._start)
            return
        handles = Handles("start")
        with handles.spawning():
            self._pack_start(functools.partial(encoder.pack, is_start=True), [])
            self._start_payload.files = tuple(handles.files)
            self._pack_settings(settings, handles)

    def _pack_start(self, pack: Callable[[object], Payload], entries: list[Any]) -> None:
        reducers = [entry for entry in default_registry if pickles(entry)]
        try:
            start = self._start._replace(reducers=reducers, copyreg_entries=entries)
            self._start_payload = pack(start)
        except Exception as error:
            rerooted(error, "the initializer and its arguments", "", _START_PATHS)
            raise

    def _pack_settings(self, settings: life.Settings, handles: Handles) -> None:
        settings.inherited.append(MultiprocessingState(handles))
        self._settings_payload = pack(settings, DumpContext())
        self._settings_payload.files = tuple(handles.files)

    def launch(self, stack_file: Descriptor | None) -> tuple[Any, WorkerSockets, set[int]]:
        """A started process, its sockets, and the shared payloads that are on their way to it."""
        sockets = WorkerSockets()
        try:
            process = self._process(sockets)
            process.name = process.name.replace("Process", "PoolWorker")
            process.daemon = True
            with keep_in_child(sockets.ends), allowed_children(LIBRARIES):
                process.start()
        except BaseException:
            sockets.close()
            raise
        sockets.ends.lifeline.close()
        sockets.channel.peer = process.sentinel
        put = sockets.channel.put
        if stack_file is not None:
            put(kinds.STACK_FILE, 0, b"", Payload(b"", segment=stack_file))
        put(kinds.SETTINGS, next(self._numbers), b"", self._settings_payload)
        for shared in self._header.shared:
            put(kinds.SHARE, shared.serial, b"", shared.payload)
        put(kinds.START, 0, self._header.meta, self._start_payload)
        return process, sockets, {shared.serial for shared in self._header.shared}

    def _process(self, sockets: WorkerSockets) -> Any:
        if self._make_process is not None:
            arguments = sockets.ends, self._inheritance
            return self._make_process(self.context, target=life.run, args=arguments)
        if sys.platform == "win32":
            return windows_process.SpawnProcess(sockets.ends)
        return forkserver_client.CleanProcess(self._server, sockets.ends, self._preloads_all)

    def close(self) -> None:
        self.pool_encoder.close()
        self.end_server()
        del self._header, self._start_payload, self._settings_payload
        del self._start, self._inheritance

    def end_server(self) -> None:
        """A clean one serves other pools too, and ends when none holds it."""
        server, witness, self._server, self._witness = self._server, self._witness, None, None
        if witness is not None:
            witness.close()
            server.close()


def _is_users(obj: object) -> bool:
    """A library's entries in copyreg are made again when a worker imports it."""
    return origins.is_users(getattr(obj, "func", obj))
