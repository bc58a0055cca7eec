"""Logs the model, which fails without the patch, and writes its address to the file `model`."""

import logging
import threading
from pathlib import Path

import mlflow

import safepickle


class Scaler(mlflow.pyfunc.PythonModel):
    def __init__(self, factor):
        self.factor = factor
        self.lock = threading.Lock()
        self.log = logging.Logger("scaler")
        self.log.addHandler(logging.StreamHandler())

    def predict(self, context, model_input: list[int], params=None) -> list[int]:
        with self.lock:
            self.log.warning("scaling %d values", len(model_input))
            return [self.factor * value for value in model_input]


def log_model():
    with mlflow.start_run():
        return mlflow.pyfunc.log_model(name="scaler", python_model=Scaler(3)).model_uri


try:
    log_model()
except mlflow.MlflowException as error:
    assert "serialize" in str(error), error
else:
    raise AssertionError("MLflow saves this model without the patch")

safepickle.patch()
Path("model").write_text(log_model())
