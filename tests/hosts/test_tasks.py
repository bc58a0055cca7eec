"""A task is the host's or ours, and what it cannot share fails loudly."""

import importlib.util
import sys
import textwrap

import pytest
from support import DILL_WORKS, read_program, run_script

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
METHODS = pytest.mark.parametrize("method", ["fork", "spawn"])
LIBRARIES = pytest.mark.parametrize(
    "library", ["multiprocessing", *(["multiprocess"] if DILL_WORKS else [])]
)
START = """
import importlib, logging, os, pickle, queue, sys, threading
import safepickle.auto
context = importlib.import_module(sys.argv[1]).get_context(sys.argv[2])
"""


def run(body, folder, library="multiprocessing", method="fork"):
    return run_script(START + textwrap.dedent(body), folder, library, method)


@LIBRARIES
@METHODS
def test_a_task_of_ours_gives_what_it_gives_in_the_parent(tmp_path, library, method):
    script = read_program(__file__, "tasks_of_both_kinds")
    hosts, ours = "(1, 0, 1, 1, 1, {'by': 'worker'})", "(2, 1, 12, 5, 1, {'by': 'worker'})"
    assert run_script(script, tmp_path, library, method) == f"{hosts}\n{ours} {ours}\n{hosts}\n"


@METHODS
def test_an_executor_and_a_process(tmp_path, method):
    script = read_program(__file__, "executor_and_process")
    assert run_script(script, tmp_path, "multiprocessing", method) == "1 2 1\n[1, 2, 3]\n2 2\n"


@LIBRARIES
def test_only_what_the_task_needs_is_supplied(tmp_path, library):
    script = read_program(__file__, "unneeded_global")
    assert run_script(script, tmp_path, library, "spawn") == "default 5 default\n"


@METHODS
def test_a_copied_global_runs_no_finalizer(tmp_path, method):
    script = """
    class Workspace:
        def __del__(self, remove=os.rmdir):
            remove("space")

    if __name__ == "__main__":
        os.mkdir("space")
        space = Workspace()
        with context.Pool(1) as pool:
            for TURN in range(6):
                pool.apply(lambda: bool(space) and TURN)
            pool.close()
            pool.join()
        print(os.path.isdir("space"))
    """
    assert run(script, tmp_path, method=method) == "True\n"


def test_what_a_fork_shares_stays_shared_in_a_lambda(tmp_path):
    pytest.importorskip("numpy")
    script = """
    import numpy as np
    total, cells = context.Value("i"), np.frombuffer(context.RawArray("d", 2))
    BIG = bytes(3_000_000)

    def add(at):
        with total.get_lock():
            total.value += 1
        cells[at] = len(BIG)

    with context.Pool(2) as pool:
        pool.map(lambda at: add(at), [0, 1], 1)
    print(total.value, cells.tolist())
    """
    assert run(script, tmp_path) == "2 [3000000.0, 3000000.0]\n"


def test_a_needed_global_that_cannot_travel_is_refused_with_its_path(tmp_path):
    script = """
    rows = None
    with context.Pool(1) as pool:
        rows = (n for n in range(3))
        try:
            pool.apply(lambda: rows)
        except safepickle.UnpicklableError as refusal:
            print(refusal.culprits[0].path)
    """
    assert run(script, tmp_path) == "<globals>.rows\n"


@pytest.mark.parametrize(
    ("make", "use", "advice"),
    [
        ("queue.Queue()", "put(1)", "Manager().Queue()"),
        ("queue.LifoQueue()", "get()", "Manager().Queue()"),
        ("queue.SimpleQueue()", "put_nowait(1)", "Manager().Queue()"),
        ("threading.Event()", "wait()", "Manager().Event()"),
        ("open('out', 'w')", "write('row')", "append mode"),
        ("open('out', 'wb')", "writelines([b'row'])", "append mode"),
    ],
)
def test_what_cannot_be_shared_travels_and_fails_when_used(tmp_path, make, use, advice):
    script = f"""
    class Job:
        def __init__(self):
            self.out = {make}

        def hold(self):
            return "held"

        def use(self):
            self.out.{use}

    with context.Pool(1) as pool:
        print(pool.apply(Job().hold))
        try:
            pool.apply(Job().use)
        except pickle.PicklingError as error:
            print(error)
    """
    held, error = run(script, tmp_path).splitlines()
    assert held == "held" and advice in error


def test_a_queue_that_a_worker_returns_is_an_ordinary_one(tmp_path):
    script = """
    with context.Pool(1) as pool:
        for rows in pool.apply(queue.Queue), pool.apply(list, ([queue.Queue()],))[0]:
            rows.put(1)
            print(rows.get())
    """
    assert run(script, tmp_path) == "1\n1\n"


def test_appenders_and_log_files_lose_no_line(tmp_path):
    script = """
    def work(out, log, n):
        print("task", file=out, flush=True)
        log.error("task")

    log = logging.Logger("job")
    log.addHandler(logging.FileHandler("log", "w"))
    with open("out", "a") as out, context.Pool(2) as pool:
        pool.starmap(work, [(out, log, n) for n in range(4)])
        print("last", file=out)
        log.error("last")
    """
    run(script, tmp_path)
    assert {(tmp_path / name).read_text() for name in ("out", "log")} == {"task\n" * 4 + "last\n"}


@pytest.mark.parametrize("beside", ["None", "threading.Lock()"])
def test_a_pipe_end_that_was_sent_and_dropped_is_closed(tmp_path, beside):
    script = f"""
    def produce(pipe, _):
        pipe.send("only item")

    def start():
        ours, theirs = context.Pipe(duplex=False)
        child = context.Process(target=produce, args=(theirs, {beside}))
        child.start()
        return ours, child

    if __name__ == "__main__":
        pipe, child = start()
        print(pipe.recv())
        child.join()
        print(pipe.poll(20))
    """
    assert run(script, tmp_path, method="spawn") == "only item\nTrue\n"


@pytest.mark.skipif(not importlib.util.find_spec("sklearn"), reason="needs scikit-learn")
def test_a_fork_after_openmp_does_not_hang(tmp_path):
    script = """
    import multiprocess, numpy as np, threadpoolctl
    from sklearn.ensemble import HistGradientBoostingClassifier

    X = np.random.default_rng(0).random((3000, 10))
    y = X[:, 0] > 0.5

    def score(_):
        return HistGradientBoostingClassifier(max_iter=2).fit(X, y).score(X, y)

    os.environ["OMP_NUM_THREADS"] = "2"  # or scikit-learn would count the cores
    threadpoolctl.threadpool_limits(2, "openmp")
    wanted = score(0)
    for library in context, multiprocess.get_context("fork"):
        with library.Pool(1) as pool:
            print(pool.map_async(score, [0]).get(60) == [wanted] == [score(0)])
    """
    assert run(script, tmp_path) == "True\nTrue\n"


def test_a_handler_on_a_written_file_loses_no_record(tmp_path):
    script = """
    def log(handler, text):
        handler.emit(logging.makeLogRecord({"msg": text}))

    with open("log", "w") as file, context.Pool(1) as pool:
        handler = logging.StreamHandler(file)
        log(handler, "first")
        pool.apply(log, (handler, "worker"))
        log(handler, "last")
    """
    run(script, tmp_path)
    assert (tmp_path / "log").read_text().split() == ["first", "worker", "last"]
