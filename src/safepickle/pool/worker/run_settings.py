"""What a script sets for its whole run, in Python and in libraries, for workers that never ran it.

Nothing is imported for the sake of a setting: each is applied when its module has been imported.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import pickle
import sys
import warnings
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from safepickle.dumping.pickler import dumps
from safepickle.errors import UnpicklableError
from safepickle.import_hooks import after_import
from safepickle.script.namespace import main_variables

Values = dict[str, Any]
Payloads = list[dict[str, bytes]]  # for each group of a module's settings


class _Settings(NamedTuple):
    """How to read some settings of a module by name, and how to write one."""

    read: Callable[[Any], Values]
    write: Callable[[Any, str, Any], object]


def _pairs(**setter_by_getter: str) -> _Settings:
    """Settings with a function to get each, and one to set it. Older releases lack some."""
    return _Settings(
        lambda module: {n: getattr(module, n)() for n in setter_by_getter if hasattr(module, n)},
        lambda module, getter, value: getattr(module, setter_by_getter[getter])(value),
    )


def _keywords(getter: str, setter: str) -> _Settings:
    """Settings that one function gives as a dict, and another takes as keywords."""
    return _Settings(
        lambda module: getattr(module, getter)(),
        lambda module, name, value: getattr(module, setter)(**{name: value}),
    )


def _changed_pandas_options(pandas: Any) -> Values:
    """Read past `get_option`, which warns of each option that is deprecated."""
    config, changed = pandas._config.config, {}
    for name, option in config._registered_options.items():
        value = functools.reduce(dict.__getitem__, name.split("."), config._global_config)
        if value is not option.defval:
            changed[name] = value
    return changed


_SETTINGS = {
    "sys": [
        _pairs(
            getrecursionlimit="setrecursionlimit",
            get_int_max_str_digits="set_int_max_str_digits",
            getswitchinterval="setswitchinterval",
        )
    ],
    "_csv": [_pairs(field_size_limit="field_size_limit")],
    "logging": [
        _Settings(
            lambda module: {name: level for level, name in module._levelToName.items()},
            lambda module, name, level: module.addLevelName(level, name),
        )
    ],
    "socket": [_pairs(getdefaulttimeout="setdefaulttimeout")],
    "decimal": [_pairs(getcontext="setcontext")],
    "_locale": [
        _Settings(
            lambda module: {"all": module.setlocale(module.LC_ALL)},
            lambda module, _, value: module.setlocale(module.LC_ALL, value),
        )
    ],
    "numpy": [
        _keywords("geterr", "seterr"),
        _pairs(geterrcall="seterrcall"),
        _Settings(  # setting any of these clears the formatter
            lambda numpy: {"all": numpy.get_printoptions()},
            lambda numpy, _, options: numpy.set_printoptions(**options),
        ),
    ],
    "pandas": [_Settings(_changed_pandas_options, lambda pandas, *item: pandas.set_option(*item))],
    "sklearn": [_keywords("get_config", "set_config")],
    "torch": [
        _pairs(
            get_default_dtype="set_default_dtype",
            is_grad_enabled="set_grad_enabled",
            is_anomaly_enabled="set_anomaly_enabled",
            are_deterministic_algorithms_enabled="use_deterministic_algorithms",
        )
    ],
}


class RunSettings:
    """The settings of this process, as they are now."""

    def __init__(self) -> None:
        self._package = main_variables().get("__package__")
        self._filters: list[Any] = [
            (action, text, (category.__module__, category.__qualname__), *rest)
            for action, text, categories, *rest in warnings.filters
            for category in (categories if isinstance(categories, tuple) else [categories])
        ]
        self._values = {
            name: _read(name, module)
            for name in _SETTINGS
            if (module := sys.modules.get(name)) and not _is_being_imported(module)
        }

    def adopt(self) -> None:
        main_variables()["__package__"] = self._package
        for name, values in self._values.items():
            after_import(name, functools.partial(_apply, name, values))
        warnings.resetwarnings()
        filters: Any = warnings.filters
        filters += [
            (action, text, _category(*name), *rest) for action, text, name, *rest in self._filters
        ]


def _is_being_imported(module: ModuleType) -> bool:
    return getattr(module.__spec__, "_initializing", False)


def _dumped(values: Values) -> dict[str, bytes]:
    """Loading one may import its library. One that cannot be pickled keeps the worker's value."""
    payloads = {}
    for name, value in values.items():
        with contextlib.suppress(UnpicklableError):
            payloads[name] = dumps(value)
    return payloads


def _read(name: str, module: ModuleType) -> Payloads:
    return [_dumped(settings.read(module)) for settings in _SETTINGS[name]]


_applied_here = contextvars.ContextVar[frozenset[str]]("applied", default=frozenset())
_applied: list[tuple[str, Payloads, ModuleType, Payloads]] = []  # since the last `catch_up`


def _apply(name: str, values: Payloads, module: ModuleType) -> None:
    defaults = _read(name, module)
    _write(name, values, module, defaults)
    _applied_here.set(_applied_here.get() | {name})
    _applied.append((name, values, module, defaults))


def catch_up() -> None:
    """Before a task. Some settings hold only in the thread or context that imported the module."""
    while _applied:
        name, values, module, defaults = _applied.pop()
        if name not in _applied_here.get():
            untouched = [
                {key: value for key, value in wanted.items() if own.get(key) == default.get(key)}
                for wanted, own, default in zip(values, _read(name, module), defaults, strict=True)
            ]
            _write(name, untouched, module, defaults)


def _write(name: str, values: Payloads, module: ModuleType, defaults: Payloads) -> None:
    for settings, payloads, default in zip(_SETTINGS[name], values, defaults, strict=True):
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the parent has heard that an option is deprecated
            for key, payload in payloads.items():
                if default.get(key) != payload:
                    settings.write(module, key, pickle.loads(payload))


class _NamedCategory(type):
    """Stands in a filter for a category that this process may never import."""

    def __subclasscheck__(cls, subclass: type) -> bool:
        name = cls.__module__, cls.__qualname__
        return any((base.__module__, base.__qualname__) == name for base in subclass.__mro__)


def _category(module: str, qualname: str) -> object:
    if module == "builtins" and hasattr(sys.modules[module], qualname):
        return getattr(sys.modules[module], qualname)
    return _NamedCategory(qualname, (Warning,), {"__module__": module})
