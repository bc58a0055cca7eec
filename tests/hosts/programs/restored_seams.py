"""Compares a host's modules before a patch and after it is undone."""

import importlib
import pickle
import sys
import types
import warnings

import safepickle
from safepickle.hosts import activation

warnings.filterwarnings("error", "safepickle")
host, *modules = sys.argv[1:]
packages = {name.partition(".")[0] for name in [*modules, "pickle", "multiprocessing"]}


def snapshot():
    state = {"dispatch": dict(pickle._Pickler.dispatch)}
    for name, module in list(sys.modules.items()):
        if name.partition(".")[0] in packages:
            for key, value in list(vars(module).items()):
                state[name, key] = id(value)
                if isinstance(value, type):
                    state[name, key, "body"] = {k: id(v) for k, v in vars(value).items()}
                elif isinstance(value, types.FunctionType):
                    state[name, key, "code"] = value.__code__, value.__kwdefaults__, {**vars(value)}
                elif key == "_current_process":
                    state[name, key, "config"] = dict(value._config)
    return state


def differences(before):
    after = snapshot()
    return [key for key in before if before[key] != after.get(key)]


safepickle.patch(host)
for name in modules:
    importlib.import_module(name)
seams = importlib.import_module(f"safepickle.hosts.{host}").SEAMS
is_early_dask = host == "dask" and sys.modules["dask"].__version__ < "2025"
later = {"dask.tokenize"} if is_early_dask else set()
for name in seams.keys() - later:
    assert name in sys.modules or name.partition(".")[0] not in packages, name
safepickle.unpatch()
before = snapshot()
for _ in range(2):
    safepickle.patch(host)
    safepickle.patch(host)
    assert activation.is_on(host)
    assert any(
        str(key[0]).partition(".")[0] == modules[0].partition(".")[0] for key in differences(before)
    )
    safepickle.unpatch()
    assert not differences(before), differences(before)
