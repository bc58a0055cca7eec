"""Turning calls into tasks: a payload for each, and a header of what the worker needs first."""

from __future__ import annotations

import collections
import contextlib
import functools
import marshal
from collections.abc import Collection, Iterator
from typing import Any, cast

from safepickle.dumping.context import DumpContext
from safepickle.errors import rerooted
from safepickle.pool import log_forwarding
from safepickle.pool.parent.copy_warning import warn_of_copies
from safepickle.pool.policy import Policy
from safepickle.pool.transport.packer import Packer
from safepickle.pool.transport.payloads import Payload, is_tiny, pack_plain
from safepickle.pool.transport.shared_objects import Handles, Role
from safepickle.pool.transport.tasks import CALL, ONE, SharedPayload, Task, TaskHeader, name_of
from safepickle.script.in_step.destinations import ToSlots, ToWorker
from safepickle.script.in_step.owners import Need
from safepickle.script.in_step.plan import Plan
from safepickle.script.in_step.publisher import Publisher
from safepickle.script.in_step.subscriber import globals_set_by
from safepickle.script.namespace import FUNCTION_TYPES


def context_for_globals(destination: ToSlots) -> DumpContext:
    return Packer(destination, Handles("global")).context


class PoolEncoder:
    """What the jobs of one pool have in common."""

    def __init__(self, forked: bool, policy: Policy, has_initializer: bool) -> None:
        self._is_forked = forked
        self.dropped: collections.deque[int] = collections.deque()
        self.share = share = functools.partial(SharedPayload, self.dropped)

        def issue(steps: object, destination: ToSlots) -> SharedPayload:
            return share(Packer(destination, Handles("global")).pack(steps))

        self.publisher = Publisher(forked, context_for_globals, issue, policy.syncs_data)
        self.publisher.refuses_early = not has_initializer
        self._levels: SharedPayload | None = None
        self._level_watch = log_forwarding.LevelWatch()
        self._latest: tuple[object, TaskHeader | None] = None, None

    def packer(self, role: Role = "argument") -> Packer:
        return Packer(ToWorker(self.publisher.owners), Handles(role, not self._is_forked))

    def for_job(self, mode: int, func: Any) -> JobEncoder:
        return JobEncoder(self, mode, func)

    def levels(self) -> SharedPayload:
        """The parent's logging levels."""
        levels = self._levels
        if self._level_watch.has_changed() or levels is None:
            self._levels = None  # in case this is interrupted
            levels = self._levels = self.share(pack_plain(log_forwarding.levels()))
        return levels

    def header(
        self, mode: int, function: SharedPayload | None, levels: SharedPayload, plan: Plan | None
    ) -> TaskHeader:
        key, (latest_key, header) = (mode, function, levels, plan), self._latest
        if header is not None and key == latest_key:
            return header
        if plan is not None and not plan.shared:
            editions = [edition.payload for edition in plan.editions()]
            plan.shared = [self.share(pack_plain(plan.orders())), *editions]
        shared = plan.shared if plan else []
        serials = function.serial if function else 0, levels.serial, shared[0].serial if plan else 0
        payloads = levels, *shared, *filter(None, [function])
        header = TaskHeader(marshal.dumps((mode, *serials)), payloads, plan)
        self._latest = (key, header) if mode == CALL else (None, None)
        return header

    def start_header(self, packer: Packer, initializer: object) -> TaskHeader:
        """The header for the initializer, which `packer` has pickled."""
        plan = self.publisher.plan_start(_needs(packer), globals_set_by(initializer))
        return self.header(CALL, None, self.levels(), plan)

    def forked_start_header(self, initializer: object) -> TaskHeader:
        """The initializer is inherited. Its plan lists the globals that it may change."""
        plan = self.publisher.plan_start(
            self.publisher.needs_of(initializer), globals_set_by(initializer)
        )
        return self.header(CALL, None, self.levels(), plan)

    def close(self) -> None:
        self.publisher.close()
        self._levels, self._latest = None, (None, None)


class JobEncoder:
    """Packs the tasks of one job. They all see the globals as they were when it first met them."""

    def __init__(self, pool_encoder: PoolEncoder, mode: int, func: Any) -> None:
        self._pool = pool_encoder
        self._mode = mode
        self.func = func
        self._function: SharedPayload | None = None
        self._is_single_use = False
        self._proxies: tuple[Any, ...] = ()
        self._levels = pool_encoder.levels()
        self._plan: Plan | None = None
        self._header: TaskHeader | None = None

    def pack_function(self) -> None:
        """For a map: the function is pickled once, and sent once to each worker."""
        packer = self._pool.packer()
        with _paths_from(name_of(self.func)):
            payload = packer.pack(self.func)
        self._absorb(_needs(packer))
        warn_of_copies(self.func, packer.context)
        self._function, self._proxies = self._pool.share(payload), packer.handles.proxies
        self._is_single_use = packer.handles.is_single_use
        self._header = None

    def look_ahead(self) -> None:
        """For a call that is packed later: take its function's globals now."""
        destination = ToWorker(self._pool.publisher.owners)
        if type(self.func) in FUNCTION_TYPES and destination.reference(self.func):
            self._absorb(destination.needs)

    def pack_call(self, task: Task, args: Any, kwargs: Any) -> None:
        if not kwargs and type(args) is tuple and all(map(is_tiny, args)):
            destination = ToWorker(self._pool.publisher.owners)
            is_function = type(self.func) in FUNCTION_TYPES
            if is_function and (reference := destination.reference(self.func)):
                self._absorb(destination.needs)  # nothing here needs a reducer
                self._fill(task, pack_plain((reference, args, {})), ())
                return
        packer = self._pool.packer()
        try:
            payload = packer.pack((self.func, args, kwargs))
        except Exception as error:
            name = name_of(self.func)
            rerooted(error, f"the call of {name}", "", {"[0]": name, "[1]": "args", "[2]": "kwds"})
            raise
        warn_of_copies((self.func, args, kwargs), packer.context)
        self._absorb(_needs(packer))
        self._fill(task, payload, packer.handles.proxies)

    def pack_items(self, task: Task, items: list[Any]) -> None:
        content = items[0] if self._mode == ONE else items
        if self._function is None:
            self.pack_function()
        proxies = self._proxies
        if is_tiny(content):
            payload = pack_plain(content)
        else:
            packer = self._pool.packer()
            try:
                payload = packer.pack(content)
            except Exception as error:
                steps = {f"[{at}]": f"items[{task.index + at}]" for at in range(len(items))}
                root = f"items[{task.index}]" if self._mode == ONE else "the items"
                rerooted(error, root, "", {} if self._mode == ONE else steps)
                raise
            warn_of_copies(content, packer.context)
            self._absorb(_needs(packer))
            proxies += packer.handles.proxies
        self._fill(task, payload, proxies)
        if self._is_single_use:
            self._function = None

    def _absorb(self, needs: Collection[Need]) -> None:
        """Add to the job's plan what a dump has met."""
        plan = self._plan
        if needs and (plan is None or not plan.reached.issuperset(needs)):
            later = self._pool.publisher.plan(needs)
            self._plan, self._header = plan.then(later) if plan else later, None

    def _fill(self, task: Task, payload: Payload, keep: Any) -> None:
        if self._header is None:
            self._header = self._pool.header(self._mode, self._function, self._levels, self._plan)
        task.payload, task.header, task.keep = payload, self._header, keep


def _needs(packer: Packer) -> Collection[Need]:
    return cast(ToWorker, packer.destination).needs


@contextlib.contextmanager
def _paths_from(root: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        rerooted(error, root)
        raise
