"""The model that a run kept."""

from pathlib import Path

from graphmill.gnn.models import Stack
from graphmill.gnn.node_task import build_model
from graphmill.gnn.settings import make_settings
from graphmill.runtime.gradient_steps import load_weights
from graphmill.runtime.run_folder import RunFolder


def load_model(run: str | Path) -> Stack:
    """A run's best model, in evaluation mode. It scales its input as training did, and needs no store."""
    folder = RunFolder(Path(run))
    record = folder.read_record()
    model = build_model(make_settings(record.settings), record.model["features"], len(record.model["classes"]))
    load_weights(model, folder.read_model())
    return model.eval()
