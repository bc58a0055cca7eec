"""Choosing how a pool's workers start, and starting them."""

from __future__ import annotations

import contextlib
import copyreg
import functools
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
from safepickle.pool import channel as kinds
from safepickle.pool import worker, worker_setup
from safepickle.pool.copy_warning import warn_of_copies
from safepickle.pool.daemons import allowed_children
from safepickle.pool.descriptors import Descriptor, keep_in_child, make_room
from safepickle.pool.encoder import JobEncoder, PoolEncoder
from safepickle.pool.handles import Handles
from safepickle.pool.host_encoder import HostEncoder
from safepickle.pool.libraries import LIBRARIES, multiprocess, multiprocessing
from safepickle.pool.parent_environment import MultiprocessingState, ParentEnvironment
from safepickle.pool.payloads import EMPTY, Payload, pack
from safepickle.pool.policy import Policy
from safepickle.pool.sockets import WorkerSockets
from safepickle.pool.tasks import CALL
from safepickle.rebuild.constants import SCRIPT_NAMES
from safepickle.registry import default_registry
from safepickle.script.run_settings import RunSettings
from safepickle.script.user_modules import UserModules

if TYPE_CHECKING:
    from safepickle.pool import forkserver_client
else:
    forkserver_client = lazy_module("pool.forkserver_client")
if sys.platform == "win32":
    from safepickle.pool import windows_process

# Windows cannot fork. On macOS the system's frameworks, which numpy loads, do not survive it.
_FORKS_SAFELY = sys.platform not in ("win32", "darwin")
_START_PATHS = {".initializer": "initializer", ".initargs": "initargs"}
_DESCRIPTORS_PER_WORKER = 9


class _NeedsFork(Exception):
    """The initializer's arguments hold what only a forked worker can share."""


def resolve_context(context: Any) -> Any:
    if context is None or isinstance(context, str):
        return multiprocess.get_context(context)
    if not hasattr(context, "get_context"):
        raise TypeError(f"context must be a context or a start method's name, not {context!r}")
    return context.get_context() if isinstance(context, ModuleType) else context


class Launcher:
    """Everything that a worker starts with is taken now, so a replacement is like the first."""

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
        self._make_process = make_process
        self._start = worker.Start(initializer, tuple(initargs or ()))
        self._server: forkserver_client.Server | None = None
        # An import in a worker would count as its task's time.
        self._preloads_all = context is not None or policy.times_tasks
        if context is not None or not policy.has_clean_workers:
            self._prepare(self.context.get_start_method(), may_fork=False)
        elif not _FORKS_SAFELY:
            self._prepare("spawn", may_fork=False)
        else:
            try:
                self._prepare("forkserver", may_fork=True)
            except _NeedsFork:
                self.context = multiprocess.get_context("fork")
                self._prepare("fork", may_fork=False)

    def _prepare(self, method: str, may_fork: bool) -> None:
        self._method, policy = method, self._policy
        forked, is_clean = method == "fork", policy.has_clean_workers
        is_frozen = hasattr(sys, "frozen") and method == "spawn"  # only multiprocess can start it
        self._is_own_process = is_clean and not forked and not is_frozen
        if self._is_own_process and method != "spawn" and _FORKS_SAFELY:
            self._server = forkserver_client.current_server()
            if may_fork and not os.access(sys.executable, os.X_OK, effective_ids=True):
                raise _NeedsFork  # the script has become a user who cannot start this Python
        is_standard = isinstance(self.context, multiprocessing.context.BaseContext)
        starter = multiprocessing if is_standard and not self._is_own_process else multiprocess
        settings = worker.Settings(
            policy=policy,
            starter=starter.__name__,
            is_forked=forked,
            has_log_handlers=bool(logging.root.handlers) and is_clean,
            inherited=[ParentEnvironment(), RunSettings()] if is_clean else [],
            may_share_memory=make_room(policy.workers * _DESCRIPTORS_PER_WORKER),
        )
        self._inheritance = (
            worker.Inheritance(settings, self._start) if forked else worker.Inheritance()
        )
        self._settings_payload = self._start_payload = EMPTY
        if policy.host is None:
            self._prepare_clean(settings, may_fork)
        else:
            self._prepare_as_host(
                settings, HostEncoder(policy.host, method, self._start.initializer)
            )

    def _prepare_clean(self, settings: worker.Settings, may_fork: bool) -> None:
        encoder = PoolEncoder(settings.is_forked, self._policy)
        self.pool_encoder: PoolEncoder | HostEncoder = encoder
        packer = encoder.packer("start")
        if settings.is_forked:
            with contextlib.suppress(Exception):  # it is inherited; this only lists its globals
                packer.pack(self._start.initializer)
        else:
            entries = list(copyreg.dispatch_table.items())
            entries = [entry for entry in entries if any(map(_is_users, entry)) and pickles(entry)]
            with packer.handles.spawning():
                try:
                    self._pack_start(packer.pack, entries)
                except Exception:
                    if packer.handles.needs_fork and may_fork:
                        raise _NeedsFork from None
                    raise
                modules = UserModules()
                encoder.publisher.stand_in = modules.stand_in
                self._pack_settings(settings, packer.handles, modules)
        warn_of_copies(self._start.initargs)
        self._header = JobEncoder(encoder, CALL, None).start_header(packer)

    def _prepare_as_host(self, settings: worker.Settings, encoder: HostEncoder) -> None:
        self.pool_encoder, self._header = encoder, encoder.for_job(CALL, None).header
        if not settings.is_forked:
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

    def _pack_settings(self, settings: worker.Settings, handles: Handles, *more: Any) -> None:
        settings.inherited.extend([MultiprocessingState(handles), *more])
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
        put(kinds.SETTINGS, 0, b"", self._settings_payload)
        for shared in self._header.shared:
            put(kinds.SHARE, shared.serial, b"", shared.payload)
        put(kinds.START, 0, self._header.meta, self._start_payload)
        return process, sockets, {shared.serial for shared in self._header.shared}

    def _process(self, sockets: WorkerSockets) -> Any:
        if self._is_own_process:
            if sys.platform == "win32":
                return windows_process.SpawnProcess(sockets.ends)
            return forkserver_client.CleanProcess(self._server, sockets.ends, self._preloads_all)
        inheritance = self._inheritance
        if self._method == "fork" and self._policy.tunes_libraries:
            inheritance = inheritance._replace(thread_pools=worker_setup.find_thread_pools())
        return self._make_process(self.context, target=worker.run, args=(sockets.ends, inheritance))

    def close(self) -> None:
        self.pool_encoder.close()
        del self._server, self._header, self._start_payload, self._settings_payload
        del self._start, self._inheritance


def _is_users(obj: object) -> bool:
    """A library's entries in copyreg are made again when a worker imports it."""
    module = str(getattr(getattr(obj, "func", obj), "__module__", ""))
    return module in SCRIPT_NAMES or (module in sys.modules and origins.is_local(module))
