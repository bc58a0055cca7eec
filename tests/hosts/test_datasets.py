"""Hugging Face datasets under the patch."""

import importlib.util

import pytest
from support import ROOT, read_program, run_python, run_script, write_files

# Looked for and not imported, which would import dill into the tests' own process.
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("datasets"), reason="needs datasets")


@pytest.fixture
def env(tmp_path):
    return {"HF_HOME": str(tmp_path / "home"), "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}


@pytest.mark.parametrize("hosts", [(), ("datasets",)], ids=["all", "alone"])
def test_the_main_job(tmp_path, env, hosts):
    script = read_program(__file__, "datasets_main_job")
    assert "logger cannot be pickled" in run_script(script, tmp_path, *hosts, env=env)


def test_fingerprints_follow_the_users_modules(tmp_path, env):
    script = """
    import os
    import datasets, safepickle
    import scoring

    safepickle.patch(fingerprints=True)
    if not os.path.exists("saved"):
        datasets.Dataset.from_dict({"n": [1, 2]}).save_to_disk("saved")

    def score(row):
        print("computing")
        # COMMENT
        return {"score": scoring.score(row["n"])}

    print(list(datasets.load_from_disk("saved").map(score)["score"]))
    """

    def run(comment, weight):
        module = f"# {comment}\nWEIGHT = {weight}\n\ndef score(n):\n    return n * WEIGHT\n"
        write_files(tmp_path, {"scoring.py": module})
        source = script.replace("COMMENT", comment.replace("\n", "\n        "))
        return run_script(source, tmp_path, env={**env, "PYTHONDONTWRITEBYTECODE": "1"})

    assert run("first", 2) == "computing\ncomputing\n[2, 4]\n"
    assert run("edited,\n# and longer", 2) == "[2, 4]\n"
    assert run("edited,\n# and longer", 3) == "computing\ncomputing\n[3, 6]\n"


@pytest.mark.download
@pytest.mark.timeout(300)
@pytest.mark.skipif(not importlib.util.find_spec("transformers"), reason="needs transformers")
def test_the_example_with_a_real_tokenizer(tmp_path):
    env = {"HF_DATASETS_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "0"}

    def run(*arguments, check=True):
        example = ROOT / "docs/examples/tokenize_file.py"
        return run_python(example, *arguments, cwd=tmp_path, env=env, check=check)

    broken = run("--no-patch", check=False)
    assert broken.returncode and "logger cannot be pickled" in broken.stderr, broken.stderr
    env["HF_HUB_OFFLINE"] = "1"  # the tokenizer is here now
    single, first, second = run("--no-patch", "--processes", "0"), run(), run()
    assert "tokens" in single.stdout and single.stdout == first.stdout == second.stdout
    assert first.stderr.count("encoding") == 2 and "encoding" not in second.stderr
