"""Knowledge-graph embeddings: `train` a run, then `load` it to evaluate, predict and export."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from graphmill.prediction.kge.trained_model import TrainedModel as TrainedModel
    from graphmill.prediction.kge.trained_model import load as load
    from graphmill.training.kge.train import train as train

_PUBLIC = {
    "TrainedModel": "prediction.kge.trained_model",
    "load": "prediction.kge.trained_model",
    "train": "training.kge.train",
}
__all__ = sorted(_PUBLIC)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC:
        raise AttributeError(f"module 'graphmill.kge' has no attribute {name!r}")
    return getattr(import_module(f"graphmill.{_PUBLIC[name]}"), name)
