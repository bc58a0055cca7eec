"""Loads the model that save.py logged."""

import importlib.util
from pathlib import Path

import mlflow

assert importlib.util.find_spec("safepickle") is None
address = Path("model").read_text()
requirements = Path(mlflow.pyfunc.get_model_dependencies(address)).read_text()
assert "cloudpickle" in requirements and "safepickle" not in requirements, requirements
assert mlflow.pyfunc.load_model(address).predict([1, 2]) == [3, 6]
print(f"MLflow {mlflow.__version__} predicts without safepickle")
