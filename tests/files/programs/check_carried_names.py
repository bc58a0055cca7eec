"""Loads each standalone payload alone, and looks for every global that its code reaches."""

import builtins
import dis
import itertools
import pickle
import sys
import types
from pathlib import Path


def codes(code):
    yield code
    for constant in code.co_consts:
        if type(constant) is types.CodeType:
            yield from codes(constant)


def check(code, variables):
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for step, following in itertools.pairwise(steps):
        if step.opname == "IMPORT_NAME":
            assert sys.modules.get(step.argval.partition(".")[0], 1), (name, step.argval)
        if step.opname == "LOAD_GLOBAL" and step.argval not in vars(builtins):
            value = variables[step.argval]
            if value in carried.values() and following.opname in ("LOAD_ATTR", "LOAD_METHOD"):
                getattr(value, following.argval)


for name, payload in pickle.loads(Path("payloads").read_bytes()).items():
    assert pickle.loads(payload).__name__ == name.rpartition(".")[2]
    carried = {key: sys.modules.pop(key) for key in list(sys.modules) if "_safepickle" in key}
    for module in carried.values():
        values = list(vars(module).values())
        values += [m for v in values if isinstance(v, type) for m in vars(v).values()]
        for value in values:
            function = getattr(value, "__wrapped__", getattr(value, "fget", value))
            if type(function) is types.FunctionType and function.__globals__ is vars(module):
                for code in codes(function.__code__):
                    check(code, vars(module))
