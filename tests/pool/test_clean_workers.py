"""What clean workers get of the script's run, and what they share with it."""

import os

import pytest
from support import run_script, write_files

START = """
    import os, sys, threading
    from safepickle import Pool, UnpicklableError
    threading.Thread(target=threading.Event().wait, daemon=True).start()  # so a fork is not safe
"""


def test_settings_are_as_of_the_pools_creation(tmp_path):
    source = """
    import decimal, warnings
    class Loud(UserWarning): pass
    warnings.simplefilter("error", Loud)
    decimal.getcontext().prec = 5
    os.umask(0o027)
    def report(_):
        try:
            warnings.warn("x", Loud)
        except Loud:
            return decimal.getcontext().prec, os.umask(0), os.nice(0)
    expected = 5, 0o027, os.nice(0)
    with Pool(1, maxtasksperchild=1) as early:
        decimal.getcontext().prec = 6
        os.umask(0o077), os.nice(1)
        with Pool(1) as late:
            assert late.apply(report, (0,)) == (6, 0o077, os.nice(0))
        assert early.map(report, "ab", 1) == [expected] * 2
    """
    run_script(START + source, tmp_path)


@pytest.mark.parametrize(
    ("library", "setting", "question"),
    [
        ("numpy", "m.set_printoptions(formatter={'int': hex})", "str(m.arange(2))"),
        ("pandas", "m.set_option('display.max_rows', 3)", "m.get_option('display.max_rows')"),
        ("sklearn", "m.set_config(assume_finite=True)", "m.get_config()"),
        (
            "torch",
            "m.set_default_dtype(m.float64); m.set_grad_enabled(False)",
            "m.ones(1).dtype, m.is_grad_enabled()",
        ),
    ],
)
def test_a_librarys_settings(tmp_path, library, setting, question):
    pytest.importorskip(library)
    source = f"""
    import {library} as m
    def ask(): return {question}
    before = ask()
    {setting}
    assert Pool(1).apply(ask) == ask() != before
    """
    run_script(START + source, tmp_path)


@pytest.mark.parametrize("elsewhere", ["asyncio.run(load())", "in_thread(asyncio.run, load())"])
def test_the_settings_of_a_library_imported_in_another_context(tmp_path, elsewhere):
    pytest.importorskip("numpy")
    source = f"""
    import asyncio, concurrent.futures, numpy
    numpy.seterr(divide="raise", over="raise")
    async def load(): import numpy
    def in_thread(*call): concurrent.futures.ThreadPoolExecutor().submit(*call).result()
    def first():
        {elsewhere}
        import numpy
        numpy.seterr(over="ignore")
    def later(): return numpy.geterr()["divide"], numpy.geterr()["over"]
    with Pool(1) as pool:
        pool.apply(first)
        print(*pool.apply(later))
    """
    assert run_script(START + source, tmp_path) == "raise ignore\n"


def test_a_module_made_by_hand(tmp_path):
    source = """
    module = sys.modules["made"] = type(sys)("made")
    exec("RATE = 3\\ndef scale(x): return RATE * x", vars(module))
    print(Pool(1).map(module.scale, [2]))
    """
    assert run_script(START + source, tmp_path) == "[6]\n"


@pytest.mark.skipif(getattr(os, "geteuid", int)() != 0 or os.name != "posix", reason="needs root")
def test_a_later_pool_has_the_user_that_the_script_became(tmp_path):
    source = """
    import importlib.metadata  # for the worker, whose new user may be unable to read it
    def user(_): return os.getuid()
    with Pool(1) as pool:
        pool.map(user, [0])
    os.chdir("/"), os.setgid(65534), os.setuid(65534)
    with Pool(1) as pool:
        print(pool.map(user, [0]))
    """
    assert run_script(START + source, tmp_path) == "[65534]\n"


def test_views_of_a_memmap_are_shared(tmp_path):
    pytest.importorskip("numpy")
    source = """
    import numpy as np
    whole = np.memmap("data", "i4", "w+", offset=8, shape=(3, 2))
    column, row = np.asarray(whole)[::-1, 1], whole[0]
    def keep(view):
        global kept
        kept = view
    def write(argument):
        column[0], kept[0], argument[0] = 1, 2, 3
    with Pool(1, keep, (row,)) as pool:
        pool.apply(write, (whole[1],))
        print(whole.tolist())
        os.remove("data")
        try:
            pool.apply(lambda: whole)
        except UnpicklableError as error:
            print("context='fork'" in str(error))
    """
    assert run_script(START + source, tmp_path) == "[[2, 0], [3, 0], [0, 1]]\nTrue\n"


def test_a_file_as_an_argument_shares_its_position(tmp_path):
    source = """
    def write(file, text): print(text, file=file, flush=True)
    with open("lines", "w") as file, Pool(2) as pool:
        for turn in "ab":
            write(file, turn)
            pool.starmap(write, [(file, "worker")] * 2, 1)
        write(file, "end")
    print(open("lines").read().split())
    """
    expected = ["a", "worker", "worker", "b", "worker", "worker", "end"]
    assert run_script(START + source, tmp_path) == f"{expected}\n"


@pytest.mark.parametrize("context", ["forkserver", "fork"])
def test_sentinels_keep_their_identity(tmp_path, context):
    source = """
    class Marks:
        STOP = object()
    MISSING, TABLE = object(), {"skip": object()}
    def check(*marks):
        return marks == (Marks.STOP, MISSING, TABLE["skip"]), marks
    marks = Marks.STOP, MISSING, TABLE["skip"]
    with Pool(1, context=sys.argv[1]) as pool:
        assert [pool.apply(check, marks) for _ in "ab"] == [(True, marks)] * 2
    """
    run_script(START + source, tmp_path, context)


def test_too_few_descriptors_for_every_worker(tmp_path):
    source = """
    import resource
    resource.setrlimit(resource.RLIMIT_NOFILE, (32, 32))
    with Pool(12) as pool:
        print(sum(map(len, pool.map(bytes, [1 << 20] * 20, 1))) >> 20)
    """
    assert run_script(START + source, tmp_path) == "20\n"


def test_a_failed_load_advises_no_option_that_a_pool_lacks(tmp_path):
    source = """
    import fractions
    fractions.Late = type("Late", (), {"__module__": "fractions"})
    try:
        Pool(1).apply(id, (fractions.Late,))
    except AttributeError as error:
        print(error, *getattr(error, "__notes__", ()))
    """
    output = run_script(START + source, tmp_path)
    assert "Late" in output and "rename" not in output and "by_value" not in output


def test_an_initializer_that_sets_the_value_that_was_there(tmp_path):
    source = """
    RATE = 1
    def prepare(rate):
        global RATE
        RATE = rate
    with Pool(1, prepare, (1,)) as pool:
        RATE = 5
        print(pool.apply(lambda: RATE))
    """
    assert run_script(START + source, tmp_path) == "1\n"


def test_settings_in_a_modules_classes_and_objects(tmp_path):
    module = """
    import argparse
    class Config:
        rate = 1
    class State:
        database = None
    MODELS, OPTIONS, state, fitted = {}, argparse.Namespace(depth=1), State(), State()
    def load(): MODELS["m"], state.database = 1, "up"
    """
    write_files(tmp_path, {"conf.py": module})
    source = """
    import conf
    from conf import MODELS, OPTIONS, Config, fitted, state
    Config.rate, OPTIONS.depth, fitted.weights = 2, 3, range(4)
    def read(): return Config.rate, conf.OPTIONS.depth, MODELS, state.database, fitted.weights
    with Pool(1, conf.load) as pool:
        print(pool.apply(read), pool.apply(lambda: OPTIONS is conf.OPTIONS))
        OPTIONS.depth = 5
        print(pool.apply(lambda: OPTIONS.depth))
    """
    assert run_script(START + source, tmp_path) == "(2, 3, {'m': 1}, 'up', range(0, 4)) True\n5\n"
