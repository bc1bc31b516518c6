"""The network: an input for each type of node, graph layers, and a task's head."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from msgspec import Struct
from msgspec.structs import replace as replace_fields
from torch import Tensor, nn

from graphmill.inference.device import DeviceInference
from graphmill.inference.distributed import Inference
from graphmill.inference.modules import infer_by_type
from graphmill.inference.scratch import collect, place_results
from graphmill.inference.typed import fits_whole, infer_in_pieces
from graphmill.kernels.cpu.jit import Array
from graphmill.layers.device.offload import offloaded
from graphmill.layers.stack import Stack, TypedStack, evaluating
from graphmill.models.gnn.building import build_layers, check_weight_count, sampling_stage
from graphmill.models.gnn.edge_pooling import POOLED, EdgeKind, EdgePooling
from graphmill.models.gnn.heads import EdgeHead, LinkHead, NodeHead
from graphmill.models.gnn.inputs import NodeInput, NodeKind
from graphmill.runtime.hardware import Hardware
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.run_folder import RunFolder, RunRecord
from graphmill.sampling import Batch, Batches, Block, Rows, batches
from graphmill.sampling.edge_columns import plain_times
from graphmill.sampling.neighborhoods import Frontier
from graphmill.sampling.rows import Table, is_feature_table
from graphmill.sampling.stages import typed_fetch_stage
from graphmill.settings.gnn import Settings
from graphmill.sources.message_graph import featured_graph, times_of_nodes
from graphmill.sources.shard import LocalShard
from graphmill.sources.times import end_of_time
from graphmill.store import FEATURES, Graph
from graphmill.store.arrays import gather_mapped
from graphmill.support.errors import InputError
from graphmill.tasks.examples.visibility import Visibility

BLUEPRINT = "network"  # Its key in a run's model.
_PIECE_FLOATS = 1 << 22


class ModelSpec(Struct):
    """What the graph and the task decide of a network. With the settings, it is enough to build it again."""

    head: Literal["node", "edge", "link"]
    nodes: dict[str, NodeKind]
    edges: dict[str, tuple[str, str]]  # of the graph that carries the messages: source type and target type
    subject: str  # the type of node or edge that is predicted
    outputs: int = 0
    edge_features: int = 0
    directed: bool = False
    pooled: dict[str, EdgeKind] = {}  # the edge types whose features the nodes read
    dated: list[str] = []  # the types of node and edge whose times keep the future out


def features_of(graph: Graph, kind: str) -> Table | None:
    nodes = graph.node_sets[kind]
    table: Any = nodes.columns.get(FEATURES)
    if table is not None and not (is_feature_table(table) and len(table) == nodes.count and table.shape[1]):
        raise InputError(f"{graph.name}: the features of {kind!r} are not a row of float32 a node. Import it again.")
    return table  # type: ignore[no-any-return]


def items_of(batch: Batch) -> Array:
    assert batch.items is not None
    return batch.items.numpy()


class Network(nn.Module):
    """Its weights are those that the seed decides, and PyTorch's generator is left as it was."""

    hardware = Hardware()  # where its graph layers run
    ranks = Ranks()  # They divide `embed_all` and `embed_sampled`, and each gets the whole result.
    run: tuple[RunFolder, RunRecord] | None = None  # where `load_model` found it

    def __init__(self, spec: ModelSpec, settings: Settings, held: int | None = None) -> None:
        """On a partition, `held` is this rank's number of nodes."""
        super().__init__()
        self.spec, self.settings, width = spec, settings, settings.hidden
        walks = settings.model == "node2vec"
        dim = width if walks else settings.embedding_dim
        widest = max(dim, *(kind.features for kind in spec.nodes.values()))
        check_weight_count(settings, widest, width + spec.outputs, len(spec.edges))
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(settings.seed)
            self.pooling = pooling = EdgePooling(spec.pooled, settings.is_strict)
            self.inputs = nn.ModuleList(
                NodeInput(kind, dim if kind.rows else width, held, pooling.width(name))
                for name, kind in spec.nodes.items()
            )
            widths = {name: one.width for name, one in self.named_inputs()}
            self.body = None if walks else build_layers(settings, spec.edges, widths, width)
            self.head: nn.Module
            if spec.head == "node":
                self.head = NodeHead(width, spec.outputs, settings.dropout)
            elif spec.head == "edge":
                self.head = EdgeHead(width, spec.edge_features, spec.outputs, settings.dropout)
            else:
                self.head = LinkHead(width, spec.directed)

    def named_inputs(self) -> Iterator[tuple[str, NodeInput]]:
        return zip(self.spec.nodes, self.inputs, strict=True)  # type: ignore[arg-type]

    def start(self, graph: Graph, visible: Visibility) -> None:
        for number, (name, one) in enumerate(self.named_inputs()):
            if one.features and (table := features_of(graph, name)) is not None:
                one.scaler.fit(table, visible.node_rows(graph, name))
            one.start_rows(self.settings.seed, number)
        if self.spec.pooled:
            featured = featured_graph(graph)
            self.pooling.fit(featured, {name: visible.edge_rows(featured, name) for name in self.spec.pooled})

    def forward(
        self, blocks: Sequence[Block], features: dict[str, Rows], pooled: dict[str, Array] | None = None
    ) -> dict[str, Tensor]:
        """The embeddings of the last block's output nodes, by type."""
        hop, pooled = blocks[0].hop, pooled or {}
        if self.spec.pooled and not pooled:
            raise InputError("this model reads the features of edges. Use gm.predict.")
        x = {name: one(hop.numberings[name], features.get(name), pooled.get(name)) for name, one in self.named_inputs()}
        assert self.body is not None
        body = partial(offloaded, self.body, device=self.hardware.device) if self.hardware.on_gpu else self.body
        if isinstance(self.body, Stack):
            return {name: body(blocks, rows) for name, rows in x.items()}
        return body(blocks, x)  # type: ignore[no-any-return]

    def fetch_stage(self, graph: Graph, *, exclude: bool) -> Callable[[Batch], None]:
        """With `exclude`, the features of the edges between a batch's own pairs are not read."""
        stages = [typed_fetch_stage(graph, [FEATURES])]
        stages += [self.pooling.stage(featured_graph(graph), exclude=exclude)] if self.spec.pooled else []

        def fetch(batch: Batch) -> None:
            for stage in stages:
                stage(batch)

        return fetch

    def sampled(self, seeds: Batches, graph: Graph) -> Batches:
        """For evaluation. Every batch draws as the first, so a node's samples do not depend on its company."""

        def as_first(batch: Batch) -> None:
            batch.step = 0

        # LABOR gives each edge the same chance, but by its source's number, which later nodes may shift.
        settings = self.settings if self.settings.as_of is None else replace_fields(self.settings, sampler="uniform")
        sample = sampling_stage(graph, settings, exclude=False)
        return seeds.map(as_first).map(sample).map(self.fetch_stage(graph, exclude=False))

    def embed(self, batch: Batch) -> dict[str, Tensor]:
        return self.forward(batch.blocks, batch[FEATURES], batch.data.get(POOLED))

    def first_rows(self, graph: Graph) -> dict[str, Table]:
        """What the first layer reads of every node, after all that has happened."""
        now = plain_times(np.array([end_of_time(graph)])) if self.settings.temporal else None

        def pooled(kind: str, nodes: Array) -> Array:
            rows = Frontier(nodes, None if now is None else np.zeros(len(nodes), np.int32))
            return self.pooling.rows(featured_graph(graph), kind, rows, now, {})

        return {
            name: one.whole(
                graph,
                features_of(graph, name) if one.features else None,
                partial(pooled, name) if self.pooling.width(name) else None,
            )
            for name, one in self.named_inputs()
        }

    def embed_all(self, graph: Graph, memory: int | None = None, scratch: Path | None = None) -> dict[str, Array]:
        """[nodes, hidden] by type: over all neighbours, unless the sampler is part of the model.

        Under `memory` they may be read-only maps, which `gather_mapped` reads.
        """
        spills, memory = place_results(memory, 4 * self.settings.hidden * graph.num_nodes * self.ranks.local_size)
        if self.settings.infers_on_samples:
            return {name: self._all_sampled(graph, name, spills, scratch) for name in graph.node_sets}
        with evaluating(self):
            tables = self.first_rows(graph)
            if self.body is None:
                return tables  # type: ignore[return-value]
            if isinstance(self.body, Stack):
                ((name, table),) = tables.items()
                view = Graph({name: replace(graph.nodes, columns={FEATURES: table})}, graph.edge_sets, graph.path)
                return {name: self._through_stack(self.body, view, memory, scratch, spills)}
            assert isinstance(self.body, TypedStack)
            room = memory and memory // self.ranks.local_size
            on_disk = spills or bool(room and not fits_whole(self.body, graph, tables, room))
            if not on_disk and self.ranks.size == 1:
                return {name: rows.numpy() for name, rows in infer_by_type(self.body, graph, tables).items()}
            outputs = infer_in_pieces(self.body, graph, tables, room, scratch, self.ranks, on_disk)
            if self.spec.head == "node" or spills or not on_disk:
                return outputs
            return {name: gather_mapped(rows, np.arange(len(rows))) for name, rows in outputs.items()}

    def embed_sampled(self, graph: Graph, kind: str, nodes: Array) -> Array:
        """In a temporal model, examples see what came before their times, and other nodes all that has happened."""
        settings, times = self.settings, times_of_nodes(graph, kind, nodes)
        if settings.temporal and times is None:
            times = np.full(len(nodes), end_of_time(graph))
        size = settings.test_batch_size or settings.batch_size
        own = self.ranks.local_slice(len(nodes))
        seeds = batches(
            nodes[own], size, seed=settings.seed, node_type=kind, times=None if times is None else times[own]
        )
        out = np.empty((len(nodes), settings.hidden), np.float32)
        with evaluating(self):
            for batch in self.sampled(seeds, graph).epoch(0):
                out[own][items_of(batch)] = self.embed(batch)[kind].numpy()
        self.ranks.all_gather_slices(out, own)
        return out

    def _all_sampled(self, graph: Graph, kind: str, on_disk: bool, scratch: Path | None) -> Array:
        count, width = graph.node_sets[kind].count, self.settings.hidden
        step = max(1, _PIECE_FLOATS // width)
        parts = (self.embed_sampled(graph, kind, np.arange(at, min(at + step, count))) for at in range(0, count, step))
        return collect(parts, count, width, on_disk, scratch)

    def _through_stack(
        self, body: Stack, graph: Graph, memory: int | None, scratch: Path | None, on_disk: bool
    ) -> Array:
        on_gpu = self.hardware.on_gpu and memory is None
        inference = (
            DeviceInference(graph, body, self.hardware)
            if on_gpu
            else Inference(LocalShard.of_whole(graph, self.ranks), body)
        )
        if on_disk and self.ranks.size == 1:
            parts = (chunk.logits for chunk in inference.own_chunks(memory, scratch))
            return collect(parts, graph.nodes.count, self.settings.hidden, True, scratch)
        out, nodes = np.empty((graph.nodes.count, self.settings.hidden), np.float32), inference.shard.nodes
        own = slice(int(nodes[0]), int(nodes[-1]) + 1) if len(nodes) else slice(0, 0)
        for chunk in inference.own_chunks(memory, scratch):
            out[own][chunk.start : chunk.stop] = chunk.logits
        inference.ranks.all_gather_slices(out, own)
        return out
