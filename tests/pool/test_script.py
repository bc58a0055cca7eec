"""Scripts, `python -c` and IPython: what workers see of `__main__`."""

import pytest
from support import run_python, run_script, write_files

GLOBALS = """
    import functools, pickle, sqlite3, sys, xml.dom.minidom
    from dataclasses import dataclass
    from safepickle import Pool, UnpicklableError

    print("started", flush=True)
    SCALE, TABLE, seen, offset, dynamic, MISSING = 10, {"a": 1}, [], None, None, object()
    ALIAS = TABLE
    database = sqlite3.connect(":memory:")

    @dataclass
    class Point:
        x: int
        def scaled(self):
            return self.x * SCALE
        def query(self):
            return database.execute("select 7").fetchone()[0]

    def initialize(value):
        global offset, database
        offset, database = value, sqlite3.connect(":memory:")
        globals()["dyna" + "mic"] = "set"

    def helper(x):
        return x * SCALE

    def task(x):
        return Point(helper(x) + offset + TABLE["a"])

    def count(x):
        seen.append(x)
        return len(seen)

    @functools.lru_cache
    def cached():
        return count(0)

    def make_function():
        global SCALE
        SCALE = -1
        return lambda: SCALE

    pool = Pool(1, initialize, (100,), context=sys.argv[1])
    TABLE["a"] = 2  # before its first use
    assert pool.map(task, [1]) == [Point(112)]
    assert pool.apply(lambda: (dynamic, ALIAS is TABLE or "apart"))[0] == "set"
    assert pool.apply(Point(1).query) == 7
    assert pool.apply(lambda: xml.dom.minidom.parseString("<a/>").firstChild.tagName) == "a"
    assert pool.apply(lambda x: (x is MISSING, MISSING), (MISSING,)) == (True, MISSING)

    assert pool.map(count, range(3), 1) == [1, 2, 3]
    assert [pool.apply(cached), pool.apply(cached)] == [4, 4]
    seen = []  # equal to what was sent, but a new one
    assert pool.apply(count, (0,)) == 1

    SCALE = 20
    TABLE["a"] = 3
    assert pool.apply(task, (1,)) == Point(123)
    assert pool.apply(lambda: ALIAS["a"]) == 3
    def helper(x):
        return 0
    offset = 5  # the initializer's stays
    assert list(pool.imap(task, [1])) == [Point(103)]
    Point.scaled = lambda self: "changed"
    assert pool.apply(lambda p: p.scaled(), (Point(1),)) == "changed"
    @dataclass
    class Point:
        y: int
    assert pool.apply(task, (1,)).y == 103

    pending = []
    for SCALE in range(5):
        pending.append(pool.apply_async(lambda: SCALE))
    assert [result.get() for result in pending] == list(range(5))
    assert (pool.apply(make_function)(), SCALE) == (-1, 4)

    del TABLE
    try:
        pool.apply(task, (1,))
    except NameError:
        print("deleted")
    rows = {"lazy": (row for row in "ab")}
    try:
        pool.apply(lambda: rows)
    except UnpicklableError as error:
        print(error.culprits[0].path)
    pool.terminate()
"""


@pytest.mark.parametrize("context", ["forkserver", "fork", "spawn"])
def test_globals_of_an_unguarded_script(tmp_path, context):
    assert run_script(GLOBALS, tmp_path, context) == "started\ndeleted\nrows['lazy']\n"


def test_globals_share_their_parts_and_reach_a_replacement(tmp_path):
    source = """
        from safepickle import Pool

        FACTOR = 3
        class Model:
            def __setstate__(self, state):
                vars(self).update(state, factor=FACTOR)

        registry, model = {}, Model()
        model.registry = registry
        with Pool(1, maxtasksperchild=3) as pool:
            pool.apply(lambda: registry)
            for FACTOR in (3, 4):
                model.version = FACTOR
                print(pool.map(lambda _: (model.registry is registry, model.factor), "ab", 1))
    """
    assert run_script(source, tmp_path) == "[(True, 3), (True, 3)]\n[(True, 4), (True, 4)]\n"


def test_a_module_may_use_a_pool_while_it_is_imported(tmp_path):
    module = """
        from safepickle import Pool

        print("imported", flush=True)
        class Row:
            pass
        def make(_):
            return Row()
        with Pool(1) as pool:
            print(type(pool.apply(make, (1,))) is type(pool.map(make, [1])[0]) is Row)
    """
    write_files(tmp_path, {"eager.py": module})
    assert run_script("import eager", tmp_path) == "imported\nTrue\n"


def test_a_global_that_fails_to_load_fails_every_task_that_needs_it(tmp_path):
    source = """
        import importlib
        from safepickle import Pool

        class Broken:
            def __reduce__(self):
                return importlib.import_module, ("not_installed",)

        setting = 1
        with Pool(1) as pool:
            pool.map(lambda _: setting, range(300), 1)
            setting = Broken()
            results = [pool.apply_async(lambda: setting) for _ in range(3)]
            pool.apply(abs, (1,))
            print([result.successful() for result in results])
    """
    assert run_script(source, tmp_path) == "[False, False, False]\n"


def test_a_forked_worker_keeps_what_it_inherited(tmp_path):
    pytest.importorskip("numpy")
    source = """
        import multiprocess, numpy as np
        from safepickle import Pool, UnpicklableError

        lock, large = multiprocess.Lock(), np.ones(2_000_000)
        shared = np.frombuffer(multiprocess.RawArray("d", 2))

        def write(index):
            with lock:
                shared[index] += 1
            return large.ctypes.data

        with Pool(2, context="fork") as pool:
            for _ in range(2):
                assert pool.map(write, [0, 1]) == [large.ctypes.data] * 2
        print(shared)
        with Pool(1, context="forkserver") as pool:
            for task in (lambda: lock, lambda: shared):
                try:
                    pool.apply(task)
                except UnpicklableError as error:
                    print(error.culprits[0].path, error.culprits[0].reason)
    """
    total, lock, view = run_script(source, tmp_path).splitlines()
    assert total == "[2. 2.]"
    assert lock.startswith("lock ") and "initargs" in lock
    assert view.startswith("shared ") and "context='fork'" in view


def test_registered_reducers_serve_results(tmp_path):
    source = """
        import sqlite3, safepickle

        safepickle.register(sqlite3.Connection, lambda _: (str, ("a database",)))
        print(safepickle.Pool(1).apply(sqlite3.connect, (":memory:",)))
    """
    assert run_script(source, tmp_path) == "a database\n"


def test_python_dash_c_and_a_profiler(tmp_path):
    source = (
        "import safepickle\n"
        "def setup():\n    global n\n    n = 2\n"
        "print(safepickle.Pool(1, setup).map(lambda x: x * n, [1, 2]))"
    )
    write_files(tmp_path, {"script.py": source})
    for arguments in (["-c", source], ["-m", "cProfile", "-o", "profile", "script.py"]):
        assert run_python(*arguments, cwd=tmp_path).stdout == "[2, 4]\n"


def test_ipython_cells(tmp_path):
    pytest.importorskip("IPython")
    source = """
        import traceback
        from IPython.core.interactiveshell import InteractiveShell

        shell = InteractiveShell.instance()
        for cell in [
            "import safepickle; pool = safepickle.Pool(2)",
            "class Row:\\n    def __init__(self, x): self.x = x * K",
            "K = 2\\ndef make(x): return Row(x)",
            "print([(type(row) is Row, row.x) for row in pool.map(make, [1])])",
            "K = 3",
            "def make(x): return Row(x + 1)",
            "print(pool.apply(make, (1,)).x)",
            "def broken():\\n    return 1 / 0  # in a cell",
            "result = pool.apply_async(broken); result.wait()",
        ]:
            shell.run_cell(cell, store_history=True).raise_error()
        try:
            shell.user_ns["result"].get()
        except ZeroDivisionError as error:
            print("# in a cell" in str(error.__cause__))
    """
    env = {"IPYTHONDIR": str(tmp_path)}
    assert run_script(source, tmp_path, env=env) == "[(True, 2)]\n6\nTrue\n"


def test_a_jupyter_kernel(tmp_path):
    pytest.importorskip("ipykernel")
    from jupyter_client.manager import KernelManager

    manager = KernelManager(transport="ipc", ip=str(tmp_path / "k"))
    manager.start_kernel(cwd=str(tmp_path))
    client = manager.blocking_client()
    try:
        client.start_channels()
        client.wait_for_ready(60)
        for cell in [
            "import safepickle; pool = safepickle.Pool(2); K = 2\ndef scale(x): return x * K",
            "assert pool.map(scale, [1, 2]) == [2, 4]",
            "K = 5; assert pool.map(scale, [1]) == [5]",
        ]:
            reply = client.execute_interactive(cell, timeout=60, output_hook=lambda _: None)
            assert reply["content"]["status"] == "ok", reply["content"]
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


@pytest.mark.parametrize("sync", [True, False])
def test_every_change_to_code_is_seen_between_calls(tmp_path, sync):
    source = f"""
        from safepickle import Pool

        def make():
            count = 1
            def read(): return count
            def write(value):
                nonlocal count
                count = value
            return read, write
        read, write = make()
        class Rates(__import__("abc").ABC):
            base = 1
        class Known:
            __names__ = []
        def known(): return Known.__names__
        def helper(a=1, *, b=1): return a, b, helper.c
        helper.c, K, TABLE = 1, 1, [1]
        def task(): return helper(), read(), Rates.base, K, len("a"), issubclass(int, Rates)
        def first(): return TABLE[0]

        with Pool(1, sync_globals={sync}) as pool:
            for change in [
                "helper.__defaults__ = (True,)", "helper.__kwdefaults__['b'] = 2", "helper.c = 3",
                "write(4)", "Rates.base = 5", "K = 1.0", "len = ord", "del len",
                "Rates.register(int)",
                "helper.__code__ = (lambda a, *, b: 0).__code__",
            ]:
                for _ in "ab":
                    assert repr(pool.apply(task)) == repr(task()), change
                exec(change)
            assert pool.apply(task) == task()
            pool.apply(known), Known.__names__.append(1)
            assert pool.apply(known) == [1] or not {sync}
            seen = [pool.apply(first), pool.apply(first)]
            TABLE[0] = 2
            seen.append(pool.apply(first))
            TABLE = [3]
            print(*seen, pool.apply(first))
    """
    assert run_script(source, tmp_path) == f"1 1 {1 + sync} 3\n"


def test_all_that_a_functions_pickle_rests_on_is_watched(tmp_path):
    source = """
        import html.parser, wsgiref.headers, xml
        import safepickle, rates

        def make():
            value = None
            def read():
                try: return value
                except NameError: return "empty"
            def forget():
                nonlocal value
                del value
            return read, forget
        read, forget = make()
        class Row:
            a: int
        def one(a: int): "Before."
        def other(): pass
        one.mark, package, part = 1, xml, "__doc__"
        def about(): return one.__name__, one.__qualname__, one.__doc__, one.__module__
        def hints(): return one.__annotations__, Row.__annotations__
        def marks(): return vars(one), vars(other)
        def has_parser(): return hasattr(package, "parser")
        def has_part(): return bool(getattr(wsgiref, part, None))
        def rate(): return rates.RATE

        with safepickle.Pool(1) as pool:
            for task, change in [
                (marks, "other.mark = vars(one).pop('mark')"),
                (hints, "one.__annotations__['a'] = str"),
                (hints, "one.__annotations__ = {}"),
                (hints, "Row.__annotations__['b'] = str"),
                (about, "one.__name__ = 'a'"),
                (about, "one.__qualname__ = 'b'"),
                (about, "one.__doc__ = 'c'"),
                (about, "one.__module__ = 'd'"),
                (read, "forget()"),
                (has_parser, "package = html"),
                (has_part, "part = 'headers'"),
                (rate, "rates.RATE = 2; safepickle.register_pickle_by_value(rates)"),
            ]:
                for _ in "abc":
                    pool.apply(task)
                exec(change)
                if pool.apply(task) != task():
                    print(change)
    """
    write_files(tmp_path, {"rates.py": "RATE = 1"})
    assert run_script(source, tmp_path) == ""


def test_methods_that_are_replaced_or_deleted_between_calls(tmp_path):
    source = """
        import abc, functools
        import safepickle

        class Rows(abc.ABC):
            def __len__(self): return 0
            def __str__(self): return "rows"
            def register(self): pass
            @functools.cached_property
            def total(self): return 1
        def task():
            return bool(Rows()), str(Rows())[0], "register" in vars(Rows), Rows().total

        with safepickle.Pool(1) as pool:
            for change in [
                "Rows.total.func = lambda self: 2",
                "del Rows.__len__", "del Rows.__str__", "del Rows.register",
            ]:
                for _ in "abc":
                    pool.apply(task)
                exec(change)
                if pool.apply(task) != task():
                    print(change)
    """
    assert run_script(source, tmp_path) == ""


def test_functions_in_data_stay_as_sent_when_data_is_not_checked(tmp_path):
    source = """
        import functools
        from safepickle import Pool

        def step(_): return 1
        steps, bound, generic = [step], functools.partial(step), functools.singledispatch(abs)
        def task(): return steps[0](0), bound(0), generic(-1)

        with Pool(1, sync_globals=False) as pool:
            pool.apply(task)
            step.__code__ = (lambda _: 2).__code__
            generic.register(int, step)
            print(task(), pool.apply(task))
    """
    assert run_script(source, tmp_path) == "(2, 2, 2) (1, 1, 1)\n"


def test_a_global_that_was_sent_anew_lets_go_of_the_old_one(tmp_path):
    source = """
        import gc, weakref
        from safepickle import Pool

        TABLE = {1}
        watcher = weakref.ref(TABLE)
        def size(): return len(TABLE)
        def largest(): return max(TABLE)

        with Pool(1, sync_globals=False) as pool:
            pool.apply(size)
            TABLE = {2}
            assert pool.apply(largest) == 2
            gc.collect()
            print(watcher())
    """
    assert run_script(source, tmp_path) == "None\n"


def test_what_travels_with_a_function_is_watched(tmp_path):
    source = """
        import types
        import safepickle, rates

        namespace = {"LIMIT": 1, "SEEN": []}
        exec("def limit(): return LIMIT", namespace)
        exec("def seen(): return SEEN", namespace)
        limit, seen = namespace["limit"], namespace["seen"]
        settings = types.ModuleType("settings")
        settings.SIZE = 1
        safepickle.register_pickle_by_value(rates)

        def by_limit(): return limit()
        def by_seen(): return seen()
        def by_settings(): return settings.SIZE
        def by_import():
            import rates
            return rates.RATE

        with safepickle.Pool(1) as pool:
            for task, change in [
                (by_limit, "namespace['LIMIT'] = 2"),
                (by_seen, "namespace['SEEN'].append(2)"),
                (by_settings, "settings.SIZE = 2"),
                (by_import, "rates.RATE = 2"),
            ]:
                for _ in "abc":
                    pool.apply(task)
                exec(change)
                print(pool.apply(task))
    """
    write_files(tmp_path, {"rates.py": "RATE = 1"})
    assert run_script(source, tmp_path) == "2\n[2]\n2\n2\n"


def test_a_global_that_is_slow_to_check_is_named_once(tmp_path):
    source = """
        import time
        from safepickle import Pool

        class Slow:
            def __reduce__(self):
                time.sleep(0.4)
                return int, ()
        TABLE = Slow()
        with Pool(1) as pool:
            pool.apply(abs, (1,))
            for _ in range(6):
                pool.apply_async(lambda: TABLE)
    """
    write_files(tmp_path, {"script.py": source})
    warning = "the global 'TABLE' has changed; pass sync_globals=False"
    assert run_python("script.py", cwd=tmp_path).stderr.count(warning) == 1
