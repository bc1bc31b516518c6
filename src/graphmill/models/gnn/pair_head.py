"""A decoder that sees the pair, as in NCN and BUDDY: what joins two nodes cannot be read from their embeddings."""

import numpy as np
import torch
from torch import Tensor, nn

from graphmill.kernels.cpu.activation import Activation
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.pairs.paths import PATH_SIGNALS, path_signals
from graphmill.layers import ops
from graphmill.models.gnn.heads import Dense
from graphmill.ranking.decoder import Decoder
from graphmill.sources.edge_lists import EdgePairs
from graphmill.sources.histories import histories
from graphmill.store import Graph

_SIGNALS, _HIDDEN = 3 + PATH_SIGNALS, 32
_PATH_UNITS = np.array([1, 0.01, 1, 0.01, 0.001, 1, 0.01, 0.001], np.float32)  # Far below these, a signal is as none.
_LEAST_SPREAD = 1.0  # A signal that hardly varied must not be magnified, since the graph will grow.
_PIECE_PAIRS = 1 << 18


class PairSignals:
    """float32 [pairs, signals]: the retriever's logit, and the logs of both degrees and of `path_signals`."""

    def __init__(self, retriever: Decoder, graph: Graph, name: str) -> None:
        """Between nodes of one type, a path takes links in either direction."""
        edges, pairs = graph.edge_sets[name], EdgePairs.of(graph, name)
        self._retriever, self._one_type = retriever, edges.source_type == edges.target_type
        if self._one_type and not edges.undirected:
            ends = np.append(pairs.sources, pairs.targets), np.append(pairs.targets, pairs.sources)
            pairs = EdgePairs(*ends, {key: np.tile(column, 2) for key, column in pairs.columns.items()})
        self._forward = histories(graph, name, pairs)[0]
        self._backward = self._forward if self._one_type else histories(graph, name, pairs, turned=True)[0]

    def __call__(self, sources: Array, targets: Array) -> Array:
        out = np.empty((len(sources), _SIGNALS), np.float32)
        out[:, 0] = self._retriever.pair_scores(sources, targets)
        for column, (links, nodes) in enumerate([(self._forward, sources), (self._backward, targets)], 1):
            out[:, column] = np.log1p(links.offsets[nodes + 1] - links.offsets[nodes])
        out[:, 3:] = np.log1p(
            path_signals(self._forward, self._backward, self._one_type, sources, targets) / _PATH_UNITS
        )
        return out


class PairHead(nn.Module):
    """logit = a linear term and a hidden layer, over standardised `PairSignals`.

    It is fitted after the encoder, whose steps leave it alone.
    """

    centre: Tensor
    spread: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.hidden, self.out, self.direct = Dense(_SIGNALS, _HIDDEN), Dense(_HIDDEN, 1), Dense(_SIGNALS, 1)
        self.register_buffer("centre", torch.zeros(_SIGNALS))
        self.register_buffer("spread", torch.zeros(_SIGNALS))
        self.requires_grad_(False)

    @property
    def is_fitted(self) -> bool:
        return bool(self.spread.any())

    def start(self, signals: Array) -> None:
        """As the retriever's logit, and scaled for such signals."""
        self.centre.numpy()[:] = signals.mean(0, dtype=np.float64)
        self.spread.numpy()[:] = signals.std(0, dtype=np.float64).clip(_LEAST_SPREAD)
        self.out.weight.zero_()
        self.direct.weight.zero_()[0], self.direct.bias[0] = self.spread[0], self.centre[0]

    def forward(self, signals: Array) -> Tensor:
        x = torch.from_numpy((signals - self.centre.numpy()) / self.spread.numpy())
        return ops.activate(self.out(self.hidden(x, Activation(True))), None, Activation(), self.direct(x))[:, 0]

    def scores(self, signals: PairSignals, sources: Array, targets: Array) -> Array:
        out = np.empty(len(sources), np.float32)
        for start in range(0, len(out), _PIECE_PAIRS):
            some = slice(start, start + _PIECE_PAIRS)
            out[some] = self.forward(signals(sources[some], targets[some])).numpy()
        return out
