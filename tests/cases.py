"""Objects dumped in one interpreter, then loaded and checked in a fresh one.

A case is a table in one of the TOML files in corpus/:

    name, kind   its name, and the family of faults that it belongs to
    needs        libraries without which it is skipped
    python       the oldest Python that can run it
    expect       "refuse" where the right result is a refusal
    files        modules that both processes can import
    make         run as __main__; binds `obj`
    setup        run in the loading process before the load
    check        run there afterwards, with `obj` bound

The cases are model-written variations on public bug reports, chosen where other picklers fail.
"""

import importlib.util
import sys

import pytest
from support import ROOT, run_python, write_files

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

CASES = [
    case
    for path in sorted((ROOT / "tests" / "corpus").glob("*.toml"))
    for case in tomllib.loads(path.read_text(encoding="utf-8"))["case"]
]
# The runner keeps its names out of __main__, where the case's own live.
RUNNER = """
def run(step, ways):
    import os, pathlib, pickle, sys, safepickle
    del globals()["run"]
    def script(name):
        path = pathlib.Path(name + "_script.py")
        exec(compile(path.read_text(encoding="utf-8"), str(path), "exec"), globals())
    def walked(obj):
        from safepickle.dumping.driver import dump_carefully
        from safepickle.dumping.context import DumpContext
        return b"".join(dump_carefully(obj, DumpContext()).chunks)
    dumps = {
        "default": safepickle.dumps,
        "protocol-2": lambda obj: safepickle.dumps(obj, 2),
        "dill": lambda obj: safepickle.dumps(obj, backend="dill"),
        "walker": walked,
        "portable": lambda obj: safepickle.dumps(obj, portable=True),
        "by-value": lambda obj: safepickle.dumps(obj, by_value="local"),
    }
    if step == "load":
        script("setup")
        globals()["obj"] = pickle.loads(pathlib.Path(ways[0]).read_bytes())
        script("check")
    else:
        script("make")
        for way in ways:
            try:
                pathlib.Path(way).write_bytes(dumps[way](globals()["obj"]))
            except safepickle.UnpicklableError as error:
                assert step == "refuse" and error.culprits, error
            else:
                assert step == "dump", "dumped what cannot be restored"
    os._exit(0)  # a case may leave threads running
run(__import__("sys").argv[1], __import__("sys").argv[2:])
"""


def prepare(case, folder):
    """Skip the test if the case cannot run here. Otherwise write its scripts and modules."""
    if sys.version_info < tuple(map(int, case.get("python", "3").split("."))):
        pytest.skip(f"needs Python {case['python']}")
    if missing := [name for name in case.get("needs", []) if not importlib.util.find_spec(name)]:
        pytest.skip(f"needs {missing}")
    scripts = {f"{stage}_script.py": case.get(stage, "") for stage in ("make", "setup", "check")}
    write_files(folder, {**case.get("files", {}), **scripts})


def dump(case, way, folder):
    """Write the payload to a file named after the way, or check that it is refused."""
    step = "refuse" if case.get("expect") == "refuse" else "dump"
    run_python("-c", RUNNER, step, way, cwd=folder, env={"PYTHONHASHSEED": "1"})


def load_and_check(payload, folder):
    (folder / "make_script.py").unlink()
    run_python("-c", RUNNER, "load", payload, cwd=folder, env={"PYTHONHASHSEED": "2"})
