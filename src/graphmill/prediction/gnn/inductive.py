"""Inductive inference: nodes that the graph does not have.

An edge into a new node changes no other node's output. So each layer is run on the new nodes alone, in a small graph
of them and their neighbours, whose rows were kept from inference.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphmill.kernels.cpu.jit import Array
from graphmill.layers.typed import TypedLayer
from graphmill.sampling import Block, Neighborhoods
from graphmill.sampling.neighborhoods import Frontier, Hop
from graphmill.store import WEIGHT, EdgeSet, Graph, NodeSet


class NewEdges(NamedTuple):
    """Of one type, by new node."""

    owners: Array
    sources: Array  # rows of their type's table
    weights: Array
    features: Array  # [edges, 0] where the model reads none


class InductiveInference(ABC):
    edge_types: Mapping[str, tuple[str, str]]  # those that it reads: source type and target type
    width: int  # of the widest row that it reads
    drops_weightless = False  # The model's sampler never draws an edge of weight 0.

    @abstractmethod
    def infer(self, kind: str, features: Array, edges: dict[str, NewEdges]) -> tuple[Array, Array | None]:
        """The new nodes' embeddings, and their logits in a node task. `edges` has every edge type."""


class LayerwiseInference(InductiveInference):
    layers: Sequence[Any]
    node_types: Sequence[str]
    fanout: Mapping[str, Sequence[int]]  # by edge type. A layer reads all of a new node's edges, or at 0 none.

    @torch.no_grad()
    def infer(self, kind: str, features: Array, edges: dict[str, NewEdges]) -> tuple[Array, Array | None]:
        embeddings, logits = self._head(self._through_layers(kind, self._first_rows(kind, features, edges), edges))
        return np.array(embeddings), None if logits is None else np.array(logits)

    @abstractmethod
    def _first_rows(self, kind: str, features: Array, edges: dict[str, NewEdges]) -> Tensor:
        """What the first layer reads of the new nodes."""

    @abstractmethod
    def _layer_input(self, layer: int, kind: str, nodes: Array) -> Tensor:
        """What a layer reads of known nodes."""

    @abstractmethod
    def _degrees(self, nodes: Array) -> Array:
        """Of known nodes, in a graph of one type. With edge weights, their sums."""

    def _head(self, outputs: list[Tensor]) -> tuple[Array, Array | None]:
        """From each layer's output, the embeddings and the logits."""
        return outputs[-2:][0].numpy(), outputs[-1].numpy()

    def _through_layers(self, kind: str, x: Tensor, edges: dict[str, NewEdges]) -> list[Tensor]:
        count, outputs = len(x), []
        if not count:
            return [torch.empty(0, layer.out_features) for layer in self.layers]
        graph, known = self._small_graph(kind, count, edges)
        fresh = {name: np.arange(count if name == kind else 0, dtype=np.int32) for name in graph.node_sets}

        @cache
        def hop_without(skipped: frozenset[str]) -> tuple[Hop, dict[str, Array]]:
            """And by type, the known nodes that it reads."""
            relations = [
                Neighborhoods.sample(graph, fresh[target], 0, np.uint64(0), name)
                if name in skipped
                else Neighborhoods.of_range(graph, 0, len(fresh[target]), name)
                for name, (_, target) in self.edge_types.items()
            ]
            hop = Hop.join(graph, {name: Frontier(nodes) for name, nodes in fresh.items()}, relations)
            return hop, {name: known[name][hop.sources(name)[len(own) :] - len(own)] for name, own in fresh.items()}

        for at, layer in enumerate(self.layers):
            hop, read = hop_without(frozenset(name for name, counts in self.fanout.items() if counts[at] == 0))
            rows = {name: self._layer_input(at, name, nodes) for name, nodes in read.items()}
            rows[kind] = torch.cat([x, rows[kind]])
            x = layer(Block(hop), rows)[kind] if isinstance(layer, TypedLayer) else layer(Block(hop), rows[kind])
            outputs.append(x)
        return outputs

    def _small_graph(self, kind: str, count: int, edges: dict[str, NewEdges]) -> tuple[Graph, dict[str, Array]]:
        """Of each type, the new nodes come first and then the known ones, which it returns too."""
        known, node_sets, edge_sets = {}, {}, {}
        for name in self.node_types:
            own = [one.sources for edge_type, one in edges.items() if self.edge_types[edge_type][0] == name]
            known[name] = np.unique(np.concatenate([np.empty(0, np.int64), *own]))
            node_sets[name] = NodeSet(len(known[name]) + count * (name == kind))
        for name, one in edges.items():
            source, target = self.edge_types[name]
            sources = (known[source].searchsorted(one.sources) + count * (source == kind)).astype(np.int32)
            degrees, weights = np.bincount(one.owners, minlength=node_sets[target].count), one.weights
            if not isinstance(self.layers[0], TypedLayer):  # GCN reads the neighbours' own degrees.
                if getattr(self.layers[0], "edge_weight", None):  # So each gets one edge, with all of its weight.
                    degrees[count:], weights = 1, np.append(weights, self._degrees(known[kind]).astype(np.float32))
                    sources = np.pad(sources, (0, len(known[kind])))
                else:
                    degrees[count:] = self._degrees(known[kind])
            edge_sets[name] = EdgeSet(np.append(0, np.cumsum(degrees)), sources, {WEIGHT: weights}, source, target)
        return Graph(node_sets, edge_sets), known
