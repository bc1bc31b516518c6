"""Settings for well-known graphs. Each was chosen on validation triples, and docs/benchmarks.md has what it reaches."""

import re
from typing import Any

from graphmill.settings.kge import model_name
from graphmill.support.errors import InputError, suggest


def _fixed(epochs: int, **values: Any) -> dict[str, Any]:
    """A run of a known length, over which the learning rate falls to nothing."""
    return {"epochs": epochs, "decay_epochs": epochs, "decay_on_plateau": False, "patience": 0, **values}


_SAMPLED: dict[str, Any] = {
    "loss": "softmax",
    "reciprocal": True,
    "negatives": 256,
    "in_batch": True,
    "chunk_size": 256,
}
_ROTATE: dict[str, Any] = {"loss": "softmax", "reciprocal": False, "dim": 512, "negatives": 64, "chunk_size": 64}

PRESETS: dict[str, dict[str, dict[str, Any]]] = {  # The first model of each is its default.
    "fb15k-237": {
        "complex": _fixed(16, **_SAMPLED, dim=512, lr=0.2, init_scale=0.2, regularization=0.045),
        "transe_l2": _fixed(4, **_SAMPLED, dim=128, lr=0.3, init_scale=0.2),
        "rotate": _fixed(10, **_ROTATE, in_batch=True, lr=0.045, relation_lr=0.5, init_scale=0.012, regularization=4.0),
    },
    "wn18rr": {
        "rotate": _fixed(
            36, **_ROTATE, self_negatives=True, lr=0.07, relation_lr=0.1, init_scale=0.005, regularization=20.0
        )
        | {"negatives": 48, "chunk_size": 48},
    },
}


def preset_values(name: str, model: str | None) -> dict[str, Any]:
    """`name` is a graph's, with or without a model's after it, as in fb15k-237-rotate."""
    plain = re.sub(r"[\W_]", "", name.lower())
    for graph, models in PRESETS.items():
        spelt = graph.replace("-", "")
        endings = {"": model or next(iter(models))} | {key.replace("_", ""): key for key in [*models, "transe"]}
        if plain.startswith(spelt) and (named := endings.get(plain.removeprefix(spelt))):
            if (chosen := model_name(named)) not in models or model not in (None, chosen):
                raise InputError(
                    f"the preset {name} has no settings for {model or chosen}, only for {', '.join(models)}. "
                    "Choose one of those, or leave --preset out."
                )
            return {"model": chosen, **models[chosen]}
    raise InputError(f"{name!r} is not a preset. {suggest(name.lower(), PRESETS)}")
