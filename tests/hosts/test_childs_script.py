"""The rule for `__main__` in patched pools and pipes."""

import sys
import textwrap

import pytest
from support import DILL_WORKS, run_python, run_script, write_files

LIBRARIES = pytest.mark.parametrize("library", ["multiprocessing", "multiprocess"])
# Where dill fails on all code, every task of multiprocess is ours, and takes the parent's globals.
WORKING_LIBRARIES = pytest.mark.parametrize(
    "library", ["multiprocessing", *(["multiprocess"] if DILL_WORKS else [])]
)
START = """
import importlib, os, sqlite3, sys, threading, warnings
import safepickle.auto
case = os.environ.setdefault("CASE", " ".join(sys.argv[1:])).split()  # a fork server has no argv
library = importlib.import_module(case[0])
context = library.get_context(case[1])

def ask(pool, function, *arguments):
    return pool.apply_async(function, arguments).get(60)
"""


def source(body):
    return START + textwrap.dedent(body)


@WORKING_LIBRARIES
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_guarded_script(tmp_path, library, method):
    script = """
    class Heavy:
        def __reduce__(self):
            open("was-pickled", "w").close()
            return Heavy, ()

    class Job:
        def __init__(self):
            self.lock = threading.Lock()

    HEAVY, DATABASE, SETTING, SCALE = Heavy(), sqlite3.connect(":memory:"), None, 1

    def configure(value):
        global SETTING
        SETTING = value

    def read():
        return SETTING, type(HEAVY).__name__, type(DATABASE).__name__

    def replaced():
        return "old"

    def reply(connection, job):
        connection.send((isinstance(job, Job), Job(), lambda: SCALE))

    if __name__ == "__main__":
        SCALE, OFFSET = 3, [100]

        def replaced():
            return "new"

        class Late:
            def total(self):
                return SCALE + OFFSET[0]

        expected = 42, "Heavy", "Connection"
        with context.Pool(1, configure, (42,)) as pool:
            assert ask(pool, read) == expected and not os.path.exists("was-pickled")
            assert ask(pool, lambda: (SETTING, type(HEAVY).__name__, read()[2])) == expected
            configure(7)
            assert ask(pool, lambda: SETTING) == 42
            # multiprocess can send all of these, so they see the child's SCALE.
            is_older = case[1] != "fork"
            scale = 1 if is_older and case[0] == "multiprocess" else 3
            assert ask(pool, replaced) == ("old" if is_older and scale == 3 else "new")
            assert ask(pool, lambda: SCALE + OFFSET[0]) == ask(pool, Late().total) == scale + 100
            assert type(ask(pool, Late)) is Late and type(ask(pool, Job)) is Job
            assert ask(pool, lambda job: isinstance(job, Job), Job())
        ours, theirs = context.Pipe()
        child = context.Process(target=reply, args=(theirs, Job()))
        child.start()
        known, job, closure = ours.recv()
        child.join()
        # dill gives a spawned process a copy of the class, as it does unpatched.
        assert (known, type(job), closure()) == (scale == 3, Job, 3)
    """
    run_script(source(script), tmp_path, library, method)


@WORKING_LIBRARIES
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_definitions_made_while_a_pool_runs(tmp_path, library, method):
    script = """
    STATE, COUNT = {}, 0

    def prepare():
        STATE["ready"] = True

    def count():
        global COUNT
        COUNT += 1
        return COUNT, STATE

    def helper():
        return 1

    def outer():
        return helper()

    with context.Pool(1, prepare) as pool:
        assert [ask(pool, count) for _ in "ab"] == [(1, {"ready": True}), (2, {"ready": True})]
        assert ask(pool, outer) == 1
        for number in range(2, 6):
            exec(f"def helper(): return {number}")
            # As unpatched, a child goes on using the function that it has.
            assert ask(pool, outer) == (1 if case[1] == "fork" else number)
            items = [number]
            assert ask(pool, lambda: items[0] * number) == number**2
            items[0] = 0
            assert ask(pool, lambda: items[0]) == 0
            del items

        def factorial(n):
            return n * factorial(n - 1) if n else 1

        class Point:
            size = 1

        assert ask(pool, factorial, 5) == 120
        assert type(ask(pool, Point)) is Point

        class Point:
            size = 2

        assert ask(pool, lambda: Point.size) == ask(pool, getattr, Point(), "size") == 2
        database = sqlite3.connect(":memory:")
        try:
            ask(pool, lambda: database.total_changes)
        except safepickle.UnpicklableError as error:
            assert "<globals>.database" in str(error), error
        except NameError:  # dill sends it without the global, as it does unpatched
            assert library.__name__ == "multiprocess"
        else:
            raise AssertionError("a connection was sent")
    """
    run_python("-c", source(script), library, method, cwd=tmp_path)


@WORKING_LIBRARIES
def test_children_of_different_ages(tmp_path, library):
    script = """
    import functools

    class Heavy:
        def __reduce__(self):
            raise SystemExit("it was pickled")

    with context.Manager() as manager, context.Pool(1) as early:
        HEAVY, LIMIT = Heavy(), 5

        def weigh():
            return type(HEAVY).__name__

        def tally(seen=[]):
            seen.append(LIMIT)
            return sum(seen)

        class Point:
            pass

        with context.Pool(1) as late:
            assert ask(late, weigh) == "Heavy"
            by_value = library.__name__ == "multiprocess"  # so each call has fresh defaults
            assert [ask(late, tally), ask(late, tally)] == [5, 5 if by_value else 10]
            assert ask(early, tally) == 5
            shared = manager.list([Point()])
            assert type(shared[0]) is type(ask(early, Point)) is type(ask(late, Point)) is Point
    """
    run_script(source(script), tmp_path, library, "fork")


@LIBRARIES
def test_a_closure_uses_the_childs_copy_of_its_module(tmp_path, library):
    module = """
    STATE = {}

    def prepare():
        STATE["mine"] = 1

    def reader(key):
        return lambda: STATE[key]
    """
    write_files(tmp_path, {"holder.py": module})
    script = """
    import holder
    with context.Pool(1, holder.prepare) as pool:
        assert ask(pool, holder.reader("mine")) == 1
    """
    run_script(source(script), tmp_path, library, "fork")


def test_a_multiprocess_connection_to_another_script(tmp_path):
    receiver = """
    from multiprocess.connection import Client

    class Point:
        size = "the receiver's"

    with Client("socket") as connection:
        connection.send(connection.recv()[0].size)
    """
    write_files(tmp_path, {"receiver.py": receiver})
    script = """
    import subprocess
    from multiprocess.connection import Listener

    class Point:
        size = "the sender's"

    with Listener("socket") as listener, subprocess.Popen([sys.executable, "receiver.py"]):
        with listener.accept() as connection:
            connection.send([Point()])
            assert connection.recv() == "the sender's"
    """
    run_script(source(script), tmp_path, "multiprocess", "fork")


@LIBRARIES
def test_a_deep_argument_beside_a_descriptor(tmp_path, library):
    """The second walk must not hand the descriptor over again."""
    script = """
    def depth(connection, nest, count=0):
        while nest:
            nest, count = nest[0], count + 1
        connection.send(count)

    if __name__ == "__main__":
        nest = []
        for _ in range(30_000):
            nest = [nest]
        ours, theirs = context.Pipe()
        context.Process(target=depth, args=(theirs, nest)).start()
        theirs.close()
        assert ours.recv() == 30_000
    """
    run_script(source(script), tmp_path, library, "spawn")


@pytest.mark.skipif(sys.version_info >= (3, 15), reason="unpatched dill fails here")
def test_what_only_multiprocess_copies_still_goes(tmp_path):
    script = """
    def name_of(connection, thread):
        connection.send(thread.name)

    if __name__ == "__main__":
        thread = threading.Thread(name="idle")
        thread._stderr = thread._invoke_excepthook = None
        ours, theirs = context.Pipe()
        context.Process(target=name_of, args=(theirs, thread)).start()
        theirs.close()
        assert ours.recv() == "idle"
        with library.get_context("fork").Pool(1) as pool:
            assert ask(pool, getattr, thread, "name") == "idle"
    """
    run_script(source(script), tmp_path, "multiprocess", "spawn")


def test_a_shared_tensor_stays_shared(tmp_path):
    pytest.importorskip("torch")
    script = """
    import torch, torch.multiprocessing
    from torch.utils.data import DataLoader

    tensor, lock = torch.zeros(2).share_memory_(), threading.Lock()
    with context.Pool(1) as pool:
        ask(pool, lambda shared, _: shared.add_(1).sum().item(), tensor, lock)
    assert tensor.tolist() == [1, 1]
    loader = DataLoader(range(2), num_workers=1, collate_fn=lambda rows: (torch.tensor(rows), lock))
    assert [batch.tolist() for batch, _ in loader] == [[0], [1]]
    """
    run_script(source(script), tmp_path, "multiprocessing", "fork")
