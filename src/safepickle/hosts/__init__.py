"""`patch` and `unpatch`. Each patched library has a file or folder here that knows its insides."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from safepickle.hosts import activation
from safepickle.imports import lazy_module, public

if TYPE_CHECKING:
    from collections.abc import Iterable

    from safepickle.dumping.context import ByValue
    from safepickle.hosts.clusters import Cluster

__all__ = ["HOSTS", "Patch", "patch", "unpatch"]

HOSTS = (
    "dill",
    "cloudpickle",
    "multiprocess",
    "multiprocessing",
    "joblib",
    "datasets",
    "dask",
    "torch",
    "pandas",
    "shelve",
)
# These are patched only when they are named, since the patch then goes to other machines.
_CLUSTERS = ("ray", "pyspark")
# And so are these, since some programs probe for the errors that they end.
_STANDARD = ("copy", "pickle")
_ALL = (*HOSTS, *_CLUSTERS, *_STANDARD)


class Patch:
    """What one call of `patch` added. Leaving a `with` block undoes that, and nothing else."""

    def __init__(
        self, added: list[str], earlier_choices: Iterable[tuple[Cluster, Any]] = ()
    ) -> None:
        self._added = added
        self._earlier_choices = earlier_choices  # each cluster host, with its `by_value`

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *_: Any) -> None:
        _remove(self._added)
        for cluster, choice in self._earlier_choices:
            cluster.by_value = choice if activation.is_on(cluster.name) else None

    def __repr__(self) -> str:
        return f"<safepickle patch of {', '.join(filter(activation.is_on, _ALL)) or 'nothing'}>"


@public
def patch(*hosts: str, fingerprints: bool = False, by_value: ByValue = None) -> Patch:
    """Make the named libraries, or all of `HOSTS`, pickle with safepickle's reducers.

    It imports none of them, works before or after their import, and reaches child processes.
    With `fingerprints`, datasets and joblib key their caches by `safepickle.fingerprint`.

    "copy", "pickle", "ray" and "pyspark" are patched only when they are named. For the last two,
    `by_value` sends modules with the tasks, as in `dumps`.
    """
    names = [*(_checked(hosts) or HOSTS), *(("datasets", "fingerprints") if fingerprints else ())]
    clusters = [_cluster(name) for name in _CLUSTERS if name in names]
    if by_value is not None:
        if not clusters:
            raise ValueError(
                "by_value is for patch('ray') and patch('pyspark'); "
                "for dask, pass it to safepickle.dask.install"
            )
        by_value = list(by_value) if hasattr(by_value, "__next__") else by_value
    earlier_choices = [(cluster, cluster.by_value) for cluster in clusters if by_value is not None]
    for cluster in clusters:
        cluster.prepare(by_value)
    if fingerprints and "joblib" in names:
        names.append("joblib.memory")
    activation.turn_on("children")
    return Patch([name for name in names if activation.turn_on(name)], earlier_choices)


@public
def unpatch(*hosts: str) -> None:
    """Put the named libraries, or all of them, back as they were."""
    _remove(list(_checked(hosts) or _ALL))


def _cluster(name: str) -> Cluster:
    cluster: Cluster = lazy_module(f"hosts.{name}").CLUSTER
    return cluster


def _remove(names: list[str]) -> None:
    if "datasets" in names:
        activation.turn_off("fingerprints")
    if "joblib" in names:
        activation.turn_off("joblib.memory")
    # pickle is last, since another host may put one of its stand-ins back.
    names = sorted(names, key=lambda name: name != "pickle")
    for name in reversed(names):
        if name in _CLUSTERS and name in activation.hosts_on():
            _cluster(name).by_value = None
        activation.turn_off(name)
    if not any(map(activation.is_on, _ALL)):
        activation.turn_off("children")


def _checked(hosts: tuple[str, ...]) -> tuple[str, ...]:
    for name in hosts:
        if not isinstance(name, str):
            raise TypeError(f"a host is given by its name, such as 'dill', not as {name!r}")
        if name not in _ALL:
            raise ValueError(f"there is no host {name!r}; the hosts are {', '.join(_ALL)}")
    return hosts
