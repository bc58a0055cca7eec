"""A wheel, and a git URL, each install outside the checkout and run the main job."""

import os
import shutil
import subprocess

import pytest
from support import ROOT, run_python, run_script, write_files

pytestmark = [pytest.mark.install, pytest.mark.timeout(300)]

MAIN_JOB = """
    import logging, os, datasets, safepickle
    assert safepickle.__file__.startswith(os.environ["PYTHONPATH"]), safepickle.__file__
    safepickle.patch()
    log = logging.Logger("direct")
    data = datasets.Dataset.from_dict({"text": ["a", "a b"]})
    print(list(data.map(lambda row: {"log": log.name}, num_proc=2)["log"]))
"""


def wheel(folder):
    run_python("-m", "pip", "wheel", "--no-deps", "-w", folder, ROOT, cwd=folder)
    return next(folder.glob("*.whl"))


def git_url(folder):
    if subprocess.run(["git", "rev-parse", "HEAD"], cwd=ROOT, capture_output=True).returncode:
        pytest.skip("not a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_installs_and_runs_the_main_job(source, tmp_path):
    pytest.importorskip("datasets")
    target = tmp_path / "installed"
    run_python("-m", "pip", "install", "--no-deps", "-t", target, source(tmp_path), cwd=tmp_path)
    assert (target / "safepickle" / "py.typed").exists()
    env = {"PYTHONPATH": str(target), "HF_HOME": str(tmp_path / "hf")}
    command = shutil.which("safepickle", path=target / "bin")
    write_files(tmp_path, {"job.py": "import dill, logging; dill.dumps(logging.Logger('a'))"})
    subprocess.run([command, "run", "-m", "job"], cwd=tmp_path, env=os.environ | env, check=True)
    assert run_script(MAIN_JOB, tmp_path, env=env) == "['direct', 'direct']\n"
