"""Writes the samples beside this file, as a colleague's older environment would.

They were written on Python 3.11 with scikit-learn 1.2.2, pandas 1.5.3, joblib 1.2.0 and
numpy 1.24.4.
"""

import pickle
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

HERE = Path(__file__).parent


class Prep:
    """A class that only this script has."""

    def __init__(self, scale):
        self.scale = scale


features = np.array([[0.0, 1.0], [1.0, 0.5], [2.0, 3.0], [3.0, 2.5]])
labels = np.array([0, 0, 1, 1])
pipeline = make_pipeline(StandardScaler(), LogisticRegression()).fit(features, labels)
forest = RandomForestClassifier(2, bootstrap=False, random_state=0).fit(features, labels)
results = {"prep": Prep(2), "weights": np.arange(3.0), "steps": np.array([Prep(3), None])}
for name, obj in ("pipeline", pipeline), ("forest", forest), ("results", results):
    joblib.dump(obj, HERE / f"{name}.joblib")
    joblib.dump(obj, HERE / f"{name}.compressed.joblib", compress=3)
    (HERE / f"{name}.pkl").write_bytes(pickle.dumps(obj))

frame = pd.DataFrame(
    {
        "count": [1, 2, 3],
        "name": ["a", "b", "c"],
        "kind": pd.Categorical(["x", "y", "x"]),
        "day": pd.date_range("2020-01-01", periods=3),
    },
    index=[10, 20, 30],
)
frame.to_pickle(HERE / "frame.pkl")
frame.to_pickle(HERE / "frame.pkl.zip")
