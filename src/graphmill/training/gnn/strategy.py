"""Which strategy trains a model. Every fused path is chosen here, by the model, the source and the hardware."""

from graphmill.models.estimator import Estimator
from graphmill.models.gnn.base import NeuralModel
from graphmill.models.gnn.encoder_model import EncoderModel
from graphmill.models.gnn.stack_model import StackModel
from graphmill.runtime.hardware import Hardware
from graphmill.settings.gnn import HISTORY_MODELS, MEAN_MODELS
from graphmill.sources.base import GraphSource, SnapshotSource
from graphmill.strategies.estimator import EstimatorTrainer
from graphmill.strategies.gnn.base import Resources, Strategy
from graphmill.strategies.gnn.control_variates import SharedHistory
from graphmill.strategies.gnn.data_parallel import DataParallel
from graphmill.strategies.gnn.gpu_resident import gpu_strategy
from graphmill.strategies.gnn.partitioned import Partitioned, PartitionedPlain, reads_plain_features
from graphmill.strategies.gnn.partitioned_history import PartitionedHistory
from graphmill.strategies.gnn.partitioned_stack import PartitionedStack
from graphmill.strategies.gnn.shared_negatives import SharedNegatives, divides_negatives
from graphmill.strategies.gnn.split_layers import SplitLayers
from graphmill.strategies.gnn.trainer import GradientTrainer
from graphmill.strategies.trainer import Trainer
from graphmill.tasks.supervised import SupervisedTask
from graphmill.training.gnn.defaults import is_large
from graphmill.training.gnn.planning import Plan


def make_trainer(plan: Plan, resources: Resources, hardware: Hardware) -> Trainer:
    task, model, source, _ = plan
    if isinstance(model, Estimator):
        assert isinstance(task, SupervisedTask)
        return EstimatorTrainer(task, model, source)
    assert isinstance(model, NeuralModel)
    strategy, validation = _strategy(model, source, resources, hardware), _validation_source(model, source)
    strategy.hardware = hardware
    if hardware.resident:
        from graphmill.strategies.gnn.captured import CapturedTrainer  # It loads Triton.

        return CapturedTrainer(task, strategy, validation)
    return GradientTrainer(task, strategy, validation)


def _strategy(model: NeuralModel, source: SnapshotSource, resources: Resources, hardware: Hardware) -> Strategy:
    if hardware.on_gpu:
        return gpu_strategy(model, source, resources, hardware)
    if isinstance(model, EncoderModel) and source.is_collective:
        return (PartitionedPlain if reads_plain_features(model, source) else Partitioned)(model, source, resources)
    if isinstance(model, EncoderModel) and divides_negatives(model, source.ranks):
        return SharedNegatives(model, source, resources)
    if isinstance(model, StackModel):
        has_history = model.settings.model in HISTORY_MODELS
        if source.is_collective:
            return (PartitionedHistory if has_history else PartitionedStack)(model, source, resources)
        if has_history:
            return SharedHistory(model, source, resources)
        if source.ranks.size > 1 and model.settings.is_classic:
            return SplitLayers(model, source, resources)
    return DataParallel(model, source, resources)


def _validation_source(model: NeuralModel, source: GraphSource) -> GraphSource | None:
    """Where a model validates on batches, and not by inference over the whole graph."""
    settings = model.settings
    if not isinstance(model, StackModel):
        is_sampled = settings.encode_columns and not (settings.is_full_batch or settings.temporal)
        return source if is_sampled and is_large(source.graph) else None
    if settings.model in MEAN_MODELS:  # Over several hops, batches would read most of the graph again and again.
        return source.with_fanout([-1]) if settings.model in HISTORY_MODELS and len(settings.fanout) == 1 else None
    return source if is_large(source.graph) else None
