"""What a release wrote keeps loading: stored payloads, and the names and signatures they use."""

import ast
import sys
import zipfile
from pathlib import Path

import cases
import pytest
from support import ROOT

import safepickle

HERE = Path(__file__).parent
PAYLOADS = sorted((HERE / "payloads").glob("*.pickle"))
WRITTEN_BY = (3, 11)  # those payloads that carry bytecode


def signatures():
    for path in sorted((ROOT / "src" / "safepickle" / "rebuild").glob("*.py")):
        nodes = ast.parse(path.read_text(encoding="utf-8")).body
        listed = [n.value for n in nodes if ast.unparse(n).startswith("__all__")]
        for node in nodes:
            if listed and getattr(node, "name", None) in ast.literal_eval(listed[0]):
                arguments = getattr(node, "args", None) or ast.parse("lambda: 0").body[0].value.args
                for argument in ast.walk(arguments):
                    argument.annotation = None
                yield f"{path.stem}.{node.name}({ast.unparse(arguments)})"


def test_names_and_signatures_are_frozen():
    """A new name is added to the file. No line of it may change."""
    assert set(signatures()) == set((HERE / "names.txt").read_text().splitlines())


def test_every_name_is_in_a_stored_payload():
    samples = [*PAYLOADS, *(HERE / "hosts").glob("*.pickle")]
    stored = set().union(*(safepickle.scan(path.read_bytes()).names for path in samples))
    for sample in "files/tensor.zip", "saved_module/default.zip", "saved_module/imported_data.zip":
        with zipfile.ZipFile(HERE / sample) as archive:
            stored |= safepickle.scan(archive.read("payload.pkl")).names
    names = {"safepickle.rebuild." + line.partition("(")[0] for line in signatures()}
    # Only `Pool` writes this one, for its own workers.
    assert names - stored == {"safepickle.rebuild.script.fill_bound"}


@pytest.mark.parametrize("path", PAYLOADS, ids=lambda path: path.stem)
def test_stored_payload_loads(path, tmp_path):
    (case,) = (case for case in cases.CASES if case["name"] == path.name.partition(".")[0])
    cases.prepare(case, tmp_path)
    has_bytecode = "safepickle.rebuild.functions.code" in safepickle.scan(path.read_bytes()).names
    if has_bytecode and sys.version_info[:2] != WRITTEN_BY:
        pytest.skip("its bytecode is for another Python")
    cases.load_and_check(path, tmp_path)
