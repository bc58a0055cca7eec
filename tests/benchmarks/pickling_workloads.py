"""Objects to pickle, whose classes can be imported."""

import dataclasses

import networkx
import numpy as np
import pandas as pd
import pydantic
import sympy
import torch
from sklearn import ensemble, linear_model, pipeline, preprocessing


@dataclasses.dataclass
class Row:
    key: int
    label: str
    weight: float


class Order(pydantic.BaseModel):
    number: int
    items: list[str]


def library_objects():
    """Other projects' objects by title, each with a function that shows what a copy must keep."""
    rows = np.random.default_rng(0).normal(size=(500, 8))
    labels = rows[:, 0] > 0
    steps = preprocessing.StandardScaler(), linear_model.LogisticRegression()
    forest = ensemble.RandomForestClassifier(20, random_state=0)
    x = sympy.Symbol("x")

    def predictions(model):
        return model.predict_proba(rows).tolist()

    def columns(frame):
        return frame.to_dict("list"), list(frame.dtypes)

    def weights(layer):
        return repr(layer), {name: value.tolist() for name, value in layer.state_dict().items()}

    return {
        "Small DataFrame": (pd.DataFrame({"a": range(10), "b": list("abcdefghij")}), columns),
        "Large DataFrame": (pd.DataFrame({"a": range(500_000), "b": 1.0}), columns),
        "Fitted pipeline": (pipeline.make_pipeline(*steps).fit(rows, labels), predictions),
        "Fitted forest": (forest.fit(rows, labels), predictions),
        "torch layer": (torch.nn.TransformerEncoderLayer(64, 4, 128), weights),
        "sympy expression": (sympy.expand((x + sympy.sin(x) + 1) ** 8), sympy.srepr),
        "networkx graph": (
            networkx.gnm_random_graph(2000, 6000, seed=0),
            networkx.to_dict_of_dicts,
        ),
        "1,000 pydantic models": ([Order(number=n, items=[str(n)]) for n in range(1000)], list),
    }
