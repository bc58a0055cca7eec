"""The log of what changed when a cache misses."""

import importlib.util
import logging

import pytest
from support import run_script

import safepickle

DATASETS = """
    import logging, os, sys
    import datasets, safepickle

    safepickle.patch(fingerprints=True)
    WEIGHT = int(sys.argv[1])
    if os.path.exists("saved"):  # the first run has no log
        logging.basicConfig(stream=sys.stdout, format="%(message)s")
        logging.getLogger("safepickle").setLevel(logging.INFO)
    else:
        datasets.Dataset.from_dict({"n": [1, 2]}).save_to_disk("saved")

    def score(row): return {"score": row["n"] * WEIGHT}
    def is_heavy(row): return row["n"] > WEIGHT
    def unchanged(row): return row

    data = datasets.load_from_disk("saved")
    for _ in range(2):
        data.map(score, num_proc=2).map(unchanged)
        data.filter(is_heavy)
"""


@pytest.mark.skipif(not importlib.util.find_spec("datasets"), reason="needs datasets")
def test_datasets_says_what_changed_since_an_earlier_process(tmp_path):
    env = {"HF_HOME": str(tmp_path / "home"), "HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1"}
    run_script(DATASETS, tmp_path, 1, env=env)
    assert run_script(DATASETS, tmp_path, 2, env=env).splitlines() == [
        "score missed the cache. Since it last ran:",
        "  call['function'].<globals>.WEIGHT: changed",
        "unchanged missed the cache. Since it last ran:",
        "  call['dataset']: changed",
        "is_heavy missed the cache. Since it last ran:",
        "  call['function'].<globals>.WEIGHT: changed",
    ]


def test_joblib_says_what_changed_since_an_earlier_process(tmp_path):
    pytest.importorskip("joblib")
    script = """
        import logging, sys, joblib, safepickle
        safepickle.patch(fingerprints=True)
        TOKENS = {"hunter2": sys.argv[1]}
        logging.basicConfig(stream=sys.stdout, format="%(message)s", level=sys.argv[1])
        @joblib.Memory("cache", verbose=0).cache
        def size(x): return x + len(TOKENS)
        assert not size.check_call_in_cache(5)
        size(1), size(1), size(2)
    """
    assert run_script(script, tmp_path, "ERROR") == ""
    assert run_script(script, tmp_path, "INFO").splitlines() == [
        "size missed the cache. Since it last ran:",
        "  call['function'].<globals>.TOKENS[<key 0>]: changed",
        "  call['arguments']['x']: changed",
        "size missed the cache. Since it last ran:",
        "  call['arguments']['x']: changed",
    ]
    (record,) = tmp_path.rglob("last_run.json")
    assert "hunter2" not in record.read_text()


def test_trouble_with_the_record_does_not_fail_the_call(tmp_path, caplog):
    joblib = pytest.importorskip("joblib")
    with safepickle.patch("joblib", fingerprints=True), caplog.at_level(logging.INFO):
        double = joblib.Memory(tmp_path, verbose=0).cache(lambda x: 2 * x)
        double(1)
        (record,) = tmp_path.rglob("last_run.json")
        record.write_text("[")
        assert double(2) == 4 and "cannot read the last run" in caplog.text
        record.unlink()
        record.mkdir()
        assert double(3) == 6 and "cannot record this run" in caplog.text
    assert not list(tmp_path.rglob("*.tmp"))
