"""Notes how each of a host's tests ends, as a pytest plugin or from within one of dill's scripts.

The variable OUTCOMES names the file for that. If ONLY is set, it lists the tests to run.
"""

import contextlib
import json
import os
import traceback


def note(test, outcome, detail=""):
    with open(os.environ["OUTCOMES"], "a", encoding="utf-8") as file:
        print(json.dumps([test, outcome, detail]), file=file)


@contextlib.contextmanager
def of(test):
    try:
        yield
    except Exception:
        note(test, "failed", traceback.format_exc())
    else:
        note(test, "passed")


def pytest_collection_modifyitems(items):
    if only := json.loads(os.environ.get("ONLY", "[]")):
        items[:] = [item for item in items if item.nodeid in only]


def pytest_runtest_logreport(report):
    if report.when == "call" or not report.passed:
        note(report.nodeid, report.outcome, report.longreprtext)


def pytest_collectreport(report):
    if report.failed:
        note(report.nodeid, "failed", report.longreprtext)
