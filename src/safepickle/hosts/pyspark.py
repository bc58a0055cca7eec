"""PySpark: its own cloudpickle, the commands that it sends to workers, and its broadcasts.

One class of serializer writes both what Python reads and what the JVM does. The JVM knows no
function of ours, so a serializer that writes for it is marked, and left to Spark's own pickler.
"""

from __future__ import annotations

import functools
import os
import pickle
import sys
from collections.abc import Callable
from typing import IO, Any

from safepickle.errors import UnpicklableError
from safepickle.hosts.changes import Changes, StandIn, optional
from safepickle.hosts.clusters import Cluster, unpatched
from safepickle.hosts.patching.corrections import is_definition_type
from safepickle.hosts.patching.destinations import HostDestination
from safepickle.hosts.patching.host import Host
from safepickle.hosts.patching.picklers import dump_as_pickle
from safepickle.rebuild import script
from safepickle.reducers.calls import LEFT_TO_PICKLE, Reduction
from safepickle.reducers.context import BuiltinReducer, Context
from safepickle.script.loader import script_name

# Spark keeps workers apart by their environment. With this variable, those that we patch serve
# only commands made under the patch, and those that run RDDs serve no SQL.
_KIND = "SAFEPICKLE_SPARK_TASKS"
# A serializer's attribute: its payloads are for the JVM, or may be the first that a worker loads.
_ROLE = "safepickle_role"


def _context() -> Any:
    cls = getattr(sys.modules.get("pyspark"), "SparkContext", None)
    return None if cls is None else cls._active_spark_context


def _is_running() -> bool:
    return _context() is not None


def _is_client_only() -> bool:
    """The package pyspark-client has Spark Connect, and no RDDs, broadcasts or workers."""
    return bool(getattr(sys.modules["pyspark"], "is_remote_only", bool)())


CLUSTER = Cluster(
    ("pyspark", "py4j"),
    _is_running,
    "safepickle.patch('pyspark') was called after Spark had started. Broadcasts that exist, and "
    "RDDs and UDFs that were used before, keep Spark's own pickler. Call patch('pyspark') before "
    "the session is built",
)


def _patch(pyspark: Any, changes: Changes) -> None:
    CLUSTER.take_over(changes)
    changes.wrap(pyspark.serializers.CloudPickleSerializer, "dumps", _dumps)
    if _is_client_only():
        return
    changes.redirect(sys.modules[pyspark.RDD.__module__]._prepare_for_python_RDD, _prepare_command)
    changes.wrap(pyspark.RDD, "_pickled", _pickled_for_jvm)
    broadcasts = sys.modules[pyspark.Broadcast.__module__]
    changes.replace(broadcasts, "pickle", StandIn(pickle, dump=_dump_broadcast))


def _dumps(stock: Callable[[Any, object], bytes], serializer: Any, obj: object) -> bytes:
    role = vars(serializer).get(_ROLE)
    if role == "jvm" or (role is None and _runs_sql()):
        with unpatched():
            return stock(serializer, obj)
    payload = stock(serializer, obj)
    return _self_contained(payload) if role == "first" else payload


def _runs_sql() -> bool:
    """Whether this worker's results go to the JVM. It makes their serializer before we arrive."""
    is_worker = not _is_client_only() and sys.modules["pyspark"].SparkFiles._is_running_on_worker
    return bool(is_worker) and os.environ.get(_KIND) != "rdd"


def _self_contained(payload: bytes) -> bytes:
    return _preamble() + payload if b"safepickle" in payload else payload


def _preamble() -> bytes:
    context = _context()
    return CLUSTER.preamble(None if context is None else functools.partial(_send, context))


def _send(context: Any, name: str, archive: bytes) -> None:
    path = os.path.join(context._temp_dir, name)
    with context._lock:
        if not os.path.exists(path):
            try:
                with open(path, "wb") as file:
                    file.write(archive)
                context.addFile(path)
            except BaseException:
                os.remove(path)  # or the next command would take it for sent
                raise


def _prepare_command(stock: Callable[..., Any], context: Any, command: Any) -> tuple[Any, ...]:
    preamble = _preamble()  # first, so that a broadcast in a reducer is counted as the command's
    payload, broadcasts, environment, *rest = stock(context, command)
    serializer = sys.modules["pyspark.serializers"].Serializer
    is_rdd = type(command) is tuple and isinstance(command[-1], serializer)
    return preamble + payload, broadcasts, {**environment, _KIND: "rdd" if is_rdd else "sql"}, *rest


def _pickled_for_jvm(stock: Callable[[Any], Any], rdd: Any) -> Any:
    serializers = sys.modules["pyspark.serializers"]
    rows = _marked(serializers.CPickleSerializer, "jvm")
    return rdd._reserialize(serializers.AutoBatchedSerializer(rows))


def _dump_broadcast(value: object, file: IO[bytes], protocol: int) -> None:
    """With encryption on, a worker loads a broadcast before the task's command."""
    file.write(_preamble())
    dump_as_pickle(_BROADCASTS, value, file, protocol)


class _Broadcasts(Host):
    """Spark writes these with plain pickle, whose names of the script no worker can find."""

    by_value = ()  # so that each function and class is put to the destination

    def destination(self, pickler: object) -> HostDestination:
        return _WorkersAndDriver()


class _WorkersAndDriver(HostDestination):
    """The driver finds the script's functions and classes by name. Workers get copies."""

    def wrap(self, cls: type, inner: BuiltinReducer | None) -> BuiltinReducer | None:
        return self._reduce if inner is not None and is_definition_type(cls) else inner

    def _reduce(self, obj: Any, context: Context) -> Reduction:
        name = script_name(obj) if obj.__module__ == "__main__" else None
        if name is None and self.by_name(obj, context) and not CLUSTER.sends(obj.__module__):
            return LEFT_TO_PICKLE
        if name is None:
            return pickle.loads, (CLUSTER.dumps(obj),)
        try:
            return script.named_or_copy, (name, script.family, (), CLUSTER.dumps(obj))
        except UnpicklableError:  # as unpatched, only the driver can read it then
            return LEFT_TO_PICKLE


_BROADCASTS = _Broadcasts(to_process=True)


def _marked(cls: type, role: str, *args: Any, **kwargs: Any) -> Any:
    serializer = cls(*args, **kwargs)
    setattr(serializer, _ROLE, role)
    return serializer


def _marking(name: str, role: str) -> Callable[[Any, Changes], None]:
    """A seam that marks the serializers which one module makes."""

    def seam(module: Any, changes: Changes) -> None:
        changes.replace(module, name, functools.partial(_marked, getattr(module, name), role))

    return seam


def _patch_worker(module: Any, changes: Changes) -> None:
    """This one writes accumulators' updates, and the commands that a data source plans."""
    changes.add(module.pickleSer, _ROLE, "first")


_FOR_CONNECT = optional(_marking("CloudPickleSerializer", "first"))
SEAMS = {
    "pyspark": _patch,
    "pyspark.worker_util": _patch_worker,
    "pyspark.sql.types": _marking("CloudPickleSerializer", "jvm"),  # a class, in a stored schema
    "pyspark.ml.common": _marking("CPickleSerializer", "jvm"),
    "pyspark.mllib.common": _marking("CPickleSerializer", "jvm"),
    "pyspark.sql.connect.expressions": _FOR_CONNECT,
    "pyspark.sql.connect.plan": _FOR_CONNECT,
    "pyspark.sql.connect.streaming.readwriter": _FOR_CONNECT,
}
