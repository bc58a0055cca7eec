"""Resumes from model.zip if it is there. Prints the round, and a score before and after it."""

import os

import numpy as np
from sklearn.linear_model import SGDRegressor
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import safepickle

LIMIT = 3.0


class Scorer(Pipeline):
    def score_of(self, row):
        return float(self.predict(np.clip([row], -LIMIT, LIMIT))[0])  # a bug


rows = np.random.default_rng(0).normal(size=(50, 2))
targets = rows @ [1.0, 2.0]
if os.path.exists("model.zip"):
    state = safepickle.load("model.zip")
else:
    steps = [
        ("squash", FunctionTransformer(lambda x: np.tanh(x))),
        ("scale", StandardScaler()),
        ("fit", SGDRegressor(random_state=0)),
    ]
    state = {"model": Scorer(steps).fit(rows, targets), "round": 0}
model = state["model"]
before = model.score_of([1.0, 2.0])
model[-1].partial_fit(model[:-1].transform(rows), targets)
state["round"] += 1
safepickle.save(state, "model.zip")
print(state["round"], before, model.score_of([1.0, 2.0]))
