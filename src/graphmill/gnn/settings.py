"""What decides a node classifier's weights, and the presets. Nothing heavy is imported: `--help` reads this."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from graphmill.support.errors import InputError, suggest

MAX_LAYERS, MAX_HIDDEN = 64, 16_384
HISTORY_MODELS = ("gcn_cv", "graphsage_cv")
MEAN_MODELS = ("gcn_ns", *HISTORY_MODELS)
MODEL_NAMES = ("sage", "gcn", *MEAN_MODELS)

_Positive = Annotated[int, Meta(ge=1)]
_Share = Annotated[float, Meta(ge=0, lt=1)]
_Fanout = Annotated[list[Annotated[int, Meta(ge=-1, lt=2**31)]], Meta(min_length=1, max_length=MAX_LAYERS)]


class Settings(Struct, kw_only=True, frozen=True):
    """The defaults are those of GraphBolt's example for large graphs."""

    model: Literal["sage", "gcn", "gcn_ns", "gcn_cv", "graphsage_cv"] = "sage"
    fanout: _Fanout = msgspec.field(default_factory=lambda: [10, 10, 10])  # a number for each layer that samples
    hidden: Annotated[int, Meta(ge=1, le=MAX_HIDDEN)] = 256
    dropout: _Share = 0.5
    input_dropout: _Share = 0.0
    scaling: Literal["none", "rows", "standard"] = "none"
    self_loop: bool = False
    batch_size: _Positive = 1024
    test_batch_size: _Positive | None = None  # None for `batch_size`
    lr: Annotated[float, Meta(gt=0, le=1e30)] = 1e-3
    weight_decay: Annotated[float, Meta(ge=0, le=1e30)] = 5e-4
    class_weights: Literal["none", "balanced"] = "none"
    epochs: _Positive = 10
    epochs_given: bool = False  # Epochs that only a preset gave do not cut `max_steps` short.
    max_steps: _Positive | None = None
    patience: Annotated[int, Meta(ge=0)] = 10
    metric: str = "accuracy"
    evaluate: bool = True
    seed: Annotated[int, Meta(ge=0)] = 0

    @property
    def layers(self) -> int:
        return len(self.fanout) + (self.model in HISTORY_MODELS)  # Their first layer is precomputed.


MAY_CHANGE_ON_RESUME = ("epochs", "epochs_given", "max_steps", "patience", "test_batch_size")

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
_OTHER_NAMES = {"n_epochs": "epochs", "n_hidden": "hidden"}


def preset_values(name: str) -> dict[str, Any]:
    """A value for each setting in which any two presets differ."""
    if name not in PRESETS:
        raise InputError(f"{name!r} is not a preset. {suggest(name, PRESETS)}")
    return {key: getattr(Settings(), key) for preset in PRESETS.values() for key in preset} | PRESETS[name]


def mean_model_values(model: str) -> dict[str, Any]:
    return MEAN_MODEL_DEFAULTS | {"fanout": [MEAN_MODEL_NEIGHBORS] * _hops(model, MEAN_MODEL_HIDDEN_LAYERS)}


def given_values(keywords: dict[str, Any]) -> dict[str, Any]:
    """The settings that a caller gave, each under its own name."""
    given = {name: value for name, value in keywords.items() if value is not None}
    for other, name in _OTHER_NAMES.items():
        if other in given and given.setdefault(name, given[other]) != given.pop(other):
            raise InputError(f"{other} is another name for {name}, and the two differ. Give one.")
    return given | ({"epochs_given": True} if "epochs" in given else {})


def with_fanout(given: dict[str, Any], rest: dict[str, Any]) -> dict[str, Any]:
    """`given`, with `num_neighbors` and `n_layers` turned into a fanout. What they leave open comes from `rest`."""
    given = dict(given)
    neighbors, hidden_layers = given.pop("num_neighbors", None), given.pop("n_layers", None)
    if neighbors is None and hidden_layers is None:
        return given
    if "fanout" in given:
        raise InputError("--fanout says what --num-neighbors and --n-layers say. Give either it or them.")
    model, fanout = given.get("model", rest["model"]), rest["fanout"]
    if hidden_layers is not None:
        least = int(model in HISTORY_MODELS)
        if not (isinstance(hidden_layers, int) and least <= hidden_layers < MAX_LAYERS):
            raise InputError(
                f"{model} cannot have {hidden_layers!r} hidden layers. Give --n-layers {least} to {MAX_LAYERS - 1}."
            )
        hops = _hops(model, hidden_layers)
        fanout = ([fanout[0]] * hops + fanout)[-hops:]
    return given | {"fanout": fanout if neighbors is None else [neighbors] * len(fanout)}


def _hops(model: str, hidden_layers: int) -> int:
    return hidden_layers + (model not in HISTORY_MODELS)


def make_settings(values: dict[str, Any]) -> Settings:
    for name in values:
        if name not in Settings.__struct_fields__:
            raise InputError(f"{name!r} is not a setting. {suggest(name, Settings.__struct_fields__)}")
    try:
        return msgspec.convert(values, Settings)
    except msgspec.ValidationError as error:
        raise InputError(f"a setting cannot be used: {error}. `graphmill gnn train --help` describes each.") from None


def as_flags(values: dict[str, Any]) -> str:
    """Settings as they are written on the command line."""
    words = []
    for name, value in values.items():
        if name == "evaluate":
            words += [] if value else ["--no-eval"]
        elif name == "self_loop":
            words += ["--self-loop"] if value else []
        elif value is not None and name != "epochs_given":
            words += [
                f"--{name.replace('_', '-')}",
                ",".join(map(str, value)) if isinstance(value, list) else str(value),
            ]
    return " ".join(words)
