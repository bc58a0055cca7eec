"""Choosing how a pool's workers start, and starting them."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any

from safepickle.dumping.context import DumpContext
from safepickle.dumping.copying import pickles
from safepickle.pool import channel as kinds
from safepickle.pool import worker, worker_setup
from safepickle.pool.copies import warn_of_copies
from safepickle.pool.descriptors import Descriptor, keep_in_child
from safepickle.pool.encoder import JobEncoder, PoolEncoder
from safepickle.pool.handles import Handover, SharingSession
from safepickle.pool.heirs import MainSnapshot
from safepickle.pool.libraries import multiprocess, multiprocessing
from safepickle.pool.parent_environment import MultiprocessingState, ParentEnvironment
from safepickle.pool.payloads import EMPTY, Payload, pack
from safepickle.pool.remote_errors import rerooted
from safepickle.pool.sockets import WorkerSockets
from safepickle.pool.tasks import CALL
from safepickle.registry import default_registry

_START_PATHS = {".initializer": "initializer", ".initargs": "initargs"}


class _NeedsFork(Exception):
    pass


def resolve_context(context: Any) -> Any:
    if context is None or isinstance(context, str):
        return multiprocess.get_context(context)
    if not hasattr(context, "get_context"):
        raise TypeError(f"context must be a context or a start method's name, not {context!r}")
    return context.get_context()


class Launcher:
    """Everything that a worker starts with is taken now, so a replacement is like the first."""

    def __init__(
        self,
        workers: int,
        initializer: Any,
        initargs: Any,
        context: Any,
        make_process: Callable[..., Any],
        is_hosts: bool,
    ) -> None:
        self.context = resolve_context(context)
        self.has_initializer = initializer is not None
        self._workers = workers
        self._make_process = make_process
        self._is_hosts = is_hosts
        self._start = worker.Start(initializer, tuple(initargs or ()), [])
        if context is not None or is_hosts:
            self._prepare(self.context.get_start_method(), may_fork=False)
        elif not hasattr(os, "fork"):
            self._prepare("spawn", may_fork=False)
        else:
            try:
                self._prepare("forkserver", may_fork=True)
            except _NeedsFork:
                self.context = multiprocess.get_context("fork")
                self._prepare("fork", may_fork=False)

    def _prepare(self, method: str, may_fork: bool) -> None:
        self._method = method
        forked = method == "fork"
        self._is_clean = not (forked or self._is_hosts) and os.name == "posix"
        is_standard = isinstance(self.context, multiprocessing.context.BaseContext)
        heir = MainSnapshot(method) if self._is_hosts else None
        self.pool_encoder = PoolEncoder(forked, heir)
        self._handover = Handover()
        settings = worker.Settings(
            workers=self._workers,
            starter=(
                multiprocessing if is_standard and not self._is_clean else multiprocess
            ).__name__,
            is_forked=forked,
            has_log_handlers=bool(logging.root.handlers) and not self._is_hosts,
            environment=None if self._is_hosts else ParentEnvironment(),
            multiprocessing_state=None,
            heir=heir,
        )
        context = self.pool_encoder.new_session()
        if forked:
            self._inheritance = worker.Inheritance(settings, self._start)
            self._settings_payload = self._start_payload = EMPTY
            with contextlib.suppress(Exception):  # it is inherited; this only lists its globals
                pack(None if self._is_hosts else self._start.initializer, context)
        else:
            self._inheritance = worker.Inheritance()
            with self._handover.spawning():
                self._start_payload = self._pack_start(context, may_fork)
                settings = settings._replace(
                    multiprocessing_state=MultiprocessingState(self._handover)
                )
                self._settings_payload = pack(settings, DumpContext())
        for value in self._start.initargs:  # under fork no dump has met them
            context.reducer_for(type(value))
        warn_of_copies(self._start.initargs, context)
        self._header = JobEncoder(self.pool_encoder, CALL, None).start_header(context)

    def _pack_start(self, context: SharingSession, may_fork: bool) -> Payload:
        reducers = [entry for entry in default_registry if pickles(entry)]
        context.refuses_views = not self._is_hosts
        try:
            return context.pack(self._start._replace(reducers=reducers))
        except Exception as error:
            if context.needs_fork and may_fork:
                raise _NeedsFork from None
            rerooted(error, "the initializer and its arguments", "", _START_PATHS)
            raise

    def launch(self, stack_file: Descriptor | None) -> tuple[Any, WorkerSockets, set[int]]:
        """A started process, its sockets, and the shared payloads that are on their way to it."""
        sockets = WorkerSockets()
        try:
            process = self._process(sockets)
            process.name = process.name.replace("Process", "PoolWorker")
            process.daemon = True
            with keep_in_child(sockets.ends), _allowed_children():
                process.start()
        except BaseException:
            sockets.close()
            raise
        sockets.close_far_ends()
        put = sockets.channel.put
        for descriptor in [*self._handover.descriptors, *filter(None, [stack_file])]:
            put(kinds.HANDLE, 0, b"", Payload(b"", segment=descriptor))
        put(kinds.SETTINGS, stack_file is not None, b"", self._settings_payload)
        for shared in self._header.shared:
            put(kinds.SHARE, shared.serial, b"", shared.payload)
        put(kinds.START, 0, self._header.meta, self._start_payload)
        return process, sockets, {shared.serial for shared in self._header.shared}

    def _process(self, sockets: WorkerSockets) -> Any:
        if self._is_clean:
            from safepickle.pool.forkserver_client import ServerProcess, SpawnProcess

            return (SpawnProcess if self._method == "spawn" else ServerProcess)(
                args=(sockets.ends,)
            )
        inheritance = self._inheritance
        if self._method == "fork":
            inheritance = inheritance._replace(thread_pools=worker_setup.find_thread_pools())
        return self._make_process(self.context, target=worker.run, args=(sockets.ends, inheritance))

    def close(self) -> None:
        self.pool_encoder.close()
        del self._handover, self._header, self._start_payload, self._settings_payload
        del self._start, self._inheritance


@contextlib.contextmanager
def _allowed_children() -> Iterator[None]:
    """A daemon may have none, lest they be orphaned. Ours end with their parent."""
    configs = [library.current_process()._config for library in (multiprocess, multiprocessing)]
    daemons = [config for config in configs if config.pop("daemon", False)]
    try:
        yield
    finally:
        for config in daemons:
            config["daemon"] = True
