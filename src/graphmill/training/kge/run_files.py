"""What a run of this task keeps in its folder, besides what every run does."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np

from graphmill.models.kge.embeddings import table_shapes
from graphmill.models.kge.scores.base import BUILT_IN, Model
from graphmill.runtime.run_folder import CHECKPOINT, MODEL, RunFolder, RunRecord
from graphmill.settings.kge import Settings
from graphmill.store.tensors import Arrays
from graphmill.support.errors import InputError

TASK = "kge"
PROBE = "score_probe"  # In a run's model: what a score function of the user's gave for some fixed rows.

Score: TypeAlias = Callable[..., Any] | str | None


def read_record(folder: RunFolder) -> RunRecord:
    return folder.read_record(TASK)


def read_weights(folder: RunFolder) -> Arrays:
    """The best on validation. A run that never validated keeps its tables once, in the checkpoint."""
    if (folder.path / MODEL).exists() or not (folder.path / CHECKPOINT).exists():
        return folder.read_model()
    checkpoint = folder.read_checkpoint()
    assert checkpoint
    return folder.read_model() if checkpoint.position.best_score else checkpoint.weights


def fitting_weights(
    folder: RunFolder, model: Model, entities: int, relations: int, weights: Arrays | None = None
) -> Arrays:
    """By default the run's best. Kernels do not check addresses, so the shapes are checked here."""
    weights, own = weights or read_weights(folder), {name: array.shape for name, array in model.parameters().items()}
    if {name: array.shape for name, array in weights.items()} != table_shapes(model, entities, relations) | own:
        is_own = model.settings.model == "custom"
        cause = "the score function has other parameters" if is_own else "its files belong to different runs"
        raise InputError(f"{folder.path}: its weights do not fit its model: {cause}.")
    return weights


def stored_graph(folder: RunFolder, record: RunRecord, given: Path | None) -> Path:
    """Where the store that the run was trained on is, or a partition of it."""
    path = folder.open_store(record.store, given).path
    assert path
    return path


def build_model(settings: Settings, score: Score, recorded: dict[str, Any]) -> Model:
    """`recorded` is the `model` of the run's record."""
    if settings.model != "custom":
        if score is not None:
            raise InputError(f"the model is {settings.model}, which has its own score function. Leave --score out.")
        return BUILT_IN[settings.model](settings)
    was = f" ({recorded['score']})" if recorded["score"] else ""
    if score is None:
        raise InputError(
            f"the model has a score function of your own{was}, and a run holds no code. "
            "Give it with --score FILE.py:NAME, or in Python with score=."
        )
    from graphmill.models.kge.scores.custom import Custom

    model = Custom(settings, score)
    if PROBE in recorded and (now := model.probe()) and not np.allclose(now, recorded[PROBE], 1e-3, 1e-4):
        raise InputError(
            f"{score_name(score)}: gives other scores than the function that the run was trained with{was}. "
            "Give that one, or train anew."
        )
    return model


def score_name(score: Score) -> str | None:
    if score is None or isinstance(score, str):
        return score
    return str(getattr(score, "__qualname__", type(score).__qualname__))
