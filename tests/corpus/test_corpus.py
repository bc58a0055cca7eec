"""Objects dumped in one interpreter, then loaded and checked in a fresh one.

A case is a table in one of the TOML files here:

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
from pathlib import Path

import pytest
from support import run_python, write_files

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

CASES = [
    case
    for path in sorted(Path(__file__).parent.glob("*.toml"))
    for case in tomllib.loads(path.read_text(encoding="utf-8"))["case"]
]
# The runner keeps its names out of __main__, where the case's own live.
RUNNER = """
def run(step, ways):
    import os, pathlib, pickle, sys, safepickle
    del globals()["run"]
    def script(name):
        path = pathlib.Path(name + "_script.py").resolve()
        exec(compile(path.read_text(encoding="utf-8"), str(path), "exec"), globals())
    def walked(obj):
        from safepickle.pickler import walk
        from safepickle.reducers.session import Session
        return b"".join(walk(obj, Session()).chunks)
    dumps = {
        "default": safepickle.dumps,
        "protocol-2": lambda obj: safepickle.dumps(obj, 2),
        "dill": lambda obj: safepickle.dumps(obj, backend="dill"),
        "walker": walked,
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
WAYS = ["default", "protocol-2", "dill", "walker"]


def trials():
    """Every case by default, and the language's cases in one further way each, in turn."""
    for number, case in enumerate(CASES):
        others = [] if case.get("needs") else [WAYS[1 + number % 3]]
        for way in ["default", *others]:
            yield pytest.param(case, way, id=f"{case['name']}-{way}")


@pytest.mark.parametrize(("case", "way"), list(trials()))
def test_case(case, way, tmp_path):
    if sys.version_info < tuple(map(int, case.get("python", "3").split("."))):
        pytest.skip(f"needs Python {case['python']}")
    if missing := [name for name in case.get("needs", []) if not importlib.util.find_spec(name)]:
        pytest.skip(f"needs {missing}")
    scripts = {f"{stage}_script.py": case.get(stage, "") for stage in ("make", "setup", "check")}
    write_files(tmp_path, {**case.get("files", {}), **scripts})
    step = "refuse" if case.get("expect") == "refuse" else "dump"
    run_python("-c", RUNNER, step, way, cwd=tmp_path, env={"PYTHONHASHSEED": "1"})
    if step == "dump":
        (tmp_path / "make_script.py").unlink()
        run_python("-c", RUNNER, "load", way, cwd=tmp_path, env={"PYTHONHASHSEED": "2"})
