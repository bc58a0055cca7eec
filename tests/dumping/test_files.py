import os
import pickle
import sys

import pytest

import safepickle
from safepickle.reducers.stdlib.files import LARGEST_CONTENT


def test_a_large_reader_goes_by_path_and_must_be_unchanged(tmp_path):
    path = tmp_path / "large"
    path.write_bytes(b"head")
    os.truncate(path, LARGEST_CONTENT + 1)
    with open(path, "rb") as file:
        file.read(2)
        data = safepickle.dumps(file)
    with pickle.loads(data) as twin:
        assert len(data) < 1000 and twin.read(2) == b"ad"
    os.truncate(path, LARGEST_CONTENT + 2)
    with pytest.raises(pickle.UnpicklingError, match="has changed"):
        pickle.loads(data)


@pytest.mark.parametrize("mode", ["w", "x", "a", "w+b"])
def test_loading_a_writer_never_creates_its_file(mode, tmp_path):
    with open(tmp_path / "out", mode) as file:
        data = safepickle.dumps(file)
    (tmp_path / "out").unlink()
    with pytest.raises(pickle.UnpicklingError, match="cannot be opened"):
        pickle.loads(data)
    assert not (tmp_path / "out").exists()


def test_copies_of_a_writer_do_not_overwrite_each_other(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with open("log", "w") as file:
        file.write("0")
        if sys.platform == "linux":  # elsewhere a file is found by its name alone
            monkeypatch.chdir("/")
        with safepickle.copy(file) as first, safepickle.copy(first) as second:
            first.write("1")
            second.write("2")
    assert (tmp_path / "log").read_text() == "021"
