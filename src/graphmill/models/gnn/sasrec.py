"""SASRec (Kang and McAuley, 2018): self-attention over a source's latest links says which comes next."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphmill.kernels.cpu import sparse
from graphmill.kernels.cpu.jit import Array
from graphmill.kernels.cpu.sparse import Csr
from graphmill.layers.recommender_ops import with_length
from graphmill.layers.self_attention import SequenceEncoder
from graphmill.models.gnn.heads import take_rows
from graphmill.models.gnn.recommender import Recommender
from graphmill.sampling import Batch
from graphmill.sources.base import SHARE, GraphSource, SnapshotSource, Stage
from graphmill.sources.histories import histories, spans
from graphmill.sources.requests import rows_at
from graphmill.sources.sharding import ranks_of
from graphmill.store import TIME, Graph
from graphmill.store.edge_types import reverse_name
from graphmill.support.errors import InputError
from graphmill.tasks.histories import RUNS

_SOURCE = "source"  # in a batch
_PIECE_ROWS = 1 << 15  # of sequences, in inference
_FETCHED_ROWS = 1 << 19  # at a time, on a divided graph
_START = -1


class SASRec(Recommender):
    """A source has no row: it is what its links make of it. A link is read, and predicted, as its target's input.

    Within one type, an embedding is [the node as a source | the node as a target].
    """

    def stages(self, source: GraphSource) -> dict[str, Stage]:
        def fetch(batch: Batch) -> None:
            self.fetch_inputs(source, {self.spec.edges[self.spec.subject][1]: _asked(batch)[0]}, batch)

        return {"fetch": fetch} if source.is_collective else {"sample": partial(_give, source)}

    def outputs(self, batch: Batch) -> Any:
        runs, kind = batch[RUNS].take(batch[SHARE]), self.spec.edges[self.spec.subject][1]
        (links, offsets), (nodes, places) = spans(runs.starts, runs.stops), _asked(batch)
        inputs = self.inputs(batch[_SOURCE], kind, nodes) if _SOURCE in batch else self.borrowed_inputs(batch, kind)
        rows = take_rows(self._with_start(inputs), places)
        x, positives, negatives = rows.split([len(links), len(links), runs.negatives.size])
        queries = self._encode(x, offsets, links)
        return self.loss(queries, positives, negatives, offsets[runs.group_offsets()], runs.histories.weights[links])

    def tables(self, source: SnapshotSource) -> dict[str, Array]:
        graph, name = source.graph, self.spec.subject
        if TIME not in graph.edge_sets[name].columns:
            raise InputError(f"{graph.name}: its links have no times, which sasrec needs. Import it again with --time.")
        sources, targets = self.spec.edges[name]
        rows, past = self._with_start(self.inputs(source, targets)).numpy(), histories(graph, name)[0]
        states = self._remote_states(graph, past, rows) if source.is_collective else self._states(past, rows)
        return {sources: np.hstack([states, rows[1:]])} if sources == targets else {sources: states, targets: rows[1:]}

    def link_queries(self, embeddings: Array) -> Array:
        if not self.spec.directed:
            return np.array(embeddings)
        return np.pad(embeddings[:, : self.settings.hidden], ((0, 0), (self.settings.hidden, 0)))

    def new_node_tables(self, source: SnapshotSource) -> dict[str, Array]:
        name, (sources, targets) = self.spec.subject, self.spec.edges[self.spec.subject]
        back = name if source.graph.edge_sets[name].undirected else reverse_name(name, sources, targets)
        return {back: self._with_start(self.inputs(source, targets)).numpy()}

    def embed_new(self, kind: str, x: Tensor, edges: Mapping[str, Csr], tables: Mapping[str, Array]) -> Tensor:
        (sources, targets), ((name, rows),) = self.spec.edges[self.spec.subject], tables.items()
        parts = [torch.from_numpy(self._states(edges[name], rows))] if kind == sources else []
        return torch.cat(parts + ([self.on_sphere(x)] if kind == targets else []), 1)

    def _with_start(self, inputs: Tensor) -> Tensor:
        """Target t has the row t + 1."""
        assert isinstance(self.module.body, SequenceEncoder)
        return self.on_sphere(torch.cat([self.module.body.start, inputs]))

    def _encode(self, x: Tensor, offsets: Array, keys: Array) -> Tensor:
        assert self.module.body is not None
        return self.on_sphere(self.module.body(with_length(x, x.shape[1] ** 0.5), offsets, keys.astype(np.int32)))

    def _states(self, past: Csr, rows: Array) -> Array:
        """What each source's next link is asked with."""
        out, longest = np.empty((past.rows, rows.shape[1]), np.float32), self.settings.fanout[0]
        stops = past.offsets[1:] + 1
        starts = np.maximum(past.offsets[:-1], stops - longest)
        cuts = np.flatnonzero(np.diff(np.cumsum(stops - starts) // _PIECE_ROWS)) + 1
        for sources in np.split(np.arange(past.rows), cuts) if past.rows else ():
            links, offsets = spans(starts[sources], stops[sources])
            x = torch.from_numpy(sparse.gather(rows, _before(past, sources, links, offsets) + 1))
            out[sources] = self._encode(x, offsets, links).numpy()[offsets[1:] - 1]
        return out

    def _remote_states(self, graph: Graph, past: Csr, rows: Array) -> Array:
        """The same where `rows` are those of the held targets. Some sources at a time fetch those that they read."""
        kind, ranks, longest = self.spec.edges[self.spec.subject][1], ranks_of(graph), self.settings.fanout[0]
        pieces, states = int(ranks.all_gather_equal(np.array([past.rows * longest // _FETCHED_ROWS + 1])).max()), []
        for sources in np.array_split(np.arange(past.rows), pieces):
            stops = past.offsets[sources + 1]
            links, offsets = spans(np.maximum(past.offsets[sources], stops - longest), stops)
            nodes, places = np.unique(past.indices[links], return_inverse=True)
            read = np.concatenate([rows[:1], rows_at(graph, kind, rows[1:], nodes)])
            states.append(self._states(Csr(offsets, places.astype(np.int32)), read))
        return np.concatenate(states)


def _asked(batch: Batch) -> tuple[Array, Array]:
    """The distinct targets that this rank's runs read, and for `_with_start` the rows of all: those before each link,
    the links' own and the negatives."""
    runs = batch[RUNS].take(batch[SHARE])
    links, offsets = spans(runs.starts, runs.stops)
    before = _before(runs.histories, runs.sources, links, offsets)
    asked = np.concatenate([before, runs.histories.indices[links], runs.negatives.ravel()])
    nodes, places = np.unique(np.append(_START, asked), return_inverse=True)
    return nodes[1:].astype(np.int32), places[1:]


def _give(source: GraphSource, batch: Batch) -> None:
    batch[_SOURCE] = source


def _before(past: Csr, sources: Array, links: Array, offsets: Array) -> Array:
    """For runs of `links`, the target of the link before each."""
    targets = np.full(len(links), _START, np.int32)
    follows = links > np.repeat(past.offsets[sources], np.diff(offsets))
    targets[follows] = past.indices[links[follows] - 1]
    return targets
