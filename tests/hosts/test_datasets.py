"""Hugging Face datasets under the patch."""

import importlib.util

import pytest
from support import ROOT, run_python, run_script, write_files

# Looked for and not imported, which would import dill into the tests' own process.
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("datasets"), reason="needs datasets")


@pytest.fixture
def env(tmp_path):
    return {"HF_HOME": str(tmp_path / "home"), "HF_DATASETS_DISABLE_PROGRESS_BARS": "1"}


@pytest.mark.parametrize("hosts", [(), ("datasets",)], ids=["all", "alone"])
def test_the_main_job(tmp_path, env, hosts):
    script = """
    import logging, pickle, sqlite3, sys, threading
    import datasets, dill, multiprocess, safepickle
    from datasets.fingerprint import Hasher

    DATABASE = sqlite3.connect(":memory:")  # workers inherit it; it cannot be sent

    class Counter:
        def __init__(self, offset=0):
            self.offset, self.lock = offset, threading.Lock()
            self.log = logging.Logger("counter", logging.ERROR)

        def count(self, row):
            return {"n": len(row["text"]) + self.offset, "level": self.log.level}

        def rows(self, texts):
            return map(self.count, ({"text": text} for text in texts))

    def hashes(values=(lambda row: row, threading.Lock(), logging.getLogger("known"), Counter)):
        return [Hasher.hash(value) for value in values]

    if __name__ == "__main__":
        before = hashes()
        texts = ["a", "bb", "ccc"]
        datasets.Dataset.from_dict({"text": texts}).save_to_disk("saved")
        data = datasets.load_from_disk("saved")
        with safepickle.patch(*sys.argv[1:]):
            assert hashes() == before
            first, again, other = (data.map(Counter(n).count, num_proc=2) for n in (0, 0, 10))
            assert first[:] == {"text": texts, "n": [1, 2, 3], "level": [40] * 3}
            assert first.cache_files != again.cache_files and other[0]["n"] == 11
            assert len(data.filter(lambda row: bool(DATABASE), num_proc=2)) == 3
            counter = Counter()
            made = datasets.Dataset.from_generator(
                counter.rows, gen_kwargs={"texts": texts}, num_proc=2
            )
            assert list(made["n"]) == [1, 2, 3]
            transformed = data.with_transform(lambda batch: counter and batch)
            transformed.to_json("rows.json", num_proc=2, batch_size=1)
            assert len(open("rows.json").readlines()) == 3
            if sys.argv[1:]:
                assert not dill.pickles(counter)
                with multiprocess.Pool(1) as pool:
                    assert type(pool) is multiprocess.pool.Pool
            else:
                first.save_to_disk("spawned", num_proc=1)
                assert datasets.load_from_disk("spawned")[:] == first[:]
        try:
            data.map(Counter(1).count, num_proc=2)
        except pickle.PicklingError as error:
            print(error)
    """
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
