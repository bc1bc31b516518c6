"""From a spec and settings to a model."""

from collections.abc import Mapping

from graphmill.models.base import Model
from graphmill.models.gnn.encoder_model import EncoderModel
from graphmill.models.gnn.lightgcn import LightGCN
from graphmill.models.gnn.sasrec import SASRec
from graphmill.models.gnn.stack_model import StackModel
from graphmill.models.gnn.walk_model import WalkModel
from graphmill.models.registry import find_model, is_estimator
from graphmill.models.spec import ModelSpec
from graphmill.settings.gnn import GnnSettings

_WITHOUT_BLOCKS: dict[str, type[EncoderModel]] = {"node2vec": WalkModel, "lightgcn": LightGCN, "sasrec": SASRec}


def build_model(spec: ModelSpec, settings: GnnSettings, held: Mapping[str, int] | None = None) -> Model:
    """On a partition, `held` is by type the number of nodes whose learned rows this rank has."""
    if is_estimator(settings.model):
        estimator: Model = find_model(settings.model)[0](spec, settings)
        return estimator
    if spec.head == "none":
        return StackModel(spec, settings)
    return _WITHOUT_BLOCKS.get(settings.model, EncoderModel)(spec, settings, held)
