"""Resumes from model.zip if it is there. Prints the round, and a score before and after it."""

import os

import torch

import safepickle

OFFSET = torch.tensor([0.5, 0.25])


class Network(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer, self.activation = torch.nn.Linear(2, 1), lambda x: x.tanh()

    def forward(self, rows):
        return self.layer(self.activation(rows - OFFSET))

    def score_of(self, row):
        return self(torch.tensor(row)).item()  # a bug


torch.manual_seed(0)
rows = torch.randn(50, 2)
if os.path.exists("model.zip"):
    state = safepickle.load("model.zip")
else:
    network = Network()
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1, momentum=0.9)
    state = {"model": network, "optimizer": optimizer, "round": 0}
model, optimizer = state["model"], state["optimizer"]
before = model.score_of([1.0, 2.0])
optimizer.zero_grad()
((model(rows)[:, 0] - rows.sum(1)) ** 2).mean().backward()
optimizer.step()
assert model.score_of([1.0, 2.0]) != before  # the optimizer holds this model's parameters
state["round"] += 1
safepickle.save(state, "model.zip")
print(state["round"], before, model.score_of([1.0, 2.0]))
