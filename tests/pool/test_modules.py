"""The user's own modules, in either kind of worker."""

import pytest
from support import read_program

CONFIG = read_program(__file__, "config")


@pytest.mark.parametrize(
    ("setting", "question"),
    [
        ("config.settings.dry_run = True", "config.settings.dry_run"),
        ("config.TABLE.update(dict.fromkeys(range(5000)))", "len(config.table())"),
        ("config._LIMIT = 2**70", "config._LIMIT"),
        ("config.Single._instance = config.Settings(True)", "config.Single._instance"),
        ("mock.patch('config.send', return_value='mocked').start()", "config.notify()"),
        (
            "mock.patch.object(config.Single, 'scaled', lambda _: 0).start()",
            "config.Single().scaled()",
        ),
        ("config.send = functools.wraps(config.send)(lambda: 'wrapped')", "config.notify()"),
        ("config.normalise.register(str, str.upper)", "config.normalise('a')"),
        ("config.table.__defaults__ = (7,)", "config.table()"),
        ("config.RATE = 5", "__import__('config').RATE"),
        ("config.RATE = 5", "__import__('gifnoc'[::-1]).RATE"),
    ],
)
def test_what_a_module_holds_when_the_pool_is_made_arrives(program, setting, question):
    source = f"""
    from unittest import mock
    import config
    def ask(): return {question}
    before = repr(ask())
    {setting}
    assert Pool(1).apply(ask) == ask() and repr(ask()) != before
    """
    program(source, config=CONFIG)


def test_a_name_that_is_rebound_later_follows(program):
    source = """
    import config
    def ask(_):
        return config.RATE, config.Single().scaled(), config.notify(), hasattr(config, "new")
    send = config.send
    with Pool(2, maxtasksperchild=5) as pool:
        for change in [
            "config.RATE = [2]", "config.Single.rate = 3", "config.send = lambda: 4",
            "config.send = send", "config.new = 5", "del config.new", "config.RATE = 1",
        ]:
            exec(change)
            assert pool.map(ask, range(4), 1) == [ask(0)] * 4, change
    """
    program(source, config=CONFIG)


def test_a_module_that_is_reloaded_follows(program):
    source = """
    import importlib, pathlib
    sys.dont_write_bytecode = True
    import features
    with Pool(2) as pool:
        pool.apply(features.make, (0,))
        path = pathlib.Path("features.py")
        path.write_text(path.read_text().replace("old", "edited"))
        importlib.reload(features)
        rows = pool.map(features.make, range(6), 1)
        print({(type(row) is features.Row, row.text) for row in rows})
    """
    features = """
    import sqlite3, time
    database = sqlite3.connect(":memory:")
    class Row:
        def __init__(self): self.text = database.execute("select 'old'").fetchone()[0]
    def make(_): return time.sleep(0.02) or Row()
    """
    assert program(source, features=features) == "{(True, 'edited')}\n"


def test_a_closure_uses_its_modules_globals_and_a_cache_does_not_outlive_them(program):
    source = """
    import config
    print(Pool(1, config.prepare).apply(config.converter()))
    with Pool(1) as pool:
        for config.RATE in (1, 2):
            print(pool.apply(config.cached))
    """
    assert program(source, config=CONFIG) == "worker's\n1\n2\n"


def test_the_scripts_name_for_a_modules_object_is_that_object(program):
    source = """
    import config
    from config import settings
    with Pool(1) as pool:
        pool.apply(config.notify)
        settings.dry_run = True
        print(pool.apply(lambda: (settings is config.settings, config.settings.dry_run)))
    """
    assert program(source, config=CONFIG) == "(True, True)\n"


def test_only_what_cannot_be_copied_stays_the_workers_own(program):
    store = """
    import sqlite3
    class Store:
        def __init__(self): self.database, self.limit = sqlite3.connect(":memory:"), 1
    store, CONNECTIONS, lazy = Store(), {}, None
    def ask(): return store.database.execute("select ?", [store.limit]).fetchone(), CONNECTIONS["n"]
    """
    source = """
    import sqlite3, store
    store.store.limit = 2
    store.CONNECTIONS.update(n=3, late=sqlite3.connect(":memory:"))
    with Pool(1) as pool:
        print(pool.apply(store.ask))
        store.lazy = sqlite3.connect(":memory:")
        print(pool.apply(lambda: store.lazy))
        store.store = store.Store()  # the worker's connection must not pass for this one's
        try:
            pool.apply(store.ask)
        except safepickle.UnpicklableError as error:
            print(error.culprits[0].path)
    """
    assert program(source, store=store) == "((2,), 3)\nNone\nstore.store.database\n"


def test_a_module_that_no_task_reaches_costs_nothing(program):
    heavy = """
    print("imported", flush=True)
    class Model:
        def __reduce__(self): print("pickled", flush=True); return Model, ()
    MODEL = Model()
    """
    source = """
    import config, heavy
    with Pool(1) as pool:
        heavy.MODEL = heavy.Model()
        print(pool.apply(config.notify))
    """
    assert program(source, config=CONFIG, heavy=heavy) == "imported\nreal\n"


def test_a_module_is_reached_through_a_registry(program):
    registry = "HANDLERS = []\ndef run(): return [handler() for handler in HANDLERS]"
    plugin = "import registry\nRATE = 1\nregistry.HANDLERS.append(lambda: RATE)"
    source = """
    import plugin, registry
    registry.HANDLERS.append(lambda: SCALE)
    SCALE = 1
    with Pool(1) as pool:
        plugin.RATE, SCALE = 2, 3
        print(pool.apply(registry.run))
    """
    assert program(source, registry=registry, plugin=plugin) == "[2, 3]\n"


@pytest.mark.parametrize("name", ["late", "made_up.late"])
def test_a_module_that_is_loaded_by_its_path_after_the_start(program, name):
    source = f"""
    import importlib.machinery, importlib.util
    made_up = importlib.machinery.ModuleSpec("made_up", None, is_package=True)
    with Pool(1) as pool:
        sys.modules["made_up"] = importlib.util.module_from_spec(made_up)
        spec = importlib.util.spec_from_file_location({name!r}, "plugin.py")
        late = sys.modules[{name!r}] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(late)
        late.FACTOR = 3
        print(pool.apply(late.times, (1,)), pool.map(late.times, [[1]]))
    """
    plugin = "FACTOR = 2\ndef times(x): return x * FACTOR"
    assert program(source, plugin=plugin) == "3 [[1, 1, 1]]\n"


def test_what_stands_beside_an_uncopyable_part_arrives_however_it_is_held(program):
    store = """
    import ctypes, enum, sqlite3
    class Kind(enum.Enum):
        MAIN = 1
    class Slotted:
        __slots__ = "database", "dry_run"
    class Point(ctypes.Structure):
        _fields_ = [("x", ctypes.c_int)]
    slotted, by_kind = Slotted(), {Kind.MAIN: sqlite3.connect(":memory:")}
    slotted.database, gone = sqlite3.connect(":memory:"), 1
    def ask(): return slotted.dry_run, by_kind["dry_run"], Point(3).x, "gone" in globals()
    """
    source = """
    import store
    store.slotted.dry_run = store.by_kind["dry_run"] = True
    with Pool(1) as pool:
        del store.gone
        print(pool.apply(store.ask))
    """
    assert program(source, store=store) == "(True, True, 3, False)\n"


def test_an_import_by_a_computed_name_runs_no_other_module(program):
    source = """
    import importlib, config, noisy
    config.RATE = 2
    print(Pool(1).apply(lambda name: importlib.import_module(name).RATE, ("config",)))
    """
    assert program(source, config=CONFIG, noisy="print('run', flush=True)") == "run\n2\n"


def test_an_array_that_the_script_took_from_a_module_is_still_that_array(program):
    pytest.importorskip("numpy")
    source = """
    import model
    weights = model.LAYERS["first"]
    with Pool(1) as pool:
        weights[0] = 5
        print(pool.apply(lambda: (weights is model.LAYERS["first"], weights.tolist())))
    """
    model = "import numpy\nLAYERS = {'first': numpy.zeros(1)}"
    assert program(source, model=model) == "(True, [5.0])\n"


LAZY = {
    "a flag for a table": """
        TABLE, loaded = {}, False
        def ask():
            global loaded
            if not loaded: TABLE["a"] = 1; loaded = True
            return TABLE
    """,
    "a flag for a connection": """
        import sqlite3
        database, ready = None, False
        def connect():
            global database, ready
            database, ready = sqlite3.connect(":memory:"), True
        def ask():
            if not ready: connect()
            return database.execute("select 1").fetchone()
    """,
    "an object's flag": """
        import sqlite3
        class Store:
            def __init__(self): self.database, self.ready = None, False
            def ask(self):
                if not self.ready: self.database, self.ready = sqlite3.connect(":memory:"), True
                return self.database.execute("select 1").fetchone()
        store = Store()
        def ask(): return store.ask()
    """,
    "a singleton": """
        import sqlite3, types
        store = None
        def ask():
            global store
            store = store or types.SimpleNamespace(database=sqlite3.connect(":memory:"))
            return store.database.execute("select 1").fetchone()
    """,
}


@pytest.mark.parametrize("kind", LAZY)
def test_what_a_module_sets_up_on_first_use_works_in_a_worker(program, kind):
    source = """
    import lazy
    early = Pool(1)
    wanted = lazy.ask()
    assert early.apply(lazy.ask) == Pool(1).apply(lazy.ask) == wanted
    """
    program(source, lazy=LAZY[kind])


def test_a_library_or_a_thread_that_holds_a_modules_object_sees_the_parents_state(program):
    service = """
    import logging, queue, threading
    class Service(logging.Filter):
        def __init__(self): self.factor, self.jobs, self.replies = 1, queue.Queue(), queue.Queue()
        def filter(self, record): return self.factor == 2
        def serve(self): self.replies.put(self.jobs.get() * self.factor)
    service, log = Service(), logging.getLogger("service")
    log.addFilter(service)
    threading.Thread(target=service.serve, daemon=True).start()
    def ask(): return service.jobs.put(3) or service.replies.get(timeout=20), bool(log.filter(1))
    """
    source = """
    import service
    service.service.factor = 2
    print(safepickle.Pool(1).apply(service.ask))
    """
    assert program(source, service=service) == "(6, True)\n"


def test_plain_data_that_the_script_changes_by_its_own_name_follows(program):
    source = """
    import config
    from config import TABLE
    with Pool(1) as pool:
        print([pool.apply(config.table)["rate"] for TABLE["rate"] in range(3)])
    """
    assert program(source, config=CONFIG) == "[0, 1, 2]\n"


def test_a_folder_with_no_init_file_is_a_package_too(program):
    source = """
    import ns.config
    ns.config.RATE = 2
    print(Pool(1).apply(lambda: ns.config.RATE))
    """
    assert program(source, **{"ns/config": "RATE = 1"}) == "2\n"


def test_the_scripts_name_for_a_modules_object_has_the_workers_own_part(program):
    store = """
    import sqlite3, types
    DB, link = types.SimpleNamespace(link=sqlite3.connect(":memory:")), sqlite3.connect(":memory:")
    """
    source = """
    from store import DB
    from store import link
    DB.number = 2
    print(Pool(1).apply(lambda: (DB.link.execute("select 1").fetchone(), DB.number)))
    print(Pool(1).apply(lambda: link.execute("select 3").fetchone()))
    """
    assert program(source, store=store) == "((1,), 2)\n(3,)\n"
