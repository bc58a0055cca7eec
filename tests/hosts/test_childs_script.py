"""The rule for `__main__` in patched pools and pipes."""

import sys
import textwrap

import pytest
from support import DILL_WORKS, read_program, run_python, run_script, write_files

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
    script = read_program(__file__, "guarded_script")
    run_script(script, tmp_path, library, method)


@WORKING_LIBRARIES
@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_definitions_made_while_a_pool_runs(tmp_path, library, method):
    script = read_program(__file__, "late_definitions")
    run_python("-c", script, library, method, cwd=tmp_path)


@WORKING_LIBRARIES
def test_children_of_different_ages(tmp_path, library):
    script = read_program(__file__, "children_of_different_ages")
    run_script(script, tmp_path, library, "fork")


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
