"""Workers' records reach the parent's handlers once each."""

import logging
import threading

import pytest
from pool.chores import log
from support import read_program, run_script, write_files


def test_records_follow_the_parents_level_as_it_changes(any_pool, caplog):
    for level in (logging.WARNING, logging.DEBUG, logging.ERROR):
        with caplog.at_level(level, "app"):
            any_pool.starmap(log, [("app.part", n, "%d of %d", n, level) for n in (10, 30)])
    assert sorted(caplog.messages) == ["10 of 10", "30 of 10", "30 of 30"]


def test_a_record_keeps_its_traceback_and_extras(any_pool, caplog):
    def fail_and_log():
        try:
            {}["absent"]
        except KeyError:
            extra = {"row": [1], "rows": (x for x in "a")}
            logging.getLogger("app").exception("at %s", threading.current_thread(), extra=extra)

    any_pool.apply(fail_and_log)
    (record,) = caplog.records
    assert (record.row, "PoolWorker" in record.processName) == ([1], True)
    assert '{}["absent"]' in caplog.text


def test_records_from_many_threads(pool, caplog):
    def chatter(name):
        for _ in range(20):
            log("app", logging.ERROR, name * 50_000)

    def run():
        threads = [threading.Thread(target=chatter, args=(name,)) for name in "abcd"]
        for step in (threading.Thread.start, threading.Thread.join):
            list(map(step, threads))

    caplog.handler.setFormatter(logging.Formatter("%(name)s"))
    pool.apply(run)
    assert sorted(caplog.messages) == [name * 50_000 for name in "abcd" for _ in range(20)]


LIBRARY = """
    import logging, sys
    logger = logging.getLogger("library")
    logger.addHandler(logging.StreamHandler(sys.stdout))
    logger.propagate = False
"""
SCRIPT = read_program(__file__, "logging_workers")


@pytest.mark.parametrize("arguments", ["Pool forkserver", "Pool fork", "HostPool fork"])
def test_once_each_whoever_has_the_handler(tmp_path, arguments):
    write_files(tmp_path, {"library.py": LIBRARY})
    lines = sorted(run_script(SCRIPT, tmp_path, *arguments.split()).splitlines())
    count = int("Host" not in arguments)  # a forked child of the host's fills its own buffer
    expected = ["parent's nested", "parent's relayed", "parent's root"]
    assert lines == [f"{count} in memory", "library", *expected]
