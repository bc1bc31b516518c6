"""The model that a run kept."""

from pathlib import Path

from graphmill.gnn.models import Stack
from graphmill.gnn.node_task import build_model
from graphmill.gnn.settings import make_settings
from graphmill.runtime.gradient_steps import load_weights
from graphmill.runtime.run_folder import Record, RunFolder
from graphmill.runtime.tensors import Arrays


def load_model(run: str | Path) -> Stack:
    """A run's best model, in evaluation mode. It scales its input as training did, and needs no store."""
    folder = RunFolder(Path(run))
    return restore_model(folder.read_record("node"), folder.read_model())


def restore_model(record: Record, weights: Arrays) -> Stack:
    model = build_model(make_settings(record.settings), record.model["features"], len(record.model["classes"]))
    load_weights(model, weights)
    return model.eval()
