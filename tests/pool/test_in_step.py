"""The script's globals, kept in step exactly. The oracle is the same call in the parent."""

import shutil
import sys
from pathlib import Path

import pytest


def test_seeded_random_programs(program, tmp_path):
    shutil.copy(Path(__file__).with_name("random_programs.py"), tmp_path / "source.txt")
    assert program("exec(open('source.txt').read())\nprint(differences(Pool, range(8)))") == "[]\n"


def test_globals_that_share_an_object_are_one_unit(program):
    source = """
    class Node: pass
    def step(): pass
    nodes, names = [Node(), Node()], {step: "step"}
    weights, twin = dict.fromkeys(nodes, 5), [[1]]
    other = [[1]]
    class Graph:
        edges = nodes
    def count(): return len(nodes), step()
    def ask(f):
        return sum(map(weights.get, nodes[:2])), Graph.edges is nodes, names[f], twin[0] is other[0]
    with Pool(1, maxtasksperchild=3) as pool:
        for change in [
            "pass", "nodes.append(0)", "twin[0] = other[0]", "Graph.size = 1", "other[0] = [1]",
        ]:
            exec(change)
            pool.apply(count)
            assert pool.apply(ask, (step,)) == ask(step), change
    """
    program(source)


def test_a_class_is_the_same_on_any_worker_new_or_old(program):
    source = """
    class Base: pass
    class Other:
        kind = "other"
    class Config(Base):
        rate, kind = 1, "own"
    def ask(_): return Config.rate, Config.kind, Config.__name__
    with Pool(3, maxtasksperchild=4) as pool:
        for change in [
            "Config.rate = [2]", "Config.rate.append(3)",
            "Config.__bases__ = Other,; del Config.kind", "Config.__name__ = 'C'",
        ]:
            pool.apply(ask, (0,))
            exec(change)
            assert pool.map(ask, range(12), 1) == [ask(0)] * 12, change
    """
    program(source)


def test_a_job_keeps_its_edition_beside_a_later_one(program):
    source = """
    import queue
    TABLE = {"rate": 1}
    class Config:
        rate = 1
    def ask(_): return TABLE["rate"], Config.rate
    items = queue.SimpleQueue()
    with Pool(1) as pool:
        early = pool.imap(ask, iter(items.get, None))
        TABLE["rate"] = Config.rate = 2
        for _ in "ab":
            items.put(0)
            print(pool.apply(ask, (0,)), next(early))
    """
    assert program(source) == "(2, 2) (1, 1)\n" * 2


@pytest.mark.parametrize(
    "question",
    [
        "globals()['do' + 'uble'](2)",
        "eval('dou' + name)(2)",
        "getattr(sys.modules[__name__], 'dou' + name)(2)",
        "getattr(__import__(__name__), 'dou' + name)(2)",
        "[cls.__name__ for cls in Check.__subclasses__()]",
        "typing.get_type_hints(Row)['check'].__name__",
    ],
)
def test_a_computed_name_finds_the_scripts_definitions(program, question):
    source = f"""
    import typing
    with Pool(1) as pool:
        name, rows = "ble", (row for row in "ab")
        def double(x): return 2 * x
        class Check: pass
        class Second(Check): pass
        class First(Check): pass
        class Row:
            check: "First"
        def ask(): return {question}
        assert pool.apply(ask) == ask()
        class Third(Check): pass
        assert pool.apply(ask) == ask()
    """
    program(source)


def test_a_cache_lasts_until_what_it_read_changes(program):
    source = """
    RATE, OTHER, calls = 1, 1, []
    def rate(): return RATE
    @functools.lru_cache
    def cached(): return calls.append(0) or (rate(), len(calls))
    with Pool(1) as pool:
        for change in ["pass", "OTHER = 2", "RATE = 3"]:
            exec(change)
            print(pool.apply(lambda: (cached(), OTHER)))
    """
    assert program(source) == "((1, 1), 1)\n((1, 1), 2)\n((3, 2), 2)\n"


def test_a_copy_that_is_replaced_is_freed_and_runs_no_finalizer(program):
    source = """
    import gc, time
    class Space:
        def __init__(self, stage): self.stage = stage
        def __del__(self, write=os.write): write(1, b"%d " % self.stage)
    def count():
        Space(-1)  # a task's own is finalized as usual
        return space.stage, sum(type(obj) is Space for obj in gc.get_objects())
    with Pool(1) as pool:
        space = Space(0)
        for space.stage in range(3):
            pool.apply(lambda: space.stage)
        time.sleep(0.6)
        assert pool.apply(count) == (2, 1)
    os._exit(0)
    """
    assert program(source) == "-1 "


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists the files that a task opens")
def test_files_that_tasks_write_are_flushed_before_their_results(program):
    source = """
    def prepare():
        global own
        own = open("own", "a")
    def write(argument, text):
        global late
        late = late or open("late", "w")
        print(text, file=out), argument.write(text), own.write(text), late.write(text)
    out, late = open("out", "w"), None
    with Pool(1, prepare) as pool, open("argument", "a") as argument:
        pool.map(functools.partial(write, argument), "ab")
        print([open(name).read() for name in ("out", "argument", "own", "late")])
    """
    assert program(source) == "['a\\nb\\n', 'ab', 'ab', 'ab']\n"


GLOBAL_GENERATORS = {
    "random": ("m.seed(0)", "m.random()"),
    "numpy": ("m.random.seed(0)", "m.random.rand()"),
    "torch": ("m.manual_seed(2**40)", "m.rand(1).item()"),
}


@pytest.mark.parametrize("library", GLOBAL_GENERATORS)
def test_a_seeded_script_repeats_itself_and_its_own_stream_is_undisturbed(program, library):
    pytest.importorskip(library)
    seed, draw = GLOBAL_GENERATORS[library]
    source = f"""
    import {library} as m
    def draw(_=0): return {draw}
    def run(pools):
        {seed}
        drawn = [Pool(1).apply(draw) for _ in range(pools)]
        return drawn, [draw() for _ in range(700)]
    (drawn, own), (again, _) = run(2), run(1)
    assert drawn[:1] == again and own == run(0)[1] and len({{*drawn, own[0]}}) == 3
    """
    program(source)


@pytest.mark.parametrize(
    "maker", ["random.Random", "np.random.default_rng", "np.random.RandomState"]
)
def test_a_scripts_own_generator_gives_each_worker_its_own_stream(program, maker):
    pytest.importorskip("numpy")
    source = f"""
    import random, numpy as np
    options = {{"dice": {maker}(0)}}
    def draw(_): return options["dice"].random()
    def run():
        with Pool(1, maxtasksperchild=2) as pool:
            drawn = []
            for options["turn"] in range(6):
                drawn.append(pool.apply(draw, (0,)))
            return drawn
    drawn, options["dice"] = run(), {maker}(0)
    assert len(set(drawn)) == 6 and drawn == run() and drawn[:2] == [draw(0), draw(0)]
    """
    program(source)


def test_two_pools_do_not_repeat_one_generators_numbers(program):
    pytest.importorskip("numpy")
    source = """
    import numpy as np
    dice = np.random.default_rng()
    print(len({Pool(1).apply(lambda: dice.random()) for _ in range(3)}))
    """
    assert program(source) == "3\n"


@pytest.mark.parametrize(
    "call",
    [
        "map(lambda x: x + 1, [1])",
        "apply(lambda f: [f(1)], (lambda x: x + 1,))",
        "map(functools.partial(lambda x, y: x + y, 1), [1])",
    ],
)
def test_code_that_names_no_global_as_a_pools_first_task(program, call):
    assert program(f"print(Pool(1).{call})") == "[2]\n"
