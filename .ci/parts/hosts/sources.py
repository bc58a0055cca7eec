"""Fetches the suites that are not installed with their hosts. Each names the folders to copy."""

import functools
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
from pathlib import Path


def from_pypi(name, version, folder):
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-binary", name]
    subprocess.run([*pip, f"{name}=={version}"], cwd=folder, check=True)
    with tarfile.open(folder / f"{name}-{version}.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    return folder / f"{name}-{version}"


def cloudpickle(folder):
    """2.2.1 is the last release that ships its tests. The variable can name a checkout's."""
    tests = os.environ.get("CLOUDPICKLE_TESTS")
    if not tests:
        tests = from_pypi("cloudpickle", "2.2.1", folder) / "tests"
        for path in tests.glob("*.py"):  # they import two names that cloudpickle 3 has dropped
            text = path.read_text("utf-8").replace("from cloudpickle.compat import", "import")
            path.write_text(text.replace("_make_empty_cell, cell_set", "_make_empty_cell"), "utf-8")
    return [Path(tests), Path(tests, "cloudpickle_testpkg", "_cloudpickle_testpkg")]


def loky(folder):
    return [from_pypi("loky", "3.7.0", folder) / "tests"]


def concurrent_futures(folder):
    """Many builds of Python leave this test out, and Debian packages it."""
    subprocess.run(["apt-get", "download", "libpython3.11-testsuite"], cwd=folder, check=True)
    subprocess.run(["dpkg-deb", "--extract", *folder.glob("*.deb"), folder], check=True)
    tests = folder / "tests"
    tests.mkdir()
    (tests / "__init__.py").touch()
    for path in folder.glob("usr/lib/python3.11/test/test_concurrent_futures*"):
        path.rename(tests / path.name)
    return [tests]


def cpython(folder):
    """The running Python's own tests, since those of pickle must match its release."""
    own, tests = Path(sysconfig.get_path("stdlib"), "test"), folder / "test"
    shutil.copytree(own / "support", tests / "support")
    for name in ("__init__", "pickletester", "test_copy", "test_pickle"):
        shutil.copy(own / f"{name}.py", tests)
    return [tests]


FETCHERS = {
    "copy": cpython,
    "pickle": cpython,
    "cloudpickle": cloudpickle,
    "loky": loky,
    "concurrent-futures": concurrent_futures,
}


@functools.cache
def folders_of(suite, work):
    folder = Path(work, f"{suite}-source")
    folder.mkdir()
    return FETCHERS[suite](folder)
