"""A run's steps and figures, for each kind of label, against dense matrices, torch.optim.Adam and scikit-learn."""

from dataclasses import replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn import metrics

import graphmill as gm
from graphmill.store import NODE
from tests.graphs import learnable_graph, whole_graph_model

SETTINGS = {"model": "sage", "fanout": [-1, -1], "hidden": 8, "dropout": 0.0, "scaling": "none", "weight_decay": 0.01}


def classes():
    graph = learnable_graph(200, shares=(0.6, 0.3, 0.1))
    codes = torch.from_numpy(graph.columns["label"].codes).long()

    def loss(logits, rows):
        return F.cross_entropy(logits, codes[rows], len(rows) / 3 / codes[rows].bincount(), reduction="sum") / len(rows)

    def figures(logits, rows):
        pair = codes[rows], logits.argmax(1)
        return {"accuracy": metrics.accuracy_score(*pair), "f1": metrics.f1_score(*pair, average="macro")}

    return graph, {"class_weights": "balanced"}, loss, figures


def several():
    graph = learnable_graph(200, several=True)
    codes = torch.from_numpy(graph.columns["label"].codes).float()

    def loss(logits, rows):
        return (F.binary_cross_entropy_with_logits(logits, codes[rows], reduction="none") * (codes[rows] >= 0)).mean()

    def figures(logits, rows):
        known = [(truth[truth >= 0], own[truth >= 0]) for truth, own in zip(codes[rows].T, logits.T, strict=True)]
        return {
            "auc": np.mean([metrics.roc_auc_score(*pair) for pair in known]),
            "ap": np.mean([metrics.average_precision_score(*pair) for pair in known]),
            "f1": np.mean([metrics.f1_score(truth, own > 0) for truth, own in known]),
        }

    return graph, {}, loss, figures


def numbers():
    graph = learnable_graph(200)
    values = 50 + 9 * graph.columns["feat"][:, 0]
    graph = replace(graph, node_sets={NODE: replace(graph.nodes, columns=graph.columns | {"label": values})})
    centre, spread = values[graph.splits["train"]].mean(), values[graph.splits["train"]].std()

    def loss(logits, rows):
        return F.mse_loss(logits[:, 0], torch.from_numpy((values[rows] - centre) / spread))

    def figures(logits, rows):
        pair = values[rows], logits[:, 0].numpy() * spread + centre
        return {"mae": metrics.mean_absolute_error(*pair), "r2": metrics.r2_score(*pair)}

    return graph, {}, loss, figures


@pytest.mark.parametrize("kind", [classes, several, numbers])
def test_steps_on_all_training_nodes_are_those_of_plain_pytorch(tmp_path, kind):
    graph, options, loss, figures = kind()
    graph.save(store := tmp_path / "store")
    gm.train(store, tmp_path / "start", lr=1e-30, max_steps=1, evaluate=False, **SETTINGS, **options)
    model, train, test = gm.load_model(tmp_path / "start"), graph.splits["train"], graph.splits["test"]
    optimizer = torch.optim.Adam(model.parameters(), 0.02, weight_decay=SETTINGS["weight_decay"])
    states = []
    for _ in range(5):
        optimizer.zero_grad()
        loss(whole_graph_model(model, graph)[-1][train], train).backward()
        optimizer.step()
        states.append({name: weight.clone() for name, weight in model.state_dict().items()})
    results = gm.train(store, tmp_path / "run", lr=0.02, epochs=5, **SETTINGS, **options)
    model.load_state_dict(best := states[results["best_epoch"] - 1])
    torch.testing.assert_close(gm.load_model(tmp_path / "run").state_dict(), best, atol=1e-4, rtol=1e-3)
    for name, value in figures(whole_graph_model(model, graph)[-1][test].detach(), test).items():
        assert results[f"test_{name}"] == pytest.approx(value, abs=1e-3), name
