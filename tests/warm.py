"""Interpreters that start in milliseconds, as forks of one that has done the slow imports.

A fork gets an empty `__main__`, and runs a command line as `python` would. With the variable
SAFEPICKLE_TESTS_COLD set, every interpreter is a real new one, which is about five times slower.
"""

import atexit
import contextlib
import functools
import gc
import importlib.machinery
import json
import os
import runpy
import signal
import socket
import subprocess
import sys
import tempfile
import types
from pathlib import Path
from typing import NamedTuple

TESTS = str(Path(__file__).parent)
IS_COLD = bool(os.environ.get("SAFEPICKLE_TESTS_COLD"))
_BOOT = f"import sys; sys.path.append({TESTS!r}); import warm; warm.serve(sys.argv[1])"


class Finished(NamedTuple):
    """How a program ended. The status is None if it ran out of time."""

    status: int | None
    stdout: str
    stderr: str


def run(*arguments, cwd, preload="", hash_seed=1, seconds=100):
    """Run `python ARGUMENTS` in a fork of an interpreter that has run the code `preload`.

    Whatever the program leaves running is killed. It can import the modules in tests/.
    """
    server = _server("" if IS_COLD else preload, hash_seed)
    with tempfile.TemporaryDirectory() as logs:
        try:
            job = [[*map(str, arguments)], str(cwd), logs, seconds]
            print(json.dumps(job), file=server.stdin, flush=True)
            status = json.loads(server.stdout.readline())
        except BaseException:  # its answer would be taken for the next program's
            _server.cache_clear()
            raise
        return Finished(status, *(Path(logs, fd).read_text("utf-8", "replace") for fd in "12"))


class _Server(subprocess.Popen):
    """The interpreter that is forked. It ends when its input does."""

    def __del__(self):
        self.communicate()


@functools.lru_cache(6)
def _server(preload, hash_seed):
    return _Server(
        [sys.executable, "-c", _BOOT, preload],
        env={**os.environ, "PYTHONHASHSEED": str(hash_seed)},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
    )


atexit.register(_server.cache_clear)


def serve(preload):
    """Fork for each line of input, and answer with the exit status."""
    with open(os.dup(0)) as jobs, open(os.dup(1), "w") as answers:
        _redirect(0, os.devnull)
        os.dup2(2, 1)
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it
        exec(preload, {})
        gc.freeze()  # or each fork's collector would copy every page
        for line in jobs:
            arguments, folder, logs, seconds = json.loads(line)
            if not (pid := os.fork()):
                break
            print(json.dumps(_wait(pid, seconds)), file=answers, flush=True)
        else:
            os._exit(0)
    os.setsid()
    os.chdir(folder)
    for fd in (1, 2):
        _redirect(fd, os.path.join(logs, str(fd)))
    if IS_COLD:
        path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), TESTS]))
        os.execve(sys.executable, [sys.executable, *arguments], {**os.environ, "PYTHONPATH": path})
    _act_as_python(*arguments)


def _redirect(fd, path):
    opened = os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND)
    os.dup2(opened, fd)
    os.close(opened)


def _wait(pid, seconds):
    def time_out(*_):
        raise TimeoutError

    earlier = signal.signal(signal.SIGALRM, time_out)
    signal.alarm(seconds)
    try:
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    except TimeoutError:
        return None
    finally:
        signal.alarm(0)
        signal.signal(signal.SIGALRM, earlier)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)


def _act_as_python(first, *rest):
    main = sys.modules["__main__"]  # emptied, not replaced: dill keeps the one that it first saw
    vars(main).clear()
    vars(main).update(vars(types.ModuleType("__main__")), __builtins__=sys.modules["builtins"])
    for name in ("multiprocessing.process", "multiprocess.process"):
        if name in sys.modules:
            sys.modules[name].ORIGINAL_DIR = os.getcwd()  # noted on import
    if first == "-c":
        sys.argv[:] = [first, *rest[1:]]
        exec(rest[0], vars(main))
    elif first == "-m":
        sys.argv[:] = rest
        sys.path[0] = os.getcwd()
        sys.modules.pop(rest[0], None)
        runpy._run_module_as_main(rest[0])
    else:
        sys.argv[:] = [first, *rest]
        main.__file__ = path = os.path.abspath(first)
        main.__loader__ = importlib.machinery.SourceFileLoader("__main__", path)
        sys.path[0] = os.path.dirname(path)
        exec(compile(Path(path).read_bytes(), path, "exec"), vars(main))


def import_product():
    """For a `preload`: the parts of safepickle that load on first use, and the two pool hosts."""
    import pkgutil

    import safepickle

    safepickle.Pool  # noqa: B018  (it imports dill without dill's changes to `pickle`)
    left_out = ("libraries.", "dask", "datasets", ".ray", "spark", "windows", "auto", "__main__")
    for module in pkgutil.walk_packages(safepickle.__path__, "safepickle."):
        if not any(word in module.name for word in left_out):
            with contextlib.suppress(ImportError):  # it is for a library that is not installed
                importlib.import_module(module.name)
    for host in ("multiprocessing", "multiprocess"):
        for part in ("pool", "queues", "synchronize", "popen_fork", "popen_spawn_posix"):
            importlib.import_module(f"{host}.{part}")


def reserve_interpreter():
    """Fork now, and let that fork be the interpreter that is spawned inside the returned block.

    So a spawned worker has nothing that this process does from here on, and imports nothing.
    """
    if IS_COLD:
        return contextlib.nullcontext()
    near, far = socket.socketpair(type=socket.SOCK_SEQPACKET)
    if pid := os.fork():
        far.close()
        return _spawning_into(pid, near)
    try:
        near.close()
        _act_as_python(*_receive_command(far))
    except Exception:
        sys.excepthook(*sys.exc_info())
    finally:
        os._exit(0)


@contextlib.contextmanager
def _spawning_into(pid, connection):
    import _posixsubprocess  # multiprocessing, multiprocess and loky all start workers with it

    stock = _posixsubprocess.fork_exec

    def fork_exec(command, executables, close_fds, fds, *rest):
        _posixsubprocess.fork_exec = stock
        words = [*map(os.fsdecode, command)]
        start = next(at for at, word in enumerate(words) if word in ("-c", "-m"))
        socket.send_fds(connection, [json.dumps([words[start:], fds]).encode()], fds)
        return pid

    _posixsubprocess.fork_exec = fork_exec
    try:
        yield
    finally:
        _posixsubprocess.fork_exec = stock


def _receive_command(connection):
    """The arguments, once the descriptors that came with them have the sender's numbers."""
    import fcntl

    with connection:
        message, received, *_ = socket.recv_fds(connection, 1 << 16, 64)
    arguments, numbers = json.loads(message)
    out_of_the_way = [fcntl.fcntl(fd, fcntl.F_DUPFD, max(numbers) + 1) for fd in received]
    for fd in received:
        os.close(fd)
    for fd, number in zip(out_of_the_way, numbers, strict=True):
        os.dup2(fd, number)
        os.close(fd)
    return arguments
