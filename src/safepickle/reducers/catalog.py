"""Which built-in reducer serves which type. A family's file is imported when it is first needed."""

from __future__ import annotations

import _thread
import collections
import functools
import io
import sys
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import cloudpickle

from safepickle.imports import lazy_module
from safepickle.introspect import origins
from safepickle.reducers import by_owner, classes, functions, inherited, instances, services
from safepickle.reducers.calls import Call, Reduction
from safepickle.reducers.context import BuiltinReducer, Context
from safepickle.registry import Registry, Target

if TYPE_CHECKING:
    from safepickle.reducers import dill_entries
else:
    dill_entries = lazy_module("reducers.dill_entries")

CLOUDPICKLE_TABLE = cloudpickle.Pickler.dispatch_table.maps[0]

# For reading only. Unlike users' reducers, these take the context as their second argument.
builtin_registry = Registry(None)


class _Lazy:
    """A reducer named "file.function"."""

    def __init__(self, name: str) -> None:
        self.name = name
        file, _, self._function = name.rpartition(".")
        self._module = lazy_module(f"reducers.{file}")

    @property
    def function(self) -> BuiltinReducer:
        return getattr(self._module, self._function)  # type: ignore[no-any-return]

    def __reduce__(self) -> Reduction:
        return _Lazy, (self.name,)

    def __call__(self, obj: Any, context: Context) -> Reduction:
        return self.function(obj, context)

    def __repr__(self) -> str:
        return f"<reducer {self.name}>"


def _add(name: str, *targets: Target, subclasses: bool = True, over_hooks: bool = False) -> None:
    reducer = _Lazy(name)
    for target in targets:
        builtin_registry.register(target, reducer, subclasses=subclasses, over_hooks=over_hooks)


def reducer_for(cls: type) -> BuiltinReducer | None:
    """The built-in reducer for a type, then cloudpickle's, then a check of pickle's default."""
    if cls in _CODE_TYPES:
        return _CODE_TYPES[cls]
    lazy = builtin_registry.lookup(cls)
    if isinstance(lazy, _Lazy):
        if lazy.function not in (instances.reduce_value, instances.reduce_container):
            return lazy.function
        standard = origins.is_standard(cls.__module__)
        reducer = None if standard else inherited.wrap_container(cls, lazy.function)
    elif cls in CLOUDPICKLE_TABLE:
        return _reduce_with_cloudpickle
    elif getattr(vars(cls).get("__getstate__"), "__module__", "") == "torch.nn.utils.parametrize":
        return _Lazy("libraries.torch.reduce_parametrized").function  # a class for each instance
    else:
        reducer = by_owner.wrap(cls, inherited.wrap(cls, instances.reducer_for_plain(cls)))
    return services.with_services(cls, reducer)


def reducer_for_subclass(cls: type) -> BuiltinReducer | None:
    """The reducer that adds what a class's inherited hook would lose, if that can be anything."""
    if issubclass(cls, getattr(sys.modules.get("numpy"), "ndarray", ())):
        return inherited.wrap(cls, None)  # the reducer for arrays also changes their flags
    reducer = reducer_for(cls)
    is_live = may_hold_resource(reducer) and _family_of(reducer) not in ("services", "standard")
    return None if is_live or reducer in instances.DEFAULT_REDUCERS else reducer


def _family_of(reducer: BuiltinReducer | None) -> str:
    """The name of the file that has a built-in reducer."""
    return str(getattr(reducer, "__module__", "")).rpartition(".")[2]


def may_hold_resource(reducer: BuiltinReducer | None) -> bool:
    """Whether a built-in reducer is for an object that can own a lock, file or connection."""
    return takes_whole(reducer) and _family_of(reducer) not in _FAMILIES_OF_VALUES


def shares_parts(reducer: BuiltinReducer | None) -> str | None:
    """The file of a built-in reducer whose objects may be views of one thing, such as a tree."""
    module = str(getattr(reducer, "__module__", ""))
    is_shared = ".libraries." in module or _family_of(reducer) in ("foreign", "weak")
    return module if is_shared and may_hold_resource(reducer) else None


def takes_whole(reducer: BuiltinReducer | None) -> bool:
    """Whether a reducer is built in, and may leave out a part on which pickle's own way fails."""
    is_built_in = str(getattr(reducer, "__module__", "")).startswith(f"{__package__}.")
    return is_built_in and _family_of(reducer) not in _FAMILIES_OF_DATA


_FAMILIES_OF_DATA = ("by_owner", "catalog", "inherited", "instances", "places", "torch")
_FAMILIES_OF_VALUES = frozenset(
    {"classes", "exceptions", "functions", "hints", "iterators", "views"}
    | {"numpy", "pydantic", "tokenizers"}
)


def _reduce_with_cloudpickle(obj: Any, context: Context) -> Reduction:
    return CLOUDPICKLE_TABLE[type(obj)](obj)


def registered_with_dill(cls: type, save: Callable[..., None]) -> BuiltinReducer | None:
    """An entry of dill's table as a reducer, if a user put it there."""
    if getattr(save, "__module__", None) in ("dill._dill", "pickle"):
        return None
    if cls in _CODE_TYPES or dill_entries.wraps_dills_own(cls, save):
        return None
    return lambda obj, context: dill_entries.reduce_with_dill(save, context.protocol, obj)


_CODE_TYPES: dict[type, BuiltinReducer | None] = {
    Call: None,
    type: classes.reduce_class,
    types.FunctionType: functions.reduce_function,
    types.CodeType: functions.reduce_code,
    types.CellType: functions.reduce_cell,
    types.MethodType: functions.reduce_method,
    types.ModuleType: functions.reduce_module,
    types.BuiltinFunctionType: None,
}

_add("functions.reduce_module", types.ModuleType)
_add("functions.reduce_cached", type(functools.lru_cache(len)))
_add("functions.reduce_context_manager", "contextlib._GeneratorContextManagerBase")
_add("functions.reduce_wrapper", classmethod, staticmethod)
# A metaclass's hooks say nothing about its classes: pickle never calls them.
_add("classes.reduce_class", type, over_hooks=True)
_add("classes.reduce_descriptor", types.GetSetDescriptorType, types.MemberDescriptorType)
_add("classes.reduce_property", property)
_add("classes.reduce_cached_property", functools.cached_property)
_add("classes.reduce_member", "enum.Enum")
_add("instances.reduce_container", "builtins.dict", "builtins.list", "builtins.set")
_add("instances.reduce_container", collections.OrderedDict, collections.defaultdict)
_add("instances.reduce_container", collections.Counter, collections.deque)
_add("instances.reduce_value", "builtins.frozenset", "builtins.bytearray", "decimal.Decimal")
_add(
    "instances.reduce_value", *(f"datetime.{n}" for n in ("date", "datetime", "time", "timedelta"))
)
_add(
    "instances.reduce_value",
    "array.array",
    "fractions.Fraction",
    "pathlib.PurePath",
    "pathlib._local.PurePath",
)
_add("exceptions.reduce_exception", BaseException, over_hooks=True)
_add("exceptions.reduce_traceback", types.TracebackType)

_add("loggers.reduce_logger", "logging.Logger", "logging.RootLogger")
_add("loggers.reduce_handler", "logging.Handler")
_add("loggers.reduce_file_handler", "logging.FileHandler")
_add("loggers.reduce_socket_handler", "logging.handlers.SocketHandler")
_add("loggers.reduce_socket_handler", "logging.handlers.SysLogHandler")

_add("threads.reduce_lock", _thread.LockType)
_add("threads.reduce_reentrant_lock", "_thread.RLock", "threading._RLock")
_add("threads.reduce_condition", "threading.Condition")
_add("threads.reduce_bounded_semaphore", "threading.BoundedSemaphore")
_add("threads.reduce_barrier", "threading.Barrier")
_add("threads.reduce_simple_queue", "_queue.SimpleQueue")
_add("threads.reduce_local", "_thread._local")
_add("threads.reduce_context_variable", "_contextvars.ContextVar")
_add("threads.reduce_context", "_contextvars.Context")
_add("threads.reduce_future", "concurrent.futures._base.Future")
_add("threads.reduce_loop_bound", "asyncio.mixins._LoopBoundMixin")

_add("executors.reduce_thread_executor", "concurrent.futures.thread.ThreadPoolExecutor")
_add("executors.reduce_process_executor", "concurrent.futures.process.ProcessPoolExecutor")

_add("foreign.reduce_library", "ctypes.CDLL")
_add("foreign.reduce_function", "_ctypes.CFuncPtr", "_ctypes.PyCFuncPtr")
_add("foreign.reduce_prototype", "_ctypes.PyCFuncPtrType")
_add("foreign.reduce_data", "_ctypes._CData")
_add("foreign.reduce_derived_type", "_ctypes.PyCArrayType", "_ctypes.PyCPointerType")

_add("files.reduce_text", io.TextIOWrapper)
_add("files.reduce_raw", io.FileIO)
_add("files.reduce_buffered", io.BufferedReader, io.BufferedWriter, io.BufferedRandom)
_add("files.reduce_content", "safepickle.rebuild.files.Content")
_add("files.reduce_stream", "_io._IOBase")
_add("files.reduce_compressed", "gzip.GzipFile", "bz2.BZ2File", "lzma.LZMAFile")
_add("files.reduce_temporary", "tempfile._TemporaryFileWrapper")

_add("weak.reduce_reference", "weakref.ReferenceType", "builtins.weakref")
_add("weak.reduce_weak_method", "weakref.WeakMethod")
_add("weak.reduce_proxy", "weakref.ProxyType", "weakref.CallableProxyType")
_add("weak.reduce_proxy", "builtins.weakproxy", "builtins.weakcallableproxy")
_add("weak.reduce_container", "weakref.WeakValueDictionary", "weakref.WeakKeyDictionary")
_add("weak.reduce_container", "_weakrefset.WeakSet")

_add("views.reduce_mapping_proxy", types.MappingProxyType)
_add("views.reduce_dict_view", "builtins.dict_keys", "builtins.dict_values", "builtins.dict_items")
_add("views.reduce_memoryview", memoryview)

_add("standard.reduce_struct", "_struct.Struct")
_add("standard.reduce_match", "re.Match")
_add("standard.reduce_random", "random.Random", over_hooks=True)
_add("standard.reduce_service", "calendar.TextCalendar", "reprlib.Repr", subclasses=False)
_add("standard.reduce_service", "decimal.Context", "logging.Manager", subclasses=False)
_add("standard.reduce_service", "unittest.loader.TestLoader", subclasses=False)
_add("standard.reduce_service", "multiprocessing.context.DefaultContext", subclasses=False)
_add("standard.reduce_service", "multiprocess.context.DefaultContext", subclasses=False)
_add("standard.reduce_environment", "os._Environ")
_add("standard.reduce_key", "functools.KeyWrapper")
_add("standard.reduce_argument", "argparse.Action", "argparse._ActionsContainer")
_add("standard.reduce_super", super)
if sys.version_info >= (3, 14):  # itertools lost its own reducers
    _add("iterators.reduce_count", "itertools.count", subclasses=False)
    _add("iterators.reduce_repeat", "itertools.repeat", subclasses=False)
    _add("iterators.reduce_cycle", "itertools.cycle", subclasses=False)
    _add("iterators.reduce_chain", "itertools.chain", subclasses=False)
    _add("iterators.reduce_stateless", "itertools.starmap", "itertools.filterfalse")
    _add("iterators.reduce_stateless", "itertools.compress")

_add("hints.reduce_variable", "typing.TypeVar", "typing.ParamSpec", "typing.TypeVarTuple")
_add("hints.reduce_new_type", "typing.NewType")
_add("hints.reduce_alias", "typing.TypeAliasType")
_add("hints.reduce_forward_reference", "typing.ForwardRef", "annotationlib.ForwardRef")

_add("refusals.refuse_connection", "_socket.socket", "socket.socket", "ssl.SSLSocket")
_add("refusals.refuse_database", "sqlite3.Connection", "sqlite3.Cursor")
_add("refusals.refuse_generator", types.GeneratorType, types.AsyncGeneratorType)
_add("refusals.refuse_generator", types.CoroutineType, types.FrameType)
_add("refusals.refuse_worker", "threading.Thread", "subprocess.Popen")
_add("refusals.refuse_worker", "safepickle.pool.executor.ProcessPoolExecutor")
_add("refusals.refuse_worker", "loky.process_executor.ProcessPoolExecutor")
_add("refusals.refuse_worker", "joblib.externals.loky.process_executor.ProcessPoolExecutor")
_add("refusals.refuse_worker", "distributed.cfexecutor.ClientExecutor")
_add("refusals.refuse_worker", "multiprocessing.pool.Pool", "multiprocess.pool.Pool")
_add("refusals.refuse_started", "multiprocessing.process.BaseProcess")
_add("refusals.refuse_started", "multiprocess.process.BaseProcess")
_add("refusals.refuse_pending", "multiprocessing.pool.ApplyResult", "multiprocess.pool.ApplyResult")
_add("refusals.refuse_pending", "multiprocessing.pool.IMapIterator")
_add("refusals.refuse_pending", "multiprocess.pool.IMapIterator")
_add("refusals.refuse_loop", "asyncio.events.AbstractEventLoop")
_add("refusals.refuse_task", "_asyncio.Future")
_add("refusals.refuse_mapping", "mmap.mmap")
_add("refusals.refuse_selector", "selectors.BaseSelector")
_add("refusals.refuse_tls", "ssl.SSLContext", "truststore._api.SSLContext")
_add("refusals.refuse_writing", "zipfile.ZipFile", "tarfile.TarFile")
_add("refusals.refuse_hash", "_hashlib.HASH", "_hashlib.HMAC", "_blake2.blake2b", "_blake2.blake2s")
_add("refusals.refuse_descriptor", "multiprocessing.connection._ConnectionBase")
_add("refusals.refuse_descriptor", "multiprocess.connection._ConnectionBase")

_add("libraries.numpy.reduce_array", "numpy.ndarray", "numpy.ma.MaskedArray")
_add("libraries.numpy.reduce_array", "numpy.ma.core.MaskedArray")
_add("libraries.numpy.reduce_memmap", "numpy.memmap")
_add("libraries.numpy.reduce_scalar", "numpy.generic")
_add("libraries.numpy.reduce_float", "numpy.float64", "numpy.float32", subclasses=False)
_add("libraries.numpy.reduce_integer", "numpy.int64", "numpy.int32", subclasses=False)
_add("libraries.numpy.reduce_dtype", "numpy.dtypes.LongLongDType", "numpy.dtypes.ULongLongDType")
if sys.platform == "win32":
    _add("libraries.numpy.reduce_dtype", "numpy.dtypes.IntDType", "numpy.dtypes.UIntDType")
_add("libraries.numpy.reduce_ufunc", "numpy.ufunc")
_add("libraries.numpy.reduce_bit_generator", "numpy.random.bit_generator.BitGenerator")
_add("libraries.numpy.reduce_generator", "numpy.random._generator.Generator")
_add("libraries.numpy.reduce_random_state", "numpy.random.mtrand.RandomState")

# These are shared wherever they are made. services.py finds a library's other services by itself.
_add("libraries.signals.reduce_blinker_signal", "blinker.base.Signal")
_add("libraries.signals.reduce_django_signal", "django.dispatch.dispatcher.Signal")
_add("libraries.prometheus.reduce_metric", "prometheus_client.metrics.MetricWrapperBase")
_add("libraries.django.reduce_cache", "django.core.cache.backends.base.BaseCache")
_add("libraries.django.reduce_database", "django.db.backends.base.base.BaseDatabaseWrapper")
_add(
    "services.reduce_service",
    "celery.utils.dispatch.signal.Signal",
    "django.utils.connection.ConnectionProxy",
    "networkx.utils.configs.BackendPriorities",
    "networkx.utils.configs.NetworkXConfig",
    "opentelemetry.metrics.Instrument",
    "opentelemetry.metrics.Meter",
    "opentelemetry.metrics._internal.Meter",
    "opentelemetry.metrics._internal.instrument.Instrument",
    "opentelemetry.trace.Tracer",
    "prometheus_client.registry.CollectorRegistry",
    "werkzeug.local.LocalProxy",
)

_add("libraries.fsspec.reduce_local_file", "fsspec.implementations.local.LocalFileOpener")
_add("files.reduce_text", "fsspec.core.PickleableTextIOWrapper")
_add("libraries.httpcore.reduce_pool", "httpcore.ConnectionPool", "httpcore.AsyncConnectionPool")
_add("libraries.httpcore.reduce_pool", "httpcore2.ConnectionPool", "httpcore2.AsyncConnectionPool")
_add("libraries.redis.reduce_pool", "redis.connection.ConnectionPool")
_add("libraries.redis.reduce_pool", "redis.asyncio.connection.ConnectionPool")
_add("libraries.redis.reduce_connection", "redis.connection.AbstractConnection")
_add("libraries.redis.reduce_connection", "redis.asyncio.connection.AbstractConnection")
_add("libraries.hdf5.reduce_h5py_file", "h5py._hl.files.File")
_add(
    "libraries.hdf5.reduce_h5py_member",
    "h5py._hl.group.Group",
    "h5py._hl.dataset.Dataset",
    "h5py._hl.datatype.Datatype",
)
_add("libraries.hdf5.reduce_h5py_id", "h5py._objects.ObjectID", over_hooks=True)
_add("libraries.hdf5.reduce_h5py_config", "h5py.h5.H5PYConfig")
_add("libraries.hdf5.refuse_h5py_reference", "h5py.h5r.Reference", over_hooks=True)
_add("libraries.hdf5.reduce_netcdf_dataset", "netCDF4._netCDF4.Dataset", subclasses=False)
_add("libraries.hdf5.reduce_netcdf_group", "netCDF4._netCDF4.Group")
_add("libraries.hdf5.reduce_netcdf_variable", "netCDF4._netCDF4.Variable")
_add("libraries.hdf5.reduce_netcdf_dimension", "netCDF4._netCDF4.Dimension")
_add("libraries.lxml.reduce_element", "lxml.etree._Element")
_add("libraries.lxml.reduce_attributes", "lxml.etree._Attrib")
_add("libraries.lxml.reduce_name", "lxml.etree.QName", subclasses=False)
_add("libraries.lxml.reduce_tree", "lxml.etree._ElementTree", subclasses=False)
_add("libraries.botocore.reduce_loader", "botocore.loaders.Loader")
_add("libraries.loguru.reduce_core", "loguru._logger.Core")
_add("libraries.requests.reduce_configured", "requests.sessions.Session")
_add("libraries.requests.reduce_configured", "requests.adapters.HTTPAdapter")
_add("libraries.sqlalchemy.reduce_engine", "sqlalchemy.engine.base.Engine")
_add("libraries.sqlalchemy.reduce_session", "sqlalchemy.orm.session.Session")
_add("refusals.refuse_database", "sqlalchemy.engine.base.Connection")
_add("refusals.refuse_database", "sqlalchemy.engine.base.Transaction")
_add("libraries.sympy.reduce_polynomial", "sympy.polys.polytools.Poly", subclasses=False)
_add("libraries.sympy.reduce_polynomial", "sympy.polys.polytools.PurePoly", subclasses=False)
_add("libraries.sympy.reduce_floats", "sympy.polys.domains.realfield.RealField")
_add("libraries.sympy.reduce_floats", "sympy.polys.domains.complexfield.ComplexField")
_add("libraries.sympy.reduce_ring", "sympy.polys.rings.PolyRing", subclasses=False)
_add("libraries.tokenizers.reduce_tokenizer", "tokenizers.Tokenizer")
_add("libraries.torch.reduce_storage", "torch.storage.TypedStorage", subclasses=False)
_add("libraries.torch.reduce_untyped", "torch.storage.UntypedStorage", subclasses=False)
_add("libraries.torch.reduce_tensor", "torch.Tensor", "torch.nn.parameter.Parameter")
_add("libraries.urllib3.reduce_manager", "urllib3.poolmanager.PoolManager")
_add("libraries.urllib3.reduce_pool", "urllib3.connectionpool.HTTPConnectionPool")
_add(
    "libraries.filelock.reduce_lock",
    "filelock._api.BaseFileLock",
    "filelock._core._lock.BaseFileLock",
)
_add("libraries.numba.reduce_list", "numba.typed.typedlist.List")
_add("libraries.numba.reduce_dict", "numba.typed.typeddict.Dict")
_add(
    "libraries.pydantic.reduce_model_class", "pydantic._internal._model_construction.ModelMetaclass"
)
_add(
    "libraries.sqlalchemy_expressions.reduce_expression",
    "sqlalchemy.sql.elements.ClauseElement",
    over_hooks=True,
)
_add("libraries.sqlalchemy.reduce_mapper", "sqlalchemy.orm.mapper.Mapper")
_add(
    "libraries.structlog.reduce_writer",
    "structlog._output.PrintLogger",
    "structlog._output.WriteLogger",
    "structlog._output.BytesLogger",
)
_add("libraries.msgspec.reduce_struct_class", "msgspec._core.StructMeta", over_hooks=True)
_add("libraries.protobuf.reduce_message_class", "google._upb._message.MessageMeta")
_add("libraries.wrapt.reduce_proxy", "_wrappers.ObjectProxy", "wrapt.wrappers.ObjectProxy")
_add("libraries.error_parts.reduce_error_log", "lxml.etree._ListErrorLog")
_add("libraries.error_parts.reduce_log_entry", "lxml.etree._LogEntry")
_add("libraries.error_parts.reduce_headers", "multidict._multidict.MultiDictProxy")
_add("libraries.error_parts.reduce_headers", "multidict._multidict.CIMultiDictProxy")
_add("libraries.error_parts.reduce_finished_response", "aiohttp.client_reqrep.ClientResponse")
_add("libraries.torch.reduce_generator", "torch._C.Generator")
_add("libraries.torch.reduce_operator", "torch._ops.OpOverload", "torch._ops.OpOverloadPacket")
