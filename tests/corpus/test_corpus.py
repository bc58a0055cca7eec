"""Every case, in every way that an object travels. tests/cases.py describes a case."""

import ast
import functools
import importlib.util
import os
import sys
import tempfile
from pathlib import Path

import cases
import pytest
import warm
from corpus.ways import DUMPED, LOST, NOT_DUMPED, PASSED, REFUSED
from support import DILL_WORKS

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")


def needs(case):
    return tuple(case.get("needs", ()))


@functools.cache
def preload_for(libraries):
    """Cases that need the same libraries share interpreters, which have done their imports."""
    group = [case for case in cases.CASES if needs(case) == libraries and "python" not in case]
    imports = {
        ast.unparse(node)
        for case in group
        for node in ast.parse(case["make"]).body
        if isinstance(node, ast.Import | ast.ImportFrom) and not imports_own_module(case, node)
    }
    statements = [*sorted(imports), *(case["warm_up"] for case in group if "warm_up" in case)]
    return f"from corpus import ways; ways.preload({statements})"


def imports_own_module(case, node):
    names = [node.module] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names]
    own = {Path(path).parts[0].removesuffix(".py") for path in case.get("files", ())}
    return any(name.partition(".")[0] in own for name in names)


def sender_preload(case):
    return f"{preload_for(needs(case))}; ways.start_resource_trackers()"


def travel(case, way, *options):
    """How the case's object fares. What the interpreters print goes into the test's report."""
    preload = preload_for(needs(case))
    sender = {"preload": sender_preload(case)}
    loader = sender if needs(case) else {"preload": preload, "hash_seed": 2}
    if way == "default":  # it shows that nothing relies on an import that was made beforehand
        loader = {"preload": "import corpus.ways", "hash_seed": 2}
        sender = {"preload": "import corpus.ways"}
    with tempfile.TemporaryDirectory() as folder:
        cases.prepare(case, folder)

        def run(step, **settings):
            done = warm.run("-c", cases.RUNNER, step, way, *options, cwd=folder, **settings)
            print(step, way, *options, "\n", done.stdout, done.stderr, file=sys.stderr)
            assert done.status is not None, "it ran out of time"
            assert done.status == 0, "it crashed"
            return Path(folder, "outcome").read_text()

        if way in cases.GROUPS["processes"]:
            return run("send", **sender)
        outcome = run("dump", **sender)
        return run("load", **loader) if outcome == DUMPED else outcome


def trials():
    """SAFEPICKLE_WAYS says which cases take every way: "language", "all", or by default none."""
    choice = os.environ.get("SAFEPICKLE_WAYS")
    for case in sorted(cases.CASES, key=needs):
        ways = ["default"] if case.get("needs") else ["default", "own-stack"]
        if choice == "all" or (choice == "language" and not case.get("needs")):
            ways = cases.WAYS
        for way in ["default"] if case.get("costly") else ways:
            yield pytest.param(case, way, id=f"{case['name']}-{way}")


@pytest.mark.parametrize(("case", "way"), list(trials()))
def test_case(case, way):
    if way.partition("-")[0] in ("dill", "multiprocess") and not DILL_WORKS:
        pytest.skip("unpatched dill fails on this Python")
    if way == "loky" and not importlib.util.find_spec("loky"):
        pytest.skip("needs loky")
    for name, reason in case["skip"].items():
        if way in cases.ways_named(name):
            pytest.skip(reason)
    for difference in case.get("differs", ()):
        if way in cases.ways_named(*difference["ways"]):
            case = {**case, "expect": None, **difference}

    outcome = travel(case, way)

    wanted = REFUSED if case.get("expect") == "refuse" else PASSED
    if case.get("expect") == "fails":
        assert outcome != PASSED, "it no longer differs as the case says"
    elif outcome != wanted and way in cases.GROUPS["patched"]:
        hosts = travel(case, way, "unpatched")
        assert outcome == hosts or (outcome, hosts) == (REFUSED, LOST)
        assert outcome != NOT_DUMPED or wanted == REFUSED
    else:
        assert outcome == wanted


def test_names_are_distinct():
    names = [case["name"] for case in cases.CASES]
    assert sorted(names) == sorted(set(names))


def test_differences_and_skips_name_their_ways_and_reasons():
    for case in cases.CASES:
        for name, reason in case["skip"].items():
            assert reason and {*cases.ways_named(name)} <= {*cases.GROUPS["processes"]}, case
        for difference in case.get("differs", ()):
            allowed = cases.WAYS
            if difference.get("expect") == "fails":
                allowed = cases.GROUPS["patched"]
            assert {*cases.ways_named(*difference["ways"])} <= {*allowed}, case
            assert difference["reason"] and ("check" in difference) != ("expect" in difference)
