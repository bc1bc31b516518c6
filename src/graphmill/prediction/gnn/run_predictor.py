"""A run of `gnn train` with its graph."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from graphmill.inference.base import CHUNK_NODES, InferenceOptions, OutputChunk
from graphmill.inference.layerwise import room_for_layers
from graphmill.inference.local import reach_is_small
from graphmill.ingest.encoding import Encodings
from graphmill.kernels.cpu.jit import Array
from graphmill.layers.common import FusedLayer
from graphmill.models.base import Model, NodeOutputs
from graphmill.models.gnn.edge_pooling import encoding_of_edges
from graphmill.models.gnn.encoder_model import EncoderModel
from graphmill.models.gnn.network import Network
from graphmill.models.gnn.recommender import Recommender
from graphmill.models.gnn.stack_model import StackModel
from graphmill.prediction.base import run_version
from graphmill.prediction.gnn.base import FeatureSpec, GraphPredictor
from graphmill.prediction.gnn.inductive import InductiveInference
from graphmill.prediction.gnn.layer_cache import LayerCache, stack_of
from graphmill.prediction.gnn.recommender_inference import RecommenderInference
from graphmill.prediction.id_tables import StoredTable
from graphmill.ranking.decoder import Decoder
from graphmill.ranking.lists import CandidateLists
from graphmill.ranking.sharded import sweep_together
from graphmill.runtime.hardware import Hardware
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.run_folder import RunFolder, RunRecord
from graphmill.sampling.checks import end_types
from graphmill.settings.gnn import check_top_k
from graphmill.sources.base import Sampling, SnapshotSource
from graphmill.sources.examples import Subject
from graphmill.sources.ids import IdIndex, ids_of, subject_ids
from graphmill.sources.opening import MemoryLimit, open_source
from graphmill.store import Graph
from graphmill.store.arrays import gather_mapped
from graphmill.store.columns import names_to_arrow
from graphmill.support.errors import InputError
from graphmill.support.memory import as_bytes, machine_memory
from graphmill.tasks.examples.edges import EdgeExamples
from graphmill.tasks.examples.links import LinkExamples
from graphmill.tasks.examples.nodes import node_messages
from graphmill.tasks.links import LOGIT, SCORE
from graphmill.tasks.targets import Target, sigmoid
from graphmill.training.gnn.runs import (
    as_trained,
    check_dated,
    fit_to_source,
    network_of,
    open_for_prediction,
    read_gnn_record,
    restore_model,
    restore_on_ranks,
    with_as_of,
)

_MOST_LOCAL_QUESTIONS = 8  # Whoever asks more will go on asking, and is served best from a table.
_COPIES_OF_A_ROW = 8

log = logging.getLogger("graphmill")


class RunPredictor(GraphPredictor):
    """The first few questions about a few ids compute only their neighbourhoods. Any other computes every node's
    embedding, and the rest read those. `chunks` keeps nothing.

    Several `ranks` ask it the same questions, each from one thread, and divide the work.
    """

    scratch: Path | None = None  # for what does not fit in `memory`
    hardware = Hardware()

    def __init__(
        self, folder: RunFolder, record: RunRecord, model: Model, graph: Graph, ranks: Ranks, memory: int | None
    ) -> None:
        self.folder, self.record, self.model, self.graph, self.ranks, self.memory = (
            folder,
            record,
            model,
            graph,
            ranks,
            memory,
        )
        self.task, self.settings, spec = record.task, model.settings, model.spec
        self._lock, self._indexes = threading.RLock(), dict[str, IdIndex]()
        self._outputs: NodeOutputs | None = None
        self._inductive: InductiveInference | None = None
        self._local_questions = 0
        self.node_type = model.node_type(graph)
        self.target_type = spec.edges[spec.subject][1] if spec.head in ("edge", "link") else self.node_type
        if record.status != "finished":
            log.warning(f"{folder.path}: is unfinished, so these predictions are from its best model so far")
        check_dated(model, graph, folder)
        is_own = graph.digest == record.store.digest
        # On another store its learned rows are about to be numbered anew.
        self._as_read = model.weights() if isinstance(model, EncoderModel) and not is_own and ranks.size == 1 else None
        fit_to_source(model, self.source, folder, is_own)

    @classmethod
    def open(
        cls,
        run: str | Path,
        store: str | Path | None = None,
        *,
        graph_name: str | None = None,
        limit: MemoryLimit | None = None,
        as_of: object = None,
        ranks: Ranks | None = None,
    ) -> RunPredictor:
        """`store` or `graph_name` names another graph of the same schema in place of the run's own. `as_of` asks about
        another time than the one at which the run's labels held. Rank 0 alone reads the run. Of a run of
        `graphmill train` it opens the best network."""
        folder, ranks, limit = RunFolder(Path(run)), ranks or Ranks(), limit or MemoryLimit()
        folder, record = (folder, None) if ranks.rank else network_of(folder)
        record = ranks.broadcast_json(record, RunRecord)
        place = partial(limit.apply, ranks=ranks)
        graph = open_for_prediction(folder, record, Path(store) if store else None, graph_name, place, ranks)
        record = record if as_of is None else with_as_of(folder, record, graph, str(as_of))
        model = restore_on_ranks(record, folder, graph, ranks)
        return cls(folder, record, model, graph, ranks, limit.memory)

    @classmethod
    def on_graph(cls, folder: RunFolder, graph: Graph, memory: int | None = None) -> RunPredictor:
        record = read_gnn_record(folder)
        model = restore_model(record, folder.read_model())
        return cls(folder, record, model, as_trained(record, graph, folder), Ranks(), memory)

    @classmethod
    def of_module(cls, module: Network, graph: Graph, memory: int | str | None = None) -> RunPredictor:
        """For a module of `load_model`, with its weights and precision as they are now, on a graph that is open."""
        assert module.run
        folder, record = module.run
        model = restore_model(record, {name: rows.cpu().numpy() for name, rows in module.state_dict().items()})
        precisions = (layer.precision for layer in module.modules() if isinstance(layer, FusedLayer))
        model.use_precision(next(precisions, record.precision))
        return cls(folder, record, model, as_trained(record, graph, folder), Ranks(), as_bytes(memory))

    def with_graph(self, graph: Graph) -> RunPredictor:
        """On a changed copy of its graph, whose features are encoded as they were."""
        model = restore_model(self.record, self._as_read or self.model.weights())
        return RunPredictor(self.folder, self.record, model, graph, self.ranks, self.memory)

    def keep_layers(self) -> None:
        """Compute everything now, and keep each layer's input, so that new nodes can be asked about."""
        model, sees_pairs = self.model, self.settings.decoder == "pair"  # A new node's paths are not in the graph.
        if isinstance(model, Recommender) and not sees_pairs:
            self._inductive = RecommenderInference(model, self.source)
        elif isinstance(model, StackModel | EncoderModel) and stack_of(model) and not sees_pairs:
            self._inductive = layers = LayerCache(model, self.source, self._pooled_as)
            self._outputs = layers.outputs
        self.outputs()

    # What it is.

    @cached_property
    def version(self) -> str:
        return run_version(self.model.weights(), self.graph.digest or "")

    @property
    def summary(self) -> str:
        does = f"{self.record.model['kind']} predictions for {self.task}s" if self.task in ("node", "edge") else "links"
        return f"{self.settings.model}, {does}"

    @cached_property
    def tables(self) -> dict[str, StoredTable]:
        embeddings = self.outputs().embeddings
        return {kind: StoredTable(self.index(kind), embeddings[kind]) for kind in [self.node_type, *embeddings]}

    @cached_property
    def target(self) -> Target:
        return Target.described(self.record.model)

    @cached_property
    def source(self) -> SnapshotSource:
        source = replace(open_source(self.graph, self.ranks), sampling=Sampling.of(self.settings))
        if self.model.spec.head == "none":
            return source
        if self.task == "node":
            return replace(source, graph=node_messages(self.graph, self.node_type, self.settings))
        return replace(source, graph=self.examples.graph if self.task == "edge" else self.links.graph)

    @property
    def edge_types(self) -> Mapping[str, tuple[str, str]]:
        if self._inductive:
            return self._inductive.edge_types
        graph = self.source.graph
        return {name: end_types(graph, edges) for name, edges in graph.edge_sets.items()}

    @property
    def inductive(self) -> InductiveInference | None:
        return self._inductive

    def node_features(self, node_type: str) -> FeatureSpec:
        inputs, encodings = self.model.spec.nodes, self._encodings.nodes
        if len(inputs) == 1:
            return FeatureSpec(next(iter(inputs.values())).features, next(iter(encodings.values()), None))
        width = inputs[node_type].features
        return FeatureSpec(width, encodings.get(node_type) if width else None)

    def edge_features(self, edge_type: str) -> FeatureSpec:
        if (name := self._pooled_as.get(edge_type)) is None:
            return FeatureSpec()
        return FeatureSpec(self.model.spec.pooled[name].features, encoding_of_edges(self._encodings, name))

    @property
    def example_features(self) -> FeatureSpec:
        """In an edge task, those of the edge that is judged."""
        return FeatureSpec(self.model.spec.edge_features, self._encodings.edges.get(self.model.spec.subject))

    # By id.

    def predictions(self, ids: Iterable[object]) -> pa.Table:
        """A row for each id, with the columns of `gnn predict`. Of a link run, each one's best new link."""
        nodes = self.index().numbers(ids)
        if self.task == "edge":
            raise InputError(
                f"{self.folder.path}: predicts edges, not nodes. Ask for embeddings, or use `gnn predict`."
            )
        return self.node_table(nodes) if self.task == "node" else self.top_table(nodes, 1).drop_columns("rank")

    def top_k(
        self,
        ids: Iterable[object],
        k: int = 10,
        *,
        candidates: Iterable[object] | None = None,
        keep_known: bool = False,
    ) -> pa.Table:
        """`id`, `rank`, `prediction` and `score` of each id's likeliest links, without those that it has already."""
        among = None if candidates is None else self.index(self.target_type).numbers(candidates)
        return self.top_table(self.index().numbers(ids), k, among, keep_known)

    def link_scores(self, sources: Iterable[object], targets: Iterable[object]) -> Array:
        """For each pair, a number that is higher the likelier the link is. It is no probability."""
        some, others = self.index().numbers(sources), self.index(self.target_type).numbers(targets)
        if len(some) != len(others):
            raise InputError(f"{len(some):,} sources and {len(others):,} targets are not pairs. Give as many of each.")
        return self.as_scores(self.decoder.pair_scores(some, others))

    def index(self, node_type: str | None = None) -> IdIndex:
        kind = self.node_type if node_type is None else self.graph.node_type(node_type)
        with self._lock:
            if kind not in self._indexes:
                self._indexes[kind] = IdIndex(ids_of(self.graph.node_sets[kind]), kind)
            return self._indexes[kind]

    # By number.

    def chunks(self, embeddings: bool = False, nodes: Array | None = None) -> Iterator[OutputChunk]:
        """Of a node task, in bounded memory, on parts too. Only rank 0 gets any. They may be of `nodes` alone."""
        local = None if nodes is None else self._local_options(self.node_type, nodes)
        with self.hardware.in_use():
            yield from self.model.chunks(self.source, local or self._options(), embeddings)

    def outputs(self) -> NodeOutputs:
        with self._lock:
            self._outputs = self._outputs or self.model.infer(self.source, self._options())
            return self._outputs

    def embeddings_of(self, kind: str, nodes: Array) -> Array:
        if isinstance(self.model, EncoderModel) and (local := self._local_options(kind, nodes)):
            (chunk,) = self.model.engine(self.source, local).chunks(kind)
            return chunk.logits[np.searchsorted(chunk.nodes, nodes)]  # type: ignore[arg-type]
        if kind not in (embeddings := self.outputs().embeddings):
            raise InputError(f"{self.folder.path}: its model gives no embeddings of {kind!r}. Leave out --node-type.")
        return gather_mapped(embeddings[kind], nodes)

    def ids(self, kind: str, nodes: Array) -> pa.Array:
        ids = self.graph.node_sets[kind].ids
        return pa.array(nodes.astype(np.int64)) if ids is None else names_to_arrow(ids).take(nodes)

    def logits(self, nodes: Array) -> Array:
        if local := self._local_options(self.node_type, nodes):
            (chunk,) = self.model.chunks(self.source, local)
            return chunk.logits[np.searchsorted(chunk.nodes, nodes)]  # type: ignore[arg-type]
        logits = self.outputs().logits
        assert logits is not None
        return np.asarray(logits[nodes])

    def node_table(self, nodes: Array) -> pa.Table:
        return pa.table({"id": self.ids(self.node_type, nodes), **self.target.predictions(self.logits(nodes))})

    def records(self, nodes: Array) -> list[dict[str, Any]]:
        """From columns that are made once, since a server asks for a few rows at a time."""
        return [{name: column[node].as_py() for name, column in self._columns.items()} for node in nodes.tolist()]

    def edge_logits(self, edges: Array) -> Array:
        logits = np.empty((len(edges), self.model.spec.outputs), np.float32)
        for positions, model in self.encoder.by_fold(edges):
            outputs = (
                self.outputs
                if model.labels is self.encoder.labels
                else partial(model.infer, self.source, self._options())
            )
            embeddings = None if self.settings.temporal else outputs().embeddings
            logits[positions] = model.edge_logits(self.source, self.examples, edges[positions], embeddings)
        return logits

    def edge_ids(self, edges: Array) -> pa.Array:
        """Without ids of their own, edges go by their row in the imported table, counted from 0."""
        return subject_ids(self.graph, Subject("edge", self.examples.name), edges)

    def edge_table(self, edges: Array) -> pa.Table:
        pairs = self.examples.pairs.take(edges)
        ends = {"source": self.ids(self.node_type, pairs.sources), "target": self.ids(self.target_type, pairs.targets)}
        return pa.table({"id": self.edge_ids(edges), **ends, **self.target.predictions(self.edge_logits(edges))})

    def top_table(self, sources: Array, k: int, candidates: Array | None = None, keep_known: bool = False) -> pa.Table:
        check_top_k(k)
        if self.ranks.size > 1:  # Each has read its own files.
            lists = {"the ids": sources, "the candidates": sources[:0] if candidates is None else candidates}
            digests = {name: xxhash.xxh3_64_hexdigest(ids.astype(np.int64).data) for name, ids in lists.items()}
            self.ranks.require_equal({"--top-k": k, "--keep-known": keep_known} | digests)
        links, decoder = self.links, self.decoder
        among = None if candidates is None else np.unique(candidates)
        left_out = links.left_out(sources, known=not keep_known)
        best = sweep_together(decoder, sources, self.ranks, k=k, exclude=left_out, among=among)[0]
        rows, places = np.nonzero(best.numbers >= 0)
        return self._link_table(sources[rows], places + 1, best.numbers[rows, places], best.scores[rows, places])

    def pair_table(self, sources: Array, targets: Array, k: int | None) -> pa.Table:
        """Each different pair, ranked among those of its source."""
        lists = CandidateLists.of(sources, targets, self.graph.node_sets[self.node_type].count)
        sources, targets = lists.pairs()
        logits = self.decoder.pair_scores(sources, targets)
        order, ranks = np.lexsort((-logits, sources)), np.arange(len(sources)) - lists.starts[sources] + 1
        kept = ranks <= (k or len(ranks))
        return self._link_table(sources[kept], ranks[kept], targets[order][kept], logits[order][kept])

    def as_scores(self, logits: Array) -> Array:
        """Of links. A run keeps the scale that it was written with."""
        return logits if self.record.model.get(SCORE) == LOGIT else sigmoid(logits)

    @cached_property
    def links(self) -> LinkExamples:
        """All of them carry messages now, those that training held out too."""
        if self.task not in ("link", "embed"):
            raise InputError(f"{self.folder.path}: does not predict links. Train a run with --task link.")
        return LinkExamples.unsplit(self.graph, self.model.spec.subject, self.settings)

    @cached_property
    def examples(self) -> EdgeExamples:
        return EdgeExamples(self.graph, self.model.spec.subject, self.settings)

    @cached_property
    def decoder(self) -> Decoder:
        graph = self.links.graph
        return self.encoder.link_decoder(self.outputs().embeddings, graph)

    @property
    def encoder(self) -> EncoderModel:
        """The model of an edge task or a link task."""
        assert isinstance(self.model, EncoderModel)
        return self.model

    @cached_property
    def _encodings(self) -> Encodings:
        return Encodings.of(self.record.model)

    @cached_property
    def _columns(self) -> dict[str, pa.Array]:
        count = self.graph.node_sets[self.node_type].count
        pieces = (self.logits(np.arange(at, min(at + CHUNK_NODES, count))) for at in range(0, count, CHUNK_NODES))
        table = pa.concat_tables(pa.table(self.target.predictions(piece)) for piece in pieces)
        return {name: table[name].combine_chunks() for name in table.column_names}

    @cached_property
    def _pooled_as(self) -> dict[str, str]:
        """rgcn makes a type of each relation of a store's only one, whose features are pooled together."""
        pooled, stored = self.model.spec.pooled, self.graph.edge_sets
        only = next(iter(stored)) if self.task == "node" and len(stored) == 1 else ""
        names = {name: name if name in pooled else only for name in self.edge_types}
        return {name: own for name, own in names.items() if own in pooled}

    def _options(self) -> InferenceOptions:
        return InferenceOptions(
            room_for_layers(self.graph, self.memory, self.ranks.local_size), self.scratch, self.hardware
        )

    def _local_options(self, kind: str, nodes: Array) -> InferenceOptions | None:
        """Those that compute only the neighbourhoods of `nodes`, where that pays."""
        is_whole = self.ranks.size == 1 and not self.source.is_collective and stack_of(self.model) is not None
        if self._outputs or not (is_whole and len(nodes) and self._local_questions < _MOST_LOCAL_QUESTIONS):
            return None
        widest = max(
            self.settings.hidden, *(one.features for one in self.model.spec.nodes.values() if not one.sparse), 1
        )
        most_rows = (self.memory or machine_memory() // 2) // (_COPIES_OF_A_ROW * 4 * widest)
        if not reach_is_small(self.source.graph, kind, nodes, self.settings.layers, most_rows):
            return None
        self._local_questions += 1
        return InferenceOptions(only=np.unique(nodes))

    def _link_table(self, sources: Array, ranks: Array, targets: Array, logits: Array) -> pa.Table:
        ids, best = self.ids(self.node_type, sources), self.ids(self.target_type, targets)
        return pa.table({"id": ids, "rank": ranks, "prediction": best, "score": self.as_scores(logits)})
