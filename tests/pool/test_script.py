"""Scripts, `python -c` and IPython: what workers see of `__main__`."""

import pytest
from support import read_program, run_python, run_script, write_files


@pytest.mark.parametrize("context", ["forkserver", "fork", "spawn"])
def test_globals_of_an_unguarded_script(tmp_path, context):
    source = read_program(__file__, "unguarded_globals")
    assert run_script(source, tmp_path, context) == "started\ndeleted\nrows['lazy']\n"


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
    source = read_program(__file__, "inherited_memory")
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
    source = read_program(__file__, "ipython_cells")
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
    source = read_program(__file__, "changed_code")
    assert run_script(source, tmp_path, sync) == f"1 1 {1 + sync} 3\n"


def test_all_that_a_functions_pickle_rests_on_is_watched(tmp_path):
    source = read_program(__file__, "changed_function_parts")
    write_files(tmp_path, {"rates.py": "RATE = 1"})
    assert run_script(source, tmp_path) == ""


def test_methods_that_are_replaced_or_deleted_between_calls(tmp_path):
    source = read_program(__file__, "changed_methods")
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
    source = read_program(__file__, "changed_namespaces")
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


def test_a_closed_database_beside_what_a_task_uses(tmp_path):
    source = """
        import sqlite3, safepickle

        state = {"database": sqlite3.connect(":memory:"), "rate": 1}
        state["database"].close()
        with safepickle.Pool(1, context="fork") as pool:
            state["rate"] = 2
            print(pool.apply(lambda: state["rate"]))
    """
    assert run_script(source, tmp_path) == "2\n"
