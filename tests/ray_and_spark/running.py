"""Running the programs, the scenarios and the manual's examples, each in a new interpreter."""

import ast
import json
import os
import re
import subprocess
import sys
import sysconfig
import textwrap
from pathlib import Path

import pytest
from starting import require_loopback
from support import ROOT, run_python, run_script, write_files

HERE = Path(__file__).parent
_OURS = ("safepickle", "cloudpickle", "wrapt", "dill", "multiprocess", "_multiprocess")
_PACKAGES = Path(sysconfig.get_path("purelib"))
_PRELUDE = f"""
import logging, os, sys, threading, warnings
sys.path.append({str(HERE)!r})
from starting import start_ray, start_spark
import safepickle

class Job:
    def __init__(self):
        self.log, self.lock = logging.Logger("job", logging.ERROR), threading.Lock()

def error_of(call):
    try:
        call()
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")
"""


def program_names(script):
    nodes = ast.parse((HERE / script).read_text(encoding="utf-8")).body
    marked = re.compile(r"same$|corrected\(")
    return [
        node.name
        for node in nodes
        if any(marked.match(ast.unparse(mark)) for mark in getattr(node, "decorator_list", ()))
    ]


def outcomes(script, side, folder, python=None):
    """With `python`, only the driver finds safepickle, by entries that it adds to its own path."""
    arguments, options = [HERE / script, side, folder / "outcomes.json"], {}
    if python is not None:
        launch = f"""
        import runpy, sys
        del sys.argv[0]
        sys.path += {[str(HERE), str(ROOT / "src"), str(_PACKAGES)]!r}
        runpy.run_path(sys.argv[0], run_name="__main__")
        """
        arguments = ["-c", textwrap.dedent(launch), *arguments]
        options = {"python": python, "env": {"PYTHONPATH": "", "WORKERS_ARE_BARE": "1"}}
    run_python(*arguments, cwd=folder, timeout=900, **options)
    return json.loads((folder / "outcomes.json").read_text(encoding="utf-8"))


def bare_python(folder):
    """An interpreter with this one's packages, less safepickle and those that it needs."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for entry in _PACKAGES.iterdir():
        if not entry.name.startswith(_OURS) and entry.suffix != ".pth":
            os.symlink(entry, packages / entry.name)
    python = folder / "bin" / "python"
    done = run_python(
        "-c", "import safepickle", cwd=folder, python=python, env={"PYTHONPATH": ""}, check=False
    )
    assert "No module named 'safepickle'" in done.stderr
    return python


def comparing(script):
    """A test for each program of a script, whose workers have safepickle or else lack it."""
    runs = {}

    @pytest.mark.parametrize("name", program_names(script))
    @pytest.mark.parametrize("workers", ["installed", "bare"])
    def test(workers, name, tmp_path):
        for side in ("stock", workers):
            if side not in runs:
                runs[side] = None  # a run that fails is not repeated for every program
                python = bare_python(tmp_path / "bare") if side == "bare" else None
                runs[side] = outcomes(
                    script, "stock" if side == "stock" else "patched", tmp_path, python
                )
        stock, patched = runs["stock"][name], runs[workers][name]
        assert "error" not in patched, patched["error"]
        if patched["expected"] is None:
            assert "error" not in stock, stock["error"]
            assert patched["value"] == stock["value"]
        else:
            assert patched["value"] == patched["expected"] != stock.get("value")

    return test


def scenario(source, folder, files=(), **options):
    """A script that starts a host of its own."""
    write_files(folder, dict(files))
    return run_script(_PRELUDE + textwrap.dedent(source), folder, timeout=400, **options)


def run_example(host, folder, **options):
    """Run the one example in the manual that imports `host`."""
    require_loopback()
    text = (ROOT / "docs" / "clusters.md").read_text(encoding="utf-8")
    examples = re.findall(r"^```python\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
    [source] = [code for code in examples if re.search(rf"(?m)^(import|from) {host}\b", code)]
    run_script(source, folder, timeout=400, **options)


def check_restored(host, modules, folder):
    """Every seam is there, `unpatch` takes it out, and a bare `patch()` leaves the host alone."""
    source = f"""
    import importlib, pickle
    warnings.filterwarnings("error", "safepickle")
    modules = list(map(importlib.import_module, {modules!r}))
    seams = importlib.import_module("safepickle.hosts.{host}").SEAMS
    assert seams.keys() <= sys.modules.keys()
    dumps = sys.modules["{host}.cloudpickle"].dumps

    def state():
        owners = [m for name, m in list(sys.modules.items()) if name.partition(".")[0] == "{host}"]
        owners += [v for m in owners for v in vars(m).values() if type(v) is type]
        return [(id(v), id(getattr(v, "__code__", None)) if type(v) is type(state) else None)
                for owner in owners for v in list(vars(owner).values())]

    before = state()
    with safepickle.patch():
        assert type(error_of(lambda: dumps(Job()))) is TypeError
    for _ in range(2):
        assert "{host}" in repr(safepickle.patch("{host}")) and state() != before
        assert pickle.loads(dumps(Job())).log.level == logging.ERROR
        safepickle.unpatch()
        assert state() == before
    """
    scenario(source, folder)
