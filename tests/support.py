"""Running scripts in fresh interpreters."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).parent.parent
# Unpatched dill 0.4.1 cannot pickle a function from 3.15 on, and so is no oracle there.
DILL_WORKS = sys.version_info < (3, 15)
needs_dill = pytest.mark.skipif(not DILL_WORKS, reason="unpatched dill fails on this Python")


def read_toml(path):
    return tomllib.loads(Path(path).read_text(encoding="utf-8"))


def own_warnings(caught):
    """The collector may warn at any time of what an earlier test left open."""
    return [warning for warning in caught if warning.category is not ResourceWarning]


def read_program(test_file, name):
    """The source of a program in the folder `programs` beside a test file."""
    return (Path(test_file).parent / "programs" / f"{name}.py").read_text(encoding="utf-8")


def write_files(folder, files):
    for name, text in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text), encoding="utf-8")


def run_python(*arguments, cwd, python=sys.executable, env=None, timeout=100, check=True):
    """Run an interpreter to its end, and return the finished process."""
    done = subprocess.run(
        [python, *map(str, arguments)],
        cwd=cwd,
        env={**os.environ, **(env or {})},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def run_script(source, folder, *arguments, name="script.py", **options):
    """Write a script into `folder`, run it there, and return what it printed."""
    write_files(folder, {name: source})
    return run_python(name, *arguments, cwd=folder, **options).stdout


def other_python(version):
    """An interpreter with safepickle, such as "3.13", from the variable SAFEPICKLE_PYTHON_3_13."""
    if version == "{}.{}".format(*sys.version_info):
        return sys.executable
    variable = "SAFEPICKLE_PYTHON_" + version.replace(".", "_")
    return shutil.which(os.environ.get(variable, "")) or pytest.skip(f"{variable} is not set")


class Calls:
    """An object that loads as the result of a call."""

    def __init__(self, function, *arguments):
        self.reduction = function, arguments

    def __reduce__(self):
        return self.reduction
