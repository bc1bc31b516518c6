"""An encoder, which embeds the nodes of any graph, under a head for nodes, edges or links."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from copy import copy
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphmill.inference.base import Engine, InferenceOptions, OutputChunk, Precomputed, in_memory
from graphmill.inference.batches import BatchEngine
from graphmill.inference.exact import exact_inference
from graphmill.inference.scratch import collect
from graphmill.kernels.cpu.jit import Array
from graphmill.layers import ops
from graphmill.layers.stack import evaluating
from graphmill.models.base import NodeOutputs
from graphmill.models.gnn.base import NeuralModel
from graphmill.models.gnn.edge_pooling import POOLED
from graphmill.models.gnn.heads import LinkHead, take_rows
from graphmill.models.gnn.inputs import BORROWED, NodeInput
from graphmill.models.gnn.known_labels import LabelIndex
from graphmill.models.gnn.network import Network
from graphmill.models.gnn.pair_head import PairSignals
from graphmill.models.spec import ModelSpec
from graphmill.ranking.decoder import Decoder
from graphmill.ranking.dot_product import DotProduct
from graphmill.ranking.reranking import Reranked
from graphmill.ranking.sharded import ShardedDotProduct
from graphmill.runtime.ranks import Ranks
from graphmill.sampling import Batch, Batches, Block
from graphmill.sampling.block import to_tensor
from graphmill.sampling.edge_columns import plain_times
from graphmill.sampling.neighborhoods import Frontier, Hop
from graphmill.sampling.rows import Table
from graphmill.sampling.shards import held_count, held_nodes, shard_of
from graphmill.settings.gnn import MODEL_NAMES, GnnSettings
from graphmill.sources.base import GraphSource, SnapshotSource, Stage
from graphmill.sources.edge_rows import is_row_type
from graphmill.sources.examples import KnownLabels
from graphmill.sources.message_graph import featured_graph, latest_seen
from graphmill.sources.partition import INPUTS, InputRequest
from graphmill.sources.requests import at_holders, rows_at
from graphmill.sources.sharding import Listing, ShardedArray, anywhere, by_node, own_rows, ranks_of, total
from graphmill.sources.store import features_of
from graphmill.sources.times import end_of_time, period_of
from graphmill.store import FEATURES, Graph
from graphmill.store.tensors import pieces, row_ranges
from graphmill.support.errors import InputError
from graphmill.tasks.examples.as_of import fixed_time
from graphmill.tasks.examples.base import OWN_ROWS, ExampleQuery
from graphmill.tasks.examples.edges import EdgeExamples
from graphmill.tasks.examples.visibility import Visibility

TABLE_NAME = re.compile(r"inputs\.\d+\.rows")  # of an embedding table, among the weights

_PIECE_EDGES = 1 << 14


class EncoderModel(NeuralModel):
    module: Network
    labels: LabelIndex | None = None  # those that it reads, if its spec has a `labelled` type
    exchanges_in_layers = False  # On a divided graph, `outputs` is itself a collective.
    channel: Ranks | None = None  # on which it is, since gradients travel meanwhile

    def __init__(self, spec: ModelSpec, settings: GnnSettings, held: Mapping[str, int] | None = None) -> None:
        super().__init__(spec, settings)
        self.module = Network(spec, settings, held)
        self.learned = {name: one for name, one in self.module.named_inputs() if one.learns}

    def named_tables(self) -> dict[str, NodeInput]:
        """`learned`, by the names of their rows among the weights."""
        return {f"inputs.{at}.rows": one for at, (_, one) in enumerate(self.module.named_inputs()) if one.learns}

    def initialize(self, source: SnapshotSource, visible: Visibility) -> None:
        """Before the first step: fit the scaling on what training may see, and draw the tables' rows."""
        graph, table = source.graph, None
        for number, (name, one) in enumerate(self.module.named_inputs()):
            if one.features and (table := source.features(name)):
                one.scaler.fit(table, visible.node_rows(graph, name))
            if one.encoder:
                scaled = one.scaler.scaled_table(table.local) if one.features and table else None
                until = visible.until
                one.encoder.fit(graph, scaled, visible.node_rows(graph, name), period_of(graph, until), until)
            one.start_rows(self.settings.seed, number, Listing.of_nodes(graph, name).positions)
            if one.learns and one.features and self.spec.head == "link":  # A row that cannot be learned is just noise.
                one.rows.numpy()[_without_edges(graph, name)] = 0
        if self.spec.pooled:
            featured = featured_graph(graph)
            self.module.pooling.fit(featured, {name: visible.edge_rows(featured, name) for name in self.spec.pooled})

    def read_labels(self, graph: Graph, labels: KnownLabels | None) -> None:
        """From now on. `graph` carries the messages."""
        if self.spec.labelled:
            rows, timed = np.empty(0, np.int64), self.spec.timed_labels
            if labels is None or (labels.known_at is not None) != timed:
                labels = KnownLabels(rows, np.empty((0, self.spec.outputs), np.float32), np.empty(0) if timed else None)
            ends = self.spec.edges[self.spec.subject] if self.spec.head == "edge" else ()
            self.labels = LabelIndex(labels, graph, self.spec.labelled, ends)

    def by_fold(self, rows: Array) -> Iterator[tuple[Array, EncoderModel]]:
        """Positions in the subject's `rows`, each with this model as it is without their own labels."""
        for positions, labels in self.labels.folds(rows) if self.labels else [(np.arange(len(rows)), None)]:
            model = copy(self)
            model.labels = labels
            yield positions, model

    # Training.

    def stages(self, source: GraphSource) -> dict[str, Stage]:
        stages = super().stages(source)
        if self.spec.pooled:
            fetch = stages["fetch"]
            pool = self.module.pooling.stage(featured_graph(source.graph), exclude=source.sampling.exclude)

            def fetch_and_pool(batch: Batch) -> None:
                fetch(batch)
                pool(batch)

            stages["fetch"] = fetch_and_pool
        if source.is_collective:
            stages["fetch:borrowed"] = partial(self.borrow, source.graph)
        elif self.settings.is_full_batch:
            stages["sample"] = _whole_graph_stage(source.graph, self.settings.layers)
        if self.settings.encode_columns:
            stages["fetch:context"] = partial(self._add_context, source.graph)
        return stages

    def borrow(self, graph: Graph, batch: Batch) -> None:
        inputs = dict(self.module.named_inputs())
        batch[BORROWED] = {kind: inputs[kind].borrow(graph, request) for kind, request in batch[INPUTS].items()}

    def fetch_inputs(self, source: GraphSource, nodes: Mapping[str, Array], batch: Batch) -> None:
        """For a model that samples no blocks, on a divided graph: the inputs of these distinct nodes."""
        batch[INPUTS] = {kind: InputRequest.of(source, kind, some.astype(np.int32)) for kind, some in nodes.items()}
        tables = {kind: features_of(source.graph, kind) for kind in nodes if self.spec.nodes[kind].features}
        batch[FEATURES] = {kind: batch[INPUTS][kind].request.rows(table) for kind, table in tables.items()}
        self.borrow(source.graph, batch)

    def _add_context(self, graph: Graph, batch: Batch) -> None:
        hop, pooled, hidden = batch.blocks[0].hop, batch.data.get(POOLED, {}), batch.data.get(OWN_ROWS)
        batch[POOLED] = {
            kind: self._context(graph, kind, numbering.rows, hop.moments, pooled.get(kind), hidden, held=False)
            for kind, numbering in hop.numberings.items()
        }

    def _context(
        self,
        graph: Graph,
        kind: str,
        rows: Frontier,
        moments: Array | None,
        pooled: Array | None,
        hidden: Array | None = None,
        held: bool = True,
    ) -> Array:
        """All that an encoder reads beside the features: [context | pooled edge features | known labels].

        Unless this rank is known to have `held` all the nodes, it is a collective.
        """
        encoder = dict(self.module.named_inputs())[kind].encoder
        assert encoder
        if moments is None and (time := fixed_time(graph, self.settings.as_of)) is not None:
            rows, moments = Frontier(rows.nodes, np.zeros(len(rows.nodes), np.int32)), plain_times(np.array([time]))
        own = partial(encoder.context, graph)
        parts = [
            own(rows, moments) if held else at_holders(graph, kind, rows, moments, own),
            *([] if pooled is None else [pooled]),
        ]
        if self.labels:
            cutoffs = latest_seen(rows, moments, self.settings.is_strict)
            parts += self.labels.columns(kind, rows.nodes, cutoffs, encoder.span, hidden)
        return np.hstack(parts) if len(parts) > 1 else parts[0]

    def embed(self, batch: Batch) -> dict[str, Tensor]:
        network, more = self.module, (batch.data.get(name, {}) for name in (POOLED, BORROWED))
        x = network.input_rows(batch.blocks[0], batch[FEATURES], *more)
        assert network.body is not None
        if network.is_typed:
            h = self.through(network.body, batch, x)
        else:
            h = {kind: self.through(network.body, batch, rows) for kind, rows in x.items()}
        if self.settings.model not in MODEL_NAMES:
            self._check_embeddings(h, batch)
        if self.settings.is_full_batch and BORROWED not in batch:
            return {self.spec.subject: take_rows(h[self.spec.subject], batch.seeds)}
        return dict(h)

    def _check_embeddings(self, h: Any, batch: Batch) -> None:
        """Those of a user's module. The heads' kernels check no address, so another shape could crash them."""
        for kind, nodes in batch.blocks[-1].hop.targets.items():
            rows, shape = h.get(kind) if isinstance(h, Mapping) else h, [len(nodes), self.settings.hidden]
            found = f"{rows.dtype} {list(rows.shape)}" if isinstance(rows, Tensor) else type(rows).__name__
            if len(nodes) and not (isinstance(h, Mapping) and found == f"{torch.float32} {shape}"):
                by_type = f", in a dict under {kind!r}" * self.module.is_typed
                raise InputError(
                    f"--model {self.settings.model}: returned {found}. Return {torch.float32} {shape}{by_type}: "
                    "out_features numbers for each output node of the last block."
                )

    def outputs(self, batch: Batch) -> Any:
        return self.module.head.outputs(self.embed(batch), batch)

    def after_step(self, ranks: Ranks) -> None:
        for one in self.learned.values():
            one.update(self.settings.embedding_lr, ranks)

    def optimizer_state(self) -> dict[str, Any]:
        return {f"accumulators.{number}": one.accumulators for number, one in enumerate(self.learned.values())}

    def types_read_on_host(self) -> list[str]:
        return [name for name, one in self.module.named_inputs() if not one.is_plain]

    def retained_bytes(self, source: GraphSource) -> int:
        return 0 if source.is_collective else 4 * self.settings.hidden * source.graph.num_nodes

    # Inference.

    def input_tables(self, source: SnapshotSource) -> dict[str, Table]:
        """What the first layer reads of every node that this rank holds, after all that has happened."""
        graph, pooling, tables = source.graph, self.module.pooling, {}
        now = plain_times(np.array([end_of_time(graph)])) if self.settings.temporal else None

        def pooled(kind: str, held: Array) -> Array:
            rows = Frontier(held_nodes(graph, kind, held), None if now is None else np.zeros(len(held), np.int32))
            own = pooling.rows(featured_graph(graph), kind, rows, now, {}) if pooling.width(kind) else None
            return self._context(graph, kind, rows, now, own) if self.settings.encode_columns else np.asarray(own)

        with evaluating(self.module):
            for name, one in self.module.named_inputs():
                features = source.features(name) if one.features else None
                own = partial(pooled, name) if pooling.width(name) or one.encoder else None
                tables[name] = one.whole(graph, features.local if features else None, own)
        return tables

    def engine(self, source: GraphSource, options: InferenceOptions) -> Engine:
        """For the embeddings: over all neighbours, unless the sampler is part of the model."""
        network, width = self.module, self.settings.hidden
        if self.settings.infers_on_samples or not isinstance(source, SnapshotSource):
            return BatchEngine(source, options, network, self.embed, width, self.stage_list)
        tables: dict[str, Any] = self.input_tables(source)
        if network.body is None:
            return Precomputed(
                source, options, {kind: by_node(source.graph, kind, own) for kind, own in tables.items()}
            )
        shape: dict[str, Any] = {"layers": self.settings.layers, "width": width, "typed": network.is_typed}
        return exact_inference(network.body, source.with_features(tables), options, **shape)

    def predict(self, source: GraphSource, query: ExampleQuery, options: InferenceOptions) -> dict[str, Array]:
        examples, rows, reduce = query
        if isinstance(examples, EdgeExamples):  # Held-out examples are not among the labels that it reads.
            embeddings = None if self.settings.temporal else self.engine(source, options).tables()
            return {
                name: reduce(self.edge_logits(source, examples, some, embeddings), some) for name, some in rows.items()
            }
        engine = self.engine(source, options)
        return engine.at(self.spec.subject, rows, lambda h, nodes: reduce(self.node_logits(h), nodes))

    def chunks(self, source: GraphSource, options: InferenceOptions, embeddings: bool = False) -> Iterator[OutputChunk]:
        for chunk in self._engine_for_all(source, options).chunks(self.spec.subject):
            yield replace(chunk, logits=self.node_logits(chunk.logits), embeddings=chunk.logits if embeddings else None)

    def infer(self, source: GraphSource, options: InferenceOptions) -> NodeOutputs:
        tables = self._engine_for_all(source, options).tables()
        return self.with_logits(source, {kind: rows for kind, rows in tables.items() if not is_row_type(kind)})

    def _engine_for_all(self, source: GraphSource, options: InferenceOptions) -> Engine:
        """Where a node's label is input, its embedding is the one that it has without that."""
        engine, kind = self.engine(source, options), self.spec.subject
        if not self.labels or self.spec.timed_labels or self.spec.head != "node":
            return engine
        tables, nodes = engine.tables(), np.unique(self.labels.labels.rows)
        own = in_memory(tables[kind])
        for positions, model in self.by_fold(nodes):
            own[nodes[positions]] = model.engine(source, options).at(kind, {"": nodes[positions]}, lambda h, _: h)[""]
        return Precomputed(source, options, tables | {kind: own})

    def with_logits(self, source: GraphSource, embeddings: dict[str, Array]) -> NodeOutputs:
        finite = all(np.isfinite(piece).all() for rows in embeddings.values() for piece in pieces(own_rows(rows)))
        if total(ranks_of(source.graph), not finite):
            raise InputError(
                f"{source.graph.name}: an embedding is not a finite number. Check the size of its features."
            )
        return NodeOutputs(
            embeddings, self.node_logits(embeddings[self.spec.subject]) if self.spec.head == "node" else None
        )

    def node_logits(self, embeddings: Array) -> Array:
        logits = np.empty((len(embeddings), self.spec.outputs), np.float32)
        with evaluating(self.module.head):
            for rows, piece in zip(row_ranges(embeddings), pieces(embeddings), strict=True):
                logits[rows] = self.module.head(to_tensor(piece), np.empty(0, np.int32)).numpy()
        return logits

    def edge_logits(
        self, source: GraphSource, examples: EdgeExamples, edges: Array, embeddings: dict[str, Array] | None
    ) -> Array:
        """The ranks divide them. Without `embeddings`, each edge's ends are sampled as of its time."""
        if embeddings is None:
            return self.sampled_logits(source, examples.batches(edges, source.sampling.batch_size), len(edges))
        out, ranks = np.zeros((len(edges), self.spec.outputs), np.float32), source.ranks
        for start in range(0, len(edges), _PIECE_EDGES * ranks.size):
            some = edges[start : start + _PIECE_EDGES * ranks.size]
            pairs, own = examples.pairs.take(some), ranks.local_slice(len(some))
            ends = zip(self.spec.edges[self.spec.subject], (pairs.sources[own], pairs.targets[own]), strict=True)
            sources, targets = (rows_at(source.graph, kind, embeddings[kind], nodes) for kind, nodes in ends)
            features = None if examples.features is None else examples.features[some][own]
            out[start:][own] = self.pair_logits(sources, targets, features)
        ranks.all_reduce(out)
        return out

    def sampled_logits(self, source: GraphSource, seeds: Batches, count: int) -> Array:
        with evaluating(self.module):
            logits = source.map(lambda batch: self.outputs(batch).numpy(), seeds, count, self.stage_list)
        return logits.reshape(count, self.spec.outputs)

    def pair_logits(self, sources: Array, targets: Array, features: Array | None) -> Array:
        """Of edges between nodes with these embeddings."""
        rows = (None if some is None else torch.from_numpy(some) for some in (sources, targets, features))
        with evaluating(self.module.head):
            return np.asarray(self.module.head(*rows, np.zeros(len(sources), np.int32)).numpy())

    def decoder(self, source: GraphSource, options: InferenceOptions) -> Decoder:
        return self.link_decoder(self.engine(source, options).tables(), source.graph)

    def link_decoder(self, embeddings: dict[str, Array], graph: Graph) -> Decoder:
        """Its scores are logits. `graph` carried the messages."""
        retriever, head = self.retriever(embeddings, graph), self.module.pair
        if head is None or not head.is_fitted:
            return retriever
        return Reranked(retriever, partial(head.scores, PairSignals(retriever, graph, self.spec.subject)))

    def retriever(self, embeddings: dict[str, Array], graph: Graph) -> Decoder:
        ends = self.spec.edges[self.spec.subject]
        sources, targets = (own_rows(embeddings[kind]) for kind in ends)
        if self.spec.directed:
            turned = map(self.link_queries, pieces(sources))
            sources = collect(turned, len(sources), sources.shape[1], not sources.flags.writeable, None)
        if shard := shard_of(graph, ends[1]):
            sharded = (
                ShardedArray(Listing.of_nodes(graph, kind), own)
                for kind, own in zip(ends, (sources, targets), strict=True)
            )
            return ShardedDotProduct(next(sharded), next(sharded), shard, self.link_bias)
        return DotProduct(sources, targets, self.link_bias)

    @torch.no_grad()
    def link_queries(self, embeddings: Array) -> Array:
        return np.array(self.module.head(to_tensor(embeddings)).numpy())

    @property
    def link_bias(self) -> float:
        assert isinstance(self.module.head, LinkHead)
        return self.module.head.bias.item()

    def stage_list(self, source: GraphSource) -> list[Stage]:
        return list(self.stages(source).values())


def _without_edges(graph: Graph, kind: str) -> Array:
    """A mask of the held nodes."""
    heard, hears = np.zeros(graph.node_sets[kind].count, bool), np.zeros(held_count(graph, kind), bool)
    for edges in graph.edge_sets.values():
        if edges.target_type == kind:
            hears |= np.diff(edges.offsets) > 0
        if edges.source_type == kind:
            heard[edges.sources] = True
    return np.asarray(~(hears | anywhere(ranks_of(graph), heard)[held_nodes(graph, kind, np.arange(len(hears)))]))


def _whole_graph_stage(graph: Graph, layers: int) -> Stage:
    block = Block(Hop.of_whole(graph))
    for hoods in block.hop.relations.values():
        ops.keep_transpose(hoods.offsets, hoods.positions, len(hoods.sources))

    def give(batch: Batch) -> None:
        batch.blocks = [block] * layers

    return give
