"""`Predictor`: any run with its graph, for questions by id."""

from __future__ import annotations

import logging
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import xxhash

from graphmill.inference.layerwise import infer_in_chunks, room_for_layers
from graphmill.inference.scratch import collect, place_results
from graphmill.ingest.edges import EDGE_ID, ROW
from graphmill.ingest.encoding import Encodings
from graphmill.kernels.cpu.jit import Array
from graphmill.layers.stack import Stack
from graphmill.models.gnn.network import Network
from graphmill.partition import PartitionedGraph
from graphmill.prediction.gnn.runs import as_trained, open_for_prediction, other_schema, read_gnn_record, restore_model
from graphmill.ranking.decoder import Decoder
from graphmill.ranking.lists import CandidateLists
from graphmill.ranking.sweep import top_k
from graphmill.runtime.ranks import Ranks
from graphmill.runtime.run_folder import RunFolder, RunRecord
from graphmill.settings.gnn import END, MAX_TOP_K, make_settings
from graphmill.sources.ids import IdIndex, ids_of, match_rows, read_row_ids
from graphmill.sources.message_graph import node_messages
from graphmill.sources.opening import MemoryLimit, describe_data
from graphmill.sources.times import dated_types
from graphmill.store import FEATURES, Graph
from graphmill.store.arrays import gather_mapped
from graphmill.store.columns import names_to_arrow
from graphmill.store.tensors import pieces
from graphmill.support.errors import InputError
from graphmill.support.memory import as_bytes
from graphmill.tasks.examples.as_of import is_column, own_name
from graphmill.tasks.examples.edges import Examples
from graphmill.tasks.examples.links import Links
from graphmill.tasks.examples.nodes import node_logits
from graphmill.tasks.links import LOGIT, SCORE, link_ranker
from graphmill.tasks.targets import Target, sigmoid

log = logging.getLogger("graphmill")


class Predictor:
    """The first question computes every node's embedding, and the rest read those. Threads may ask at once.

    `store` or `graph_name` names another graph of the same schema in place of the run's own. `task` is "node",
    "edge", "link" or "embed"; `node_type` is the one that ids belong to unless a call names another: the labelled
    type, or the sources of the edges. `as_of` asks about another time than the one at which the run's labels held.
    """

    _ranks = Ranks()

    def __init__(
        self,
        run: str | Path,
        store: str | Path | None = None,
        *,
        graph_name: str | None = None,
        memory: int | str | None = None,
        direct_io: bool | None = None,
        as_of: object = None,
    ) -> None:
        self.folder = folder = RunFolder(Path(run))
        ranks, leads = self._ranks, self._ranks.rank == 0
        self.record = record = ranks.broadcast_json(read_gnn_record(folder) if leads else None, RunRecord)
        self.task, self.settings = record.task, make_settings(record.settings)
        self.memory = as_bytes(memory)  # of the whole process, with what does not fit in `scratch`
        place = partial(MemoryLimit(self.memory, None, direct_io).apply, ranks=ranks)
        self.graph = graph = open_for_prediction(folder, record, Path(store) if store else None, graph_name, place)
        if isinstance(graph, PartitionedGraph):
            raise InputError(f"{graph.name}: is a partition, and this needs the whole graph. Give that as --store.")
        ranks.require_equal({"their data": describe_data(graph)})
        if as_of is not None:
            self._ask_as_of(str(as_of))
        self._start(restore_model(record, ranks.broadcast_arrays(folder.read_model() if leads else None)))

    @classmethod
    def of_model(cls, model: Network, graph: Graph, memory: int | str | None = None) -> Predictor:
        """For a model of `load_model`, with its weights as they are now, on a graph that is open."""
        assert model.run
        self = cls.__new__(cls)
        self.folder, self.record = model.run
        self.task, self.settings, self.memory = self.record.task, model.settings, as_bytes(memory)
        self.graph = as_trained(self.record, graph, self.folder)
        self._start(restore_model(self.record, {name: rows.cpu().numpy() for name, rows in model.state_dict().items()}))
        return self

    def _start(self, model: Stack | Network) -> None:
        self.model, folder, record, graph, ranks = model, self.folder, self.record, self.graph, self._ranks
        self.scratch: Path | None = None
        self._lock, self._indexes = threading.RLock(), dict[str, IdIndex]()
        self._computed: tuple[dict[str, Array], Array | None] | None = None
        self.node_type = self.target_type = next(iter(graph.node_sets))
        if record.status != "finished":
            log.warning(f"{folder.path}: is unfinished, so these predictions are from its best model so far")
        if isinstance(model, Network):
            spec, model.ranks = model.spec, ranks
            ends = (spec.subject,) * 2 if spec.head == "node" else spec.edges[spec.subject]
            self.node_type, self.target_type = ends
            if graph.digest != record.store.digest:
                self._adopt(model)

    # By id.

    def predictions(self, ids: Iterable[object]) -> pa.Table:
        """A row for each id, with the columns of `gnn predict`. Of a link run, each one's best new link."""
        nodes = self.index().numbers(ids)
        if self.task == "edge":
            raise InputError(
                f"{self.folder.path}: predicts edges, not nodes. Ask for embeddings, or use `gnn predict`."
            )
        return self.node_table(nodes) if self.task == "node" else self.top_table(nodes, 1).drop_columns("rank")

    def embeddings(self, ids: Iterable[object], node_type: str | None = None) -> Array:
        """float32 [ids, hidden]"""
        return self.embeddings_of(node_type or self.node_type, self.index(node_type).numbers(ids))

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
        return self.as_scores(self.ranker.pair_scores(some, others))

    def encode(self, rows: Sequence[Mapping[str, Any]], node_type: str | None = None) -> Array:
        """float32 [rows, features]: what import makes of a node table's rows, each given as values by column name."""
        encodings, kind = Encodings.of(self.record.model).nodes, self._known_type(node_type)
        encoding = next(iter(encodings.values()), None) if len(self.graph.node_sets) == 1 else encodings.get(kind)
        if encoding is None:
            raise InputError(f"{self.folder.path}: the features of {kind!r} were no table's columns. Give a vector.")
        return encoding.encode(rows)

    def index(self, node_type: str | None = None) -> IdIndex:
        kind = self._known_type(node_type)
        with self._lock:
            if kind not in self._indexes:
                self._indexes[kind] = IdIndex(ids_of(self.graph.node_sets[kind]), kind)
            return self._indexes[kind]

    # By number.

    def outputs(self) -> tuple[dict[str, Array], Array | None]:
        """Every node's embedding by type, and in a node task the logits of `node_type`."""
        with self._lock:
            self._computed = self._computed or self._compute()
            return self._computed

    def embeddings_of(self, kind: str, nodes: Array) -> Array:
        return gather_mapped(self.outputs()[0][kind], nodes)

    def ids(self, kind: str, nodes: Array) -> pa.Array:
        ids = self.graph.node_sets[kind].ids
        return pa.array(nodes.astype(np.int64)) if ids is None else names_to_arrow(ids).take(nodes)

    def node_table(self, nodes: Array) -> pa.Table:
        logits = self.outputs()[1]
        assert logits is not None
        return pa.table({"id": self.ids(self.node_type, nodes), **self.target.predictions(logits[nodes])})

    def edge_table(self, edges: Array) -> pa.Table:
        """Without ids of their own, edges go by their row in the imported table, counted from 0."""
        examples, network = self.examples, self.model
        assert isinstance(network, Network)
        columns: Any = self.graph.edge_sets[examples.name].columns
        own = columns.get(EDGE_ID, columns.get(ROW))
        logits = examples.logits(network, edges, None if self.settings.temporal else self.outputs()[0])
        ends = {
            "source": self.ids(self.node_type, examples.pairs.sources[edges]),
            "target": self.ids(self.target_type, examples.pairs.targets[edges]),
        }
        ids = pa.array(edges) if own is None else names_to_arrow(own).take(edges)
        return pa.table({"id": ids, **ends, **self.target.predictions(logits)})

    def top_table(self, sources: Array, k: int, candidates: Array | None = None, keep_known: bool = False) -> pa.Table:
        check_top_k(k)
        ranker, links = self.ranker, self.links
        among = None if candidates is None else np.unique(candidates)
        own = sources[self._ranks.local_slice(len(sources))]
        best = top_k(ranker, own, k, links.left_out(own, known=not keep_known), among).joined(self._ranks)
        rows, places = np.nonzero(best.numbers >= 0)
        return self._link_table(sources[rows], places + 1, best.numbers[rows, places], best.scores[rows, places])

    def pair_table(self, sources: Array, targets: Array, k: int | None) -> pa.Table:
        """Each different pair, ranked among those of its source."""
        lists = CandidateLists.of(sources, targets, self.graph.node_sets[self.node_type].count)
        sources, targets = lists.pairs()
        logits = self.ranker.pair_scores(sources, targets)
        order, ranks = np.lexsort((-logits, sources)), np.arange(len(sources)) - lists.starts[sources] + 1
        kept = ranks <= (k or len(ranks))
        return self._link_table(sources[kept], ranks[kept], targets[order][kept], logits[order][kept])

    def as_scores(self, logits: Array) -> Array:
        """Of links. A run keeps the scale that it was written with."""
        return logits if self.record.model.get(SCORE) == LOGIT else sigmoid(logits)

    @cached_property
    def target(self) -> Target:
        return Target.described(self.record.model)

    @cached_property
    def links(self) -> Links:
        """All of them carry messages now, those that training held out too."""
        if self.task not in ("link", "embed"):
            raise InputError(f"{self.folder.path}: does not predict links. Train a run with --task link.")
        return Links.unsplit(self.graph, self._network.spec.subject, self.settings)

    @cached_property
    def examples(self) -> Examples:
        return Examples.of(self.graph, self._network.spec.subject, self.settings)

    @cached_property
    def ranker(self) -> Decoder:
        assert self.links
        with self._lock:
            return link_ranker(self._network, self.outputs()[0])

    @property
    def _network(self) -> Network:
        assert isinstance(self.model, Network)
        return self.model

    @cached_property
    def _messages(self) -> Any:
        if self.task == "node":
            return node_messages(self.graph, self.node_type, self.settings)
        return self.examples.graph if self.task == "edge" else self.links.graph

    def _link_table(self, sources: Array, ranks: Array, targets: Array, logits: Array) -> pa.Table:
        ids, best = self.ids(self.node_type, sources), self.ids(self.target_type, targets)
        return pa.table({"id": ids, "rank": ranks, "prediction": best, "score": self.as_scores(logits)})

    def _known_type(self, node_type: str | None) -> str:
        return self.node_type if node_type is None else self.graph.node_type(node_type)

    def _compute(self) -> tuple[dict[str, Array], Array | None]:
        model, kind = self.model, self.node_type
        room = room_for_layers(self.graph, self.memory, self._ranks.local_size)
        if not isinstance(model, Network):
            count, logits = self.graph.num_nodes, list[Array]()
            on_disk, room = place_results(room, 4 * self.settings.hidden * count)

            def hidden() -> Iterator[Array]:
                for chunk in infer_in_chunks(model, self.graph, memory=room, scratch=self.scratch, embeddings=True):
                    logits.append(np.array(chunk.logits))
                    yield np.asarray(chunk.embeddings)

            *earlier, last = model.graph_layers()
            rows = collect(hidden(), count, last.in_features if earlier else last.out_features, on_disk, self.scratch)
            return {kind: rows}, np.concatenate(logits)
        embeddings = model.embed_all(self._messages, room, self.scratch)
        if not all(np.isfinite(piece).all() for rows in embeddings.values() for piece in pieces(rows)):
            raise InputError(f"{self.graph.name}: an embedding is not a finite number. Check the size of its features.")
        return embeddings, node_logits(model, embeddings[kind]) if self.task == "node" else None

    def _ask_as_of(self, text: str) -> None:
        settings = self.settings
        as_of = own_name(self.graph, settings.node_type or "", text)
        if as_of == (settings.as_of or END):
            return
        if self.task not in ("node", "edge") or settings.as_of in (None, END):
            raise InputError(f"{self.folder.path}: always predicts after all the data. Leave out --as-of.")
        if self.task == "edge" and settings.temporal:
            raise InputError(f"{self.folder.path}: judges each edge at its own time. Leave out --as-of.")
        if is_column(as_of) and not is_column(settings.as_of):
            raise InputError(f"{self.folder.path}: was trained at one time. Give --as-of a time, or end.")
        self.record.settings["as_of"] = as_of
        self.settings = make_settings(self.record.settings)

    def _adopt(self, network: Network) -> None:
        """Fit the network to another graph than it was trained on: rows go by id."""
        spec, undated = network.spec, set(network.spec.dated) - set(dated_types(self.graph))
        if undated and self.settings.as_of != END:
            raise InputError(
                f"{self.graph.name}: has no times for {', '.join(sorted(undated))}, by which {self.folder.path} keeps "
                "the future out. Import it again with --time, or give --as-of end."
            )
        if spec.pooled:
            featured = self._messages.featured.edge_sets if self._messages.featured else {}
            widths = {name: edges.columns[FEATURES].shape[1] for name, edges in featured.items()}
            if missing := [name for name, kind in spec.pooled.items() if widths.get(name) != kind.features]:
                raise other_schema(self.folder, self.graph, f"lacks the features of the edges {missing[0]!r}", "them")
        types = {name: (edges.source_type, edges.target_type) for name, edges in self._messages.edge_sets.items()}
        if types != network.spec.edges:
            has = f"passes messages along {', '.join(types)}"
            raise other_schema(self.folder, self.graph, has, ", ".join(network.spec.edges))
        learned = [(kind, one) for kind, one in network.named_inputs() if one.learns]
        row_ids = read_row_ids(self.folder) if learned and self._ranks.rank == 0 else {}
        for kind, one in learned:
            earlier = np.empty(self.graph.node_sets[kind].count, np.int64)
            if row_ids:
                earlier[:] = match_rows(row_ids[kind], ids_of(self.graph.node_sets[kind]), kind, self.graph.name)
            self._ranks.broadcast(earlier)
            one.renumber(earlier)
            if new := np.count_nonzero(earlier < 0):
                log.info(f"{kind}: {new:,} of {len(earlier):,} ids are new, and get the mean of the learned rows")


class JointPredictor(Predictor):
    """Every rank asks it the same questions, from one thread, and they divide the work. Rank 0 alone reads the run."""

    def __init__(self, ranks: Ranks, *arguments: Any, **options: Any) -> None:
        self._ranks = ranks
        super().__init__(*arguments, **options)

    def top_table(self, sources: Array, k: int, candidates: Array | None = None, keep_known: bool = False) -> pa.Table:
        lists = {"the ids": sources, "the candidates": sources[:0] if candidates is None else candidates}
        digests = {name: xxhash.xxh3_64_hexdigest(ids.astype(np.int64).data) for name, ids in lists.items()}
        self._ranks.require_equal({"--top-k": k, "--keep-known": keep_known} | digests)  # Each has read its own files.
        return super().top_table(sources, k, candidates, keep_known)


def check_top_k(k: object) -> None:
    if isinstance(k, bool) or not isinstance(k, int | np.integer) or not 1 <= k <= MAX_TOP_K:
        raise InputError(f"the best {k!r} cannot be listed. Give a whole number from 1 to {MAX_TOP_K:,}.")
