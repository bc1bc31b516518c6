"""Classes or numbers for edges, from their two ends and their own features."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from graphmill.ingest.edges import ROW
from graphmill.ingest.labels import Labels, known, read_labels
from graphmill.ingest.options import Options
from graphmill.ingest.splits import SPLITS, scramble, split_in_order
from graphmill.kernels.cpu.jit import Array
from graphmill.layers.stack import evaluating
from graphmill.models.gnn.heads import take_rows
from graphmill.models.gnn.network import Network, items_of
from graphmill.runtime.ranks import Ranks
from graphmill.sampling import Batch, Batches, pair_batches
from graphmill.settings.gnn import TYPED_MODELS, Settings
from graphmill.sources.edge_lists import (
    EdgePairs,
    edge_features,
    given_split,
    message_graph,
    times_to_split,
    without_copies,
)
from graphmill.sources.message_graph import MessageGraph, known_graph
from graphmill.store import FEATURES, LABEL, Categories, Graph
from graphmill.store.arrays import gather_mapped
from graphmill.tasks.base import NetworkTask
from graphmill.tasks.examples.visibility import Visibility
from graphmill.tasks.supervised import Resources
from graphmill.tasks.targets import Metrics, Target

_PIECE_EDGES = 1 << 14


@dataclass(frozen=True)
class Examples:
    """The edges of one type. An edge's number is its position among those stored."""

    graph: MessageGraph  # Every edge is known to exist, whatever its label's split
    name: str
    pairs: EdgePairs
    given: Array  # the edges that the user gave, without mirrored copies, in the order of the user's table
    features: Array | None

    @classmethod
    def of(cls, graph: Graph, name: str, settings: Settings) -> "Examples":
        edges, pairs = graph.edge_sets[name], EdgePairs.of(graph, name)
        if isinstance(rows := edges.columns.get(ROW), np.ndarray):
            given = np.flatnonzero(rows >= 0)
            given = given[np.argsort(rows[given], kind="stable")]
        else:
            given = np.flatnonzero(pairs.sources <= pairs.targets) if edges.undirected else np.arange(len(pairs))
        features = edge_features(graph, name) if FEATURES in edges.columns else None
        known = known_graph(without_copies(graph, name), settings)
        messages = message_graph(known, name, apart=settings.model in TYPED_MODELS or len(graph.edge_sets) > 1)
        return cls(MessageGraph.of(messages, known, settings, but_for=name), name, pairs, given, features)

    def batches(self, edges: Array, settings: Settings, size: int, *, shuffle: bool) -> Batches:
        pairs = self.pairs.take(edges)
        times = times_to_split(self.graph, pairs) if settings.temporal else None
        return pair_batches(
            self.graph,
            pairs.sources,
            pairs.targets,
            size,
            edge_type=self.name,
            times=times,
            shuffle=shuffle,
            seed=settings.seed,
        )

    def logits(self, network: Network, edges: Array, embeddings: dict[str, Array] | None) -> Array:
        """In evaluation mode, divided among the network's ranks. `embeddings` are those of `embed`."""
        out, own = np.empty((len(edges), network.spec.outputs), np.float32), network.ranks.local_slice(len(edges))
        with evaluating(network):
            self._fill_logits(out[own], network, edges[own], embeddings)
        network.ranks.all_gather_slices(out, own)
        return out

    def embed(self, network: Network, memory: int | None, scratch: Path | None) -> dict[str, Array] | None:
        """None where each edge needs samples of its own."""
        return None if network.settings.temporal else network.embed_all(self.graph, memory, scratch)

    def batch_logits(self, network: Network, batch: Batch, edges: Array) -> torch.Tensor:
        h, pairs = network.embed(batch), batch.pairs
        assert pairs is not None and pairs.source_rows is not None and pairs.target_rows is not None
        ends = take_rows(h[pairs.source_type], pairs.source_rows), take_rows(h[pairs.target_type], pairs.target_rows)
        return self._head(network, *ends, edges)

    def _fill_logits(self, out: Array, network: Network, edges: Array, embeddings: dict[str, Array] | None) -> None:
        settings = network.settings
        if embeddings is None:
            seeds = self.batches(edges, settings, settings.test_batch_size or settings.batch_size, shuffle=False)
            for batch in network.sampled(seeds, self.graph).epoch(0):
                out[items_of(batch)] = self.batch_logits(network, batch, edges[items_of(batch)]).numpy()
            return
        source, target = (embeddings[kind] for kind in network.spec.edges[self.name])
        for start in range(0, len(edges), _PIECE_EDGES):
            some = edges[start : start + _PIECE_EDGES]
            ends = gather_mapped(source, self.pairs.sources[some]), gather_mapped(target, self.pairs.targets[some])
            sources, targets = map(torch.from_numpy, ends)
            out[start : start + _PIECE_EDGES] = self._head(network, sources, targets, some).numpy()

    def _head(self, network: Network, sources: torch.Tensor, targets: torch.Tensor, edges: Array) -> torch.Tensor:
        features = None if self.features is None else torch.from_numpy(self.features[edges])
        return network.head(sources, targets, features, edges.astype(np.int32))  # type: ignore[no-any-return]


def edge_labels(graph: Graph, name: str, kind: Any = None) -> Labels | None:
    """`kind` is that of import's --label-kind, for labels that it stored as they were."""
    labels = graph.edge_sets[name].columns.get(LABEL)
    if isinstance(labels, np.ndarray) and ROW not in graph.edge_sets[name].columns:  # from another tool's layout
        return read_labels(labels, f"{graph.name}, the edges' labels", Options(label_kind=kind))
    return labels if isinstance(labels, np.ndarray | Categories) else None


def split_examples(graph: Graph, examples: Examples, settings: Settings) -> dict[str, Array]:
    """The labelled edges of each split, in the order of the user's table."""
    labels = edge_labels(graph, examples.name)
    edges = examples.given[:0] if labels is None else examples.given[known(labels)[examples.given]]
    if settings.split == "given":
        codes = given_split(graph, examples.name)[edges]
    else:
        by_time = settings.split == "time"
        order = (
            times_to_split(graph, examples.pairs)[edges] if by_time else scramble(np.arange(len(edges)), settings.seed)
        )
        codes = split_in_order(order, settings.split_fractions)
    return {name: edges[codes == code] for code, name in enumerate(SPLITS)}


class EdgeTask(NetworkTask):
    target: Target
    excludes = False  # The edge is there when it is judged, so it is there in training too.

    def __init__(
        self,
        examples: Examples,
        splits: dict[str, Array],
        network: Network,
        target: Target,
        visible: Visibility,
        ranks: Ranks,
        resources: Resources,
    ) -> None:
        super().__init__(examples.graph, network, visible, ranks, resources)
        self.examples, self.splits, self.target, settings = examples, splits, target, network.settings
        self.class_weights = target.balancing_weights(splits["train"]) if settings.class_weights == "balanced" else None
        self._seeds = examples.batches(splits["train"], settings, settings.batch_size, shuffle=True)
        self.steps_per_epoch = len(self._seeds)

    def seeds(self, epoch: int) -> Batches:
        return self._seeds

    def loss_sum(self, batch: Batch) -> torch.Tensor:
        edges = self.splits["train"][items_of(batch)]
        logits = self.examples.batch_logits(self.network, batch, edges)
        return self.target.loss_sum(logits, self.target.labels_of(edges), self.class_weights)

    def score(
        self, splits: Sequence[str], memory: int | None = None, scratch: Path | None = None
    ) -> dict[str, Metrics]:
        embeddings, scores = self.examples.embed(self.network, memory, scratch), {}
        for name in splits:
            edges = self.splits[name]
            condensed = self.target.condense(self.examples.logits(self.network, edges, embeddings), edges)
            scores[name] = self.target.score(condensed, edges)
        return scores

    def report(self) -> dict[str, object]:
        return {"split_edges": {name: len(edges) for name, edges in self.splits.items()}}
