"""`joblib.Memory`, keyed by fingerprints."""

import socket

import pytest
from support import run_script, write_files

import safepickle

joblib = pytest.importorskip("joblib")

SCRIPT = """
    import sys, joblib, safepickle, helpers
    if sys.argv[1] != "stock":
        safepickle.patch(fingerprints=sys.argv[1] == "fingerprints")
    memory = joblib.Memory("cache", verbose=0)
    @memory.cache
    def inner(x):
        # COMMENT
        return helpers.scale(x)
    @memory.cache
    def outer(x):
        print("computing")
        return inner(x)
    print(outer(3))
"""


def run(folder, mode, comment="a note", factor=2):
    write_files(folder, {"helpers.py": f"# {comment}\ndef scale(x): return x * {factor}"})
    script = SCRIPT.replace("COMMENT", comment)
    return run_script(script, folder, mode, env={"PYTHONDONTWRITEBYTECODE": "1"}).split()


def test_an_edit_to_a_helper_misses_and_one_to_a_comment_hits(tmp_path):
    assert run(tmp_path, "fingerprints") == ["computing", "6"]
    assert run(tmp_path, "fingerprints", comment="another note") == ["6"]
    assert run(tmp_path, "fingerprints", factor=5) == ["computing", "15"]
    assert run(tmp_path, "fingerprints") == ["6"]


def test_joblibs_own_keys_stay_valid(tmp_path):
    assert run(tmp_path, "stock") == ["computing", "6"]
    assert run(tmp_path, "patched") == ["6"]
    assert run(tmp_path, "fingerprints") == ["computing", "6"]
    assert run(tmp_path, "stock") == ["6"]


@pytest.fixture
def memory(tmp_path):
    with safepickle.patch("joblib", fingerprints=True):
        yield joblib.Memory(tmp_path, verbose=0)


def test_lambdas_as_arguments_and_results(memory, capsys):
    @memory.cache
    def twice(func, cached=None, stock=None):
        print("computing")
        return lambda x: func(func(x))

    assert [twice(func)(3) for func in (lambda x: x + 1, lambda x: x + 1, lambda x: -x)] == [
        5,
        5,
        3,
    ]
    assert twice(abs, cached=1, stock=2)(-1) == 1
    assert capsys.readouterr().out.count("computing") == 3


@pytest.mark.parametrize("fingerprints", [False, True])
def test_a_lambda_from_the_cache_uses_live_globals(tmp_path, fingerprints):
    script = f"""
        import joblib, safepickle
        safepickle.patch(fingerprints={fingerprints})
        RATE = 2
        class Step:
            def rate(self): return RATE
        @joblib.Memory("cache", verbose=0).cache
        def make():
            print("computing")
            return (lambda: RATE), Step()
        results = make(), make()
        joblib.dump(lambda: RATE, "file")
        RATE = 5
        assert all(f() == step.rate() == 5 and type(step) is Step for f, step in results)
        assert joblib.load("file")() == 2
    """
    assert [run_script(script, tmp_path) for _ in range(2)] == ["computing\n", ""]


def test_ignore_shelving_and_clearing(memory):
    cached = memory.cache(lambda x, link: [x], ignore=["link"])
    with socket.socket() as link:
        assert cached.call_and_shelve(1, link).get() == [1]
    assert cached.check_call_in_cache(x=1, link=None) and not cached.check_call_in_cache(2, None)
    memory.reduce_size(items_limit=0)
    assert not cached.check_call_in_cache(1, None)


def test_a_function_with_no_fingerprint_is_computed_each_time(memory):
    rows = (row for row in range(5))
    cached = memory.cache(lambda: next(rows))
    with pytest.warns(RuntimeWarning, match=r"<closure>\.rows"):
        assert [cached(), cached()] == [0, 1]
    with pytest.raises(safepickle.UnpicklableError, match=r"\['arguments'\]\['x'\]"):
        memory.cache(lambda x: 1)(rows)


def test_a_mapped_argument_is_the_array_in_memory(memory, tmp_path):
    np = pytest.importorskip("numpy")
    double = joblib.Memory(tmp_path, mmap_mode="r", verbose=0).cache(lambda x: x * 2)
    mapped = double(np.ones(3))
    double(mapped)
    assert type(mapped) is np.memmap and double.check_call_in_cache(np.full(3, 2.0))


def test_a_pipeline_with_lambdas(memory, capsys):
    pipeline = pytest.importorskip("sklearn.pipeline")
    from sklearn.linear_model import Ridge
    from sklearn.preprocessing import FunctionTransformer

    def fit(factor):
        step = FunctionTransformer(
            lambda rows: print("computing") or [[r[0] * factor] for r in rows]
        )
        pipeline.make_pipeline(step, Ridge(), memory=memory).fit([[1], [2]], [1, 2])
        return "computing" in capsys.readouterr().out

    assert [fit(2), fit(2), fit(3)] == [True, False, True]


def test_workers_share_the_parents_keys(tmp_path):
    script = """
        import joblib, safepickle
        safepickle.patch(fingerprints=True)
        RATE = 2
        @joblib.Memory("cache", verbose=0).cache
        def scale(x): return x * RATE
        joblib.Parallel(2)(joblib.delayed(scale)(x) for x in range(2))
        assert scale.check_call_in_cache(1)
    """
    run_script(script, tmp_path)
