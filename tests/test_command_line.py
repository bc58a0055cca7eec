import collections
import json
import pickle

import pytest
from support import run_python, write_files

import safepickle


def command(*arguments, cwd):
    return run_python("-m", "safepickle", *arguments, cwd=cwd, check=False)


def test_scan(tmp_path):
    (tmp_path / "a.pkl").write_bytes(pickle.dumps(collections.deque()))
    assert "  collections.deque\n" in command("scan", "a.pkl", cwd=tmp_path).stdout
    report = json.loads(command("scan", "--json", "a.pkl", cwd=tmp_path).stdout)
    assert (report["names"], report["carries_code"]) == (["collections.deque"], False)


def test_scan_shows_an_archives_manifest_and_checks_its_sums(tmp_path):
    np = pytest.importorskip("numpy")
    safepickle.save(np.zeros(5000), tmp_path / "a.zip", key="secret")
    shown = command("scan", "a.zip", cwd=tmp_path).stdout
    assert f"  numpy {np.__version__}\n" in shown and "of 40,000 bytes" in shown
    report = json.loads(command("scan", "--json", "a.zip", cwd=tmp_path).stdout)
    assert report["manifest"]["buffers"] == [40_000] and report["signed"] and not report["trailing"]
    data = bytearray((tmp_path / "a.zip").read_bytes())
    data[20_000] ^= 1
    (tmp_path / "a.zip").write_bytes(data)
    done = command("scan", "a.zip", cwd=tmp_path)
    assert done.returncode == 1 and "checksum of buffers/0" in done.stderr


def test_scan_reads_a_compressed_standalone_pickle(tmp_path):
    safepickle.dump(lambda: 1, tmp_path / "a.gz", standalone=True)
    shown = command("scan", "a.gz", cwd=tmp_path).stdout
    assert "for a Python that it does not name" in shown and "builtins.eval runs text" in shown


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required"),
        (["unpack"], "invalid choice"),
        (["scan"], "FILE"),
        (["scan", "absent"], "absent: No such file"),
        (["scan", "."], "directory"),
        (["scan", "text"], "not a pickle"),
        (["run"], "SCRIPT"),
        (["run", "absent\x1b.py"], "absent\\x1b.py: No such file"),
    ],
)
def test_bad_input_gets_one_line(tmp_path, arguments, message):
    (tmp_path / "text").write_text("hello")
    done = command(*arguments, cwd=tmp_path)
    assert done.returncode and not done.stdout
    assert message in done.stderr and len(done.stderr.splitlines()) == 1


def test_run_patches_an_unedited_script(tmp_path):
    script = """
        import atexit, multiprocessing, sys
        import sibling

        def double(x): return x * 2

        if __name__ == "__main__":
            atexit.register(lambda: print(sys.modules["__main__"].double is double))
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.map(lambda x: double(x), [1, 2]), sys.argv)
            sys.exit(7)
    """
    write_files(tmp_path, {"jobs/main.py": script, "jobs/sibling.py": ""})
    done = command("run", "jobs/main.py", "--", "--help", cwd=tmp_path)
    assert done.stdout == "[2, 4] ['jobs/main.py', '--', '--help']\nTrue\n", done.stderr
    assert done.returncode == 7


@pytest.mark.parametrize("source", ["def f(): 1 / 0\nf()", "def ("])
def test_run_reports_errors_as_python_does(tmp_path, source):
    write_files(tmp_path, {"main.py": source})
    ours, pythons = (
        command("run", "main.py", cwd=tmp_path),
        run_python("main.py", cwd=tmp_path, check=False),
    )
    assert (ours.returncode, ours.stderr) == (pythons.returncode, pythons.stderr)
