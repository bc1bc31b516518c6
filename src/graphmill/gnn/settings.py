"""What decides a node classifier's weights, and the presets. Nothing heavy is imported: `--help` reads this."""

from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from graphmill.support.errors import InputError, suggest

MAX_LAYERS, MAX_HIDDEN = 64, 16_384

_Positive = Annotated[int, Meta(ge=1)]
_Share = Annotated[float, Meta(ge=0, lt=1)]
_Fanout = Annotated[list[Annotated[int, Meta(ge=-1, lt=2**31)]], Meta(min_length=1, max_length=MAX_LAYERS)]


class Settings(Struct, kw_only=True, frozen=True):
    """The defaults are those of GraphBolt's example for large graphs."""

    model: Literal["sage", "gcn"] = "sage"
    fanout: _Fanout = msgspec.field(default_factory=lambda: [10, 10, 10])  # a number for each layer
    hidden: Annotated[int, Meta(ge=1, le=MAX_HIDDEN)] = 256
    dropout: _Share = 0.5
    input_dropout: _Share = 0.0
    scaling: Literal["none", "rows", "standard"] = "none"
    batch_size: _Positive = 1024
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


MAY_CHANGE_ON_RESUME = ("epochs", "epochs_given", "max_steps", "patience")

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


def preset_values(name: str) -> dict[str, Any]:
    """A value for each setting in which any two presets differ."""
    if name not in PRESETS:
        raise InputError(f"{name!r} is not a preset. {suggest(name, PRESETS)}")
    return {key: getattr(Settings(), key) for preset in PRESETS.values() for key in preset} | PRESETS[name]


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
        elif value is not None and name != "epochs_given":
            words += [
                f"--{name.replace('_', '-')}",
                ",".join(map(str, value)) if isinstance(value, list) else str(value),
            ]
    return " ".join(words)
