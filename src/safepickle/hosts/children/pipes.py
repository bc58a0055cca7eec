"""The pickler of pipes, queues and processes, in multiprocessing and in multiprocess."""

from __future__ import annotations

import pickle
import threading
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from safepickle.hosts.children import family, needs
from safepickle.hosts.patching.host import Host
from safepickle.hosts.patching.state import Dump, StockDump
from safepickle.hosts.patching.watching import WatchedDump
from safepickle.imports import lazy_module

if TYPE_CHECKING:
    from safepickle.hosts.children import sending
    from safepickle.hosts.patching import destinations
else:
    destinations = lazy_module("hosts.patching.destinations")
    sending = lazy_module("hosts.children.sending")


class PipeHost(Host):
    """A host whose messages go between the processes of one program, which all have safepickle."""

    is_standalone = False
    library = "multiprocessing"

    loads: Callable[[bytes], Any] = staticmethod(pickle.loads)

    def dump_task(self, obj: object, route: family.Route) -> tuple[bytes, bool]:
        """A message for a pool's workers, and whether the host could not have sent it."""
        raise NotImplementedError

    def destination(self, pickler: object) -> destinations.HostDestination:
        is_task = getattr(pickler, "_safepickle_is_task", False)  # its workers may not exist yet
        if (
            family.only_sends_up() and not is_task and not self.sends_code
        ):  # a lambda gives there what it gives here
            return destinations.ByName(prefers_own=False)
        return sending.InChild(self.library)


class Packed:
    """A function or a call that was pickled when it was submitted, or the error of that."""

    payload, is_ours = b"", False
    error: Exception | None = None
    loads: Callable[[bytes], Any]

    def __reduce__(self) -> tuple[Any, ...]:
        if self.error is not None:
            raise _NotPacked(self.error)
        _packed.is_ours = self.is_ours
        return self.loads, (self.payload,)


class _NotPacked(BaseException):
    """Takes that error past the passes that would try to mend it."""


_packed = threading.local()


def write_message(
    dump: WatchedDump,
    obj: object,
    stock: StockDump,
    is_first: bool = True,
    route: family.Route | None = None,
) -> None:
    """The host's payload, after an offer of the globals that its code needs, if it needs any."""
    if route and route.is_task:
        dump.definitions, dump.pickler._safepickle_is_task = [], True
    elif family.children:
        dump.definitions = []
    try:
        dump.write(obj, stock, is_first)
    except _NotPacked as carrier:
        raise carrier.args[0] from carrier.args[0].__cause__
    if dump.definitions is None:
        return
    # The items of a map are ours if its function is.
    dump.has_failed |= vars(_packed).pop("is_ours", False)
    if not dump.definitions or (route is None and family.only_sends_up()):
        return
    route = route or family.route_of(obj)
    roots = _roots(dump)
    is_ours = dump.has_failed and (route.is_task or dump.has_sent_code)
    if is_ours or (route.receivers and may_lack(route, _names(dump, roots))):
        dump.held.insert(0, sending.offer(dump, route, roots, is_ours))


def _roots(dump: Dump) -> list[needs.Root]:
    """A host that sends a class by value meets all its methods, which the task need not call."""
    assert dump.definitions is not None
    roots: list[needs.Root] = []
    classes: set[str] = set()
    for obj, is_class_only in dump.definitions:
        name = getattr(obj, "__qualname__", "")
        if isinstance(obj, type):
            classes.add(name)
        elif dump.host.sends_code and name.rpartition(".")[0] in classes:
            continue
        roots.append((obj, is_class_only))
    return roots


def _names(dump: Dump, roots: list[needs.Root]) -> list[str]:
    """What a message may need in its receiver. Every name in its code is taken for a global."""
    names = list(needs.Reach(roots, needs.any_names).variables)
    if dump.has_sent_names or not dump.host.sends_code:
        names += [getattr(obj, "__qualname__", "").partition(".")[0] for obj, _ in roots]
    return names


def may_lack(route: family.Route, names: Iterable[str]) -> bool:
    return not all(receiver.has(name) for name in names for receiver in route.receivers)
