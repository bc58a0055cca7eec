"""`verify` passes every case that arrives whole, and fails every case that is refused."""

import sys
from pathlib import Path

import cases
import pytest
import warm
from corpus.ways import LOST, PASSED
from support import read_toml

FINDINGS = read_toml(Path(__file__).with_name("findings.toml"))


@pytest.mark.parametrize("case", cases.CASES, ids=lambda case: case["name"])
def test_case(case, tmp_path):
    cases.prepare(case, tmp_path)

    preload = "import corpus.ways"
    done = warm.run("-c", cases.RUNNER, "verify", "default", cwd=tmp_path, preload=preload)

    print(done.stderr, file=sys.stderr)
    outcome = (tmp_path / "outcome").read_text()
    assert outcome != LOST
    if case.get("expect") == "refuse":
        assert "the dump refuses it" in done.stderr
    else:
        expected = FINDINGS.get(case["name"], {}).get("paths", [PASSED])
        assert sorted(outcome.splitlines()) == sorted(expected)


def test_findings_name_their_cases_and_reasons():
    assert FINDINGS.keys() <= {case["name"] for case in cases.CASES}
    assert all(finding["reason"] for finding in FINDINGS.values())
