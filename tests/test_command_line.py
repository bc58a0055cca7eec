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
        (["run", "-m"], "expected one argument"),
        (["run", "-m", "absent\x1b"], "No module named absent\\x1b"),
        (["run", "--host", "dil", "text"], "no host 'dil'"),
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


@pytest.mark.parametrize("module", ["jobs.train", "jobs"])
def test_run_takes_a_module_as_python_does(tmp_path, module):
    source = """
        import atexit, multiprocessing, sys
        from . import FACTOR

        if __name__ == "__main__":
            print(sys.argv, sys.path[0], __spec__.name, __package__, __file__)
            atexit.register(lambda: print(vars(sys.modules["__main__"]) is globals()))
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                if "safepickle" in sys.modules:
                    assert pool.apply(lambda: lambda: FACTOR)() == 3
                print(pool.apply(abs, [-FACTOR]))
            sys.exit(7)
    """
    files = {"jobs/__init__.py": "FACTOR = 3", "jobs/train.py": source, "jobs/__main__.py": source}
    write_files(tmp_path, files)
    line = ["-m", module, "--host", "--", "-m", "--help"]
    ours = command("run", *line, cwd=tmp_path)
    pythons = run_python(*line, cwd=tmp_path, check=False)
    assert (ours.returncode, ours.stdout, ours.stderr) == (7, pythons.stdout, "")


def test_run_adds_hosts_to_the_default_ones(tmp_path):
    source = "from safepickle.hosts import activation; print(*activation.hosts_on())"
    write_files(tmp_path, {"main.py": source})
    plain = set(command("run", "main.py", "--fingerprints", cwd=tmp_path).stdout.split())
    done = command("run", "--host", "ray", "--fingerprints", "--host=dill", "-mmain", cwd=tmp_path)
    assert set(done.stdout.split()) ^ plain == {"ray", "fingerprints", "joblib.memory"}, done.stderr


def test_run_mends_deepcopy_and_pickle_by_name(tmp_path):
    source = """
        import pickle, threading
        from copy import deepcopy

        lock = threading.Lock()
        print(deepcopy(lock) is lock, pickle.loads(pickle.dumps(lambda: 3))())
    """
    write_files(tmp_path, {"main.py": source})
    assert "cannot pickle" in command("run", "main.py", cwd=tmp_path).stderr
    done = command("run", "--host", "copy", "--host", "pickle", "main.py", cwd=tmp_path)
    assert done.stdout == "False 3\n", done.stderr


def test_pytest_takes_the_patch_as_a_plugin(tmp_path):
    source = """
        import concurrent.futures

        def test_lambda():
            with concurrent.futures.ProcessPoolExecutor(1) as pool:
                assert pool.submit(lambda: 3).result() == 3
    """
    write_files(tmp_path, {"test_job.py": source, "pytest.ini": ""})
    options = {"cwd": tmp_path, "env": {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, "check": False}
    assert "1 failed" in run_python("-m", "pytest", **options).stdout
    assert "1 passed in" in run_python("-m", "pytest", "-p", "safepickle.auto", **options).stdout


@pytest.mark.parametrize("source", ["def f(): 1 / 0\nf()", "def ("])
@pytest.mark.parametrize("program", [["main.py"], ["-m", "main"]], ids=["script", "module"])
def test_run_reports_errors_as_python_does(tmp_path, source, program):
    write_files(tmp_path, {"main.py": source})
    ours, pythons = (
        command("run", *program, cwd=tmp_path),
        run_python(*program, cwd=tmp_path, check=False),
    )
    assert (ours.returncode, ours.stderr) == (pythons.returncode, pythons.stderr)
