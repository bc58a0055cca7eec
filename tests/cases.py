"""Objects made in one interpreter, then loaded and checked in another.

A case is a table in any of the TOML files in corpus/:

    name, kind   its name, and the family of faults that it belongs to
    needs        libraries without which it is skipped
    python       the oldest Python that can run it
    expect       "refuse" where the right result is a refusal
    files        modules that both processes can import
    make         run as __main__; binds `obj`
    setup        run in the loading process before the load
    check        run there afterwards, with `obj` bound
    warm_up      code that makes a library quick, run once in the interpreter that cases share

It travels in every one of `WAYS`. What a patched host can dump by itself may arrive as it does
without the patch. Any other difference on purpose is a table `[[case.differs]]` after the case:

    ways         names from `WAYS` or `GROUPS`
    reason       why it is right that they differ
    check        what holds instead. Or:
    expect       "refuse", or "fails": the check or the load fails

A case, or a whole file in its first lines, can stay out of ways that need a worker process:

    skip.processes = "the reason"     or any other name for some of those ways, such as `fork`
    costly = "the reason"             only the default way, where a smaller twin takes the others

The cases are model-written variations on public bug reports, chosen where other picklers fail.
"""

import importlib.util
import os
import sys
from pathlib import Path

import pytest
from support import ROOT, read_toml, run_python, write_files

_DUMPS = ["default", "protocol-2", "backend-dill", "own-stack"]
_PICKLERS = ["dill", "cloudpickle"]
_POOL = ["pool-argument", "pool-result", "pool-global"]
_FORK = ["multiprocessing-fork", "multiprocess-fork"]
_SPAWN = ["multiprocessing-spawn", "multiprocess-spawn"]
WAYS = [*_DUMPS, *_PICKLERS, *_POOL, *_FORK, *_SPAWN, "loky"]
GROUPS = {
    "pool": _POOL,
    "fork": _FORK,  # the worker is forked after `make`, and has all that it made
    "spawn": _SPAWN,  # the worker cannot import the script, as in a notebook
    "processes": [*_POOL, *_FORK, *_SPAWN, "loky"],
    "patched": [*_PICKLERS, *_FORK, *_SPAWN, "loky"],
}
# Runs a step of corpus/ways.py, and leaves no name in __main__, where the case's own live.
RUNNER = "__import__('corpus.ways').ways.main(*__import__('sys').argv[1:])"


def _read_cases(path):
    file = read_toml(path)
    return [{**c, "skip": {**file.get("skip", {}), **c.get("skip", {})}} for c in file["case"]]


CASES = [case for path in sorted(ROOT.glob("tests/corpus/*.toml")) for case in _read_cases(path)]


def ways_named(*names):
    return [way for name in names for way in GROUPS.get(name, [name])]


def prepare(case, folder):
    """Skip the test if the case cannot run here. Otherwise write its scripts and modules."""
    if sys.version_info < tuple(map(int, case.get("python", "3").split("."))):
        pytest.skip(f"needs Python {case['python']}")
    if missing := [name for name in case.get("needs", []) if not importlib.util.find_spec(name)]:
        pytest.skip(f"needs {missing}")
    scripts = {f"{stage}_script.py": case.get(stage, "") for stage in ("make", "setup", "check")}
    write_files(folder, {**case.get("files", {}), **scripts})
    # The script stands for one that was saved before its interpreter, which is warm, started.
    os.utime(Path(folder, "make_script.py"), (0, 0))


def dump(case, way, folder):
    """Write the payload to a file named after the way, or check that it is refused."""
    wanted = "refused" if case.get("expect") == "refuse" else "dumped"
    _expect(wanted, "dump", way, folder, hash_seed=1)


def load_and_check(payload, folder):
    _expect("passed", "load", payload, folder, hash_seed=2)


def _expect(wanted, step, argument, folder, hash_seed):
    runner = f"__import__('sys').path.append({str(ROOT / 'tests')!r}); {RUNNER}"
    env = {"PYTHONHASHSEED": str(hash_seed)}
    done = run_python("-c", runner, step, argument, cwd=folder, env=env)
    assert Path(folder, "outcome").read_text() == wanted, done.stderr
