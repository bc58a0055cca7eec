"""The ways in which a case's object travels. This runs in the case's interpreters, in its folder.

The case has `__main__` to itself. Each step writes how it ended to the file `outcome`.
"""

import contextlib
import functools
import importlib
import os
import pickle
import sys
import traceback
from pathlib import Path

import warm

import safepickle
from safepickle.rebuild.script import namespace

DUMPED, REFUSED, LOST, PASSED = "dumped", "refused", "lost on the way", "passed"
NOT_DUMPED = "not dumped"
# How the pools say that a worker could not load its task.
LOAD_FAILURES = ("ChildProcessError", "BrokenProcessPool", "TerminatedWorkerError")


def main(step, way, *options):
    """Run one step. With the option "unpatched", a host's way shows what the host does alone."""
    try:
        outcome = STEPS[step](way, *options)
    except safepickle.UnpicklableError as error:
        traceback.print_exc()
        outcome = REFUSED if error.culprits else "refused without a culprit"
    except Exception as error:
        traceback.print_exc()
        is_load = step == "load" or type(error).__name__ in LOAD_FAILURES
        outcome = LOST if is_load else NOT_DUMPED
    Path("outcome").write_text(outcome)
    sys.stderr.flush()
    os._exit(0)  # a case may leave threads running


def script_globals():
    """Not through `sys.modules`, which would make our pool send the whole script."""
    return namespace()


def run_script(stage):
    path = Path(f"{stage}_script.py")
    exec(compile(path.read_text(encoding="utf-8"), str(path), "exec"), script_globals())


def receive(obj):
    script_globals()["obj"] = obj


def check():
    """Apart from `receive`, so that the case holds the only reference to its object."""
    try:
        run_script("check")
    except Exception as error:
        traceback.print_exc()
        frames = traceback.extract_tb(error.__traceback__)
        line = next(frame.line for frame in frames if frame.filename == "check_script.py")
        return f"{type(error).__name__} in: {line}"
    return PASSED


def patch_unless(options):
    if "unpatched" not in options:
        safepickle.patch()


# As bytes, which another interpreter loads.


def dumps_with_own_stack(obj, protocol=5):
    from safepickle.dumping.context import DumpContext
    from safepickle.dumping.driver import pickler_for

    later_passes = pickler_for(obj, DumpContext(protocol)).undo_first_pass(obj, None)
    return b"".join(later_passes.walk().chunks)


DUMPS = {
    "default": safepickle.dumps,
    "protocol-2": functools.partial(safepickle.dumps, protocol=2),
    "backend-dill": functools.partial(safepickle.dumps, backend="dill"),
    "own-stack": dumps_with_own_stack,
    "portable": functools.partial(safepickle.dumps, portable=True),
    "by-value": functools.partial(safepickle.dumps, by_value="local"),
}


def dump(way, *options):
    """Write the payload to a file named after the way."""
    if way not in DUMPS:
        patch_unless(options)
    dumps = DUMPS.get(way) or importlib.import_module(way).dumps
    run_script("make")
    Path(way).write_bytes(dumps(made_object()))
    return DUMPED


def load(payload, *options):
    loads = importlib.import_module("dill").loads if payload == "dill" else pickle.loads
    os.remove("make_script.py")
    run_script("setup")
    receive(loads(Path(payload).read_bytes()))
    return check()


def reducers_called(way):
    """The built-in entries whose reducer a dump calls, one target on each line."""
    from safepickle.dumping.context import DumpContext
    from safepickle.dumping.driver import dump_chunks

    called = set()

    def wrap(cls, inner):
        def reduce(obj, context):
            called.add(safepickle.builtin_registry.lookup(cls))
            return NotImplemented if inner is None else inner(obj, context)

        return reduce

    run_script("make")
    with contextlib.suppress(safepickle.UnpicklableError):  # a refusal is a reducer's work too
        dump_chunks(made_object(), DumpContext(wrappers=[wrap]))
    loaded = safepickle.Registry.__iter__(safepickle.builtin_registry)  # which imports no library
    return "\n".join(str(entry.target) for entry in loaded if entry.reducer in called)


def verify(way):
    """The paths at which `safepickle.verify` finds a difference, one on each line."""
    run_script("make")
    report = safepickle.verify(made_object())
    print(report, file=sys.stderr)
    return "\n".join(difference.path for difference in report.differences) or PASSED


# Between a parent and its one worker. Only a forked worker has what the case made.


def send(way, *options):
    host, _, variant = way.partition("-")
    spawning = contextlib.nullcontext() if variant == "fork" else warm.reserve_interpreter()
    if host == "pool":
        return through_our_pool(variant, spawning)
    patch_unless(options)
    run_script("make")
    # Or a forked worker would close the case's files when its check binds their names again.
    _keep_alive = dict(script_globals())
    with spawning:
        call = start_loky() if host == "loky" else start_pool(host, variant)
        call(run_script, "setup")
    try:
        call(receive, made_object())
    except Exception as error:
        if type(error.__cause__).__name__ == "RemoteTraceback":  # our pool survives the load
            raise ChildProcessError from error
        raise
    return call(check)


def through_our_pool(role, spawning):
    if role != "result":
        run_script("make")
    with spawning:
        pool = safepickle.Pool(1, context="forkserver")  # a fork would copy nothing
        pool.apply(run_script, ("make" if role == "result" else "setup",))
    if role == "result":
        run_script("setup")
        receive(pool.apply(made_object))
        return check()
    if role == "argument":
        pool.apply(receive, (made_object(),))
    else:
        pool.apply(eval("lambda receive: receive(obj)", script_globals()), (receive,))
    return pool.apply(check)


def made_object():
    return script_globals()["obj"]


def start_loky():
    executor = importlib.import_module("loky").ProcessPoolExecutor(1)
    return lambda *call: executor.submit(*call).result()


def start_pool(host, method):
    context = importlib.import_module(host).get_context(method)
    pool = context.Pool(1)
    worker = pool._pool[0]

    def call(function, *arguments):
        result = pool.apply_async(function, arguments)
        while not result.ready():  # a host's pool waits for ever for a task that fails to load
            if not worker.is_alive():
                raise ChildProcessError("the worker died")
            result.wait(0.02)
        return result.get()

    return call


def preload(statements):
    """Do once what each step would: import the product, the hosts and the cases' libraries."""
    warm.import_product()
    for statement in ["import loky.backend.popen_loky_posix", *statements]:
        with contextlib.suppress(ImportError):  # a case that needs it is skipped, or fails itself
            exec(statement, {})


def start_resource_trackers():
    """Each is an interpreter of its own, which the forks then share."""
    for host in ("multiprocessing", "multiprocess", "loky.backend"):
        if host in sys.modules:
            importlib.import_module(f"{host}.resource_tracker").ensure_running()


STEPS = {step.__name__: step for step in (dump, load, send, verify, reducers_called)}
