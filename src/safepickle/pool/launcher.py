"""Choosing how a pool's workers start, and starting them."""

from __future__ import annotations

import contextlib
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any

from safepickle.copying import pickles
from safepickle.pool import channel as kinds
from safepickle.pool import natives, worker
from safepickle.pool.copies import warn_of_copies
from safepickle.pool.descriptors import Descriptor, bequeathed
from safepickle.pool.faults import rerooted
from safepickle.pool.handles import Handover, SharingSession
from safepickle.pool.heirs import Heir
from safepickle.pool.libraries import multiprocess, multiprocessing
from safepickle.pool.link import Link
from safepickle.pool.packer import Order, Packer
from safepickle.pool.parcels import EMPTY, Parcel, pack
from safepickle.pool.surroundings import Kinship, Surroundings
from safepickle.pool.tasks import CALL
from safepickle.reducers.session import Session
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
        heir = Heir(method) if self._is_hosts else None
        self.packer = Packer(forked, heir)
        self._handover = Handover()
        settings = worker.Settings(
            workers=self._workers,
            starter=(
                multiprocessing if is_standard and not self._is_clean else multiprocess
            ).__name__,
            is_forked=forked,
            has_log_handlers=bool(logging.root.handlers) and not self._is_hosts,
            surroundings=None if self._is_hosts else Surroundings(),
            kinship=None,
            heir=heir,
        )
        session = self.packer.new_session()
        if forked:
            self._inheritance = worker.Inheritance(settings, self._start)
            self._settings_parcel = self._start_parcel = EMPTY
            with contextlib.suppress(Exception):  # it is inherited; this only lists its globals
                pack(None if self._is_hosts else self._start.initializer, session)
        else:
            self._inheritance = worker.Inheritance()
            with self._handover.spawning():
                self._start_parcel = self._pack_start(session, may_fork)
                settings = settings._replace(kinship=Kinship(self._handover))
                self._settings_parcel = pack(settings, Session())
        for value in self._start.initargs:  # under fork no dump has met them
            session.plan(type(value))
        warn_of_copies(self._start.initargs, session)
        self._brief = Order(self.packer, CALL, None).start_brief(session)

    def _pack_start(self, session: SharingSession, may_fork: bool) -> Parcel:
        reducers = [entry for entry in default_registry if pickles(entry)]
        session.refuses_views = not self._is_hosts
        try:
            return session.pack(self._start._replace(reducers=reducers))
        except Exception as error:
            if session.needs_fork and may_fork:
                raise _NeedsFork from None
            rerooted(error, "the initializer and its arguments", "", _START_PATHS)
            raise

    def launch(self, stack_file: Descriptor | None) -> tuple[Any, Link, set[int]]:
        """A started process, its link, and the shared parcels that are on their way to it."""
        link = Link()
        try:
            process = self._process(link)
            process.name = process.name.replace("Process", "PoolWorker")
            process.daemon = True
            with bequeathed(link.ends), _allowed_children():
                process.start()
        except BaseException:
            link.close()
            raise
        link.close_far_ends()
        put = link.channel.put
        for descriptor in [*self._handover.descriptors, *filter(None, [stack_file])]:
            put(kinds.HANDLE, 0, b"", Parcel(b"", segment=descriptor))
        put(kinds.SETTINGS, stack_file is not None, b"", self._settings_parcel)
        for shared in self._brief.shared:
            put(kinds.SHARE, shared.serial, b"", shared.parcel)
        put(kinds.START, 0, self._brief.meta, self._start_parcel)
        return process, link, {shared.serial for shared in self._brief.shared}

    def _process(self, link: Link) -> Any:
        if self._is_clean:
            from safepickle.pool.clean import ServerProcess, SpawnProcess

            return (SpawnProcess if self._method == "spawn" else ServerProcess)(args=(link.ends,))
        inheritance = self._inheritance
        if self._method == "fork":
            inheritance = inheritance._replace(thread_pools=natives.find_thread_pools())
        return self._make_process(self.context, target=worker.run, args=(link.ends, inheritance))

    def close(self) -> None:
        self.packer.close()
        del self._handover, self._brief, self._start_parcel, self._settings_parcel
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
