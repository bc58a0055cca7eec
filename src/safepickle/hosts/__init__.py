"""`patch` and `unpatch`. Each file beside this one knows one library's insides."""

from __future__ import annotations

from typing import Any

from safepickle.hosts import activation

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


class Patch:
    """What one call of `patch` added. Leaving a `with` block undoes that, and nothing else."""

    def __init__(self, added: list[str]) -> None:
        self._added = added

    def __enter__(self) -> Patch:
        return self

    def __exit__(self, *_: Any) -> None:
        _remove(self._added)

    def __repr__(self) -> str:
        return f"<safepickle patch of {', '.join(filter(activation.is_on, HOSTS)) or 'nothing'}>"


def patch(*hosts: str, fingerprints: bool = False) -> Patch:
    """Make the named libraries, or all of `HOSTS`, pickle with safepickle's reducers.

    It imports none of them, works before or after their import, and reaches child processes.
    With `fingerprints`, datasets and joblib key their caches by `safepickle.fingerprint`.
    """
    names = [*_checked(hosts), *(("datasets", "fingerprints") if fingerprints else ())]
    if fingerprints and "joblib" in names:
        names.append("joblib_memory")
    activation.turn_on("children")
    return Patch([name for name in names if activation.turn_on(name)])


def unpatch(*hosts: str) -> None:
    """Put the named libraries, or all of them, back as they were."""
    _remove(list(_checked(hosts)))


def _remove(names: list[str]) -> None:
    if "datasets" in names:
        activation.turn_off("fingerprints")
    if "joblib" in names:
        activation.turn_off("joblib_memory")
    for name in reversed(names):
        activation.turn_off(name)
    if not any(map(activation.is_on, HOSTS)):
        activation.turn_off("children")


def _checked(hosts: tuple[str, ...]) -> tuple[str, ...]:
    for name in hosts:
        if not isinstance(name, str):
            raise TypeError(f"a host is given by its name, such as 'dill', not as {name!r}")
        if name not in HOSTS:
            raise ValueError(f"there is no host {name!r}; the hosts are {', '.join(HOSTS)}")
    return hosts or HOSTS
