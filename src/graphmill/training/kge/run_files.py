"""Reading a run of `kge train`: its record, its weights and its store."""

from __future__ import annotations

from pathlib import Path

from graphmill.models.kge.embeddings import table_shapes
from graphmill.models.kge.scores.base import ScoreFunction
from graphmill.runtime.run_folder import CHECKPOINT, COMPLETION, MODEL, RunFolder, RunRecord
from graphmill.store.tensors import Arrays
from graphmill.support.errors import InputError

TASK = "kge"


def read_record(folder: RunFolder) -> RunRecord:
    return folder.read_record(TASK)


def embeddings_of(folder: RunFolder, refit: bool = False) -> RunFolder:
    """The run itself, or the best embeddings of a search: those that it tested, or else fitted again."""
    if folder.read_record().task != COMPLETION:
        return folder
    from graphmill.training.completion.files import CompletionFolder

    return RunFolder(CompletionFolder(folder.path).best_embedding(refit))


def read_weights(folder: RunFolder) -> Arrays:
    """The best on validation. A run that never validated keeps its tables once, in the checkpoint."""
    if (folder.path / MODEL).exists() or not (folder.path / CHECKPOINT).exists():
        return folder.read_model()
    checkpoint = folder.read_checkpoint()
    assert checkpoint
    return folder.read_model() if checkpoint.position.best_score else checkpoint.weights


def fitting_weights(
    folder: RunFolder, model: ScoreFunction, entities: int, relations: int, weights: Arrays | None = None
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
