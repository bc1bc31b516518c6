"""Values for the settings that a user leaves out, by the graph's size, the task and the model. `--help` reads this."""

from typing import Any

from graphmill.settings.gnn import ATTENTION_MODELS, GnnSettings, sampled_hops
from graphmill.support.errors import InputError, suggest

PRESETS: dict[str, dict[str, Any]] = {
    "large": {},
    "small": {"fanout": [25, 10], "hidden": 128, "batch_size": 512, "lr": 3e-3, "epochs": 200, "patience": 15},
    "few-labels": {
        "model": "gcn",
        "fanout": [-1, -1],
        "hidden": 64,
        "dropout": 0.7,
        "lr": 0.01,
        "epochs": 500,
        "patience": 100,
    },
}
# A bag of words can spare some of its many entries. A few dense columns cannot, so they get none.
SPARSE_INPUT_DROPOUT = {"large": 0.0, "small": 0.3, "few-labels": 0.8}

# They take the place of a preset, or add to one. docs/links.md and docs/training.md say when.
_PAIRS = {"fanout": [10, 10], "hidden": 64, "batch_size": 512, "lr": 3e-3, "weight_decay": 0.0, "epochs": 100}
_RECOMMENDER = _PAIRS | {"learn_rows": "all", "negatives": 512, "dropout": 0.0, "lr": 0.01, "epochs": 15, "patience": 3}
TASK_DEFAULTS: dict[str, dict[str, Any]] = {
    "featureless": {"fanout": [-1, -1, -1], "embedding_lr": 0.3},  # With few labels, they have to travel far.
    "nodes in time": {"fanout": PRESETS["small"]["fanout"]},
    "edge": _PAIRS | {"dropout": 0.2, "split_fractions": (0.8, 0.1, 0.1), "embedding_dim": 16, "embedding_lr": 0.02},
    "link": _PAIRS | {"dropout": 0.5},
    "recommend": {"learn_rows": "all", "dropout": 0.2},
    "in time": {"recency": 2.0, "patience": 5},
    "temporal link": {"negatives": 8, "fanout": [10]},
    "node2vec": _PAIRS | {"batch_size": 256, "negatives": 64, "embedding_lr": 0.2, "lr": 0.01},
    "lightgcn": _RECOMMENDER | {"fanout": [-1, -1], "hidden": 128, "embedding_lr": 0.2, "temperature": 0.125},
    "sasrec": _RECOMMENDER | {"fanout": [50], "dropout": 0.3, "embedding_lr": 0.1},
    "large pairs": {"hidden": 128, "batch_size": 1024, "epochs": 30, "patience": 3},
}
# Heads and dropouts are those of its paper (Veličković and others, 2018).
_FEW_LABELS_ATTENTION = {
    "heads": 8,
    "dropout": 0.6,
    "input_dropout": 0.6,
    "attention_dropout": 0.6,
    "weight_decay": 1e-3,
}

# Those of DGL's multi-process example. They take the place of a preset for its three models.
MEAN_MODEL_DEFAULTS: dict[str, Any] = {
    "hidden": 16,
    "dropout": 0.5,
    "batch_size": 1000,
    "test_batch_size": 1000,
    "lr": 0.03,
    "weight_decay": 5e-4,
    "epochs": 200,
    "patience": 0,
}
MEAN_MODEL_NEIGHBORS, MEAN_MODEL_HIDDEN_LAYERS = 3, 1


def preset_values(name: str) -> dict[str, Any]:
    """A value for each setting in which any two presets differ."""
    if name not in PRESETS:
        raise InputError(f"{name!r} is not a preset. {suggest(name, PRESETS)}")
    return {key: getattr(GnnSettings(), key) for preset in PRESETS.values() for key in preset} | PRESETS[name]


def model_values(model: str | None, preset: str, sparse: bool = False) -> dict[str, Any]:
    """Where a model departs from a preset."""
    if model not in ATTENTION_MODELS or preset != "few-labels":
        return {}
    return {name: value for name, value in _FEW_LABELS_ATTENTION.items() if sparse or name != "input_dropout"}


def mean_model_values(model: str) -> dict[str, Any]:
    return MEAN_MODEL_DEFAULTS | {"fanout": [MEAN_MODEL_NEIGHBORS] * sampled_hops(model, MEAN_MODEL_HIDDEN_LAYERS)}
