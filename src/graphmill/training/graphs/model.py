"""A finished run on whole graphs: its encoder and what it kept. The test, `predict` and the server all ask this."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

import msgspec
import numpy as np
import torch

from graphmill.ingest.edges import MIRRORED
from graphmill.ingest.encoding import Encodings, store_encodings
from graphmill.ingest.recoding import with_encodings
from graphmill.kernels.cpu.jit import Array
from graphmill.layers.common import set_precision
from graphmill.models.graphs.data import GraphData
from graphmill.models.graphs.encoder import Encoded, GraphEncoder
from graphmill.models.graphs.network import GraphNetwork, NetworkSettings
from graphmill.models.trees import Trees
from graphmill.runtime.run_folder import GRAPHS, RunFolder
from graphmill.sampling.whole_graphs import in_pieces
from graphmill.sources.whole_graphs import DividedGraphs
from graphmill.store import FEATURES, NODE, Graph
from graphmill.store.whole_graphs import EDGES, GRAPH
from graphmill.support.errors import InputError
from graphmill.tasks.targets import Target
from graphmill.training.auto.files import AutoFolder, Search
from graphmill.training.gnn.runs import other_schema

INPUTS = "inputs"  # in the run's model
KINDS = NODE, EDGES, GRAPH  # in the order of `GraphInputs.widths`
_PIECE_FLOATS = 1 << 23


class GraphInputs(msgspec.Struct):
    """What the run reads of a graph."""

    widths: tuple[int, int, int]  # of the features of the nodes, the edges and the graphs
    directed: bool
    cycles: bool


class GraphsFolder(AutoFolder):
    task = GRAPHS


def graphs_in_pieces(whole: DividedGraphs, graphs: Array, inputs: GraphInputs) -> list[Array]:
    """As many as the ranks work on at a time."""
    nodes = _PIECE_FLOATS // (128 + inputs.widths[0] + 4 * inputs.widths[1])
    return in_pieces(graphs, whole.sizes, nodes * whole.ranks.size)


def data_in_pieces(whole: DividedGraphs, graphs: Array, inputs: GraphInputs) -> Iterator[GraphData]:
    """This rank's own of each piece."""
    return (GraphData.of(whole, whole.own(some)) for some in graphs_in_pieces(whole, graphs, inputs))


class GraphsModel:
    without_network: str | None = None  # what to say of that, if not what a run does

    def __init__(self, folder: GraphsFolder, search: Search, model: dict[str, Any]) -> None:
        """`model` is the record's. What was kept and the best network are read now, and baselines when asked for."""
        self.folder, self.search, self.target = folder, search, Target.described(model)
        self.inputs, self.encodings = msgspec.convert(model[INPUTS], GraphInputs), Encodings.of(model)
        self.encoder = GraphEncoder(self.inputs.directed, self.inputs.cycles, folder.read_model())
        self.member = cache(self._read)
        assert search.blend
        self.blend = search.blend
        for name in filter(None, [*self.blend.weights, search.best_network]):
            self.member(name)

    @property
    def best_network(self) -> GraphNetwork:
        if self.search.best_network is None and self.without_network:
            raise InputError(self.without_network)
        self.search.best_network or self.folder.best_network()  # It says that there is none.
        network: GraphNetwork = self.member(self.search.best_network)
        return network

    def as_trained(self, graph: Graph) -> Graph:
        """With its features in the run's encoding, and without those that the run does not read."""
        inputs, ours, theirs = self.inputs, self.encodings, store_encodings(graph)
        if inputs.directed and EDGES in graph._report.get(MIRRORED, ()):
            raise other_schema(self.folder, graph, "was imported with --undirected", "directed edges")
        graph = with_encodings(graph, ours)
        sets: list[dict[str, Any]] = [dict(graph.node_sets), dict(graph.edge_sets)]
        for kind, width in zip(KINDS, inputs.widths, strict=True):
            own, what = sets[kind == EDGES], "edge" if kind == EDGES else kind
            table, named = own[kind].columns.get(FEATURES), [kind in one.nodes | one.edges for one in (ours, theirs)]
            found = 0 if table is None else int(np.prod(table.shape[1:]))
            if width and found != width:
                raise other_schema(self.folder, graph, f"has {found} features for each {what}", str(width))
            if width and named[0] != named[1]:
                origins = "an array", "a table's columns"
                raise other_schema(
                    self.folder, graph, f"has the {what}s' features from {origins[named[1]]}", origins[named[0]]
                )
            if not width:
                own[kind] = replace(
                    own[kind], columns={key: one for key, one in own[kind].columns.items() if key != FEATURES}
                )
        return replace(graph, node_sets=sets[0], edge_sets=sets[1])

    def logits(self, data: GraphData) -> Array:
        return self.blend.logits(self.member_logits([data], self.blend.weights), self.target)

    def member_logits(self, pieces: Iterable[GraphData], names: Iterable[str]) -> dict[str, Array]:
        found: dict[str, list[Array]] = {name: [] for name in names}
        for encoded in map(self.encoder.encode, pieces):
            for name, own in found.items():
                own.append(self._logits(self.member(name), encoded))
        return {name: np.concatenate(own) for name, own in found.items()}

    def members_on(self, whole: DividedGraphs, graphs: Array, names: Iterable[str]) -> dict[str, Array]:
        """`member_logits` for a store's graphs, which the ranks divide."""
        own = self.member_logits(data_in_pieces(whole, graphs, self.inputs), names)
        return {name: whole.rows_of_all(graphs, logits) for name, logits in own.items()}

    def embeddings(self, data: GraphData) -> Array:
        return self.best_network.infer(self.encoder.encode(data), embeddings=True)

    def _logits(self, member: GraphNetwork | Trees | None, graphs: Encoded) -> Array:
        if member is None:
            return np.tile(np.array(self.search.constant, np.float32), (graphs.union.graphs, 1))
        return member.logits(graphs.table) if isinstance(member, Trees) else member.infer(graphs)

    def _read(self, name: str) -> Any:
        kind, place = self.search.trial(name).kind, self.folder.final(self.search, name)
        if kind != "network":
            return Trees.load(place) if kind == "trees" else None
        record, weights = RunFolder(place).read_record(), RunFolder(place).read_model()
        features, context = (self.encoder.state[f"{part}_scale"].shape[1] for part in ("x", "context"))
        with torch.random.fork_rng([]):
            network = GraphNetwork(
                msgspec.convert(record.settings, NetworkSettings), features, context, self.target.classes
            )
        network.load_state_dict({key: torch.tensor(array) for key, array in weights.items()})
        set_precision(network, record.precision)
        return network.eval()
