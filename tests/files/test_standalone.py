"""`standalone=True`: payloads that load where safepickle and its dependencies are not."""

import importlib
import pickle
import pkgutil
import threading

import pytest
from support import read_program, run_python, run_script

from safepickle import dumps, rebuild, save

WITHOUT_US = """
import pickle, sys
for name in "safepickle cloudpickle dill multiprocess threadpoolctl wrapt".split():
    sys.modules[name] = None
"""
SCRIPT = read_program(__file__, "dump_standalone")


def test_a_script_loads_without_us(tmp_path):
    run_script(SCRIPT, tmp_path)
    failing_line = SCRIPT[: SCRIPT.index("1 / 0")].count("\n") + 1
    check = """
read = lambda name: pickle.load(open(name, "rb"))
for state in [*map(read, ["source", "default", "old", "dill"]), read("deep")[0]]:
    settings, add_one, lock, error = state
    assert settings.scaled(4) == 2 and add_one(1) == 2 and lock.acquire(False)
    assert error.__traceback__.tb_lineno == int(sys.argv[1])
    assert settings.color is read("color")
"""
    run_python("-c", WITHOUT_US + check, failing_line, cwd=tmp_path)


def test_every_name_of_rebuild_can_be_carried(tmp_path):
    """Each is loaded alone, and every global that its code can reach must then be there."""
    pytest.importorskip("numpy")
    modules = [f"{rebuild.__name__}.{info.name}" for info in pkgutil.iter_modules(rebuild.__path__)]
    payloads = {
        f"{module.__name__}.{name}": dumps(getattr(module, name), standalone=True)
        for module in map(importlib.import_module, modules)
        for name in module.__all__
    }
    assert len(payloads) > 60
    (tmp_path / "payloads").write_bytes(pickle.dumps(payloads))
    check = read_program(__file__, "check_carried_names")
    run_python("-c", WITHOUT_US + check, cwd=tmp_path)


def test_only_what_is_needed_is_carried():
    plain = {"a": [1, 2.5, b"three"], "class": threading.Thread}
    assert dumps(plain, standalone=True) == dumps(plain)
    one = dumps(lambda: 1, standalone=True)
    assert len(one) < 6000 and b"def function(" in one and b"def bare_class(" not in one
    assert dumps([lambda: 1, lambda: 2], standalone=True).count(b"def function(") == 1


def test_where_we_are_installed_a_class_comes_home():
    class Local:
        pass

    assert type(pickle.loads(dumps(Local(), standalone=True))) is Local


def test_what_would_need_us_is_refused(tmp_path):
    script = """
    import cloudpickle, safepickle
    try:
        tools = [safepickle, safepickle.Pickler, cloudpickle.dumps]
        safepickle.dumps(tools, standalone=True)
    except safepickle.UnpicklableError as error:
        print(*(culprit.path for culprit in error.culprits if "must load" in culprit.reason))
    """
    assert run_script(script, tmp_path).split() == ["tools[0]", "tools[1]", "tools[2]"]


def test_a_pipeline_predicts_with_only_scikit_learn(tmp_path):
    pytest.importorskip("sklearn")
    script = """
    import numpy as np, safepickle
    from sklearn.base import BaseEstimator, TransformerMixin
    from sklearn.linear_model import LinearRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import FunctionTransformer

    class Centre(TransformerMixin, BaseEstimator):
        def fit(self, x, y):
            self.mean_ = x.mean()
            return self
        def transform(self, x):
            return x - self.mean_

    x = np.arange(10.0)[:, None]
    model = make_pipeline(FunctionTransformer(lambda x: np.square(x)), Centre(), LinearRegression())
    safepickle.dump(model.fit(x, 3 * x[:, 0] ** 2), "model.pkl", standalone=True)
    """
    run_script(script, tmp_path)
    check = """
del sys.modules["threadpoolctl"], sys.modules["cloudpickle"]  # scikit-learn's own needs
import numpy, sklearn.pipeline
sys.modules["cloudpickle"] = None
assert round(pickle.load(open("model.pkl", "rb")).predict(numpy.array([[20.0]]))[0]) == 1200
"""
    run_python("-c", WITHOUT_US + check, cwd=tmp_path)


def test_save_names_the_call_that_works(tmp_path):
    with pytest.raises(ValueError, match=r"dump\(obj, file, standalone=True\)"):
        save(1, tmp_path / "model", standalone=True)
    assert not list(tmp_path.iterdir())
