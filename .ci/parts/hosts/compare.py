"""Run the hosts' own suites without `patch()` and with it: `python compare.py FOLDER [SUITE ...]`.

It fails on a difference that differences.toml does not explain, and on one that it lists in vain.
"""

import collections
import contextlib
import importlib.util
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import sources
import tomllib

HERE = Path(__file__).parent.resolve()
# pytest's arguments, in the host's installed package.
PYTEST_SUITES = {
    "dask": ["tests/test_tokenize.py", "tests/test_multiprocessing.py"],
    # joblib's tests of dask start clusters that are not confined to loopback.
    "joblib": ["test", "--ignore={package}/test/test_dask.py"],
    "multiprocess-fork": ["tests/test_multiprocessing_fork"],
    "multiprocess-spawn": ["tests/test_multiprocessing_spawn"],
    "multiprocess-forkserver": ["tests/test_multiprocessing_forkserver"],
}
# pytest's arguments, beside a copy of the tests that `sources` fetches.
FETCHED_SUITES = {
    "cloudpickle": ["--capture=no", "tests/cloudpickle_test.py", "tests/cloudpickle_file_test.py"],
    # Its test of cgroups would fetch an image for docker.
    "loky": ["tests", "--skip-high-memory", "--loky-verbosity=30", "-k", "not cgroup_limit"],
    "concurrent-futures": ["tests"],
    "copy": ["test/test_copy.py"],
    "pickle": ["test/test_pickle.py"],
}
SUITES = ["dill", *PYTEST_SUITES, *FETCHED_SUITES]


def package_of(suite):
    return Path(importlib.util.find_spec(suite.partition("-")[0]).origin).parent


def run_python(arguments, folder, seconds, **variables):
    """The exit status and the output. Whatever it leaves running is killed."""
    path = filter(None, [str(folder), str(HERE), os.environ.get("PYTHONPATH")])
    variables.update(OUTCOMES=str(folder / "outcomes"), PYTHONPATH=os.pathsep.join(path))
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=folder,
            env={**os.environ, **variables},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(seconds)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        log.seek(0)
        return process.wait(), log.read()


def run_with_pytest(suite, folder, patched, only):
    if suite in FETCHED_SUITES:
        package, arguments = folder, FETCHED_SUITES[suite]
        for source in sources.folders_of(suite, folder.parent):
            shutil.copytree(source, folder / source.name)
    else:
        package = package_of(suite)
        arguments = [
            word.format(package=package) if word.startswith("-") else str(package / word)
            for word in PYTEST_SUITES[suite]
        ]
    options = ["-c", os.devnull, f"--rootdir={package}", f"--basetemp={folder / 'tmp'}"]
    patch = "patch_by_name" if suite in ("copy", "pickle") else "safepickle.auto"
    plugins = ["no:cacheprovider", "outcomes", *([patch] if patched else [])]
    options += ["--timeout=90", "--tb=short", *(f"-p{name}" for name in plugins)]
    command = ["-m", "pytest", *options, *arguments]
    status, output = run_python(command, folder, 3000, ONLY=json.dumps(only))
    return {"the run": ("passed" if status in (0, 1) else "failed", output[-2000:])}


def run_dills_scripts(suite, folder, patched, only):
    """dill's tests must be `__main__`. Each call at a script's end is made a test of its own."""
    shutil.copytree(package_of(suite) / "tests", folder, dirs_exist_ok=True)
    if patched:
        (folder / "sitecustomize.py").write_text("import safepickle.auto")
    ends = {}
    for script in sorted(folder.glob("test_*.py")):
        if only and not any(test.startswith(script.name) for test in only):
            continue
        body, guard, calls = script.read_text("utf-8").rpartition("\nif __name__")
        noted = rf"    with __import__('outcomes').of('{script.name}::\1'): \1()"
        script.write_text(body + guard + re.sub(r"(?m)^    (test\w*)\(\)", noted, calls), "utf-8")
        status, output = run_python([script.name], folder, 300)
        ends[script.name] = "failed" if status else "passed", output[-2000:]
    return ends


def run_suite(suite, work, patched, only):
    """Each test's outcome and details. A failure in its teardown counts."""
    folder = Path(tempfile.mkdtemp(dir=work))
    (folder / "outcomes").touch()
    run = run_dills_scripts if suite == "dill" else run_with_pytest
    results = collections.defaultdict(lambda: ("not run", ""), run(suite, folder, patched, only))
    for line in (folder / "outcomes").read_text("utf-8").splitlines():
        test, *result = json.loads(line)
        if results[test][0] != "failed":
            results[test] = result
    return results


def run_both(suite, work, only=()):
    with ThreadPoolExecutor(2) as threads:
        return list(threads.map(lambda side: run_suite(suite, work, side, only), (False, True)))


def differing(stock, patched):
    return sorted(test for test in {*stock, *patched} if stock[test][0] != patched[test][0])


def compare(suite, work, listed):
    """Print the suite's figures and faults. Return whether it has none."""
    if suite in FETCHED_SUITES:
        sources.folders_of(suite, Path(work))  # once, before the two runs start
    stock, patched = run_both(suite, work)
    if doubtful := [test for test in differing(stock, patched) if test not in listed]:
        # Many of these tests depend on timing, so a new difference has to show twice.
        for first, second in zip((stock, patched), run_both(suite, work, doubtful), strict=True):
            first.update({test: second[test] for test in doubtful if test != "the run"})
    found = differing(stock, patched)
    for side, results in (("unpatched", stock), ("patched", patched)):
        counts = collections.Counter(results[test][0] for test in results if test != "the run")
        print(f"{suite}, {side}:", ", ".join(f"{n} {what}" for what, n in sorted(counts.items())))
    faults = [
        f"{test}: {stock[test][0]}, but {patched[test][0]} with the patch\n{patched[test][1]}"
        for test in found
        if test not in listed
    ]
    certain = [test for test, entry in listed.items() if not entry.get("sometimes")]
    faults += [f"{test} is listed, but does not differ" for test in certain if test not in found]
    if not any(stock[test][0] == "passed" for test in stock if test != "the run"):
        faults.append(f"no test passed without the patch\n{stock['the run'][1]}")
    for fault in faults:
        print(f"FAULT in {suite}: {fault}")
    return not faults


def main(work, *suites):
    if unknown := set(suites) - set(SUITES):
        sys.exit(f"there is no suite {sorted(unknown)}; the suites are {SUITES}")
    signal.signal(
        signal.SIGINT, signal.default_int_handler
    )  # or a background job's tests ignore it
    sys.stdout.reconfigure(line_buffering=True)
    differences = tomllib.loads((HERE / "differences.toml").read_text("utf-8"))["difference"]
    verdicts = []
    for suite in suites or SUITES:
        listed = {
            t: d for d in differences if suite in d["suites"] and d["reason"] for t in d["tests"]
        }
        verdicts.append(compare(suite, work, listed))
    sys.exit(not all(verdicts))


if __name__ == "__main__":
    main(*sys.argv[1:])
