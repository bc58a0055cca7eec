"""Fetches the suites that are not installed with their hosts. Each answers with its folder."""

import functools
import os
import subprocess
import sys
import tarfile
from pathlib import Path


def from_pypi(name, version, folder):
    pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-binary", name]
    subprocess.run([*pip, f"{name}=={version}"], cwd=folder, check=True)
    with tarfile.open(folder / f"{name}-{version}.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    return folder / f"{name}-{version}" / "tests"


def cloudpickle(folder):
    """2.2.1 is the last release that ships its tests. The variable can name a checkout's."""
    return os.environ.get("CLOUDPICKLE_TESTS") or from_pypi("cloudpickle", "2.2.1", folder)


def concurrent_futures(folder):
    """Many builds of Python leave this test out, and Debian packages it."""
    subprocess.run(["apt-get", "download", "libpython3.11-testsuite"], cwd=folder, check=True)
    subprocess.run(["dpkg-deb", "--extract", *folder.glob("*.deb"), folder], check=True)
    tests = folder / "tests"
    tests.mkdir()
    (tests / "__init__.py").touch()
    for path in folder.glob("usr/lib/python3.11/test/test_concurrent_futures*"):
        path.rename(tests / path.name)
    return tests


FETCHERS = {
    "cloudpickle": cloudpickle,
    "loky": functools.partial(from_pypi, "loky", "3.7.0"),
    "concurrent-futures": concurrent_futures,
}


@functools.cache
def tests_of(suite, work):
    folder = Path(work, f"{suite}-source")
    folder.mkdir()
    return FETCHERS[suite](folder)
