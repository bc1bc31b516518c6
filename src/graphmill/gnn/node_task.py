"""Node classification, as a task of the training loop."""

from collections.abc import Callable, Generator, Sequence
from pathlib import Path

import numpy as np
import torch

from graphmill.gnn.defaults import is_large
from graphmill.gnn.layerwise import infer_in_chunks
from graphmill.gnn.mean_models import ControlVariateGCN, ControlVariateSAGE, SampledGCN
from graphmill.gnn.models import GCN, GraphSAGE, Stack, evaluating
from graphmill.gnn.settings import HISTORY_MODELS, MEAN_MODELS, Settings
from graphmill.gnn.targets import Metrics, Target
from graphmill.kernels.cpu.jit import Array
from graphmill.runtime.gradient_steps import Step
from graphmill.runtime.loop import Validation
from graphmill.runtime.optimizer import Adam
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.trace import NO_RECORDER, Recorder
from graphmill.sampling import Batch, Batches, batches
from graphmill.sampling.block import damaged, in_range
from graphmill.sampling.rows import feature_table
from graphmill.sampling.stages import fetch_stage, sample_stage
from graphmill.store import FEATURES, LABEL, Categories, Graph
from graphmill.support.errors import InputError

MAX_WEIGHTS = 1 << 30
MODELS: dict[str, type[Stack]] = {
    "sage": GraphSAGE,
    "gcn": GCN,
    "gcn_ns": SampledGCN,
    "gcn_cv": ControlVariateGCN,
    "graphsage_cv": ControlVariateSAGE,
}


def read_target(graph: Graph, splits: Sequence[str] = ()) -> Target:
    """The graph's labels, once it is certain that each node of `splits` has one."""
    labels = graph.columns.get(LABEL)
    if not isinstance(labels, Categories):
        raise InputError(f"{graph.name}: has no class labels. Import it again with --nodes and --label.")
    if labels.codes.ndim == 1 and len(labels.names) < 2:
        raise InputError(f"{graph.name}: its labels have one class only. Import it again with another --label.")
    for name in splits:
        nodes = graph.splits.get(name)
        if nodes is None or not len(nodes):
            instead = "" if name == "train" else ", or train with --no-eval"
            raise InputError(
                f"{graph.name}: its {name} split is empty. Import it again with {name} nodes in the --split column "
                f"or with --split random{instead}."
            )
        if not in_range(nodes, graph.nodes.count):
            raise damaged(graph, f"the {name} split names a node that does not exist")
        codes = labels.codes[nodes].reshape(len(nodes), -1).max(1)
        if not in_range(codes, max(2, len(labels.names))):
            raise InputError(f"{graph.name}: a node of the {name} split has no label. Import it again without it.")
    return Target.of(labels)


def build_model(settings: Settings, features: int, classes: int) -> Stack:
    """With the weights that the seed decides, and PyTorch's generator left as it was."""
    layers = settings.layers
    weights = 2 * settings.hidden * (features + classes + max(0, layers - 2) * settings.hidden)
    if weights > MAX_WEIGHTS:
        raise InputError(f"the model would have {weights:,} weights; the limit is {MAX_WEIGHTS:,}. Lower --hidden.")
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(settings.seed)
        return MODELS[settings.model](
            features,
            settings.hidden,
            classes,
            layers=layers,
            dropout=settings.dropout,
            input_dropout=settings.input_dropout,
            scaling=settings.scaling,
            **({"self_loop": settings.self_loop} if settings.model in MEAN_MODELS else {}),
        )


class NodeTask:
    def __init__(
        self, graph: Graph, target: Target, settings: Settings, workers: int, memory: int | None = None
    ) -> None:
        self.graph, self.target, self.settings, self.workers = graph, target, settings, workers
        self.memory = memory
        # Replaced by `join`. The task is built before that, so that bad input fails before any is made.
        self.ranks, self.recorder = Ranks(), NO_RECORDER
        features, train = feature_table(graph), graph.splits["train"]
        self.stack = build_model(settings, features.shape[1], target.classes)
        self.stack.scaler.fit(features)
        self.model: torch.nn.Module = self.stack
        self.optimizer = Adam(self.model, settings.lr, settings.weight_decay)
        self.class_weights = target.balancing_weights(train) if settings.class_weights == "balanced" else None
        seeds = batches(train, settings.batch_size, shuffle=True, seed=settings.seed)
        self._training = self._pipeline(seeds.map(self._take_share), settings.fanout, traced=True)
        self.steps_per_epoch = len(seeds)

    def join(self, ranks: Ranks, recorder: Recorder) -> None:
        """Every rank calls it once, before a checkpoint is restored."""
        self.ranks, self.recorder = ranks, recorder

    def batches(self, epoch: int, start: int) -> Generator[Batch, None, None]:
        return self._training.epoch(epoch, start)

    def backward(self, batch: Batch) -> Step:
        loss = self.target.loss_sum(self.model(batch.blocks, batch[FEATURES]), batch[LABEL], self.class_weights)
        (loss / batch["whole_size"]).backward()
        return Step(loss.item(), len(batch.seeds), sum(block.num_edges for block in batch.blocks))

    def validate(self) -> Validation | None:
        if not self.settings.evaluate:
            return None
        fanout = self._validation_fanout()
        metrics = (
            self._score_sampled("valid", fanout) if fanout else self.score_exactly(["valid"], self.memory)["valid"]
        )
        loss = metrics["loss"] or 0.0
        # The loss breaks ties, and decides alone where the metric is undefined on this split.
        chosen = -loss if self.settings.metric == "loss" else metrics[self.settings.metric] or 0.0
        return Validation({f"valid_{name}": value for name, value in metrics.items()}, [chosen, -loss])

    def score_exactly(
        self, splits: Sequence[str], memory: int | None = None, scratch: Path | None = None
    ) -> dict[str, Metrics]:
        """By inference over the whole graph."""
        nodes = {name: np.sort(self.graph.splits[name]) for name in splits}
        parts: dict[str, list[Array]] = {name: [] for name in splits}
        for chunk in infer_in_chunks(self.stack, self.graph, memory=memory, scratch=scratch):
            for name, members in nodes.items():
                inside = members[slice(*np.searchsorted(members, np.array([chunk.start, chunk.stop], members.dtype)))]
                parts[name].append(self.target.condense(chunk.logits[inside - chunk.start], inside))
        return {name: self.target.score(np.concatenate(parts[name]), nodes[name]) for name in splits}

    def _validation_fanout(self) -> list[int] | None:
        """None for inference over the whole graph. The models of plain means never validate on a sample."""
        settings = self.settings
        if settings.model in MEAN_MODELS:  # Over several hops, batches would read most of the graph again and again.
            return [-1] if settings.model in HISTORY_MODELS and len(settings.fanout) == 1 else None
        return settings.fanout if is_large(self.graph) else None

    def _score_sampled(self, split: str, fanout: Sequence[int]) -> Metrics:
        """With the same samples each time, so that epochs differ by their weights alone."""
        nodes, parts = self.graph.splits[split], []
        size = self.settings.test_batch_size or self.settings.batch_size
        seeds = batches(nodes, size, seed=self.settings.seed).map(self._take_share)
        with evaluating(self.model):
            for batch in self._pipeline(seeds, fanout, traced=False).epoch(0):
                share = self.target.condense(self.model(batch.blocks, batch[FEATURES]).numpy(), batch.seeds.numpy())
                parts.append(np.zeros((batch["whole_size"], share.shape[1]), np.float32))
                parts[-1][self.ranks.rank :: self.ranks.size] = share
        condensed = np.concatenate(parts)
        self.ranks.add_up(torch.from_numpy(condensed))
        return self.target.score(condensed, nodes)

    def _take_share(self, batch: Batch) -> None:
        batch["whole_size"] = len(batch.seeds)
        batch.seeds = batch.seeds[self.ranks.rank :: self.ranks.size]

    def _pipeline(self, seeds: Batches, fanout: Sequence[int], traced: bool) -> Batches:
        def span(name: str, stage: Callable[[Batch], None]) -> Callable[[Batch], None]:
            def run(batch: Batch) -> None:
                with self.recorder.span(name):
                    stage(batch)

            return run if traced else stage

        sample = span("sample", sample_stage(self.graph, fanout))
        fetch = span("fetch", fetch_stage(self.graph, [FEATURES, LABEL]))
        return seeds.map(sample).map(fetch).prefetch(self.workers)
