"""The pickler of pipes, queues and processes, in multiprocessing and in multiprocess."""

from __future__ import annotations

from typing import TYPE_CHECKING

from safepickle.hosts.children import family, needs
from safepickle.hosts.patching.host import Host
from safepickle.hosts.patching.state import Dump, StockDump
from safepickle.hosts.patching.watching import WatchedDump
from safepickle.imports import lazy_module

if TYPE_CHECKING:
    from safepickle.hosts.children import sending
else:
    sending = lazy_module("hosts.children.sending")


class PipeHost(Host):
    """Its messages go between the processes of one program, which all have safepickle."""

    is_standalone = False
    library = "multiprocessing"

    def destination(self, pickler: object) -> sending.InChild:
        return sending.InChild(self.library)


def write_message(
    dump: WatchedDump,
    obj: object,
    stock: StockDump,
    is_first: bool = True,
    route: family.Route | None = None,
) -> None:
    """The host's payload, after an offer of the globals that its code needs, if it needs any."""
    if family.children or (route and route.receivers):
        dump.definitions = []
    dump.write(obj, stock, is_first)
    if not dump.definitions:
        return
    route = route or family.route_of(obj)
    roots = _roots(dump)
    is_ours = dump.has_failed and (route.is_task or dump.has_sent_code)
    if is_ours or _may_lack(route, roots, dump.has_sent_names or not dump.host.sends_code):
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


def _may_lack(route: family.Route, roots: list[needs.Root], has_names: bool) -> bool:
    """A quick look, which takes every name in the code for a global."""
    if not route.receivers:
        return False
    names = {*needs.Reach(roots, needs.any_names).variables}
    if has_names:
        names.update(getattr(obj, "__qualname__", "").partition(".")[0] for obj, _ in roots)
    return not all(receiver.has(name) for receiver in route.receivers for name in names)
