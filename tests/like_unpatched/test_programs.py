"""A program that works without `patch()` prints the same with it.

No result is written down: the unpatched run is the oracle. A program is a table in any of the TOML
files here, whose first lines give defaults for its programs:

    name, source   the source prints its results. Its host's first lines are put before it
    hosts          names from `FIRST_LINES`. The program must work on each without the patch
    needs          libraries without which it is skipped
    python         the oldest Python that can run it
    own_pool       `safepickle.Pool` too must print the same, with multiprocess for oracle if listed
    oracle         another host for that, where the hosts disagree
    may_refuse     or else raise an `UnpicklableError`, for what only a fork can share
    import_alone   `import safepickle` without the patch is judged too
    cold           nothing is imported beforehand, for programs that make an import hard
    together       the programs of a host run in one script, since its workers are slow to start

The programs are model-written, to look for differences.
"""

import functools
import importlib.util
import re
import sys
import tempfile
from pathlib import Path

import pytest
import warm
from support import DILL_WORKS, read_toml

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the programs are for Linux")

CLUSTER = """
import distributed
if __name__ == "__main__":
    client = distributed.Client(
        n_workers=2, threads_per_worker=1, processes=True, host="127.0.0.1",
        dashboard_address=None, local_directory=".", silence_logs=60,
    )
    __import__("atexit").register(client.shutdown)
"""


def starting_with(library, method):
    return f"import {library} as mp; mp.set_start_method({method!r}, True); Pool = mp.Pool"


def parallel_on(backend):
    return (
        "import joblib, multiprocessing; multiprocessing.set_start_method('fork', True)\n"
        f"from joblib import delayed; parallel = joblib.Parallel(2, backend={backend!r})"
    )


FIRST_LINES = {
    "multiprocessing": starting_with("multiprocessing", "fork"),
    "multiprocessing-spawn": starting_with("multiprocessing", "spawn"),
    "multiprocessing-forkserver": starting_with("multiprocessing", "forkserver"),
    "multiprocess": starting_with("multiprocess", "fork"),
    "multiprocess-spawn": starting_with("multiprocess", "spawn"),
    "multiprocess-forkserver": starting_with("multiprocess", "forkserver"),
    "dill": "import dill as pickler",
    "cloudpickle": "import cloudpickle as pickler",
    "joblib-loky": parallel_on("loky"),
    "joblib-multiprocessing": parallel_on("multiprocessing"),
    "dask-processes": (
        "import dask, dask.multiprocessing\n"
        "dask.config.set({'scheduler': 'processes', 'num_workers': 1})\n"
        "dask.config.set({'multiprocessing.context': 'fork'})"
    ),
    "distributed": CLUSTER,
    "datasets": (
        "import os; os.environ.update(HF_HOME='hf', HF_DATASETS_DISABLE_PROGRESS_BARS='1')\n"
        f"{starting_with('multiprocess', 'fork')}; import datasets"
    ),
}
OWN_POOL = "safepickle.Pool"
IN_TURN = """
if __name__ == "__main__":
    for _name, _source in {!r}:
        print("==", _name, flush=True)
        try:
            exec(compile(_source, _name, "exec"))
        except Exception as _error:
            __import__("traceback").print_exc()
            print("FAILED:", repr(_error))
"""


def read_programs(path):
    defaults = read_toml(path)
    return [{**defaults, **program} for program in defaults.pop("program")]


PROGRAMS = [p for path in sorted(Path(__file__).parent.glob("*.toml")) for p in read_programs(path)]


def reason_to_skip(program):
    if sys.version_info < tuple(map(int, program.get("python", "3").split("."))):
        return f"needs Python {program['python']}"
    libraries = {name.partition(".")[0] for name in program.get("needs", ())}
    missing = [name for name in libraries if not importlib.util.find_spec(name)]
    return missing and f"needs {missing}"


@functools.cache
def run(source, preload, seconds):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "program.py").write_text(source, encoding="utf-8")
        return warm.run("program.py", cwd=folder, preload=preload, seconds=seconds)


def outcome(program, host, before="", after=""):
    """How the program ends on a host, with some code before and after the host's first lines."""
    start = f"{before}\n{FIRST_LINES[host]}\n{after}\n"
    if program.get("together"):
        return outcome_among_others(program, host, start)
    library = host.partition("-")[0]
    preload = FIRST_LINES[host] if host == "datasets" else f"import {library}"
    preload += "".join(f"; import {name}" for name in program.get("needs", ()))
    if before or after:
        preload += "; import warm; warm.import_product()"
    return run(start + program["source"], "" if program.get("cold") else preload, 60)


def outcome_among_others(program, host, start):
    others = [p for p in PROGRAMS if p.get("together") and host in p["hosts"]]
    sources = [(p["name"], p["source"]) for p in others if not reason_to_skip(p)]
    done = run(start + IN_TURN.format(sources), "", 140)
    printed = dict(re.findall(r"^== (\S+)\n(.*?)(?=^== |\Z)", done.stdout, re.M | re.S))
    own = printed.get(program["name"], "FAILED: it was not reached")
    return done._replace(status=done.status or int("FAILED:" in own), stdout=own)


def trials():
    pairs = [(host, program) for program in PROGRAMS for host in program["hosts"]]
    pairs += [(OWN_POOL, program) for program in PROGRAMS if program.get("own_pool")]
    for host, program in sorted(pairs, key=lambda pair: (pair[0], pair[1].get("needs", []))):
        yield pytest.param(program, host, id=f"{program['name']}-{host}")


@pytest.mark.timeout(300)
@pytest.mark.parametrize(("program", "host"), list(trials()))
def test_prints_the_same(program, host):
    if reason := reason_to_skip(program):
        pytest.skip(reason)
    uses_dill = host.partition("-")[0] in ("dill", "multiprocess", "datasets", OWN_POOL)
    if uses_dill and not DILL_WORKS:
        pytest.skip("unpatched dill fails on this Python")
    if host == OWN_POOL:
        oracle = "multiprocess" if "multiprocess" in program["hosts"] else program["hosts"][0]
        oracle = program.get("oracle", oracle)
        wanted = outcome(program, oracle)
        got = outcome(program, oracle, after="from safepickle import Pool")
    else:
        wanted = outcome(program, host)
        got = outcome(program, host, before="import safepickle; safepickle.patch()")

    assert wanted.status == 0 and wanted.stdout, f"it fails without the patch: {wanted.stderr}"
    if host == OWN_POOL and program.get("may_refuse") and "UnpicklableError" in got.stderr:
        return
    print(got.stderr, file=sys.stderr)
    assert (got.status, got.stdout) == (0, wanted.stdout)


@pytest.mark.parametrize(
    "program", [p for p in PROGRAMS if p.get("import_alone")], ids=lambda program: program["name"]
)
def test_the_import_alone_changes_nothing(program):
    for host in program["hosts"]:
        got = outcome(program, host, before="import safepickle")
        assert (got.status, got.stdout) == (0, outcome(program, host).stdout), got.stderr
