"""Settings for well-known graphs. Each was chosen on validation triples, and docs/benchmarks.md has what it reaches."""

import re
from typing import Any

from graphmill.kge.settings import model_name
from graphmill.support.errors import InputError, suggest


def _fixed(epochs: int, **values: Any) -> dict[str, Any]:
    """A run of a known length, over which the learning rate falls to nothing."""
    return {"epochs": epochs, "decay_epochs": epochs, "decay_on_plateau": False, "patience": 0, **values}


PRESETS: dict[str, dict[str, dict[str, Any]]] = {  # The first model of each is its default.
    "fb15k-237": {
        "complex": _fixed(10, dim=256, regularization=0.045),
        "transe_l2": _fixed(4, dim=128),
        "rotate": _fixed(8, dim=512),
    },
    "wn18rr": {
        "rotate": _fixed(40, dim=512),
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
