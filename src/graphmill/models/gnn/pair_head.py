"""A decoder that sees the pair, as in NCN and BUDDY: what joins two nodes cannot be read from their embeddings."""

import numpy as np
import torch
from torch import Tensor, nn

from graphmill.kernels.cpu.activation import Activation
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.pairs.paths import PATH_SIGNALS, REACH, path_signals
from graphmill.kernels.cpu.sparse import Csr
from graphmill.layers import ops
from graphmill.models.gnn.heads import Dense
from graphmill.ranking.decoder import Decoder
from graphmill.sampling.shards import NodeShard
from graphmill.sources.edge_lists import EdgePairs
from graphmill.sources.histories import histories, offsets_of, spans
from graphmill.sources.sharding import by_node, routed
from graphmill.store import Graph

_SIGNALS, _HIDDEN = 3 + PATH_SIGNALS, 32
_PATH_UNITS = np.array([1, 0.01, 1, 0.01, 0.001, 1, 0.01, 0.001], np.float32)  # Far below these, a signal is as none.
_LEAST_SPREAD = 1.0  # A signal that hardly varied must not be magnified, since the graph will grow.
_PIECE_PAIRS = 1 << 18


class PairSignals:
    """float32 [pairs, signals]: the retriever's logit, and the logs of both degrees and of `path_signals`.

    On a divided graph all ranks ask alike. A source's rank counts its paths, and fetches the links that they take.
    """

    def __init__(self, retriever: Decoder, graph: Graph, name: str) -> None:
        """Between nodes of one type, a path takes links in either direction."""
        edges, pairs = graph.edge_sets[name], EdgePairs.of(graph, name)
        self._retriever, self._one_type, self._shards = retriever, edges.source_type == edges.target_type, pairs.shards
        if self._one_type and not edges.undirected:
            pairs = EdgePairs.joined([pairs, pairs.turned()])
        self._forward = histories(graph, name, pairs)[0]
        self._backward = self._forward if self._one_type else histories(graph, name, pairs, turned=True)[0]
        out, into = np.diff(self._forward.offsets), np.diff(self._backward.offsets)
        self._degrees = by_node(graph, edges.source_type, out)[:], by_node(graph, edges.target_type, into)[:]
        if self._shards:
            (sizes := np.zeros_like(self._degrees[0]))[self._shards[0].nodes] = out
            self._forward = Csr(offsets_of(sizes), self._forward.indices)

    def __call__(self, sources: Array, targets: Array) -> Array:
        out = np.empty((len(sources), _SIGNALS), np.float32)
        out[:, 0] = self._retriever.pair_scores(sources, targets)
        out[:, 1], out[:, 2] = np.log1p(self._degrees[0][sources]), np.log1p(self._degrees[1][targets])
        own = np.flatnonzero(self._shards[0].holds(sources)) if self._shards else slice(None)
        backward = self._fetched(self._shards[1], sources[own], targets[own]) if self._shards else self._backward
        paths = path_signals(self._forward, backward, self._one_type, sources[own], targets[own], self._degrees)
        out[own, 3:] = np.log1p(paths / _PATH_UNITS)
        if self._shards and isinstance(own, np.ndarray):
            self._shards[0].ranks.all_gather_rows(out, own)
        return out

    def _fetched(self, shard: NodeShard, sources: Array, targets: Array) -> Csr:
        """Those of the targets' links that the paths of these pairs read."""
        ranks, wanted = shard.ranks, np.union1d(_latest(self._forward, np.unique(sources))[0], targets).astype(np.int32)
        me = np.full(len(wanted), ranks.rank, np.int32)
        askers, asked = routed(ranks, lambda piece: shard.holder(wanted[piece]), [me, wanted])
        links, sizes = _latest(self._backward, shard.rows_of(asked))
        nodes, links = routed(ranks, askers.repeat(sizes).__getitem__, [asked.repeat(sizes), links])
        return Csr(offsets_of(np.bincount(nodes, minlength=shard.count)), links[np.argsort(nodes, kind="stable")])


def _latest(links: Csr, rows: Array) -> tuple[Array, Array]:
    """Those that a path may take, and how many each row has."""
    ends = links.offsets[rows + 1]
    places, offsets = spans(np.maximum(links.offsets[rows], ends - REACH), ends)
    return links.indices[places], np.diff(offsets)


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
