"""A run on whole graphs, with its own store or another of the same columns."""

from __future__ import annotations

import logging
import time
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from graphmill.ingest.options import Options
from graphmill.ingest.splits import SPLITS
from graphmill.kernels.cpu.jit import Array
from graphmill.models.graphs.data import GraphData
from graphmill.prediction.base import Predictor, run_version
from graphmill.prediction.id_tables import StoredTable
from graphmill.prediction.learned import own_graph
from graphmill.questions.base import Labelled
from graphmill.questions.files import read_examples
from graphmill.runtime.ranks import Ranks
from graphmill.sources.ids import IdIndex, ids_of
from graphmill.sources.opening import hold_to_read, open_graph
from graphmill.sources.sharding import ALONE
from graphmill.sources.whole_graphs import DividedGraphs
from graphmill.store import Graph
from graphmill.store.whole_graphs import GRAPH
from graphmill.support.errors import InputError, suggest
from graphmill.training.auto.files import CONSTANT, NO_GRAPH
from graphmill.training.auto.scoring import Scorer
from graphmill.training.graphs.model import GraphsFolder, GraphsModel, data_in_pieces, graphs_in_pieces
from graphmill.training.graphs.train import labelled_graphs

log = logging.getLogger("graphmill")


class GraphsPredictor(Predictor):
    """Several `ranks` divide the graphs of `pieces` and `evaluate`."""

    def __init__(self, run: Path, store: str | Path | Graph | None = None, ranks: Ranks = ALONE) -> None:
        self.folder = folder = GraphsFolder(run)
        self.record, self.search = folder.finished()
        self.model = GraphsModel(folder, self.search, self.record.model)
        self.target, self.encodings = self.model.target, self.model.encodings
        store = folder.open_store(self.record.store) if store is None else store
        graph = hold_to_read(store if isinstance(store, Graph) else open_graph(store, None), ranks)
        self.is_own_store, self.whole = graph.digest == self.record.store.digest, DividedGraphs(graph, ranks)
        if not self.is_own_store:
            self.whole = DividedGraphs(self.model.as_trained(graph), ranks)
        self.graph, self.count = self.whole.graph, len(self.whole.sizes)
        self.index = IdIndex(ids_of(self.graph.node_sets[GRAPH]), GRAPH)

    @cached_property
    def version(self) -> str:
        kept = repr((self.model.blend, self.record.results["tried"]))
        return run_version(self.model.encoder.state, f"{self.graph.digest}{kept}")

    @property
    def summary(self) -> str:
        return f"{self.record.results['model']}, {self.target.kind} predictions for whole graphs"

    @cached_property
    def tables(self) -> dict[str, StoredTable]:
        """Without a network, the embeddings are of width 0."""
        if self.search.best_network is None:
            return {GRAPH: StoredTable(self.index, np.zeros((self.count, 0), np.float32))}
        return {
            GRAPH: StoredTable(
                self.index, np.concatenate([*map(self.model.embeddings, self.data(np.arange(self.count)))])
            )
        }

    def data(self, graphs: Array) -> Iterator[GraphData]:
        return data_in_pieces(self.whole, graphs, self.model.inputs)

    def logits(self, graphs: Array) -> Array:
        return np.concatenate([*map(self.model.logits, self.data(graphs))])

    def predictions(self, ids: Iterable[object]) -> pa.Table:
        return pa.concat_tables(self.pieces(self.index.numbers(ids)))

    def pieces(self, graphs: Array, embeddings: bool = False) -> Iterator[pa.Table]:
        whole = self.whole
        for some in graphs_in_pieces(whole, graphs, self.model.inputs):
            data = GraphData.of(whole, whole.own(some))
            logits = whole.rows_of_all(some, self.model.logits(data))
            columns = {"id": self.index.ids.take(some), **self.target.predictions(logits)}
            if embeddings:
                rows = whole.rows_of_all(some, self.model.embeddings(data))
                columns["embedding"] = pa.FixedSizeListArray.from_arrays(rows.reshape(-1), rows.shape[1])
            yield pa.table(columns)

    def split(self, name: str) -> Array:
        if name not in (splits := self.graph.node_sets[GRAPH].splits):
            raise InputError(f"{self.graph.name}: has no split {name!r}. {suggest(name, splits or SPLITS)}")
        return splits[name]

    def evaluate(self, examples: Path | None, options: Options) -> dict[str, Any]:
        """On the test split; or of a file or another store, on all the graphs that the run has not learned from."""
        started, made, results = time.monotonic(), self._unseen(examples, options), self.record.results
        tried, blend = {line["model"] for line in results["tried"] if not line.get("skipped")}, self.model.blend
        baselines, graphs = [name for name in (CONSTANT, NO_GRAPH) if name in tried], made.examples.rows
        logits = self.model.members_on(self.whole, graphs, [*blend.weights, *baselines])
        scorer = Scorer(self.target.with_labels(made.labels), np.arange(len(made)), graphs, self.search.metric)
        kept = {key: value for key, value in results.items() if not key.startswith("test_")}
        figures = scorer.tested(blend.logits(logits, self.target), {name: logits[name] for name in baselines})
        figures |= {"examples": {"test": len(made)}, "period": None, "drift": None, "settings": self.record.settings}
        return {
            "run": str(self.folder.path),
            **kept,
            "test_accuracy": None,
            **figures,
            "eval_seconds": time.monotonic() - started,
        }

    def _unseen(self, path: Path | None, options: Options) -> Labelled:
        where = path or self.graph.name
        made = read_examples(path, self.graph, GRAPH, options).labelled(path) if path else labelled_graphs(self.graph)
        if made is None:
            raise InputError(f"{where}: has no labels to evaluate on. Give a store with some, or --examples.")
        made = made.with_classes(self.record.model["classes"], where)
        if self.is_own_store and path is None:
            made = made.take(made.splits["test"])
        else:
            made = made.take(np.flatnonzero(~self._were_learned(made.examples.rows)))
        if not len(made):
            raise InputError(f"{where}: has no graph that the run has not learned from. Give another --store.")
        return made

    def _were_learned(self, graphs: Array) -> Array:
        """By id. Ids may be mere numbers, so in another store the graph must also be what it was."""
        ours, ranks = self.whole, self.whole.ranks
        if not self.is_own_store:
            ours = DividedGraphs(own_graph(self.folder, self.record, self.graph, ranks), ranks)
        nodes = ours.graph.node_sets[GRAPH]
        rows = IdIndex(ids_of(nodes), GRAPH).find(self.index.ids.take(graphs))
        learned = np.isin(rows, np.concatenate([nodes.splits["train"], nodes.splits["valid"]]))
        if not self.is_own_store:
            before, now = self._table(ours, rows[learned]), self._table(self.whole, graphs[learned])
            learned[learned] = np.isclose(before, now, 1e-4, 1e-4).all(1)
        if learned.any():
            log.info(f"{learned.sum():,} graphs are not scored, since the run has learned from them")
        return learned

    def _table(self, whole: DividedGraphs, graphs: Array) -> Array:
        own = map(self.model.encoder.encode, data_in_pieces(whole, graphs, self.model.inputs))
        return whole.rows_of_all(graphs, np.concatenate([piece.table for piece in own]))
