"""What a type checker makes of a user's program."""

import re

import pytest
from support import run_python, write_files

PROGRAM = """\
import gzip
import safepickle

def size(text: str) -> int:
    return len(text)

with safepickle.Pool(2) as pool:
    reveal_type(pool)  # Pool
    reveal_type(pool.map(size, ["a"]))  # list[int]
    reveal_type(pool.apply_async(size, ("a",)).get())  # int
    reveal_type(pool.starmap_async(size, [("a",)]).get())  # list[int]
    reveal_type(list(pool.imap(size, ["a"])))  # list[int]
    pool.map(size, [1])  # arg-type
    pool.imap_unorderd(size, ["a"])  # attr-defined
with safepickle.ProcessPoolExecutor() as executor:
    reveal_type(executor.submit(size, "a").result())  # int
    executor.submit(size, 1)  # arg-type
with gzip.open("file", "rb") as file:
    safepickle.dump(safepickle.load(file), file)
    safepickle.Pickler(file).dump(safepickle.Unpickler(file).load())
    safepickle.Pickler(file).dumb(1)  # attr-defined
reveal_type(safepickle.copy({"a": 1}))  # dict[str, int]
safepickle.dupms(1)  # attr-defined
safepickle.dump(1, "file", portible=True)  # call-arg
safepickle.dump(1, "file", portable=True)
safepickle.load("file", alow=[])  # call-arg
safepickle.loads(b"", clases="saved")  # call-arg
safepickle.load("file", allow=[], rename={}, classes="saved", encoding="bytes")
"""


@pytest.mark.install
def test_results_keep_their_types_and_misspellings_are_errors(tmp_path):
    pytest.importorskip("mypy")
    write_files(tmp_path, {"program.py": PROGRAM})
    options = "--follow-imports=silent", "--no-error-summary"
    output = run_python("-m", "mypy", *options, "program.py", cwd=tmp_path, check=False).stdout
    found = re.findall(r'(?:Revealed type is "(.*)"|error: .* \[(.*)\])$', output, re.MULTILINE)
    assert [re.sub(r"(\w+\.)+", "", "".join(pair)) for pair in found] == re.findall(
        "# (.*)", PROGRAM
    )
