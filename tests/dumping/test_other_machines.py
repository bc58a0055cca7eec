"""`by_value=` and `portable=`, and code that meets another Python."""

import pickle
import shutil
import sys

import pytest
from support import other_python, read_program, run_python, run_script, write_files

import safepickle

VERSIONS = ["3.10", "3.11", "3.12", "3.13", "3.14", "3.15"]
PACKAGE = {
    "shop/__init__.py": "from . import prices",
    "shop/prices.py": """
        import json
        RATE, calls = 2, 0
        class Price:
            def __init__(self, n): self.n = n
        def total(n):
            global calls
            calls += 1
            return Price(n * RATE)
    """,
    "shop/late.py": "WORD = 'late'",
    "report.py": """
        import shop.prices
        from shop.prices import total
        def line(n):
            from shop import late
            import shop.late as again
            return total(n).n, shop.prices.calls, late.WORD, again is late, shop.prices.json
    """,
}
PORTABLE = read_program(__file__, "dump_portably")
CHECK_PORTABLE = """
    import copy, dataclasses, safepickle
    obj = safepickle.load("payload")
    for obj in (safepickle.copy(obj, portable=True), obj):
        (step, read), pair, fib, scope, row, slim, span, kind = obj
        assert (step(twice=True), read(), step.__doc__) == (30, 3, "Counts.")
        assert [f(5) for f in pair] == [6, 10] and fib(20) == 6765
        with scope() as text:
            assert text == "  10"
        assert (repr(row), row.name(), row.twice) == ("Row(n=3, tags=[])", "base3", 6)
        assert type(row)(1) < row and type(row)(1, [2]).tags == [2] and row.kind == "row"
        assert copy.copy(slim) == type(slim)() and not hasattr(slim, "__dict__")
        assert (span.width(), type(span)(1), span._asdict()) == (5, (1, 9), {"start": 4, "stop": 9})
        assert kind | kind.other() == 3
"""


@pytest.mark.parametrize("choice", ["'local'", "['report', shop]"])
def test_own_modules_travel(choice, tmp_path):
    write_files(tmp_path / "home", PACKAGE)
    dump = f"import safepickle as s, report, shop; s.dump(report.line, '../p', by_value={choice})"
    run_python("-c", dump, cwd=tmp_path / "home")
    shutil.rmtree(tmp_path / "home")
    check = """
        import json, sys, safepickle
        line = safepickle.load("p")
        for line in (safepickle.copy(line), line):
            assert line(4) == (8, 1, "late", True, json)
        assert not {"shop", "report"} & set(sys.modules)
    """
    run_script(check, tmp_path)


def test_installed_packages_go_by_name():
    assert safepickle.dumps(pytest.fixture, by_value="local") == pickle.dumps(pytest.fixture, 5)
    with pytest.raises(ValueError, match="no such module"):
        safepickle.dumps(1, by_value="locals")
    with pytest.raises(TypeError, match="by_value"):
        safepickle.dumps(1, by_value=True)


@pytest.mark.parametrize("version", VERSIONS)
def test_portable_code_loads_on_each_python(version, tmp_path):
    run_script(PORTABLE, tmp_path)
    run_script(CHECK_PORTABLE, tmp_path, python=other_python(version))


@pytest.mark.parametrize("version", VERSIONS)
def test_bytecode_is_refused_by_another_python(version, tmp_path):
    python = other_python(version)
    safepickle.dump(lambda: 1, tmp_path / "p")
    script = """
        import pickle
        try:
            print(pickle.load(open("p", "rb"))())
        except pickle.UnpicklingError as error:
            print(error)
    """
    said = run_script(script, tmp_path, python=python)
    if python == sys.executable:
        assert said == "1\n"
    else:
        assert f" {version} " in said and " {}.{} ".format(*sys.version_info) in said


def test_portable_refuses_missing_or_changed_source(tmp_path):
    with pytest.raises(pickle.PicklingError, match="no source"):
        safepickle.dumps(eval(compile("lambda: 1", "<nowhere>", "eval")), portable=True)
    path = tmp_path / "edited.py"
    path.write_text("def rate(): return 2\n")
    scope = {}
    exec(compile("def rate(): return 1\n", str(path), "exec"), scope)
    with pytest.raises(pickle.PicklingError, match="does not match"):
        safepickle.dumps(scope["rate"], portable=True)


def test_portable_reads_notebook_cells(tmp_path):
    pytest.importorskip("IPython")
    script = """
        from IPython.core.interactiveshell import InteractiveShell
        shell = InteractiveShell.instance()
        cell = "import math\\n%time x = 1\\ndef root(n):\\n    return math.sqrt(n) + x"
        shell.run_cell(cell).raise_error()
        shell.run_cell("import safepickle; safepickle.dump(root, 'p', portable=True)").raise_error()
    """
    run_script(script, tmp_path, env={"IPYTHONDIR": str(tmp_path)})
    assert safepickle.load(tmp_path / "p")(4) == 3


def test_a_pipeline_moves_to_another_python(tmp_path):
    pytest.importorskip("sklearn")
    python = other_python("3.13")
    if run_python("-c", "import sklearn", cwd=tmp_path, python=python, check=False).returncode:
        pytest.skip("the other Python has no scikit-learn")
    train = """
        import numpy as np, safepickle
        from sklearn.base import BaseEstimator, TransformerMixin
        from sklearn.linear_model import Ridge
        from sklearn.pipeline import make_pipeline
        from sklearn.preprocessing import FunctionTransformer
        class Centre(TransformerMixin, BaseEstimator):
            def fit(self, X, y=None):
                self.mean_ = X.mean(axis=0)
                return self
            def transform(self, X):
                return X - self.mean_
        X = np.random.default_rng(0).random((20, 2))
        model = make_pipeline(FunctionTransformer(lambda X: np.log1p(X)), Centre(), Ridge())
        model.fit(X, X.sum(axis=1))
        safepickle.dump((model, X, model.predict(X)), "p", portable=True)
    """
    predict = """
        import safepickle
        model, X, expected = safepickle.load("p")
        assert (model.predict(X) == expected).all()
    """
    run_script(train, tmp_path)
    run_script(predict, tmp_path, python=python)
