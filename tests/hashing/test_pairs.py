"""The pairs of scripts in pairs.txt, each side in a process and a folder of its own."""

import importlib.util
import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support import read_program, run_script, write_files

HEADING = re.compile(r"^=== (same|different)(?: with (\w+))?: (.+)\n", re.MULTILINE)
_, *FIELDS = HEADING.split(Path(__file__).with_name("pairs.txt").read_text(encoding="utf-8"))
PAIRS = [FIELDS[start : start + 4] for start in range(0, len(FIELDS), 4)]
SLOW_IMPORTS = {
    "transformers": "transformers.models.bert.tokenization_bert",
    "torch": "torch._dynamo",
    "sklearn": "sklearn.feature_extraction.text",
}
RUNNER = read_program(__file__, "fingerprint_each_script")


def is_installed(library):
    return library is None or importlib.util.find_spec(library) is not None


def files_of(text, side):
    chosen = re.sub(r"<<(.*?)\|\|(.*?)>>", lambda both: both[side + 1], text, flags=re.DOTALL)
    parts = ["main.py", *re.split(r"^--- (.+)\n", chosen, flags=re.MULTILINE)]
    return dict(zip(parts[::2], parts[1::2], strict=True))


def run_side(folder, side, pairs):
    for number, (*_, text) in pairs.items():
        write_files(folder / str(number), files_of(text, side))
    libraries = sorted({SLOW_IMPORTS.get(p[1], p[1]) for p in pairs.values() if p[1]})
    env = {"PYTHONHASHSEED": str(side + 1), "OMP_NUM_THREADS": "1"}
    run_script(RUNNER, folder, *libraries, env=env, timeout=280)
    return {int(path.parent.name): path.read_text() for path in folder.glob("*/result")}


def run_both_sides(tmp_path_factory, with_libraries):
    pairs = {
        number: pair
        for number, pair in enumerate(PAIRS)
        if bool(pair[1]) == with_libraries and is_installed(pair[1])
    }
    folders = [tmp_path_factory.mktemp("side") for _ in range(2)]
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(run_side, folders, range(2), [pairs] * 2))


@pytest.fixture(scope="module")
def plain_results(tmp_path_factory):
    return run_both_sides(tmp_path_factory, with_libraries=False)


@pytest.fixture(scope="module")
def library_results(tmp_path_factory):
    return run_both_sides(tmp_path_factory, with_libraries=True)


@pytest.mark.timeout(300)  # on a busy machine, importing the libraries takes over a minute
@pytest.mark.skipif(not hasattr(os, "fork"), reason="the runner forks")
@pytest.mark.parametrize("number", range(len(PAIRS)), ids=[f"{p[0]}: {p[2]}" for p in PAIRS])
def test_pair(number, request):
    expected, library, _, _ = PAIRS[number]
    if not is_installed(library):
        pytest.skip(f"needs {library}")
    results = request.getfixturevalue("library_results" if library else "plain_results")
    a, b = (side[number] for side in results)
    assert re.fullmatch("[0-9a-f]{32}", a), a
    assert re.fullmatch("[0-9a-f]{32}", b), b
    assert (a == b) == (expected == "same")
